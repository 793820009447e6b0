"""Writes the Raft logs of all groups. Writes that arrive during one fsync share the next."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from raftsched.concurrency import Tasks, Wakeup, resolve
from raftsched.node.monitoring.meters import Meters
from raftsched.storage.interface import Changes, StorageError, Store

LAZY_S = 0.5

_UNUSED_KEY = b"probe"


class LogWriter:
    def __init__(
        self, store: Store, on_failure: Callable[[Exception], None], meters: Meters
    ) -> None:
        self._meters = meters
        self.store = store
        self._on_failure = on_failure
        self._unsynced: list[Callable[[], None]] = []
        self._written = Wakeup()
        self._has_lazy_writes = False
        self._sync_began_us: int | None = None
        self._longest_sync_us = 0
        # A failed sync is never retried: the kernel may have dropped the pages it could not write.
        self._tasks = Tasks(on_failure)
        self._syncing = self._tasks.spawn(self._sync())

    def write(self, changes: Changes, on_durable: Callable[[], None]) -> None:
        try:
            self.store.write(changes)
        except StorageError as error:
            self._on_failure(error)
            raise
        self._unsynced.append(on_durable)
        self._written.notify()

    async def write_durably(self, changes: Changes) -> None:
        """Writes and waits for the sync.

        Nothing else may sync the store, because a failure is reported only once and must be seen
        here.
        """
        durable: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.write(changes, partial(resolve, durable, None))
        await asyncio.wait([durable, self._syncing], return_when=asyncio.FIRST_COMPLETED)
        if not durable.done():
            raise StorageError("the Raft log has failed")

    def write_lazily(self, changes: Changes) -> None:
        """Writes what a power failure may lose. It shares the next sync, if one comes soon."""
        try:
            self.store.write(changes)
        except StorageError as error:
            self._on_failure(error)
            return
        if not self._has_lazy_writes:
            self._has_lazy_writes = True
            self._written.notify()

    def probe(self) -> None:
        """Forces a sync in order to time it. It writes a key, or the sync would skip the disk."""
        if self._sync_began_us is None:
            with suppress(StorageError):  # It has been reported.
                self.write({_UNUSED_KEY: None}, on_durable=lambda: None)

    def take_longest_sync_us(self) -> int:
        """The longest sync since the last call. One under way counts, since it may never end."""
        longest_us, self._longest_sync_us = self._longest_sync_us, 0
        if self._sync_began_us is None:
            return longest_us
        return max(longest_us, self._meters.clock.monotonic_us() - self._sync_began_us)

    def close(self) -> None:
        self._tasks.cancel()
        self.store.close()

    async def _await_work(self) -> None:
        if not (self._unsynced or self._has_lazy_writes):
            await self._written.wait()
        if not self._unsynced:
            await self._written.wait(LAZY_S)

    async def _sync(self) -> None:
        while True:
            await self._await_work()
            covered, self._unsynced, self._has_lazy_writes = self._unsynced, [], False
            self._sync_began_us = began_us = self._meters.clock.monotonic_us()
            await self.store.sync()
            took_us = self._meters.clock.monotonic_us() - began_us
            self._meters.fsync.observe(took_us)
            self._sync_began_us, self._longest_sync_us = None, max(self._longest_sync_us, took_us)
            for on_durable in covered:
                on_durable()
