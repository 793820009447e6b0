"""The thread on which a store waits for its disk, so that a hung disk stalls no heartbeat.

An executor would do the same with two futures and several locks, which every commit would pay for.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

OnDone = Callable[[Exception | None], None]

_Job = tuple[Callable[[], None], asyncio.AbstractEventLoop, OnDone]


class SyncThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._is_closed = False

    def run(self, sync: Callable[[], None], on_done: OnDone) -> None:
        """Calls `sync` on the thread, and then `on_done` on the event loop, with any failure."""
        loop = asyncio.get_running_loop()
        try:
            self._start()
        except RuntimeError as error:  # It is closed, or the system has no thread to spare.
            loop.call_soon(on_done, error)
        else:
            self._jobs.put((sync, loop, on_done))

    def close(self) -> None:
        """Waits for the syncs that were asked for."""
        self._is_closed = True
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join()

    def _start(self) -> None:
        if self._is_closed:
            raise RuntimeError("the store is closed")
        if self._thread is None:
            thread = Thread(target=self._work, name="sync", daemon=True)
            thread.start()
            self._thread = thread

    def _work(self) -> None:
        while job := self._jobs.get():
            _run(*job)
            del job  # It refers to the store, which holds a lock until it is freed.


def _run(sync: Callable[[], None], loop: asyncio.AbstractEventLoop, on_done: OnDone) -> None:
    failure = None
    try:
        sync()
    except Exception as error:
        failure = error
    with suppress(RuntimeError):  # The loop has ended.
        loop.call_soon_threadsafe(on_done, failure)
