"""Stores every group's log writes, with one fsync for all that came during the last."""

from collections.abc import Callable

from raftsched.concurrency import Signal, Tasks
from raftsched.storage.interface import Changes, StorageError, Store


class LogWriter:
    def __init__(self, store: Store, on_failure: Callable[[Exception], None]) -> None:
        self.store = store
        self._on_failure = on_failure
        self._unsynced: list[Callable[[], None]] = []
        self._written = Signal()
        # A failed sync is never retried: the kernel may have dropped the pages it could not write.
        self._tasks = Tasks(on_failure)
        self._tasks.spawn(self._sync())

    def write(self, changes: Changes, on_durable: Callable[[], None]) -> None:
        try:
            self.store.write(changes)
        except StorageError as error:
            self._on_failure(error)
            raise
        self._unsynced.append(on_durable)
        self._written.notify()

    def close(self) -> None:
        self._tasks.cancel()
        self.store.close()

    async def _sync(self) -> None:
        while True:
            if not self._unsynced:
                await self._written.wait()
            covered, self._unsynced = self._unsynced, []
            await self.store.sync()
            for on_durable in covered:
                on_durable()
