"""Collects workers' heartbeats once for all of a node's leaders, which read them at each tick."""

from raftsched.timing.clock import Clock


class HeardSessions:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._arriving: dict[bytes, int] = {}
        # The sessions that were heard between the last two ticks, each with its monotonic time.
        self.lately: dict[bytes, int] = {}

    def hear(self, sessions: list[bytes]) -> None:
        self._arriving.update(dict.fromkeys(sessions, self._clock.monotonic_us()))

    def tick(self) -> None:
        self.lately, self._arriving = self._arriving, {}
