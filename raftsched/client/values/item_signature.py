"""Converts a batch handler's items and results, by what its annotations' lists hold.

An item's payload is the item itself, where a plain task's is an object of arguments.
"""

import functools
import operator
import typing
from collections import abc
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union

import msgspec

from raftsched.client.values.conversion import decode_members
from raftsched.client.values.signature import Mismatch, Signature

_LISTS = list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable
# The key under which `bind` returns the item. No field of an item has this name.
_ITEM = "\0item"


class ItemSignature(Signature):
    """The signature of `def f(items: list[T]) -> list[R]`, as one task sees it: from T to R."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name, function)
        parameters = iter(self.parameters.values())
        first, others = next(parameters, None), list(parameters)
        if (
            first is None
            or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
            or any(each.default is each.empty for each in others)
        ):
            raise TypeError(f"{name}: a batch handler takes one argument, the list of items")
        self._parameter = first.name
        for annotation in first.annotation, self._signature.return_annotation:
            try:
                if annotation is not first.empty:
                    self._resolve(annotation)
            except NameError:
                pass  # The name may be defined further down the module.
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """One item, given whole or, as a schedule's payload is, by its fields."""
        if not args:
            return dict(kwargs)
        if len(args) > 1 or kwargs:
            raise TypeError(f"{self._name}: a batch handler's task takes one item")
        return {_ITEM: args[0]}

    def encode(self, arguments: Mapping[str, Any], *, allow_json: bool = False) -> bytes:
        item = arguments[_ITEM] if _ITEM in arguments else dict(arguments)
        members = decode_members(super().encode({self._parameter: item}, allow_json=allow_json))
        return bytes(members[self._parameter])

    def decode_item(self, payload: bytes) -> Any:
        """Convert a payload to an item. Raises Mismatch, or DecodeError if it is not JSON."""
        try:
            return self._converter(self._parameter).decode(payload)
        except (Mismatch, msgspec.DecodeError, ValueError, RecursionError) as error:
            if type(error) is msgspec.DecodeError:
                raise
            raise Mismatch(f"the item does not fit {self._name}: {error}") from None

    def _resolve(self, annotation: Any) -> Any:
        return _element_of(super()._resolve(annotation))

    def _advice(self, name: str, value: object) -> str:
        return f"submit one item at a time, of the type that the list `{name}` is annotated to hold"


def _element_of(annotation: Any) -> Any:
    """What a list holds, less the exceptions that stand for failed items."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (Any, NoneType):
        return annotation
    if kind is Annotated:
        return _element_of(arguments[0])
    if kind in (Union, UnionType):
        return functools.reduce(operator.or_, map(_element_of, arguments))
    if kind not in _LISTS:
        raise TypeError(f"a batch handler takes a list, and returns one or None; got {annotation}")
    element = arguments[0] if arguments else Any
    is_union = typing.get_origin(element) in (Union, UnionType)
    values = [
        each
        for each in (typing.get_args(element) if is_union else [element])
        if not (isinstance(each, type) and issubclass(each, BaseException))
    ]
    return functools.reduce(operator.or_, values) if values else NoneType
