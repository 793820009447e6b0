"""Makes and validates task ids and names, and maps an id to its slot.

The root of an id is the part before its first `~`. Tasks with the same root share a slot, and so a
partition. Clients write `root~~rest` to share a root; the server names children `parent~child`.
"""

import os
import re
import reprlib
import time
import zlib
from collections.abc import Iterable

from raftsched import limits
from raftsched.errors import InvalidArgument

SHARED_ROOT = "~~"
CHILD = "~"

_PART = r"[^~\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+"
_KEY = re.compile(_PART)
_NEW_ID = re.compile(rf"{_PART}(?:~~{_PART})*")
_ANY_ID = re.compile(rf"{_PART}(?:~~?{_PART})*")
_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.:/-]{{0,{limits.MAX_NAME_BYTES - 1}}}")


def new_id() -> str:
    """A unique id that sorts by the time at which it was made."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(8).hex()}"


def root_of(task_id: str) -> str:
    return task_id.partition(CHILD)[0]


def keyed_id(key: str, task_id: str) -> str:
    """Return `KEY~~ID`, the full id of a task with a key, unless the id has that prefix already."""
    if len(key) > limits.MAX_ID_BYTES or not _KEY.fullmatch(key):
        raise _malformed("key", key, "text without spaces, control characters or '~'")
    root = key + SHARED_ROOT
    return task_id if task_id.startswith(root) else root + task_id


def slot_of(tenant: str, task_id: str) -> int:
    return slots_of(tenant, [task_id])[0]


def slots_of(tenant: str, task_ids: Iterable[str]) -> list[int]:
    """Hash each id's tenant and root to a slot. Stored data depends on this: never change it."""
    crc32, slots = zlib.crc32, limits.SLOTS
    start = crc32(f"{tenant}\0".encode())
    return [crc32(task_id.partition(CHILD)[0].encode(), start) % slots for task_id in task_ids]


def check_new_id(task_id: str, field: str = "id") -> None:
    """Check an id that a client chose."""
    if not _fits(_NEW_ID, task_id):
        raise _malformed(
            field, task_id, "text without spaces or control characters, with '~' only as 'a~~b'"
        )


def check_id(task_id: str, field: str = "id") -> None:
    """Check an id that names a stored task, which may be a child that the server made."""
    if not _fits(_ANY_ID, task_id):
        raise _malformed(
            field, task_id, "text without spaces or control characters, with '~' only inside"
        )


def check_name(name: str, field: str) -> None:
    """Check the name of a tenant, queue, task type, label or session."""
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{field} must be 1 to {limits.MAX_NAME_BYTES} letters, digits or _ . : / - and begin"
            f" with a letter, digit or _; got {reprlib.repr(name)}"
        )


def _fits(grammar: re.Pattern[str], text: str) -> bool:
    return (
        len(text) <= limits.MAX_ID_BYTES
        and grammar.fullmatch(text) is not None
        and (text.isascii() or len(text.encode()) <= limits.MAX_ID_BYTES)
    )


def _malformed(field: str, value: str, rule: str) -> InvalidArgument:
    return InvalidArgument(
        f"{field} must be 1 to {limits.MAX_ID_BYTES} bytes of {rule}; got {reprlib.repr(value)}"
    )
