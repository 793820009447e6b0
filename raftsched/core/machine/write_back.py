"""Holds a replica's latest changes in memory, and writes them to its store in large batches.

A task is usually leased and finished within one batch. It is then read, decoded, encoded and
written once instead of twice, which halves the cost of applying it. Counters, which nearly every
entry changes, are likewise encoded once for each batch. A crash loses nothing: each batch includes
the applied index, and the log is trimmed only after a `sync`.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from msgspec import msgpack

from raftsched.core.tasks.records import PENDING, State, TaskRecord, decode_record, encode_record
from raftsched.limits import MIB
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store

SCAN_FROM_KEYS = 50
MAX_HELD_KEYS = 6000
MAX_EXPECTED_KEYS = 2 * MAX_HELD_KEYS
MAX_HELD_BYTES = 2 * MIB  # of payloads and results
BACKLOG_SHARE = 0.25

Records = Mapping[bytes, TaskRecord | None]  # None is a task that is not there

# Each value is bytes, None to delete the row, or an object that is stored as MessagePack. The cache
# keeps such an object, so nothing may change it afterwards.
Rows = dict[bytes, Any]

_Row = TypeVar("_Row")
_RUNNING = State.RUNNING
_UNKNOWN: Any = object()
_encode = msgpack.Encoder().encode


def _encoded(row: object) -> bytes | None:
    return row if row is None or isinstance(row, bytes) else _encode(row)


class WriteBack:
    """A write-back cache over a `Store`, which keeps records and counters as decoded objects."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records: dict[bytes, TaskRecord | None] = {}
        self._others: Rows = {}
        self._scanned: list[bytes] = []  # the keys that `_others` had at the last scan, in order
        self._decoded: Rows = {}  # what `decoded` has read from the store since the last batch
        self._held_bytes = 0
        # Running tasks from the last batch stay cached, since their results will soon arrive.
        # So do the running and the missing tasks that `look_ahead` found, to be read only once.
        self._expected: dict[bytes, TaskRecord | None] = {}
        self.on_drain: Callable[[Changes], None] | None = None  # A split follows all writes.

    def records(self, task_keys: Iterable[bytes]) -> Records:
        """Read task records. They may be the cached objects, so `write` any that you change."""
        held, expected, found, wanted = self._records, self._expected, {}, []
        for key in task_keys:
            if key in held:
                found[key] = held[key]
            elif key in expected:
                found[key] = expected[key]
            else:
                wanted.append(key)
        if wanted:
            for key, stored in zip(wanted, self._read(wanted), strict=True):
                found[key] = None if stored is None else decode_record(stored)
        return found

    def look_ahead(self, task_keys: list[bytes]) -> Records:
        """Like `records`, for a leader that is about to propose a command. Change none of them."""
        found = self.records(task_keys)
        if len(expected := self._expected) < MAX_EXPECTED_KEYS:
            for key, record in found.items():
                # Linked tasks are left out, because their inputs may be large.
                if record is None or (record.state is _RUNNING and record.links is None):
                    expected[key] = record
        return found

    def decoded(self, key: bytes, decode: Callable[[bytes], _Row]) -> _Row | None:
        """Read a small row that many entries need. The result is shared, so do not change it."""
        row: _Row | bytes | None = self._others.get(key, _UNKNOWN)
        if row is _UNKNOWN and (row := self._decoded.get(key, _UNKNOWN)) is _UNKNOWN:
            stored = self._store.get(key)
            row = self._decoded[key] = None if stored is None else decode(stored)
        return decode(row) if isinstance(row, bytes) else row

    def get(self, key: bytes) -> bytes | None:
        if key in self._others:
            return _encoded(self._others[key])
        if key in self._records:
            record = self._records[key]
            return None if record is None else encode_record(record)
        return self._store.get(key)

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        if len(keys) == 1:
            return [self.get(keys[0])]
        held = [key in self._others or key in self._records for key in keys]
        if not any(held):
            return self._store.get_many(keys)
        stored = iter(self._store.get_many([k for k, h in zip(keys, held, strict=True) if not h]))
        return [self.get(k) if h else next(stored) for k, h in zip(keys, held, strict=True)]

    def scan(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._scan(start, end, reverse=False)

    def scan_back(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._scan(start, end, reverse=True)

    def _scan(self, start: bytes, end: bytes, *, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        if start < keys.end_of(keys.TASKS) and end > keys.TASKS:
            self.drain()
        held = {key: self._others[key] for key in self._held_between(start, end)}
        stored = self._store.scan_back(start, end) if reverse else self._store.scan(start, end)
        if not held:
            return stored
        rows = reversed(held.items()) if reverse else held.items()
        newer = ((key, value) for key, row in rows if (value := _encoded(row)) is not None)
        older = (item for item in stored if item[0] not in held)
        return heapq.merge(older, newer, reverse=reverse)

    def _held_between(self, start: bytes, end: bytes) -> list[bytes]:
        """A leader scans a lane for each lease, which must not cost a pass over all held keys."""
        ordered = self._scanned
        # Keys are only added until the next batch, and a dict keeps the newest last.
        for key in islice(reversed(self._others), len(self._others) - len(ordered)):
            insort(ordered, key)
        return ordered[bisect_left(ordered, start) : bisect_left(ordered, end)]

    def freeze(self) -> Iterator[tuple[bytes, bytes]]:
        self.drain()
        return self._store.freeze()

    def write(self, changes: Mapping[bytes, object], records: Records | None = None) -> None:
        self._others.update(changes)
        if records:
            self._records.update(records)
            size = 0
            for record in records.values():
                if record is not None:
                    size += len(record.payload) + len(record.result)
            self._held_bytes += size
        held_keys = len(self._records) + len(self._others)
        if held_keys > MAX_HELD_KEYS or self._held_bytes > MAX_HELD_BYTES:
            self.drain()

    def expect_bytes(self, size: int) -> None:
        """Count a large value of the next write towards the cache's size limit."""
        self._held_bytes += size

    def holds_backlog(self, now_us: int, most_records: int) -> bool:
        """Whether it has at most this many records, and a good part of them wait for a worker."""
        if not 0 < len(self._records) <= most_records:
            return False
        waiting = sum(
            record is not None and record.state in PENDING and record.due_us <= now_us
            for record in self._records.values()
        )
        return waiting >= BACKLOG_SHARE * len(self._records)

    def drain(self) -> None:
        """Write everything that is cached to the store."""
        if self._others or self._records:
            changes = self._others
            for key, row in changes.items():
                if row is not None and not isinstance(row, bytes):
                    changes[key] = _encode(row)
            running: dict[bytes, TaskRecord | None] = {}
            for key, record in self._records.items():
                if record is None:
                    changes[key] = None
                else:
                    changes[key] = encode_record(record)
                    if record.state is _RUNNING:
                        running[key] = record
            self._store.write(changes)
            if self.on_drain is not None:
                self.on_drain(changes)
            self._records, self._others, self._held_bytes = {}, {}, 0
            self._expected, self._scanned, self._decoded = running, [], {}

    async def sync(self) -> None:
        self.drain()
        await self._store.sync()

    def close(self) -> None:
        """Close without writing the cache, which an entry that failed may have half changed."""
        self._store.close()

    def _read(self, task_keys: list[bytes]) -> list[bytes | None]:
        """Read many records. A batch's ids are usually adjacent, and then a scan is 3x cheaper."""
        if len(task_keys) >= SCAN_FROM_KEYS and task_keys == sorted(task_keys):
            between = self._store.scan(task_keys[0], task_keys[-1] + b"\0")
            found = dict(islice(between, len(task_keys) + 1))
            if len(found) <= len(task_keys):
                return [found.get(key) for key in task_keys]
        if len(task_keys) == 1:
            return [self._store.get(task_keys[0])]
        return self._store.get_many(task_keys)
