"""What every partition has ready, and the sharing of it among this gateway's workers."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from raftsched.concurrency import Signal, Window
from raftsched.core.spec import Handling, Lane
from raftsched.errors import Unavailable
from raftsched.node.messages import NO_VERSION, Offers, Run, Version, Watch
from raftsched.node.node import Node

MAX_PARTITIONS_A_ROUND = 8
# After a failover every worker attaches again. A few at a time keeps the new leader responsive.
ATTACHING_AT_ONCE = 16
# Reports beyond this wait here. At the leader they would time out unanswered and be sent again,
# until it did nothing but apply repeats.
REPORTS_AT_ONCE = 3000  # for each partition
RETRY_S = 0.02

Queue = tuple[str, str]  # tenant, name
Wants = dict[int, dict[bytes, int]]  # counts by partition and lane

_lane_of = lru_cache(4096)(Lane.of)


@dataclass(slots=True)
class Appetite:
    queues: list[Queue]
    types: frozenset[str]  # empty for all
    partitions: set[int]
    room: int
    free_slots: int
    holds_alone: bool


class Taker(Protocol):
    session: bytes

    def take_turn(self) -> None: ...

    def detach(self, partition: int) -> None: ...


@dataclass(slots=True)
class _Offer:
    lane: Lane
    offered: list[Run]  # A leader on this node shares these, so they must not change.
    unclaimed: list[Run]


@dataclass
class _Partition:
    down_since: float | None  # None while its leader answers
    version: Version = NO_VERSION
    offers: dict[Queue, dict[bytes, _Offer]] = field(default_factory=dict)

    def forget(self) -> None:
        self.version, self.offers = NO_VERSION, {}


class Exchange:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._partitions: dict[int, _Partition] = {}
        self._takers: dict[bytes, list[Taker]] = {}  # by session
        self._hungry: defaultdict[Queue, dict[Taker, None]] = defaultdict(dict)  # longest first
        self._wanted = Signal()
        self.attaching = asyncio.Semaphore(ATTACHING_AT_ONCE)
        self.reporting: defaultdict[int, Window] = defaultdict(lambda: Window(REPORTS_AT_ONCE))

    def join(self, taker: Taker) -> None:
        for partition in self._node.topology.map.partitions:
            if partition not in self._partitions:
                self._partitions[partition] = _Partition(self._loop.time())
                self._node.tasks.spawn(self._watch(partition))
            elif not self._takers and self._partitions[partition].version == NO_VERSION:
                self._partitions[partition].down_since = self._loop.time()  # Its watch had paused.
        self._takers.setdefault(taker.session, []).append(taker)
        self._wanted.notify()

    def leave(self, taker: Taker, queues: list[Queue]) -> None:
        self.stop_waiting(taker, queues)
        self._takers[taker.session].remove(taker)
        if not self._takers[taker.session]:
            del self._takers[taker.session]

    def wait_for_work(self, taker: Taker, queues: list[Queue]) -> None:
        for queue in queues:
            self._hungry[queue][taker] = None

    def stop_waiting(self, taker: Taker, queues: list[Queue]) -> None:
        for queue in queues:
            self._hungry[queue].pop(taker, None)
            if not self._hungry[queue]:
                del self._hungry[queue]

    def down_since(self, partition: int) -> float | None:
        return self._partitions[partition].down_since

    def claim(self, appetite: Appetite) -> Wants:
        """Count the most urgent tasks that fit as taken, until their leaders say otherwise."""
        runs = sorted(
            (
                (offer.lane.priority, run.due_ms, partition, index, offer.lane.handling, run)
                for partition in sorted(appetite.partitions)
                for queue in appetite.queues
                for index, offer in self._partitions[partition].offers.get(queue, {}).items()
                if not appetite.types or offer.lane.type in appetite.types
                for run in offer.unclaimed
                if run.count
            ),
            key=lambda offered: offered[:2],
        )
        wants: Wants = {}
        taken, holds_alone = 0, appetite.holds_alone
        for _, _, partition, index, handling, run in runs:
            if taken == appetite.room or (
                len(wants) == MAX_PARTITIONS_A_ROUND and partition not in wants
            ):
                break
            limit = appetite.room if handling == Handling.PREFETCH else appetite.free_slots
            count = min(run.count, limit - taken)
            if handling == Handling.ALONE:
                if holds_alone:
                    continue
                count, holds_alone = min(count, 1), count > 0
            if count <= 0:
                break  # It waits for a slot. Prefetching what is less urgent would starve it.
            lanes = wants.setdefault(partition, {})
            lanes[index] = lanes.get(index, 0) + count
            run.count -= count
            taken += count
        return wants

    def version(self, partition: int) -> Version:
        return self._partitions[partition].version

    def give_back(self, partition: int, lanes: Iterable[bytes]) -> None:
        """A claim came to nothing. The leader has no news to send, so nothing else undoes it."""
        known = self._partitions[partition].offers
        offers = {index: known.get(_lane_of(index)[:2], {}).get(index) for index in lanes}
        self._put(partition, {index: offer.offered for index, offer in offers.items() if offer})

    def update(self, partition: int, offers: Offers) -> None:
        known = self._partitions[partition]
        if offers.since <= known.version < offers.version:
            if offers.since == NO_VERSION:
                known.forget()
            known.version = offers.version
            self._put(partition, offers.lanes)

    def _put(self, partition: int, fronts: dict[bytes, list[Run]]) -> None:
        known = self._partitions[partition].offers
        changed: dict[Queue, None] = {}
        for index, runs in fronts.items():
            lane = _lane_of(index)
            queue = lane.tenant, lane.queue
            if runs:
                unclaimed = [Run(run.due_ms, run.count) for run in runs]
                known.setdefault(queue, {})[index] = _Offer(lane, runs, unclaimed)
            elif known.get(queue, {}).pop(index, None) and not known[queue]:
                del known[queue]
            changed[queue] = None
        # An emptied lane counts too: a worker may have been keeping a slot for it.
        for queue in changed:
            for taker in list(self._hungry.get(queue, ())):
                taker.take_turn()
                if not any(offer.unclaimed[-1].count for offer in known.get(queue, {}).values()):
                    break

    async def _watch(self, partition: int) -> None:
        known, node = self._partitions[partition], self._node
        term = 0
        while True:
            if not self._takers:
                known.forget()
                term = 0
                await self._wanted.wait()
            try:
                watched = await node.router.try_leader(partition, Watch(known.version))
            except Unavailable:
                if known.down_since is None:
                    known.down_since = self._loop.time()
                known.forget()
                term = 0
                await node.topology.changed.wait(RETRY_S)
                continue
            sessions = watched.detached
            if watched.offers.version[0] != term:  # Any notice may have been lost.
                term, known.down_since = watched.offers.version[0], None
                sessions = list(self._takers)
                known.forget()
            for session in sessions:
                for taker in self._takers.get(session, ()):
                    taker.detach(partition)
            self.update(partition, watched.offers)
