"""Tells gateways what is ready, and which of their sessions must attach again."""

import asyncio
from collections import defaultdict
from itertools import islice

from raftsched.concurrency import Signal
from raftsched.core.cluster_map import NodeId
from raftsched.core.machine import Applied
from raftsched.core.segments import read_head, read_heads, read_segments
from raftsched.node.group import Group
from raftsched.node.messages import Offers, Run, Watch, Watched
from raftsched.node.proposals import Proposals
from raftsched.storage import keys

LOAD_STEP = 500
# Gateways merge this much of each lane's front, which is what orders tasks across partitions.
FRONT_SEGMENTS = 16
FRONT_TASKS = 500
LONGEST_WATCH_S = 30


class OfferBoard:
    def __init__(self, group: Group, proposals: Proposals) -> None:
        self._group = group
        self._proposals = proposals
        self._lanes: dict[bytes, list[Run] | None] = {}  # None until it is read again
        self._version = proposals.term, 0
        self._detached: defaultdict[NodeId, dict[bytes, None]] = defaultdict(dict)
        self.news = Signal()

    async def load(self) -> None:
        after = b""
        while heads := list(islice(read_heads(self._group.store, keys.READY, after), LOAD_STEP)):
            self._lanes.update((lane, None) for lane, _ in heads)
            self.publish()
            after = heads[-1][0]
            await asyncio.sleep(0)

    def observe(self, applied: Applied) -> None:
        lanes = [lane for lane in applied.heads if lane.startswith(keys.READY)]
        for lane in lanes:
            if applied.heads[lane].count:
                self._lanes[lane] = None
            else:
                self._lanes.pop(lane, None)
        if lanes:
            self.publish()

    def publish(self) -> None:
        self._version = self._version[0], self._version[1] + 1
        self.news.notify()

    def tell_detached(self, gateway: NodeId, session: bytes) -> None:
        self._detached[gateway][session] = None
        self.news.notify()

    def offers(self) -> Offers:
        lanes = {lane: runs or self._front(lane) for lane, runs in self._lanes.items()}
        self._lanes.update(lanes)
        return Offers(self._version, lanes)

    async def watch(self, gateway: NodeId, watch: Watch) -> Watched:
        loop = asyncio.get_running_loop()
        until = loop.time() + LONGEST_WATCH_S
        while watch.version == self._version and not self._detached[gateway]:
            await self.news.wait(LONGEST_WATCH_S)
            self._proposals.require_current()
            if loop.time() >= until - 1:
                break
        return Watched(self.offers(), list(self._detached.pop(gateway, ())))

    def _front(self, lane: bytes) -> list[Run]:
        runs: list[Run] = []
        seen = 0
        for key, segment in islice(read_segments(self._group.store, lane), FRONT_SEGMENTS):
            runs.append(Run(keys.time_ms_of(key), len(segment.members)))
            seen += len(segment.members)
            if seen >= FRONT_TASKS:
                break
        runs[-1].count += read_head(self._group.store, lane).count - seen
        return runs
