"""Large payloads, which are stored beside their tasks' records.

A payload is then written once, however often its task is leased, retried or finished, and only
what needs the payload reads it. A record that format 1 stored with its payload inside stays as it
is until the task next changes.
"""

import hashlib
from collections.abc import Mapping
from typing import Protocol

from msgspec import structs

from raftsched.core.tasks.records import TaskRecord
from raftsched.limits import KIB
from raftsched.storage import keys

# A smaller payload costs less to rewrite with its record than to keep in a row of its own.
# This decides what replicas store, so it may change only with the storage format.
APART_FROM_BYTES = 2 * KIB


class _Reader(Protocol):
    def get(self, key: bytes) -> bytes | None: ...


class _Writer(Protocol):
    def put(self, key: bytes, value: bytes | None) -> None: ...

    def put_large(self, key: bytes, value: bytes) -> None: ...


def set_apart(txn: _Writer, changed: Mapping[bytes, TaskRecord | None]) -> None:
    """Move the large payloads out of the records that an entry is about to store."""
    for key, record in changed.items():
        if record is not None and len(record.payload) >= APART_FROM_BYTES:
            txn.put_large(keys.payload(key, record.generation), record.payload)
            record.payload, record.apart_bytes = b"", len(record.payload)


def drop(txn: _Writer, key: bytes, record: TaskRecord) -> None:
    """Call this before a task is deleted, replaced or given another payload."""
    if record.apart_bytes:
        txn.put(keys.payload(key, record.generation), None)


def digest(payload: bytes) -> bytes:
    return hashlib.blake2b(payload, digest_size=16).digest()


def whole(source: _Reader, key: bytes, record: TaskRecord) -> TaskRecord:
    """The record with its payload inside, only to be read."""
    found = whole_unless_replaced(source, key, record)
    assert found is not None, "a task's payload is gone"
    return found


def whole_unless_replaced(source: _Reader, key: bytes, record: TaskRecord) -> TaskRecord | None:
    """Like `whole`, for a record that was read before the latest entries were applied."""
    if not record.apart_bytes:
        return record
    payload = source.get(keys.payload(key, record.generation))
    return None if payload is None else structs.replace(record, payload=payload, apart_bytes=0)
