"""Derives the cluster's time from a majority of clocks, so that one wrong clock does no harm.

A peer's reading plus the monotonic time since it arrived is a lower bound on that peer's clock:
delay on the way only makes it lower.
"""

from collections import deque
from collections.abc import Sequence

from raftsched.limits import HOUR_US, MAX_CLOCK_SKEW_US, SECOND_US
from raftsched.timing.clock import Clock

AGREEMENT_US = 2 * SECOND_US
JUMP_MEMORY_US = HOUR_US


class _PeerClock:
    """The best bound among a peer's fresh readings, so that one slow frame does not lower it."""

    def __init__(self) -> None:
        self._last_wall_us = 0
        self._bounds: deque[tuple[int, int]] = deque()  # (wall - monotonic, good until), falling

    def record(self, wall_us: int, monotonic_us: int, fresh_us: int) -> None:
        if wall_us < self._last_wall_us:
            self._bounds.clear()
        self._last_wall_us = wall_us
        base_us = wall_us - monotonic_us
        while self._bounds and self._bounds[-1][0] <= base_us:
            self._bounds.pop()
        self._bounds.append((base_us, monotonic_us + fresh_us))
        self.lower_bound_us(monotonic_us)

    def lower_bound_us(self, monotonic_us: int) -> int | None:
        while self._bounds and self._bounds[0][1] < monotonic_us:
            self._bounds.popleft()
        return self._bounds[0][0] + monotonic_us if self._bounds else None


class ClockReadings:
    """The recent clock readings that peers have sent to this node."""

    def __init__(self, me: int, clock: Clock, fresh_us: int) -> None:
        self._me = me
        self._clock = clock
        self._fresh_us = fresh_us
        self._peers: dict[int, _PeerClock] = {}

    def record(self, node: int, wall_us: int) -> None:
        if node not in self._peers:
            self._peers[node] = _PeerClock()
        self._peers[node].record(wall_us, self._clock.monotonic_us(), self._fresh_us)

    def lower_bound_us(self, node: int) -> int | None:
        if node == self._me:
            return self._clock.wall_us()
        peer = self._peers.get(node)
        return peer.lower_bound_us(self._clock.monotonic_us()) if peer else None

    def ahead_us(self, node: int) -> int | None:
        """The node's clock is at least this far ahead of ours."""
        bound_us = self.lower_bound_us(node)
        return None if bound_us is None else bound_us - self._clock.wall_us()

    def latest_us(self) -> int:
        """The reading of the clock that is furthest ahead."""
        return self._latest_first([self._me, *self._peers])[0]

    def cluster_time_us(self, voters: Sequence[int]) -> int | None:
        """The latest instant that a majority of the voters is known to have reached."""
        readings, majority = self._latest_first(voters), len(voters) // 2 + 1
        return readings[majority - 1] if len(readings) >= majority else None

    def agreed_time_us(self, voters: Sequence[int]) -> int | None:
        """The present, if a majority of the voters agree on it."""
        readings, majority = self._latest_first(voters), len(voters) // 2 + 1
        for latest_us, earliest_us in zip(readings, readings[majority - 1 :], strict=False):
            if latest_us - earliest_us <= AGREEMENT_US:
                # The bounds lag a little, so a delay counted from them would be too short. This
                # node's own clock is used instead if it is close enough.
                own_us = self._clock.wall_us()
                return own_us if 0 <= own_us - earliest_us <= MAX_CLOCK_SKEW_US else earliest_us
        return None

    def _latest_first(self, nodes: Sequence[int]) -> list[int]:
        bounds = (self.lower_bound_us(node) for node in nodes)
        return sorted((bound for bound in bounds if bound is not None), reverse=True)


class JumpDetector:
    """Detects a step of the wall clock. Nodes on one host share a clock, so they cannot compare."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._trusted_base_us = self._read_base_us()
        self._jumped_at_us: int | None = None

    def has_jumped(self) -> bool:
        """True from a step until it is undone or an hour has passed. It must be called often."""
        base_us, now_us = self._read_base_us(), self._clock.monotonic_us()
        if abs(base_us - self._trusted_base_us) > MAX_CLOCK_SKEW_US:
            if self._jumped_at_us is None:
                self._jumped_at_us = now_us
            if now_us - self._jumped_at_us < JUMP_MEMORY_US:
                return True
        self._trusted_base_us, self._jumped_at_us = base_us, None
        return False

    def _read_base_us(self) -> int:
        # A pause between the two readings would look like a step.
        while True:
            before_us, wall_us = self._clock.monotonic_us(), self._clock.wall_us()
            if self._clock.monotonic_us() - before_us < MAX_CLOCK_SKEW_US // 10:
                return wall_us - before_us
