"""Writes the Raft logs of all groups. Writes that arrive during one fsync share the next."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from raftsched.concurrency import resolve
from raftsched.node.monitoring.meters import Meters
from raftsched.storage.interface import Changes, SharedLog, StorageError

LAZY_S = 0.5

_UNUSED_KEY = b"probe"


class LogWriter:
    """It works by callbacks and has no task, which saves three turns of the loop for each sync."""

    def __init__(
        self, store: SharedLog, on_failure: Callable[[Exception], None], meters: Meters
    ) -> None:
        self._meters = meters
        self.store = store
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._staged: dict[bytes, bytes | None] = {}
        # The callbacks of the writes that wait for the next sync, and for the one under way.
        self._unsynced: list[Callable[[], None]] = []
        self._syncing: list[Callable[[], None]] = []
        self._lazy_timer: asyncio.TimerHandle | None = None
        self._sync_began_us: int | None = None
        self._longest_sync_us = 0
        # A failed sync is never retried: the kernel may have dropped the pages it could not write.
        self._ended: asyncio.Future[None] = self._loop.create_future()

    def stage(self, changes: Changes, on_durable: Callable[[], None]) -> None:
        """Adds to the next `flush`, which must follow in this turn of the event loop."""
        self._staged.update(changes)
        self._unsynced.append(on_durable)

    def flush(self) -> None:
        """Stores all that is staged in one write, and begins a sync unless one is under way."""
        if self._staged and not self._ended.done():
            staged, self._staged = self._staged, {}
            try:
                self.store.write(staged)
            except Exception as error:
                self._fail(error)
        if self._unsynced and self._sync_began_us is None and not self._ended.done():
            self._syncing, self._unsynced = self._unsynced, []
            if self._lazy_timer is not None:
                self._lazy_timer.cancel()
                self._lazy_timer = None
            self._sync_began_us = self._meters.clock.monotonic_us()
            self.store.begin_sync(self._on_sync)

    def write(self, changes: Changes, on_durable: Callable[[], None]) -> None:
        self.stage(changes, on_durable)
        self.flush()
        if self._ended.done():
            raise _failed()

    async def write_durably(self, changes: Changes) -> None:
        """Writes and waits for the sync.

        Nothing else may sync the store, because a failure is reported only once and must be seen
        here.
        """
        durable: asyncio.Future[None] = self._loop.create_future()
        self.write(changes, partial(resolve, durable, None))
        await asyncio.wait([durable, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if not durable.done():
            raise _failed()

    def write_lazily(self, changes: Changes) -> None:
        """Writes what a power failure may lose. It shares the next sync, if one comes soon."""
        if not self._staged:
            self._loop.call_soon(self.flush)
        self._staged.update(changes)
        if self._lazy_timer is None:
            self._lazy_timer = self._loop.call_later(LAZY_S, self._sync_lazy_writes)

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
        resolve(self._ended, None)
        self.store.close()

    def _sync_lazy_writes(self) -> None:
        self.stage({}, on_durable=lambda: None)
        self.flush()

    def _on_sync(self, error: Exception | None) -> None:
        if self._ended.done():
            return
        if error is not None:
            self._fail(error)
            return
        assert self._sync_began_us is not None
        took_us = self._meters.clock.monotonic_us() - self._sync_began_us
        self._meters.fsync.observe(took_us)
        covered, self._syncing = self._syncing, []
        self._sync_began_us, self._longest_sync_us = None, max(self._longest_sync_us, took_us)
        for on_durable in covered:
            on_durable()
        self.flush()

    def _fail(self, error: Exception) -> None:
        resolve(self._ended, None)
        self._on_failure(error)


def _failed() -> StorageError:
    return StorageError("the Raft log has failed")
