"""An in-memory disk for tests and simulations. A simulated power loss drops unsynced writes."""

import asyncio
import bisect
import zlib
from collections.abc import Callable, Iterator

from msgspec import msgpack

from raftsched.storage.interface import (
    Changes,
    Checkpoint,
    Chunk,
    IncomingCheckpoint,
    StorageError,
    Store,
)

LOG = -1  # The key of the Raft log in `MemoryDisk.stores`; the others are groups.
_ITEMS_A_CHUNK = 16
_DISK_BYTES = 2**40


def _change(items: dict[bytes, bytes], changes: Changes) -> None:
    for key, value in changes.items():
        if value is None:
            items.pop(key, None)
        else:
            items[key] = value


class MemoryStore:
    def __init__(self, items: dict[bytes, bytes], sync_delay_s: Callable[[], float]) -> None:
        self._sync_delay_s = sync_delay_s
        self.durable = items
        self.fails_next_sync = self.has_failed = self.is_closed = False
        # Simulated damage, which only a check of the whole store finds.
        self.damage: str | None = None
        self._unsynced: list[Changes] = []
        self._writes = 0
        self._syncing: asyncio.Task[None] | None = None
        self.lose_unsynced()

    def get(self, key: bytes) -> bytes | None:
        return self.items.get(key)

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        return [self.items.get(key) for key in keys]

    def scan(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        for position in range(*(bisect.bisect_left(self._order, key) for key in (start, end))):
            yield self._order[position], self.items[self._order[position]]

    def scan_back(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        positions = range(*(bisect.bisect_left(self._order, key) for key in (start, end)))
        for position in reversed(positions):
            yield self._order[position], self.items[self._order[position]]

    def freeze(self) -> Iterator[tuple[bytes, bytes]]:
        return iter(sorted(self.items.items()))

    def write(self, changes: Changes) -> None:
        for key, value in changes.items():
            if value is None and key in self.items:
                del self._order[bisect.bisect_left(self._order, key)]
            elif value is not None and key not in self.items:
                bisect.insort(self._order, key)
        _change(self.items, changes)
        self._unsynced.append(dict(changes))
        self._writes += 1

    async def sync(self) -> None:
        if self.is_closed:
            raise StorageError("the store is closed")
        covered = self._writes
        await asyncio.sleep(self._sync_delay_s())
        if self.fails_next_sync:
            self.fails_next_sync, self.has_failed = False, True
            raise StorageError("fsync failed")
        self._persist(len(self._unsynced) - (self._writes - covered))

    def begin_sync(self, on_done: Callable[[Exception | None], None]) -> None:
        async def sync() -> None:
            try:
                await self.sync()
            except StorageError as error:
                on_done(error)
            else:
                on_done(None)

        self._syncing = asyncio.create_task(sync())

    def close(self) -> None:
        self.is_closed = True
        if self._syncing is not None:
            self._syncing.cancel()

    def lose_unsynced(self, surviving_share: float = 0) -> int:
        """Drops unsynced writes, except for the oldest share, and returns how many were lost."""
        self._persist(int(len(self._unsynced) * surviving_share))
        lost, self._unsynced, self.has_failed = len(self._unsynced), [], False
        self.items = dict(self.durable)
        self._order = sorted(self.items)
        return lost

    def _persist(self, count: int) -> None:
        # After a failed sync nothing more is persisted. The kernel likewise drops the pages that it
        # could not write, and then reports success.
        for _ in range(0 if self.has_failed else count):
            _change(self.durable, self._unsynced.pop(0))


class MemoryDisk:
    def __init__(self, sync_delay_s: Callable[[], float] = lambda: 0) -> None:
        self._usual_sync_s = sync_delay_s
        self.extra_sync_s = 0.0
        self._identity: bytes | None = None
        self.settings: bytes | None = None
        self._audit: bytes | None = None
        self.stores: dict[int, MemoryStore] = {}
        self.checkpoints_installed = 0
        self.free_bytes = _DISK_BYTES

    def sync_delay_s(self) -> float:
        return self._usual_sync_s() + self.extra_sync_s

    def lose_process(self) -> None:
        """Simulates a kill: the log's writes are with the kernel, but a state's are lost."""
        for group, store in self.stores.items():
            if group != LOG:
                store.lose_unsynced()

    def lose_power(self, surviving_share: Callable[[], float] = lambda: 0) -> int:
        return sum(store.lose_unsynced(surviving_share()) for store in self.stores.values())

    def copy(self) -> "MemoryDisk":
        """What a snapshot of the disk would hold."""
        copy = MemoryDisk(self._usual_sync_s)
        copy._identity, copy.settings = self._identity, self.settings
        for key, store in self.stores.items():
            copy.put_state(key, dict(store.durable))
            copy.stores[key].damage = store.damage
        return copy

    def wipe(self) -> None:
        self._audit = None
        self._identity, self.settings, self.stores = None, None, {}

    def read_identity(self) -> bytes | None:
        return self._identity

    def write_identity(self, content: bytes) -> None:
        self._identity = content

    def read_settings(self) -> bytes | None:
        return self.settings

    async def write_settings(self, content: bytes) -> None:
        await asyncio.sleep(self.sync_delay_s())
        self.settings = content

    def read_audit(self) -> bytes | None:
        return self._audit

    async def write_audit(self, content: bytes) -> None:
        await asyncio.sleep(self.sync_delay_s())
        self._audit = content

    def open_log(self, *, create: bool) -> MemoryStore:
        return self.open_state(LOG, create=create)

    def open_state(self, group: int, *, create: bool) -> MemoryStore:
        if create:
            return self.put_state(group, {})
        if group not in self.stores:
            raise StorageError(f"store {group} is missing")
        # RocksDB makes whatever it recovers durable.
        self.stores[group].lose_unsynced(surviving_share=1)
        self.stores[group].is_closed = False
        return self.stores[group]

    def put_state(self, group: int, items: dict[bytes, bytes]) -> MemoryStore:
        self.stores[group] = MemoryStore(items, self.sync_delay_s)
        return self.stores[group]

    def space(self) -> tuple[int, int]:
        return self.free_bytes, _DISK_BYTES

    def reclaim_space(self, *, eagerly: bool) -> None:
        pass

    async def find_damage(self, group: int) -> str | None:
        return self.stores[group].damage

    def remove_state(self, group: int) -> None:
        self.stores.pop(group, None)

    def checkpoint(self, group: int) -> Checkpoint:
        return _Outgoing(list(self.stores[group].items.items()), self.stores[group].damage)

    def receive_checkpoint(self, group: int) -> IncomingCheckpoint:
        return _Incoming(self, group)


class _Outgoing:
    def __init__(self, items: list[tuple[bytes, bytes]], damage: str | None) -> None:
        self._items = items
        self._damage = damage
        self.total_bytes = len(msgpack.encode(items))

    async def next_chunk(self) -> Chunk | None:
        if not self._items:
            return None
        data = msgpack.encode((self._items[-_ITEMS_A_CHUNK:], self._damage))
        del self._items[-_ITEMS_A_CHUNK:]
        return Chunk("items", data, zlib.crc32(data))

    async def find_damage(self) -> str | None:
        return self._damage

    def discard(self) -> None:
        self._items = []


class _Incoming:
    def __init__(self, disk: MemoryDisk, group: int) -> None:
        self._disk = disk
        self._group = group
        self._items: dict[bytes, bytes] = {}
        self._damage: str | None = None

    async def add(self, chunk: Chunk) -> None:
        if zlib.crc32(chunk.data) != chunk.checksum:
            raise StorageError("a chunk of the checkpoint is damaged")
        items, self._damage = msgpack.decode(chunk.data)
        self._items.update(items)
        await asyncio.sleep(self._disk.sync_delay_s())

    def open_empty(self) -> Store:
        return MemoryStore(self._items, self._disk.sync_delay_s)

    async def verify(self, key: bytes) -> bytes | None:
        if self._damage:
            raise StorageError(f"the checkpoint is damaged: {self._damage}")
        return self._items.get(key)

    def install(self) -> Store:
        self._disk.checkpoints_installed += 1
        return self._disk.put_state(self._group, self._items)

    def discard(self) -> None:
        self._items = {}
