"""Detects calls that are queued inside gRPC, and paces bulk work so that they are taken first.

grpcio hands over one call for every few turns of the event loop. Bulk work makes those turns long,
so a flood would wait inside gRPC, where admission control can neither count nor refuse it. That
queue cannot be inspected, so the node measures it by sending a probe call through it.

Bulk calls trickle while there is a backlog. A deep backlog means a flood, after which they speed up
only gradually, since a return to full speed would fill gRPC's queue again before a probe showed it.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable

from raftsched.concurrency import Tasks, Wakeup

# There is a backlog if a probe takes this long and more than this many calls are taken ahead of it.
# Time alone is not enough, since a busy event loop also makes a probe slow.
PATIENCE_S = 0.05
PATIENCE_CALLS = 4
TRICKLE_ITEMS_PER_S = 1000  # New work goes on at this rate however long the backlog lasts.

# A flood begins with a backlog of this many calls, which a few bulk loaders cannot cause.
FLOOD_CALLS = 32
CALM_S = 1  # It ends when no call has been refused for this long, or no backlog seen for FLOOD_S.
FLOOD_S = 20
DOUBLING_S = 2  # Meanwhile the pace doubles in this time, until the next backlog.
LINE_ITEMS = 3000  # And bulk calls are refused while this many items wait for their turn.


class GrpcBacklog:
    """The backlog of one method. `probe` returns once the calls queued before it are taken."""

    def __init__(self, tasks: Tasks, probe: Callable[[], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._probe = probe
        self._taken = 0
        self._refused_s = -math.inf
        self._probe_sent: tuple[float, int] | None = None  # when, and after how many calls
        self._probed_after = 0
        self._drained = Wakeup()
        self._drained_s = -math.inf  # when the flood's latest backlog ended
        self._items_since_drained = 0
        self._pace_when_drained = 0.0  # in items a second
        self._items_in_line = 0
        self._first_in_line = asyncio.Lock()

    @property
    def is_line_full(self) -> bool:
        return self._items_in_line >= LINE_ITEMS and self._is_flooded()

    def note(self, *, refused: bool = False) -> None:
        """Counts a call that gRPC has handed over."""
        self._taken += 1
        if refused:
            if not self._is_flooded():
                self._drained_s = -math.inf  # One refusal does not bring back a flood that is over.
            self._refused_s = _now_s()

    async def make_way(self, items: int) -> None:
        """Delays a bulk call of this many items for as long as the pace requires."""
        if self._items_in_line or self._pace() < math.inf:
            self._items_in_line += items
            try:
                async with self._first_in_line:
                    await self._wait_for_pace(items)
            finally:
                self._items_in_line -= items
        self._items_since_drained += items
        if self._probe_sent is None and self._taken - self._probed_after >= PATIENCE_CALLS:
            self._probe_sent, self._probed_after = (_now_s(), self._taken), self._taken
            self._tasks.spawn(self._probe_until_drained())

    async def _wait_for_pace(self, items: int) -> None:
        began_s = _now_s()
        while (left_s := began_s + items / self._pace() - _now_s()) > 0.001:
            await self._drained.wait(min(left_s, CALM_S))

    def _pace(self) -> float:
        """The items a second that bulk calls may bring now."""
        if self._probe_sent is not None and self._is_long_since(*self._probe_sent):
            return TRICKLE_ITEMS_PER_S
        if not self._is_flooded():
            return math.inf
        return self._pace_when_drained * math.pow(2, (_now_s() - self._drained_s) / DOUBLING_S)

    def _is_flooded(self) -> bool:
        return _now_s() - self._refused_s < CALM_S and _now_s() - self._drained_s < FLOOD_S

    async def _probe_until_drained(self) -> None:
        assert self._probe_sent is not None
        first = latest = self._probe_sent
        await self._probe()
        while self._is_long_since(*latest):
            latest = _now_s(), self._taken
            await self._probe()
        if latest is not first and (self._is_flooded() or self._taken - first[1] >= FLOOD_CALLS):
            # Go on at half of the average pace since the backlog before this one.
            average = self._items_since_drained / (_now_s() - self._drained_s)
            self._pace_when_drained = max(average / 2, TRICKLE_ITEMS_PER_S)
            self._drained_s, self._items_since_drained = _now_s(), 0
        self._probe_sent = None
        self._drained.notify()

    def _is_long_since(self, time_s: float, taken: int) -> bool:
        return _now_s() - time_s > PATIENCE_S and self._taken - taken > PATIENCE_CALLS


def _now_s() -> float:
    return asyncio.get_running_loop().time()
