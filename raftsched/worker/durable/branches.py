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
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raftsched.v1.journal_service_pb2 import ENTRY_STATUS_PENDING, JournalEntry
from raftsched.v1.task_pb2 import ENTRY_KIND_CHILD
from raftsched.worker.durable.exceptions import Suspended

# When a result came, in nanoseconds, and its entry's position, since one commit may decide several.
Order = tuple[float, int]
# Work that is not in the journal comes after all that is.
NEW_WORK: Order = math.inf, 0

# asyncio cannot say whether a task is about to go on. A result takes up to three turns of the loop
# to pass through one `gather` and start the next, so this many quiet turns allow for nesting.
_TURNS_TO_SETTLE = 10
_TURNS_TO_SUSPEND = 30


def order_of(entry: JournalEntry) -> Order:
    """Where a decided entry comes among the results that its function is given."""
    came = entry.start_time if entry.kind == ENTRY_KIND_CHILD else entry.end_time
    return came.seconds * 10**9 + came.nanos, entry.position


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
        self._open_writes = 0
        self._to_replay: list[Order] | None = None  # the earliest is last
        self._queue: list[tuple[Order, int, asyncio.Future[None]]] = []  # a heap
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

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Enclose a wait for the cluster. Its answer may belong before those that have come."""
        self._open_writes += 1
        try:
            yield
        finally:
            self._open_writes -= 1
            self.watch()

    def expect(self, entries: Mapping[Any, JournalEntry]) -> None:
        """Note the results that the attempt began with. Only the first call counts."""
        if self._to_replay is None:
            decided = (each for each in [*entries.values()] if each.status != ENTRY_STATUS_PENDING)
            self._to_replay = sorted(map(order_of, decided), reverse=True)

    async def turn(self, order: Order) -> None:
        """Wait until the branches whose results came earlier have gone as far as they can."""
        to_replay = self._to_replay or []
        # An earlier result may be for a branch that asyncio has not started yet.
        is_next = not to_replay or to_replay[-1] >= order
        if not (is_next and self._open_calls == 1 and asyncio.current_task() is self._main):
            waiter = self._new_waiter()
            heapq.heappush(self._queue, (order, next(self._arrivals), waiter))
            self.watch()
            await waiter
        while to_replay and to_replay[-1] <= order:
            to_replay.pop()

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
        if can_go_on and self._open_writes and self._queue[0][0] != NEW_WORK:
            return  # The end of the write will have this look again.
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
