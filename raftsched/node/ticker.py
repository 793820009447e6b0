"""One timer for the periodic checks of all of a node's leaders, so that idle ones set none."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raftsched.concurrency import Wakeup
from raftsched.limits import SECOND_US
from raftsched.timing.cluster_time import ClockReadings

TICK_US = SECOND_US // 5


class Ticker:
    def __init__(self, clocks: ClockReadings, first_listener: Callable[[], None]) -> None:
        self._clocks = clocks
        self._listeners: dict[Callable[[], None], None] = {first_listener: None}
        # At the last tick, no group's cluster time was later than this.
        self.latest_us = 0
        self._alarms: dict[Wakeup, float] = {}  # each with its time
        self._soonest_us = math.inf  # No alarm is before this.

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_US / SECOND_US)
            self.latest_us = self._clocks.latest_us()
            for listener in self._listeners:
                listener()
            if self.latest_us >= self._soonest_us:
                self._soonest_us = min(self._alarms.values(), default=math.inf)
                for wakeup, due_us in self._alarms.items():
                    if due_us <= self.latest_us:
                        wakeup.notify()

    @contextmanager
    def calling(self, listener: Callable[[], None]) -> Iterator[None]:
        """Calls `listener` at each tick. It must be quick, and must not raise."""
        self._listeners[listener] = None
        try:
            yield
        finally:
            del self._listeners[listener]

    async def until_time(self, due_us: float, wakeup: Wakeup) -> None:
        """Waits for `wakeup`, or for a tick at which some clock has reached that time."""
        self._alarms[wakeup] = due_us
        self._soonest_us = min(self._soonest_us, due_us)
        try:
            await wakeup.wait()
        finally:
            del self._alarms[wakeup]

    async def until(self, condition: Callable[[], bool]) -> None:
        """Waits for a tick at which the condition holds."""
        woken = Wakeup()
        with self.calling(lambda: woken.notify() if condition() else None):
            await woken.wait()
