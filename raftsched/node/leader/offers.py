"""Tells gateways what is ready, and which of their sessions must attach again."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, takewhile

from raftsched.concurrency import Signal
from raftsched.core.cluster_map import NodeId
from raftsched.core.machine import Applied
from raftsched.core.segments import read_head, read_heads, read_segments
from raftsched.node.group import Group
from raftsched.node.leader.time import LeaderTime
from raftsched.node.messages import NO_VERSION, Offers, Run, Version, Watch, Watched
from raftsched.node.proposals import Proposals
from raftsched.storage import keys

LOAD_STEP = 500
# Gateways merge this much of each lane's front, which is what orders tasks across partitions.
FRONT_SEGMENTS = 16
LONGEST_WATCH_S = 30
# Cluster time can leap, so no lane is left alone for longer than this.
LONGEST_WAIT_MS = 500
# Past this many, emptied lanes are forgotten, and a gateway that is behind is told everything.
MAX_EMPTIED_LANES = 1000


class OfferBoard:
    def __init__(self, group: Group, proposals: Proposals, time: LeaderTime) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._version = self._oldest_known = proposals.term, 0
        self._changed_at: dict[bytes, Version] = {}  # by lane, oldest first
        self._emptied: set[bytes] = set()
        self._fronts: dict[bytes, list[Run]] = {}
        self._not_yet_due: dict[bytes, asyncio.TimerHandle] = {}
        self._detached: defaultdict[NodeId, dict[bytes, None]] = defaultdict(dict)
        self.news = Signal()

    async def load(self) -> None:
        after = b""
        while heads := list(islice(read_heads(self._group.store, keys.READY, after), LOAD_STEP)):
            self._publish([lane for lane, _ in heads])
            after = heads[-1][0]
            await asyncio.sleep(0)

    def observe(self, applied: Applied) -> None:
        lanes = [lane for lane in applied.heads if lane.startswith(keys.READY)]
        self._publish(lanes)
        self._emptied.difference_update(lanes)
        self._emptied.update(lane for lane in lanes if not applied.heads[lane].count)
        if len(self._emptied) > MAX_EMPTIED_LANES:
            while self._emptied:
                del self._changed_at[lane := self._emptied.pop()]
                self._fronts.pop(lane, None)
            self._oldest_known = self._version

    def refresh(self, lanes: Iterable[bytes]) -> None:
        """Tell of these again, since a gateway has counted some of their tasks as its own."""
        self._publish([lane for lane in lanes if lane in self._changed_at])

    def tell_detached(self, gateway: NodeId, session: bytes) -> None:
        self._detached[gateway][session] = None
        self.news.notify()

    def offers(self, since: Version) -> Offers:
        if not self._oldest_known <= since <= self._version:
            since = NO_VERSION
        news = takewhile(lambda lane: self._changed_at[lane] > since, reversed(self._changed_at))
        return Offers(since, self._version, {lane: self._front(lane) for lane in news})

    async def watch(self, gateway: NodeId, watch: Watch) -> Watched:
        if watch.version == self._version and not self._detached[gateway]:
            await self.news.wait(LONGEST_WATCH_S)
            self._proposals.require_current()
        return Watched(self.offers(watch.version), list(self._detached.pop(gateway, ())))

    def _publish(self, lanes: list[bytes]) -> None:
        if lanes:
            self._version = self._version[0], self._version[1] + 1
            for lane in lanes:
                if timer := self._not_yet_due.pop(lane, None):
                    timer.cancel()
                self._fronts.pop(lane, None)
                self._changed_at.pop(lane, None)
                self._changed_at[lane] = self._version
            self.news.notify()

    def _front(self, lane: bytes) -> list[Run]:
        if lane not in self._fronts:
            self._fronts[lane] = [] if lane in self._emptied else self._read_front(lane)
        return self._fronts[lane]

    def _read_front(self, lane: bytes) -> list[Run]:
        store, cluster_us = self._group.store, self._time.cluster_us()
        segments = list(islice(read_segments(store, lane), FRONT_SEGMENTS))
        if cluster_us is None:
            self._look_again(lane, LONGEST_WAIT_MS // 10)
            return []
        horizon_ms = self._time.horizon_ms(cluster_us)
        # Waiting out a part of the lead gathers the tasks that follow into the same grant.
        wait_ms = keys.time_ms_of(segments[0][0]) + self._time.lead_us // 3000 - horizon_ms
        if wait_ms > 0:
            self._look_again(lane, min(wait_ms, LONGEST_WAIT_MS))
            return []
        runs = [Run(keys.time_ms_of(key), len(segment.members)) for key, segment in segments]
        runs[-1].count += read_head(store, lane).count - sum(run.count for run in runs)
        return [run for run in runs if run.due_ms <= horizon_ms]

    def _look_again(self, lane: bytes, wait_ms: int) -> None:
        loop = asyncio.get_running_loop()
        self._not_yet_due[lane] = loop.call_later(wait_ms / 1000, self.refresh, [lane])
