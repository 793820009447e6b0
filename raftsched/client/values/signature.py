"""Converts a handler's arguments and result to and from JSON, by its annotations."""

import functools
import inspect
import reprlib
import sys
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import msgspec

from raftsched.client.values import payloads
from raftsched.client.values.conversion import Converter, WouldChange, is_plain
from raftsched.errors import InvalidArgument

_UNTYPED = Converter(Any)


class Mismatch(Exception):
    """JSON cannot be converted to what an annotation names. The message says which and why."""


class Signature:
    """A handler's parameters, each with a converter for its annotation.

    Annotations are resolved on first use, since they may name classes that are defined further down
    the module.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._signature = inspect.signature(function)
        self.parameters = dict(self._signature.parameters)
        # The name of its **kwargs, which takes every argument that has no parameter.
        self._rest = next((p.name for p in self.parameters.values() if p.kind is p.VAR_KEYWORD), "")
        self._converters: dict[str, Converter] = {}
        # Whether a call is valid depends only on its shape, and `inspect` is slow to decide it.
        self._check_call = functools.lru_cache(maxsize=64)(self._check_shape)

    def accepts(self, name: str) -> bool:
        return name in self.parameters or bool(self._rest)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by name. Raises TypeError as the call itself would."""
        self._check_call(len(args), *kwargs)
        return dict(zip(self.parameters, args, strict=False), **kwargs)

    def encode(self, arguments: Mapping[str, Any], *, allow_json: bool = False) -> bytes:
        """Return a payload that gives the handler equal arguments, or raise InvalidArgument.

        With `allow_json`, an argument may also be given in its JSON form, such as "9.90".
        """
        members = {}
        for name, value in arguments.items():
            try:
                members[name] = self._checked(name, value, allow_json)
            except WouldChange as error:
                advice = self._advice(name, value)
                raise InvalidArgument(
                    f"{self._name}: argument {name!r}: {error}; {advice}"
                ) from None
            except (Mismatch, TypeError, ValueError, ArithmeticError, RecursionError) as error:
                raise InvalidArgument(
                    f"{self._name}: argument {name!r} cannot be {reprlib.repr(value)}: {error}"
                ) from None
        try:
            return msgspec.json.encode(members)
        except (TypeError, ValueError) as error:  # such as text that is not valid Unicode
            raise InvalidArgument(f"{self._name}: the arguments must fit JSON: {error}") from None

    def decode(self, members: Mapping[str, msgspec.Raw]) -> dict[str, Any]:
        """The handler's arguments from the members of a payload. Raises Mismatch."""
        arguments = {}
        for name, data in members.items():
            try:
                arguments[name] = self._converter(name).decode(bytes(data))
            except (Mismatch, ValueError, RecursionError) as error:
                raise Mismatch(f"argument {name!r} of {self._name} does not fit: {error}") from None
        return arguments

    def decode_result(self, data: msgspec.Raw) -> Any:
        """Convert a result to the handler's return annotation. Raises Mismatch."""
        try:
            return self._result_converter.decode(bytes(data))
        except (Mismatch, ValueError, RecursionError) as error:
            raise Mismatch(f"it does not fit what {self._name} returns: {error}") from None

    def _check_shape(self, positional: int, /, *keywords: str) -> None:
        try:
            self._signature.bind(*range(positional), **dict.fromkeys(keywords))
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None

    def _checked(self, name: str, value: object, allow_json: bool) -> object:
        """Check one argument, and return what to put in the payload for it."""
        if not (allow_json and is_plain(value)):
            converter = self._converter(name)
            is_safe = type(value) in converter.safe_types
            return value if is_safe else msgspec.Raw(converter.encode(value))
        data = payloads.encode(value)
        try:
            converter = self._converter(name)
        except Mismatch:
            return value  # A schedule is declared while its module is still being imported.
        converter.decode(data)
        return value

    def _converter(self, name: str) -> Converter:
        if name not in self.parameters:
            name = self._rest
        if (converter := self._converters.get(name)) is None:
            parameter = self.parameters.get(name)
            converter = self._converters[name] = (
                self._converter_for(parameter.annotation, is_optional=parameter.default is None)
                if parameter
                else _UNTYPED
            )
        return converter

    @functools.cached_property
    def _result_converter(self) -> Converter:
        return self._converter_for(self._signature.return_annotation)

    def _converter_for(self, annotation: Any, *, is_optional: bool = False) -> Converter:
        if annotation is inspect.Parameter.empty:
            return _UNTYPED
        try:
            resolved = self._resolve(annotation)
            return Converter(resolved | None if is_optional else resolved)
        except NameError as error:
            raise Mismatch(
                f"its annotation {annotation!r} cannot be resolved: {error}. Define or import that"
                " name at the top level of the module, and not under TYPE_CHECKING"
            ) from None
        except (TypeError, AttributeError, SyntaxError) as error:
            raise Mismatch(f"its annotation {annotation!r} cannot be used: {error}") from None

    def _resolve(self, annotation: Any) -> Any:
        # Resolve each annotation alone, so that an undefined name affects only its argument.
        holder = SimpleNamespace(__annotations__={"value": annotation})
        hints = typing.get_type_hints(holder, _globals_of(self._function), include_extras=True)
        return hints["value"]

    def _advice(self, name: str, value: object) -> str:
        parameter = self.parameters.get(name) or self.parameters.get(self._rest)
        if parameter is None or parameter.annotation is parameter.empty:
            kind = type(value).__name__
            if isinstance(value, list | dict):
                kind += "[...]"
            return f"annotate the parameter, as in `{name}: {kind}`, or pass the value that arrives"
        return f"pass a value that fits `{parameter}`, or annotate it with this value's exact type"


def _globals_of(function: Any) -> dict[str, Any]:
    """The namespace in which the function's annotations were written."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    return getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
