"""Coordinates the asyncio tasks of one durable function, which are called its branches here.

Two things need all of them in view. The function may suspend only when no branch can go on. And a
replay must hand out results in the order in which they first came, or `asyncio.wait` would choose
another winner.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from raftsched.v1.journal_service_pb2 import JournalEntry
from raftsched.worker.durable.exceptions import Suspended

# Work that is not in the journal comes after all that is.
NEW_WORK = math.inf

# asyncio cannot say whether a task is about to go on. A result takes up to three turns of the loop
# to pass through one `gather` and start the next, so this many quiet turns allow for nesting.
_TURNS_TO_SETTLE = 10
_TURNS_TO_SUSPEND = 30


class Branches:
    """Lets branches go on in order, and unwinds them all when none can. Use it on its loop only."""

    def __init__(
        self,
        main: asyncio.Task[Any] | None,
        has_stopped: Callable[[], bool],
        suspend: Callable[[list[JournalEntry]], None],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._main = main if main is not None and main.get_loop() is self.loop else None
        self._has_stopped = has_stopped
        self._suspend = suspend
        self._open_calls = 0
        self._working: set[asyncio.Task[Any]] = set()
        self._queue: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._arrivals = itertools.count()
        self._parked: dict[asyncio.Future[None], JournalEntry | None] = {}
        self._main_waits_on: asyncio.Future[None] | None = None
        self._has_cancelled_main = False
        self._has_unwound = False
        self._quiet_turns = 0
        self._is_watching = False

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Enclose a durable call."""
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Enclose a step or a call to the cluster, which a suspension must wait for."""
        task = asyncio.current_task()
        assert task is not None
        self._working.add(task)
        try:
            yield
        finally:
            self._working.discard(task)
            self.watch()

    async def turn(self, order: float) -> None:
        """Wait until the branches whose results came earlier have gone as far as they can."""
        if self._open_calls == 1 and asyncio.current_task() is self._main:
            return
        waiter = self._new_waiter()
        heapq.heappush(self._queue, (order, next(self._arrivals), waiter))
        self.watch()
        await waiter

    async def park(self, awaited: JournalEntry | None) -> None:
        """Wait to be unwound, because an entry is pending or the function has stopped."""
        if self._has_unwound:
            await asyncio.sleep(0)  # A function that swallows this in a loop must not hog the loop.
        else:
            waiter = self._new_waiter()
            self._parked[waiter] = awaited
            self.watch()
            try:
                await waiter
            finally:
                del self._parked[waiter]

    def watch(self) -> None:
        """Something has happened, so look again once the loop has been quiet."""
        self._quiet_turns = 0
        if not self._is_watching and (self._queue or self._parked):
            self._is_watching = True
            self.loop.call_soon(self._look, context=contextvars.Context())

    def close(self) -> None:
        """The function has ended, so it must not be cancelled from now on."""
        if self._main is not None and self._has_cancelled_main:
            self._main.uncancel()
        self._main = None
        self.watch()

    def cancel_work(self) -> None:
        for task in self._working:
            task.cancel()

    def _new_waiter(self) -> asyncio.Future[None]:
        waiter = self.loop.create_future()
        if asyncio.current_task() is self._main:
            self._main_waits_on = waiter
        return waiter

    def _look(self) -> None:
        self._is_watching = False
        self._quiet_turns += 1
        can_go_on = bool(self._queue) and not self._has_stopped()
        if self._quiet_turns < (_TURNS_TO_SETTLE if can_go_on else _TURNS_TO_SUSPEND):
            self._is_watching = True
            self.loop.call_soon(self._look)
        elif can_go_on:
            self._release_earliest()
            self.watch()
        elif not self._working and (self._queue or self._parked):
            self._unwind()

    def _release_earliest(self) -> None:
        earliest = self._queue[0][0]
        while self._queue and self._queue[0][0] == earliest:
            if not (waiter := heapq.heappop(self._queue)[2]).done():
                waiter.set_result(None)

    def _unwind(self) -> None:
        self._suspend([entry for entry in self._parked.values() if entry is not None])
        main_waits_here = self._main_waits_on is not None and not self._main_waits_on.done()
        for waiter in (*self._parked, *(queued[2] for queued in self._queue)):
            if not waiter.done():
                waiter.set_exception(Suspended())
        self._queue.clear()
        # It may wait in a way that ignores how its branches end, as a TaskGroup does.
        if self._main is not None and not (main_waits_here or self._has_unwound):
            self._has_cancelled_main = self._main.cancel()
        self._has_unwound = True
