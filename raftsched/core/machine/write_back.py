"""Holds a replica's latest changes in memory, and writes them to its store in large batches.

A task is usually leased and finished within one batch. It is then read, decoded, encoded and
written once instead of twice, which halves the cost of applying it. A crash loses nothing: each
batch includes the applied index, and the log is trimmed only after a `sync`.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from raftsched.core.tasks.records import State, TaskRecord, decode_record, encode_record
from raftsched.limits import MIB
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store

SCAN_FROM_KEYS = 50
MAX_HELD_KEYS = 6000
MAX_HELD_BYTES = 2 * MIB  # of payloads and results

Records = Mapping[bytes, TaskRecord | None]  # None is a task that is not there

_RUNNING = State.RUNNING


class WriteBack:
    """A write-back cache over a `Store`, which keeps task records as decoded objects."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records: dict[bytes, TaskRecord | None] = {}
        self._others: dict[bytes, bytes | None] = {}
        self._held_bytes = 0
        # Running tasks from the last batch stay cached, since their results will soon arrive.
        self._running: dict[bytes, TaskRecord] = {}

    def records(self, task_keys: Iterable[bytes]) -> Records:
        """Read task records. They may be the cached objects, so `write` any that you change."""
        held, running, found, wanted = self._records, self._running, {}, []
        for key in task_keys:
            if key in held:
                found[key] = held[key]
            elif key in running:
                found[key] = running[key]
            else:
                wanted.append(key)
        if wanted:
            for key, stored in zip(wanted, self._read(wanted), strict=True):
                found[key] = None if stored is None else decode_record(stored)
        return found

    def get(self, key: bytes) -> bytes | None:
        if key in self._others:
            return self._others[key]
        if key in self._records:
            record = self._records[key]
            return None if record is None else encode_record(record)
        return self._store.get(key)

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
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
        held = {key: value for key, value in self._others.items() if start <= key < end}
        stored = self._store.scan_back(start, end) if reverse else self._store.scan(start, end)
        if not held:
            return stored
        newer = [(key, value) for key, value in held.items() if value is not None]
        older = (item for item in stored if item[0] not in held)
        return heapq.merge(older, sorted(newer, reverse=reverse), reverse=reverse)

    def freeze(self) -> Iterator[tuple[bytes, bytes]]:
        self.drain()
        return self._store.freeze()

    def write(self, changes: Changes, records: Records | None = None) -> None:
        self._others.update(changes)
        if records:
            self._records.update(records)
            self._held_bytes += sum(len(r.payload) + len(r.result) for r in records.values() if r)
        held_keys = len(self._records) + len(self._others)
        if held_keys > MAX_HELD_KEYS or self._held_bytes > MAX_HELD_BYTES:
            self.drain()

    def expect_bytes(self, size: int) -> None:
        """Count a large value of the next write towards the cache's size limit."""
        self._held_bytes += size

    def drain(self) -> None:
        """Write everything that is cached to the store."""
        if self._others or self._records:
            changes, running = self._others, {}
            for key, record in self._records.items():
                if record is None:
                    changes[key] = None
                else:
                    changes[key] = encode_record(record)
                    if record.state is _RUNNING:
                        running[key] = record
            self._store.write(changes)
            self._records, self._others, self._held_bytes = {}, {}, 0
            self._running = running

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
        return self._store.get_many(task_keys)
