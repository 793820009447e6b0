"""Tells gateways which lanes have ready tasks, and which worker sessions must attach again."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.segments import Segment, read_heads
from raftsched.core.tasks.spec import lane_of
from raftsched.errors import Unavailable
from raftsched.node.leader.leasing import lane_heads
from raftsched.node.leader.leasing.messages import (
    NO_VERSION,
    Offers,
    OfferUpdate,
    ReadyRange,
    Version,
    WatchOffers,
)
from raftsched.node.leader.leasing.watchers import Watchers
from raftsched.node.leader.limits.lane_limiter import LaneLimiter
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

LOAD_STEP = 500
LANES_AN_ANSWER = 200
# Cluster time can leap, so no lane is left alone for longer than this.
LONGEST_WAIT_MS = 500
# Empty lanes are forgotten once they exceed both this number and half of all lanes. Gateways then
# read all offers again.
MAX_EMPTIED_LANES = 1000


class OfferBoard:
    """The offers of one partition. Changes are numbered, so a gateway can catch up in pages."""

    def __init__(
        self, group: Group, proposals: Proposals, time: LeaderTime, limiter: LaneLimiter
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._limiter = limiter
        self._era = self._last_change = 0
        self._latest: dict[bytes, int] = {}  # each lane's last change, oldest first
        self._changes: list[tuple[int, bytes]] = []  # in order, including superseded ones
        self._emptied: set[bytes] = set()
        self._heads: dict[bytes, list[ReadyRange]] = {}
        self._not_yet_due: dict[bytes, asyncio.TimerHandle] = {}
        self._detached: defaultdict[NodeId, dict[bytes, None]] = defaultdict(dict)
        self._filled: defaultdict[tuple[str, str], dict[bytes, None]] = defaultdict(dict)
        self.watchers = Watchers(group, time, self._count_ready)
        self.is_loaded = False
        # Given a lane's first segments, says for how many milliseconds not to offer them.
        self.withhold: Callable[[bytes, list[tuple[bytes, Segment]], int], int] = lambda *_: 0

    async def load(self, prefix: bytes = keys.READY) -> None:
        after = b""
        while heads := list(islice(read_heads(self._group.store, prefix, after), LOAD_STEP)):
            for lane, _ in heads:
                self._filled[lane_of(lane).audience][lane] = None
            self._publish([lane for lane, _ in heads])
            after = heads[-1][0]
            await asyncio.sleep(0)
        self.is_loaded |= prefix == keys.READY

    def close(self) -> None:
        for timer in self._not_yet_due.values():
            timer.cancel()
        self.watchers.close()

    def observe(self, applied: Applied) -> None:
        lanes = [
            lane
            for lane, head in applied.heads.items()
            if lane.startswith(keys.READY) and self._note_count(lane, head.count)
        ]
        if not lanes:
            return
        self._emptied.difference_update(lanes)
        self._emptied.update(lane for lane in lanes if not applied.heads[lane].count)
        self._publish(lanes)
        if len(self._emptied) > max(MAX_EMPTIED_LANES, len(self._latest) // 2):
            while self._emptied:
                del self._latest[lane := self._emptied.pop()]
                self._heads.pop(lane, None)
            self._era += 1
            self.watchers.tell_all()

    def has_ready(self, audience: tuple[str, str], types: tuple[str, ...]) -> bool:
        """Whether tasks of these types are on offer to this `Lane.audience`."""
        return audience in self._filled and any(
            self._head(lane)
            for lane in self._filled[audience]
            if not types or lane_of(lane).type in types
        )

    def wait_until_leasable_s(self, lanes: Iterable[bytes]) -> float:
        """How long a request for these lanes must wait, if it came faster than was allowed for."""
        if not self._time.round_trip_us() or (cluster_us := self._time.cluster_us()) is None:
            return 0
        waits_ms = [
            head[0].due_ms - self._limiter.horizon_ms(lane, cluster_us)
            for lane in lanes
            if lane in self._latest and (head := self._head(lane))
        ]
        return min(max(min(waits_ms, default=0), 0), LONGEST_WAIT_MS) / 1000

    def refresh(self, lanes: Iterable[bytes]) -> None:
        """Publishes lanes again, after a gateway has counted on their tasks or permits changed."""
        self._publish([lane for lane in lanes if lane in self._latest])

    def refresh_more_urgent(self, index: bytes) -> None:
        """Looks again at the waiting lanes that outrank this one, ahead of their own timers."""
        lane = lane_of(index)
        self.refresh(
            other
            for other in self._filled.get(lane.audience, ())
            if other in self._not_yet_due and lane_of(other).priority < lane.priority
        )

    def tell_detached(self, gateway: NodeId, session: bytes) -> None:
        self._detached[gateway][session] = None
        self.watchers.tell(gateway)

    def offers(self, since: Version) -> Offers:
        term, era, through = self._version
        if not self._can_continue_from(since):
            since = NO_VERSION
        lanes: dict[bytes, list[ReadyRange]] = {}
        for position in range(bisect_left(self._changes, (since[2] + 1,)), len(self._changes)):
            change, lane = self._changes[position]
            if self._latest.get(lane) == change:
                if len(lanes) == LANES_AN_ANSWER:
                    through = change - 1
                    break
                lanes[lane] = self._head(lane)
        return Offers(since, (term, era, through), lanes, has_more=through < self._last_change)

    async def watch(self, gateway: NodeId, watch: WatchOffers) -> OfferUpdate:
        is_behind = not self._can_continue_from(watch.version)
        if not await self.watchers.wait(gateway, watch, is_behind=is_behind):
            raise Unavailable("a newer poll has taken this one's place")
        self._proposals.require_current()
        offers = self.offers_for(gateway, watch.version, with_leases=False)
        return OfferUpdate(offers, list(self._detached.pop(gateway, ())))

    def offers_for(self, gateway: NodeId, since: Version, *, with_leases: bool) -> Offers:
        offers = self.offers(since)
        self.watchers.note_sent(gateway, offers, with_leases=with_leases)
        return offers

    def _can_continue_from(self, since: Version) -> bool:
        return (self._proposals.term, self._era, 0) <= since <= self._version

    def _count_ready(self, lane: bytes) -> int:
        return sum(ready.count for ready in self._head(lane)) if lane in self._latest else 0

    @property
    def _version(self) -> Version:
        return self._proposals.term, self._era, self._last_change

    def _note_count(self, lane: bytes, count: int) -> bool:
        """Returns False if the lane was and is empty, as when a new task is leased at once."""
        audience = lane_of(lane).audience
        if count:
            self._filled[audience][lane] = None
            return True
        if lane not in self._filled.get(audience, ()):
            return False
        del self._filled[audience][lane]
        if not self._filled[audience]:
            del self._filled[audience]
        return True

    def _publish(self, lanes: list[bytes]) -> None:
        # A lane is normally read when a gateway asks. But a distant gateway that is told of no
        # change is away for a round trip, and would be late for the next one.
        reads_at_once, changed = self._time.round_trip_us() > 0, []
        for lane in lanes:
            if timer := self._not_yet_due.pop(lane, None):
                timer.cancel()
            offered = self._heads.pop(lane, None)
            if reads_at_once and not self._head(lane) and offered == [] and lane in self._latest:
                continue
            self._latest.pop(lane, None)
            self._latest[lane] = self._last_change = self._last_change + 1
            self._changes.append((self._last_change, lane))
            changed.append(lane)
        if len(self._changes) > 2 * len(self._latest) + LANES_AN_ANSWER:
            self._changes = [(change, lane) for lane, change in self._latest.items()]
        if changed:
            self.watchers.note_change(changed, self._version)

    def _head(self, lane: bytes) -> list[ReadyRange]:
        if lane not in self._heads:
            self._heads[lane] = [] if lane in self._emptied else self._read_head(lane)
        return self._heads[lane]

    def _read_head(self, lane: bytes) -> list[ReadyRange]:
        if not (most := self._limiter.most_offered(lane)):
            return []
        if (cluster_us := self._time.cluster_us()) is None:
            self._look_again(lane, LONGEST_WAIT_MS // 10)
            return []
        segments = lane_heads.first_of(self._group.store, lane)
        horizon_ms = self._limiter.horizon_ms(lane, cluster_us)
        # The offer waits out part of the lead, so that later tasks share the same grant.
        lead_ms = min(horizon_ms - cluster_us // 1000, self._time.lead_us // 1000)
        if lead_ms:  # The offer must reach a gateway, and its request come back.
            horizon_ms += self._time.round_trip_us() // 1000
        wait_ms = keys.time_ms_of(segments[0][0]) + lead_ms // 3 - horizon_ms
        if wait_ms <= 0 < lead_ms:
            wait_ms = self.withhold(lane, segments, cluster_us)
        if wait_ms > 0:
            self._look_again(lane, min(wait_ms, LONGEST_WAIT_MS))
            return []
        return lane_heads.ready_ranges(self._group.store, lane, segments, horizon_ms, most)

    def _look_again(self, lane: bytes, wait_ms: int) -> None:
        loop = asyncio.get_running_loop()
        self._not_yet_due[lane] = loop.call_later(
            wait_ms / 1000, self._group.guard, self.refresh, [lane]
        )
