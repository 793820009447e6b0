"""Stores every group's log writes, with one fsync for all that came during the last."""

import asyncio
from collections.abc import Callable
from functools import partial

from raftsched.concurrency import Signal, Tasks, resolve
from raftsched.node.monitoring.meters import Meters
from raftsched.storage.interface import Changes, StorageError, Store


class LogWriter:
    def __init__(
        self, store: Store, on_failure: Callable[[Exception], None], meters: Meters
    ) -> None:
        self._meters = meters
        self.store = store
        self._on_failure = on_failure
        self._unsynced: list[Callable[[], None]] = []
        self._written = Signal()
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
        """Nobody else may sync the store: a failure is reported once, and must be heard here."""
        durable: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.write(changes, partial(resolve, durable, None))
        await asyncio.wait([durable, self._syncing], return_when=asyncio.FIRST_COMPLETED)
        if not durable.done():
            raise StorageError("the Raft log has failed")

    def close(self) -> None:
        self._tasks.cancel()
        self.store.close()

    async def _sync(self) -> None:
        while True:
            if not self._unsynced:
                await self._written.wait()
            covered, self._unsynced = self._unsynced, []
            began_us = self._meters.clock.monotonic_us()
            await self.store.sync()
            self._meters.fsync.observe(self._meters.clock.monotonic_us() - began_us)
            for on_durable in covered:
                on_durable()
