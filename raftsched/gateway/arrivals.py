"""Lets the calls that wait inside gRPC reach the gateway, where they can be refused.

grpcio hands over one call for every few turns of the event loop. Bulk work makes the turns long, so
a flood would wait there, uncounted, until it timed out. That queue cannot be seen, but it is empty
whenever the calls pause.
"""

import asyncio

from raftsched.concurrency import Signal

# A pause is long enough for gRPC's thread to have run, and for the loop to have taken its call.
PAUSE_S = 0.002
PAUSE_TURNS = 4
PATIENCE_S = 0.05
LONGEST_HOLD_S = 1


class Arrivals:
    def __init__(self) -> None:
        self._count = 0
        self._unbroken_since_s: float | None = None
        self._paused = Signal()

    def note(self) -> None:
        self._count += 1

    async def make_way(self) -> None:
        """Holds bulk work back once calls have come without a pause for a while."""
        now_s = asyncio.get_running_loop().time()
        if self._unbroken_since_s is None:
            self._unbroken_since_s = now_s
            self._listen()
        elif now_s - self._unbroken_since_s > PATIENCE_S:
            await self._paused.wait(LONGEST_HOLD_S)

    def _listen(self) -> None:
        asyncio.get_running_loop().call_later(PAUSE_S, self._look, self._count, PAUSE_TURNS)

    def _look(self, count: int, turns: int) -> None:
        if self._count != count:
            self._listen()
        elif turns:
            asyncio.get_running_loop().call_soon(self._look, count, turns - 1)
        else:
            self._unbroken_since_s = None
            self._paused.notify()
