"""An event loop on which time passes only when there is nothing else to do."""

import asyncio
import math
import selectors
from collections.abc import Callable
from contextvars import Context
from typing import Any

from raftsched.concurrency import resolve
from raftsched.limits import SECOND_US


class _TimeSkipper(selectors.SelectSelector):
    def __init__(self, max_turns_at_once: float) -> None:
        super().__init__()
        self._max_turns = max_turns_at_once
        self._turns = 0
        self.now_us = 0
        self.idle_waiters: list[asyncio.Future[None]] = []

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._turns += 1
        if self._turns > self._max_turns:
            self._turns = 0
            raise RuntimeError("the loop spins, and no time passes")
        if timeout == 0:
            return []
        if self.idle_waiters:
            resolve(self.idle_waiters.pop(), None)
        elif timeout is None:
            raise RuntimeError("every task waits for another, and no timer is set")
        else:
            self.now_us += math.ceil(timeout * SECOND_US)
            self._turns = 0
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """It does no I/O and wakes for no other thread, so the same start gives the same run."""

    def __init__(self, max_turns_at_once: float = math.inf) -> None:
        self._skipper = _TimeSkipper(max_turns_at_once)
        super().__init__(self._skipper)

    @property
    def now_us(self) -> int:
        return self._skipper.now_us

    def time(self) -> float:
        return self._skipper.now_us / SECOND_US

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        # Between two microseconds, so that rounding never decides whether a timer is due.
        if math.isfinite(when):
            when = (round(when * SECOND_US) - 0.5) / SECOND_US
        return super().call_at(when, callback, *args, context=context)

    def leap(self, duration_us: int) -> None:
        """Skip ahead. A periodic timer fires once for the whole stretch."""
        self._skipper.now_us += duration_us

    async def settle(self) -> None:
        """Return when nothing more can happen unless time passes."""
        self._skipper.idle_waiters.append(idle := self.create_future())
        await idle

    def dispose(self) -> None:
        for task in asyncio.all_tasks(self):
            task.cancel()
        self.run_until_complete(self.settle())
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()
