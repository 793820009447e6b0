"""Detects calls that are queued inside gRPC, and slows bulk work until they have drained.

grpcio hands over one call for every few turns of the event loop. Bulk work makes those turns long,
so a flood would wait inside gRPC, where admission control can neither count nor refuse it. That
queue cannot be inspected, so the node measures it by sending a probe call through it.
"""

import asyncio
from collections.abc import Awaitable, Callable

from raftsched.concurrency import Tasks, Wakeup

# There is a backlog if a probe takes this long and this many calls are served ahead of it. Time
# alone is not enough, since a busy event loop also makes a probe slow.
PATIENCE_S = 0.05
PATIENCE_CALLS = 8
TRICKLE_ITEMS_PER_S = 2000  # New work goes on at this rate however long the flood lasts.


class GrpcBacklog:
    """The backlog of one method. `probe` returns once the calls queued before it are taken."""

    def __init__(self, tasks: Tasks, probe: Callable[[], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._probe = probe
        self._taken = 0
        self._probe_sent: tuple[float, int] | None = None  # when, and after how many calls
        self._probed_after = 0
        self._drained = Wakeup()
        self._first_in_line = asyncio.Lock()

    def note(self) -> None:
        """Counts a call that gRPC has handed over."""
        self._taken += 1

    async def make_way(self, items: int) -> None:
        """Delays a call of this many items while there is a backlog, and starts probes."""
        if self._has_backlog():
            async with self._first_in_line:
                if self._has_backlog():
                    await self._drained.wait(items / TRICKLE_ITEMS_PER_S)
        elif self._probe_sent is None and self._taken - self._probed_after > PATIENCE_CALLS:
            self._probe_sent, self._probed_after = self._now(), self._taken
            self._tasks.spawn(self._probe_until_drained())

    def _has_backlog(self) -> bool:
        return self._probe_sent is not None and self._is_long_since(*self._probe_sent)

    async def _probe_until_drained(self) -> None:
        while self._probe_sent is not None:
            sent = self._now()
            await self._probe()
            if not self._is_long_since(*sent):
                self._probe_sent = None
        self._drained.notify()

    def _now(self) -> tuple[float, int]:
        return asyncio.get_running_loop().time(), self._taken

    def _is_long_since(self, time_s: float, taken: int) -> bool:
        return self._now()[0] - time_s > PATIENCE_S and self._taken - taken > PATIENCE_CALLS
