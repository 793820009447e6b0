"""Converts between JSON and the type that an annotation names.

msgspec does the converting. This module adds the types that msgspec lacks, and refuses conversions
that would silently change a value.
"""

import contextlib
import dataclasses
import re
import reprlib
import typing
from collections import abc
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Union

import msgspec

from raftsched.client.values import payloads

_SCALARS = (str, int, float, bool, NoneType)
_UNIONS = (Union, UnionType)
_WITHOUT_FIELDS = (*_SCALARS, *_UNIONS, Any, Decimal, list, dict, tuple, set, ...)
_ANY_SEQUENCE = (abc.Sequence, abc.Collection, abc.Iterable)
_PADDED_INTEGER = re.compile(rb'"0+([0-9]+)"')
_NUMBER = re.compile(r"-?[0-9.]+([eE][-+]?[0-9]+)?")

# This decoder and encoder keep every digit of a number, which a float may not.
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_exactly = msgspec.json.Encoder(decimal_format="number").encode
decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class WouldChange(ValueError):
    """The value can be encoded, but would be decoded as a different one."""


class Converter:
    """Encodes and decodes the values of one annotation.

    The constructor raises TypeError or NameError for an annotation that it cannot use.
    """

    def __init__(self, annotation: Any) -> None:
        parts = list(_parts_of(annotation))
        # Values of these types always decode equal, so callers can skip the round-trip check.
        self.safe_types = {kind for kind in (str, int, bool) if annotation in (kind, Any)}
        self._takes_any_sequence = any(part in _ANY_SEQUENCE for part in parts)
        self._may_have_fields = any(part not in _WITHOUT_FIELDS for part in parts)
        # Text that is given for bytes is more likely a mistake than base64.
        self._takes_bytes = bytes in parts
        target = _decodable(annotation)
        self._strict: Callable[[bytes], Any]
        if isinstance(target, _StandIn):
            self._strict = target.decode
        else:
            self._strict = msgspec.json.Decoder(target, dec_hook=_decode_other).decode
        self._lax = msgspec.json.Decoder(target, dec_hook=_decode_other, strict=False).decode

    def decode(self, data: bytes, *, strict: bool = False) -> Any:
        """Decode JSON, or raise ValueError if it does not fit. Unless `strict`, "7" fits an int."""
        try:
            value = self._strict(data)
        except msgspec.ValidationError:
            if strict:
                raise
            value = self._decode_laxly(data)
        else:
            if not (self._may_have_fields and (b"{" in data or b"[" in data)):
                return value
        sent = _decode_exactly(data)
        _reconcile(sent, value)
        if _quote_shortened_decimals(sent, value):
            # Decode again with those numbers as text, which keeps trailing zeros. If a field treats
            # text differently, keep the first value.
            with contextlib.suppress(ValueError):
                if (exact := self._lax(_encode_exactly(sent))) == value:
                    return exact
        return value

    def encode(self, value: object) -> bytes:
        """Return JSON that `decode` turns into an equal value, or raise TypeError or ValueError.

        The value may also be in its JSON form already, as another task's result is.
        """
        data = payloads.encode(value)
        if b"[" in data and _sort_sets(value, plain := payloads.decode(data)):
            data = payloads.encode(plain)
        arrived = self.decode(data)
        if not (self._is_same(value, arrived) or self._is_json_form(value, data)):
            raise WouldChange(f"{reprlib.repr(value)} would arrive as {reprlib.repr(arrived)}")
        return data

    def _is_json_form(self, value: object, data: bytes) -> bool:
        if self._takes_bytes or not is_plain(value):
            return False
        try:
            # A number may have lost digits on its way to a float.
            return not isinstance(self.decode(data, strict=True), float)
        except ValueError:
            return False

    def _decode_laxly(self, data: bytes) -> Any:
        try:
            return self._lax(data)
        except msgspec.ValidationError:
            # People write a month as 03, but JSON's numbers have no leading zeros.
            if (padded := _PADDED_INTEGER.fullmatch(data)) is None:
                raise
            return self._lax(padded[1])

    def _is_same(self, sent: Any, arrived: Any) -> bool:
        if isinstance(sent, Decimal) and sent.is_nan():
            return False  # Comparing one may raise.
        if sent == arrived:
            return True
        # The rest handles values that are the same although `==` says otherwise.
        if isinstance(sent, datetime) and isinstance(arrived, datetime):
            # In Python, a time in a daylight saving gap or overlap equals no time in another zone.
            return sent.isoformat() == arrived.isoformat()
        if isinstance(sent, list | tuple) and isinstance(arrived, list | tuple):
            is_alike = type(sent) is type(arrived) or self._takes_any_sequence
            return is_alike and len(sent) == len(arrived) and all(map(self._is_same, sent, arrived))
        if isinstance(sent, dict) and isinstance(arrived, dict):
            return sent.keys() == arrived.keys() and all(
                self._is_same(each, arrived[key]) for key, each in sent.items()
            )
        fields = _fields_of(sent) if type(sent) is type(arrived) else None
        return fields is not None and self._is_same(fields, _fields_of(arrived))


def is_plain(value: object) -> bool:
    """Whether the value is made only of JSON's own types."""
    if type(value) is list:
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and is_plain(each) for key, each in value.items())
    return type(value) in _SCALARS


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yield every type in an annotation. For `list[int]`, these are `list` and `int`."""
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _parts_of(argument)


class _StandIn(type):
    """A class that takes the place of an annotation that msgspec refuses."""

    decode: Callable[[bytes], Any]

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec checks what a hook returns against the type that was asked for.


def _stand_in(decode: Callable[[bytes], Any]) -> _StandIn:
    return _StandIn("StandIn", (), {"decode": staticmethod(decode)})


def _decodable(annotation: Any) -> Any:
    """The annotation, with stand-ins for the parts that msgspec refuses."""
    if annotation is typing.LiteralString:
        return str
    try:
        msgspec.json.Decoder(annotation)
    except TypeError:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in _UNIONS:
            # Text stays text where it may: "abcd" is valid base64, and "007" a valid Decimal.
            members = sorted(arguments, key=lambda each: each is not str)
            return _stand_in(partial(_decode_union, list(map(Converter, members))))
        if origin is Annotated:
            return _decodable(arguments[0])
        if isinstance(origin, type):
            parts = tuple(each if each is ... else _decodable(each) for each in arguments)
            return origin[parts]  # type: ignore[index]
        if isinstance(annotation, type) and issubclass(annotation, Enum):
            return _stand_in(partial(_decode_enum, annotation))
        if dataclasses.is_dataclass(annotation):
            return _stand_in(partial(_decode_dataclass, annotation))
        raise
    return annotation


def _decode_other(annotation: Any, value: Any) -> Any:
    """msgspec calls this for each class that it does not know."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(kind, _StandIn):
        return kind.decode(payloads.encode(value))
    if payloads.is_model(kind):
        # Only from JSON does a strict model take a time or a UUID as text.
        return kind.model_validate_json(payloads.encode(value))
    if issubclass(kind, PurePath):
        return kind(value)
    if kind is abc.Iterable and arguments:
        return _list_converter(arguments[0]).decode(payloads.encode(value))
    if not arguments and isinstance(value, kind):
        return value
    raise TypeError(
        f"JSON cannot be converted to {kind.__qualname__}; use a dataclass, a model or plain values"
    )


def _decode_union(members: list[Converter], data: bytes) -> Any:
    """The first member that fits as it is wins, and else the first that fits at all."""
    causes: dict[str, None] = {}
    for strict in (True, False):
        for member in members:
            try:
                return member.decode(data, strict=strict)
            except ValueError as error:
                causes[str(error)] = None
    raise ValueError(f"no member of the union fits: {'; '.join(causes)}")


def _decode_enum(kind: type[Enum], data: bytes) -> Enum:
    """Decode an enum whose values are not all text or all integers, which msgspec refuses."""
    sent = payloads.decode(data)
    for member in kind:
        if payloads.decode(payloads.encode(member)) == sent:
            return member
    raise ValueError(f"{reprlib.repr(sent)} is no value of {kind.__qualname__}")


def _decode_dataclass(kind: Any, data: bytes) -> Any:
    """Decode a dataclass that has a field whose type msgspec refuses."""
    try:
        converters, members = _field_converters(kind), decode_members(data)
        known = converters.keys() & members.keys()
        return kind(**{name: converters[name].decode(bytes(members[name])) for name in known})
    except TypeError as error:
        raise ValueError(str(error)) from None


@cache
def _field_converters(kind: Any) -> dict[str, Converter]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {
        each.name: Converter(hints[each.name]) for each in dataclasses.fields(kind) if each.init
    }


@cache
def _list_converter(item: Any) -> Converter:
    return Converter(list[item])


def _fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, msgspec struct or Pydantic model; None for any other value."""
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if payloads.is_model(type(value)):
        return dict(value) | (value.__pydantic_private__ or {})
    return None


def _keyed_parts(value: Any, plain: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each part of `value`, with the index or key of that part in its JSON form `plain`."""
    if isinstance(plain, list) and isinstance(value, list | tuple):
        yield from zip(value, range(len(plain)), strict=False)
    elif isinstance(plain, dict) and isinstance(value, dict):
        # Keys that were converted have kept their order.
        keys = value if value.keys() == plain.keys() else plain
        yield from zip(value.values(), keys, strict=False)
    elif payloads.is_model(type(value)) and value.__pydantic_root_model__:
        yield from _keyed_parts(value.root, plain)
    elif isinstance(plain, dict) and (fields := _fields_of(value)):
        for name, each in fields.items():
            if (key := _key_of(value, name, plain)) in plain:
                yield each, key


def _key_of(value: Any, name: str, plain: dict[str, Any]) -> str:
    """The JSON key of a field, which for a Pydantic model may be an alias."""
    field = type(value).model_fields.get(name) if payloads.is_model(type(value)) else None
    alias = field and field.validation_alias
    return alias if isinstance(alias, str) and alias in plain else name


def _pairs(value: Any, plain: Any) -> Iterator[tuple[Any, Any]]:
    """Each part of a value, with the part of its JSON that stands for it."""
    return ((part, plain[place]) for part, place in _keyed_parts(value, plain))


def _sort_sets(value: Any, plain: Any) -> bool:
    """Sort the lists in `plain` that stand for sets, and say whether there were any.

    A set's order differs between processes, which would make a repeat look like other content.
    """
    if isinstance(value, set | frozenset) and isinstance(plain, list):
        plain.sort(key=lambda each: (0, each) if type(each) is int else (1, payloads.encode(each)))
        return True
    nested = (pair for pair in _pairs(value, plain) if isinstance(pair[1], list | dict))
    return sum(_sort_sets(*pair) for pair in nested) > 0


def _reconcile(sent: Any, value: Any) -> None:
    """Raise ValueError where msgspec has guessed at what was sent, or dropped a part of it."""
    if isinstance(value, datetime) and _NUMBER.fullmatch(str(sent)):
        # msgspec counts seconds from 1970, so 20300101 would be a day in August of that year.
        raise ValueError(f"Expected a time such as 2030-01-31T09:00:00Z, got {sent}")
    if type(value) is int and isinstance(sent, str | Decimal) and Decimal(sent) != value:
        raise ValueError(f"{sent} would be rounded to {value}")
    if isinstance(value, Decimal):
        _check_digits(sent, value)
    elif isinstance(sent, dict) and dataclasses.is_dataclass(value):
        if unknown := sent.keys() - {each.name for each in dataclasses.fields(value)}:
            raise ValueError(f"{type(value).__qualname__} has no field {min(unknown)!r}")
    elif isinstance(sent, dict) and isinstance(value, dict) and value.keys() < sent.keys():
        # A TypedDict allows keys that it does not name.
        others = {key: each for key, each in sent.items() if key not in value}
        value.update(payloads.decode(_encode_exactly(others)))
    # A model has rules of its own, and its validators may change what they like.
    check = _check_digits if payloads.is_model(type(value)) else _reconcile
    for part, sent_part in _pairs(value, sent):
        check(sent_part, part)


def _check_digits(sent: Any, value: Any) -> None:
    """Raise ValueError if a Decimal was rounded.

    A number reaches a model or a stand-in as a float, which holds about 16 digits.
    """
    if isinstance(sent, Decimal) and isinstance(value, Decimal):
        if value.is_finite() and sent != value == Decimal(str(float(sent))):
            raise ValueError(f"{sent} would be rounded to {value}; send it as text")
        return
    for part, sent_part in _pairs(value, sent):
        _check_digits(sent_part, part)


def _quote_shortened_decimals(sent: Any, value: Any) -> bool:
    """Where a Decimal lost trailing zeros (9.90 to 9.9), turn the number in `sent` into text.

    Return whether there was any.
    """
    found = False
    for part, place in _keyed_parts(value, sent):
        if not (isinstance(part, Decimal) and isinstance(number := sent[place], Decimal)):
            found |= _quote_shortened_decimals(sent[place], part)
        elif str(part) != str(number):
            sent[place], found = str(number), True
    return found
