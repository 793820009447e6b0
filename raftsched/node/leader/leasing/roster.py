"""Lists the cluster's workers once for all of a node's leaders.

Gateways introduce each stream to each node, and pass its heartbeats on in the same way. So a
leader knows who is alive and whom a broadcast goes to, although a session attaches only to the
partitions that it leases from.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.errors import FailedPrecondition
from raftsched.limits import MINUTE_US
from raftsched.node.leader.leasing.messages import OpenStream, Subscription
from raftsched.node.ticker import TICK_US
from raftsched.timing.clock import Clock

# A silent stream is remembered for this many more ticks, in case only its heartbeats were delayed.
# By then the link to its gateway has been dropped, and the gateway introduces it again.
MEMORY_TICKS = MINUTE_US // TICK_US


class Leader(Protocol):
    def meet(self, gateway: NodeId, stream: OpenStream) -> bool:
        """Notes a session's stream, and returns whether it must attach to this partition."""

    def worker_arrived(self) -> None: ...


def superseded() -> FailedPrecondition:
    return FailedPrecondition("a newer stream has this session", "SUPERSEDED")


@dataclass(slots=True)
class _Entry:
    stream: OpenStream
    heard_tick: int


class Roster:
    """Silence is counted in ticks, so that a stall of this process makes no worker seem gone."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ticks = 0
        self._entries: dict[bytes, _Entry] = {}  # by session
        self._arriving: dict[bytes, int] = {}
        # The sessions that were heard between the last two ticks, each with its monotonic time.
        self.lately: dict[bytes, int] = {}
        self.by_checksum: dict[int, Subscription] = {}
        self.leaders: dict[int, Leader] = {}  # on this node, by partition

    def introduce(self, gateway: NodeId, streams: list[OpenStream]) -> list[tuple[int, bytes]]:
        latest = [each for each in streams if self.is_latest(each.session, each.stream_number)]
        for stream in latest:
            self._entries[stream.session] = _Entry(stream, self._ticks)
            self.by_checksum[stream.subscription.checksum] = stream.subscription
        self._announce_arrival()
        return [
            (partition, stream.session)
            for partition, leader in self.leaders.items()
            for stream in latest
            if leader.meet(gateway, stream)
        ]

    def hear(self, sessions: list[bytes]) -> None:
        self._arriving.update(dict.fromkeys(sessions, self._clock.monotonic_us()))
        for entry in filter(None, map(self._entries.get, sessions)):
            if self._silent_ticks(entry) > 0:
                self._announce_arrival()
            entry.heard_tick = self._ticks

    def tick(self) -> None:
        self.lately, self._arriving = self._arriving, {}
        self._ticks += 1
        if self._ticks % MEMORY_TICKS == 0:
            kept = [e for e in self._entries.values() if self._silent_ticks(e) < MEMORY_TICKS]
            self._entries = {each.stream.session: each for each in kept}
            subscriptions = (each.stream.subscription for each in kept)
            self.by_checksum = {each.checksum: each for each in subscriptions}

    def stream_of(self, session: bytes) -> OpenStream | None:
        """The session's latest stream, unless it has been silent for its lease period."""
        entry = self._entries.get(session)
        return entry.stream if entry and self._silent_ticks(entry) <= 0 else None

    def streams(self) -> Iterator[OpenStream]:
        return filter(None, map(self.stream_of, self._entries))

    def is_latest(self, session: bytes, stream_number: int) -> bool:
        stream = self.stream_of(session)
        return stream is None or stream.stream_number <= stream_number

    def _announce_arrival(self) -> None:
        for leader in self.leaders.values():
            leader.worker_arrived()

    def _silent_ticks(self, entry: _Entry) -> int:
        """For how long it has been silent beyond its lease period."""
        return self._ticks - entry.heard_tick - entry.stream.lease_us // TICK_US
