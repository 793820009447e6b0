"""How the catalog stores its records, and the base classes of its commands and queries."""

import heapq
from collections import ChainMap
from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Raw, Struct, msgpack

from raftsched.core.machine.requests import Answer, Request
from raftsched.storage import keys
from raftsched.storage.interface import Store

Record = TypeVar("Record")

RecordName = tuple[str, ...]  # No part holds a zero byte.
# An epoch, which begins at a founding or a restore, and the number of changes so far.
Version = tuple[int, int]
NO_VERSION = 0, 0


class _Stored(Struct, array_like=True, gc=False):
    number: int  # of the version that last changed it
    body: Raw


_decode_stored = msgpack.Decoder(_Stored).decode


class RecordKind(Generic[Record]):
    """One type of record, like a table. Every node keeps the records of a cached kind in memory."""

    def __init__(self, name: str, record_type: type[Record], *, cached: bool = True) -> None:
        self.name = name
        self.record_type = record_type
        self._space = keys.CACHED_RECORDS if cached else keys.OTHER_RECORDS
        self._decode_body = msgpack.Decoder(record_type).decode

    def key(self, name: RecordName = ()) -> bytes:
        """A record's storage key. The key of a partial name is a prefix of the keys under it."""
        return keys.catalog_record(self._space, self.name, *name)

    def decode(self, stored: bytes) -> Record:
        return self._decode_body(_decode_stored(stored).body)


def version_in(stored: bytes | None) -> int:
    """A record's version grows whenever it changes. It is zero if there is no record."""
    return 0 if stored is None else _decode_stored(stored).number


def kind_and_name(key: bytes) -> tuple[str, RecordName]:
    kind, *name = keys.parts_of_catalog_record(key)
    return kind, tuple(name)


class Reader:
    """Read access to the catalog's records at one moment."""

    def __init__(self, store: Store, now_us: int) -> None:
        self.now_us = now_us
        self._store = store
        self._pending: ChainMap[bytes, bytes | None] = ChainMap()

    @property
    def version(self) -> Version:
        return self._number(keys.CATALOG_EPOCH), self._number(keys.CATALOG_CHANGES)

    def get(self, kind: RecordKind[Record], name: RecordName) -> Record | None:
        stored = self.get_key(kind.key(name))
        return None if stored is None else kind.decode(stored)

    def version_of(self, kind: RecordKind[Record], name: RecordName) -> int:
        return version_in(self.get_key(kind.key(name)))

    def count(self, kind: RecordKind[Record], *first_part: str) -> int:
        """The number of records of a kind, or of those whose names begin with `first_part`."""
        return self._number(keys.catalog_record(keys.RECORD_COUNTS, kind.name, *first_part))

    def scan(
        self, kind: RecordKind[Record], under: RecordName = (), after: RecordName | None = None
    ) -> Iterator[tuple[RecordName, Record]]:
        prefix = kind.key(under)
        start = prefix if after is None else max(prefix, kind.key(after) + b"\0")
        for key, stored in self.scan_keys(start, max(start, keys.end_of(prefix))):
            yield kind_and_name(key)[1], kind.decode(stored)

    def get_key(self, key: bytes) -> bytes | None:
        return self._pending[key] if key in self._pending else self._store.get(key)

    def scan_keys(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The rows in a range as they are now, so that the caller may edit while it iterates."""
        pending = {key: value for key, value in self._pending.items() if start <= key < end}
        return heapq.merge(
            (item for item in self._store.scan(start, end) if item[0] not in pending),
            sorted((key, value) for key, value in pending.items() if value is not None),
        )

    def _number(self, key: bytes) -> int:
        stored = self.get_key(key)
        return 0 if stored is None else msgpack.decode(stored, type=int)


class Edit(Reader):
    """One command's changes, on top of those of the commands before it in the log entry."""

    def __init__(
        self, store: Store, now_us: int, earlier: dict[bytes, bytes | None], actor: str = ""
    ) -> None:
        super().__init__(store, now_us)
        self.actor = actor
        self.changes: dict[bytes, bytes | None] = {}
        self._pending = ChainMap(self.changes, earlier)
        self.next_number = self.version[1] + 1

    def put(self, kind: RecordKind[Record], name: RecordName, record: Record) -> None:
        if (old := self.get(kind, name)) is None:
            self._add_to_counts(kind, name, 1)
        elif old == record:
            return
        stored = _Stored(self.next_number, Raw(msgpack.encode(record)))
        self.put_key(kind.key(name), msgpack.encode(stored))

    def delete(self, kind: RecordKind[Record], name: RecordName) -> None:
        if self.get_key(key := kind.key(name)) is not None:
            self._add_to_counts(kind, name, -1)
            self.put_key(key, None)

    def put_key(self, key: bytes, value: bytes | None) -> None:
        self.changes[key] = value

    def undo(self) -> None:
        self.changes.clear()

    def _add_to_counts(self, kind: RecordKind[Record], name: RecordName, growth: int) -> None:
        for first_part in ((), name[:1]) if len(name) > 1 else ((),):
            key = keys.catalog_record(keys.RECORD_COUNTS, kind.name, *first_part)
            count = self._number(key) + growth
            self.put_key(key, msgpack.encode(count) if count else None)


class CatalogCommand(Request[Answer]):
    """A write to the catalog.

    Its tag and the order of its fields are part of the storage format.
    """

    def apply(self, edit: Edit) -> Answer:
        """Make the change, deterministically. Raise a RaftschedError to refuse and undo it."""
        raise NotImplementedError


class CatalogQuery(Request[Answer]):
    """A read of the catalog. It never reaches the log."""

    def answer(self, reader: Reader) -> Answer:
        """Does a bounded amount of work."""
        raise NotImplementedError
