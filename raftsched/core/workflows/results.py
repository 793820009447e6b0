"""Combines tasks' results into one JSON value: a parent's result, or a dependent's inputs.

A result may be any bytes. One that is not JSON is included as a base64 string.
"""

import base64
import re
from itertools import accumulate

from msgspec import Raw, json

from raftsched.limits import MAX_RESULT_BYTES

MAX_NESTING = 100

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NESTING = dict(zip(b"[]{}", (1, -1, 1, -1), strict=True))
_check_syntax = json.Decoder(Raw).decode


class JsonBuilder:
    """Builds the members of a JSON list or object, and can be saved between log entries."""

    def __init__(self, so_far: bytes) -> None:
        self._text = bytearray(so_far)

    def __bytes__(self) -> bytes:
        return bytes(self._text)

    def add(self, result: bytes | None, name: str | None = None) -> bool:
        """Append a result. Returns False if the total is too large, or the result was (None)."""
        if result is None:
            return False
        self._text += b"," if self._text else b""
        self._text += b"" if name is None else json.encode(name) + b":"
        self._text += _as_json(result)
        return len(self._text) + len(b"[]") <= MAX_RESULT_BYTES

    def within(self, brackets: bytes) -> bytes:
        return brackets[:1] + self._text + brackets[1:]


def with_types(inputs: bytes, types: bytes) -> bytes:
    """Join inputs and the types of the tasks that made them, with a zero byte, which JSON never
    has.

    Format 1 has no types, and so no such byte.
    """
    return inputs + b"\0" + types if types else inputs


def split_types(stored: bytes) -> tuple[bytes, bytes]:
    inputs, _, types = stored.partition(b"\0")
    return inputs, types


def _as_json(result: bytes) -> bytes:
    if not result:
        return b"null"
    try:
        # Where a parser runs out of stack differs between replicas, so none may get that far.
        if _nests_shallowly(result):
            _check_syntax(result.decode())
            return result
    except ValueError:
        pass
    return b'"%b"' % base64.b64encode(result)


def _nests_shallowly(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return True
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    return max(accumulate(map(_NESTING.__getitem__, brackets)), default=0) <= MAX_NESTING
