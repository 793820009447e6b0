"""An event loop on which time passes only when there is nothing else to do."""

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

from raftsched.concurrency import resolve
from raftsched.limits import SECOND_US

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

_process: ContextVar[str] = ContextVar("process", default="")


class _Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(
        self, callback: Callable[..., object], args: tuple[Any, ...], context: Context | None
    ) -> None:
        self.callback: Callable[..., object] | None = callback
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self) -> None:
        self.callback, self.args = None, ()


class VirtualLoop(asyncio.BaseEventLoop):
    """A deterministic event loop: it does no I/O and no other thread wakes it.

    Each callback belongs to a named simulated process, which can be frozen.
    """

    def __init__(self, max_turns_at_once: float = math.inf) -> None:
        self._is_running = False
        super().__init__()
        self.now_us = 0
        self._max_turns = max_turns_at_once
        self._runnable: deque[_Handle] = deque()
        self._timers: list[tuple[int, int, _Handle]] = []  # a heap, by time and then by age
        self._timer_numbers = count()
        self._idle_waiters: list[asyncio.Future[None]] = []
        self._frozen: dict[str, list[_Handle]] = {}  # what each process would have run

    def time(self) -> float:
        return self.now_us / SECOND_US

    def call_soon(
        self,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> Any:
        self._runnable.append(handle := _Handle(callback, args, context))
        return handle

    def call_at(
        self,
        when: float,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> Any:
        handle = _Handle(callback, args, context)
        if when != math.inf:
            timer = round(when * SECOND_US), next(self._timer_numbers), handle
            heapq.heappush(self._timers, timer)
        return handle

    def call_later(
        self,
        delay: float,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> Any:
        return self.call_at(self.now_us / SECOND_US + delay, callback, *args, context=context)

    def run_forever(self) -> None:
        asyncio._set_running_loop(self)
        self._is_running = True
        try:
            self._run_turns()
        finally:
            self._is_running = False
            asyncio._set_running_loop(None)

    def stop(self) -> None:
        self._is_running = False

    def is_running(self) -> bool:
        return self._is_running

    def leap(self, duration_us: int) -> None:
        """Move the clock forward. A periodic timer fires only once for the whole interval."""
        self.now_us += duration_us

    def within(self, process: str, work: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Call `work` now. The tasks and callbacks that it creates belong to `process`."""
        before = _process.set(process)
        try:
            return work(*args)
        finally:
            _process.reset(before)

    def freeze(self, process: str) -> None:
        self._frozen.setdefault(process, [])

    def thaw(self, process: str) -> None:
        self._runnable += self._frozen.pop(process, ())

    def is_frozen(self, process: str) -> bool:
        return process in self._frozen

    async def settle(self) -> None:
        """Return when nothing more can happen unless time passes."""
        self._idle_waiters.append(idle := self.create_future())
        await idle

    def dispose(self) -> None:
        for process in list(self._frozen):
            self.thaw(process)
        for task in asyncio.all_tasks(self):
            task.cancel()
        self.run_until_complete(self.settle())
        self.close()

    def _run_turns(self) -> None:
        runnable, timers, turns = self._runnable, self._timers, 0
        while self._is_running:
            if not runnable and self._wait():
                turns = 0
            while timers and timers[0][0] <= self.now_us:
                runnable.append(heapq.heappop(timers)[2])
            if (turns := turns + 1) > self._max_turns:
                raise RuntimeError("the loop spins, and no time passes")
            for _ in range(len(runnable)):
                handle = runnable.popleft()
                if self._frozen and (process := handle.context.get(_process)) in self._frozen:
                    self._frozen[process].append(handle)
                    continue
                try:
                    if handle.callback is not None:
                        handle.context.run(handle.callback, *handle.args)
                except (Exception, asyncio.CancelledError) as error:
                    self.call_exception_handler({"message": "in a callback", "exception": error})

    def _wait(self) -> bool:
        """With nothing to run, wake a `settle` call, or else move the clock to the next timer.

        Return whether time passed.
        """
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heapq.heappop(timers)
        if timers and timers[0][0] <= self.now_us:
            return False
        if self._idle_waiters:
            resolve(self._idle_waiters.pop(), None)
            return False
        if not timers:
            raise RuntimeError("every task waits for another, and no timer is set")
        self.now_us = timers[0][0]
        return True


def running_loop() -> VirtualLoop:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    return loop
