"""What every partition has ready, and the sharing of it among this gateway's workers."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from raftsched.concurrency import Signal
from raftsched.core.spec import Handling, Lane
from raftsched.errors import Unavailable
from raftsched.node.messages import Offers, Run, Watch
from raftsched.node.node import Node

MAX_PARTITIONS_A_ROUND = 8
# After a failover every worker attaches again. A few at a time keeps the new leader responsive.
ATTACHING_AT_ONCE = 16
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


@dataclass
class _Partition:
    down_since: float | None  # None while its leader answers
    version: tuple[int, int] = (0, 0)
    offers: Offers | None = None  # as they came, before any claim
    lanes: dict[Queue, list[tuple[Lane, bytes, list[Run]]]] = field(default_factory=dict)


class Exchange:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._partitions: dict[int, _Partition] = {}
        self._takers: dict[bytes, list[Taker]] = {}  # by session
        self._hungry: defaultdict[Queue, dict[Taker, None]] = defaultdict(dict)  # longest first
        self._wanted = Signal()
        self.attaching = asyncio.Semaphore(ATTACHING_AT_ONCE)

    def join(self, taker: Taker) -> None:
        for partition in self._node.topology.map.partitions:
            if partition not in self._partitions:
                self._partitions[partition] = _Partition(self._loop.time())
                self._node.tasks.spawn(self._watch(partition))
            elif not self._takers and self._partitions[partition].version == (0, 0):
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
                (lane.priority, run.due_ms, partition, index, lane.handling, run)
                for partition in sorted(appetite.partitions)
                for queue in appetite.queues
                for lane, index, front in self._partitions[partition].lanes.get(queue, ())
                if not appetite.types or lane.type in appetite.types
                for run in front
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

    def give_back(self, partition: int) -> None:
        """A claim came to nothing. The leader has no news to send, so nothing else undoes it."""
        known = self._partitions[partition]
        if known.offers is not None and known.offers.version == known.version:
            known.version = 0, 0
            self.update(partition, known.offers)

    def update(self, partition: int, offers: Offers) -> None:
        known = self._partitions[partition]
        if offers.version <= known.version:
            return
        known.version, known.offers, known.lanes = offers.version, offers, {}
        for index, runs in offers.lanes.items():
            lane = _lane_of(index)
            # A leader on this node shares its runs, and a claim changes them.
            front = [Run(run.due_ms, run.count) for run in runs]
            known.lanes.setdefault((lane.tenant, lane.queue), []).append((lane, index, front))
        for queue, lanes in known.lanes.items():
            for taker in list(self._hungry.get(queue, ())):
                taker.take_turn()
                if not any(front[-1].count for _, _, front in lanes):
                    break

    async def _watch(self, partition: int) -> None:
        known, node = self._partitions[partition], self._node
        term = 0
        while True:
            if not self._takers:
                known.version, known.lanes, term = (0, 0), {}, 0
                await self._wanted.wait()
            try:
                watched = await node.router.try_leader(partition, Watch(known.version))
            except Unavailable:
                if known.down_since is None:
                    known.down_since = self._loop.time()
                known.version, known.lanes, term = (0, 0), {}, 0
                await node.topology.changed.wait(RETRY_S)
                continue
            sessions = watched.detached
            if watched.offers.version[0] != term:  # Any notice may have been lost.
                term, known.down_since = watched.offers.version[0], None
                sessions = list(self._takers)
            for session in sessions:
                for taker in self._takers.get(session, ()):
                    taker.detach(partition)
            self.update(partition, watched.offers)
