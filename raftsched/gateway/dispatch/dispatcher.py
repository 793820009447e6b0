"""Chooses which of this gateway's workers gets the tasks that become ready.

Each partition's leader publishes offers: how many tasks are ready in each lane, which is a group of
tasks that are interchangeable to a worker (see `Lane`). The dispatcher keeps a copy of them. When a
queue's offers change, its waiting workers claim tasks, starting with the one that has waited
longest. A worker that gains room claims for itself, and waits only if it finds nothing.

The node's status says how much room its workers have, and leaders offer new tasks first to
gateways with room; see `node/leader/leasing/watchers.py`. A claim only lowers this gateway's copy
of the counts. If others claim the same tasks, the leader decides when it grants the leases.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Protocol

from raftsched.concurrency import Wakeup, Window
from raftsched.core.api import Rotation, lane_of
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.batch_selection import BatchSelector
from raftsched.gateway.dispatch.introductions import Introductions
from raftsched.gateway.dispatch.task_selection import (
    LaneCounts,
    Offer,
    Queue,
    TaskSelector,
    WorkerDemand,
)
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.messages import (
    NO_VERSION,
    Offers,
    Pushed,
    ReadyRange,
    Version,
    WatchOffers,
)
from raftsched.node.node import Node

MAX_ROTATIONS = 1024
# After a failover every worker attaches again. A few at a time keeps the new leader responsive.
ATTACHING_AT_ONCE = 16
# Reports beyond this number wait in the gateway. At the leader they would time out and be sent
# again, until the leader did nothing but apply repeats.
REPORTS_AT_ONCE = 3000  # for each partition
RETRY_S = 0.02


class WaitingWorker(Protocol):
    """What the dispatcher needs of a `WorkerLeaser`."""

    session: bytes

    def claim_tasks(self) -> None: ...

    def detach(self, partition: int) -> None: ...

    def follow_splits(self) -> None: ...

    def find_leader(self, partition: int) -> None: ...

    def lose_leader(self, partition: int) -> None: ...

    def take_pushed(self, pushed: Pushed) -> None: ...


@dataclass
class _PartitionOffers:
    """This gateway's copy of one partition's offers, by queue and lane."""

    version: Version = NO_VERSION
    offers: dict[Queue, dict[bytes, Offer]] = field(default_factory=dict)
    has_more: bool = False  # The leader has more offers than it has sent so far.

    def offer(self, index: bytes) -> Offer | None:
        return self.offers.get(lane_of(index).audience, {}).get(index)


class Dispatcher:
    """Shares the partitions' ready tasks among the workers that are connected to this node."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._partitions: dict[int, _PartitionOffers] = {}
        self._offering: dict[int, _PartitionOffers] = {}  # those of them that have any offer
        self.down: dict[int, float] = {}  # partitions whose leaders do not answer, and since when
        self._workers: dict[bytes, list[WaitingWorker]] = {}  # by session
        # For each queue, its workers in the order in which they began to wait.
        self._waiting: defaultdict[Queue, dict[WaitingWorker, None]] = defaultdict(dict)
        self._wanted = Wakeup()
        self._rotations = lru_cache(MAX_ROTATIONS)(lambda *_: Rotation(self.policy.weight_of))
        self.policy = DispatchPolicy(node.settings)
        self.introductions = Introductions(node, self._detach)
        self.attaching = asyncio.Semaphore(ATTACHING_AT_ONCE)
        self.reporting: defaultdict[int, Window] = defaultdict(lambda: Window(REPORTS_AT_ONCE))
        node.topology.on_split.append(self._follow_splits)
        node.pushes.receive = self._pass_on

    def join(self, worker: WaitingWorker) -> None:
        for partition in () if self._workers else self._node.topology.map.partitions:
            if partition not in self._partitions:
                self._begin_watching(partition)
            elif self._partitions[partition].version == NO_VERSION:
                # The partition was not watched while there were no workers.
                self.down[partition] = self._loop.time()
        self._workers.setdefault(worker.session, []).append(worker)
        self._wanted.notify()

    def leave(self, worker: WaitingWorker, queues: list[Queue]) -> None:
        self.stop_waiting(worker, queues)
        self._workers[worker.session].remove(worker)
        if not self._workers[worker.session]:
            del self._workers[worker.session]

    def wait_for_work(self, worker: WaitingWorker, queues: list[Queue]) -> None:
        for queue in queues:
            self._waiting[queue][worker] = None

    def stop_waiting(self, worker: WaitingWorker, queues: list[Queue]) -> None:
        for queue in queues:
            self._waiting[queue].pop(worker, None)
            if not self._waiting[queue]:
                del self._waiting[queue]

    @property
    def is_catching_up(self) -> bool:
        return any(known.has_more for known in self._partitions.values())

    def rotation(self, queues: tuple[Queue, ...], types: frozenset[str]) -> Rotation:
        """The fair-share state for workers that serve these queues and types.

        Such workers share it, so that weights also hold across separate LeaseTasks calls.
        """
        return self._rotations(queues, types)

    def claim(self, demand: WorkerDemand, rotation: Rotation) -> LaneCounts:
        """Selects ready tasks for one worker, and marks them as taken in this gateway's offers."""
        offers = [
            (partition, index, offer)
            for partition in sorted(demand.partitions, key=self._rank)
            for queue in demand.queues
            for index, offer in self._partitions[partition].offers.get(queue, {}).items()
            if not demand.types or offer.lane.type in demand.types
        ]
        selector = TaskSelector if demand.batches is None else BatchSelector
        return selector(demand, self.policy, offers).select(rotation) if offers else {}

    def partitions_with_tasks(self, queues: list[Queue], types: frozenset[str]) -> set[int]:
        """Those that offer tasks of these queues and types which no worker here has claimed."""
        return {
            partition
            for partition, known in self._offering.items()
            for queue in queues
            for offer in known.offers.get(queue, {}).values()
            if offer.unclaimed[-1].count and (not types or offer.lane.type in types)
        }

    def version(self, partition: int) -> Version:
        return self._partitions[partition].version

    def release_claim(self, partition: int, lanes: Iterable[bytes]) -> None:
        """Makes the lanes' tasks available again, after a claim that led to no lease.

        Nothing changed at the leader, so it will send no update that would undo the claim.
        """
        offers = {index: self._partitions[partition].offer(index) for index in lanes}
        self._put(partition, {index: offer.offered for index, offer in offers.items() if offer})

    def update(self, partition: int, offers: Offers) -> None:
        """Applies a leader's changes to its offers, unless they are stale or leave a gap."""
        known = self._partitions[partition]
        if offers.since <= known.version < offers.version:
            if offers.since == NO_VERSION:
                self._forget(partition)
            known.version, known.has_more = offers.version, offers.has_more
            self._put(partition, offers.lanes)

    def _rank(self, partition: int) -> tuple[bool, int]:
        """Orders the partitions whose tasks are equally urgent, as in a herd.

        Each gateway has its own order, or all would queue at one leader while the others idled.
        """
        topology = self._node.topology
        is_remote = topology.leader_of(partition) != topology.me
        return is_remote, (partition + topology.me) % len(self._partitions)

    def _forget(self, partition: int) -> None:
        known = self._partitions[partition]
        known.version, known.offers, known.has_more = NO_VERSION, {}, False
        self._offering.pop(partition, None)

    def _has_no_room_for(self, offer: Offer | None) -> bool:
        if offer is None or not offer.unclaimed[-1].count:
            return False
        rooms = self._node.host.rooms
        return not rooms.for_lane(rooms.own, offer.lane).tasks

    def _begin_watching(self, partition: int) -> None:
        self._partitions[partition] = _PartitionOffers()
        self.down[partition] = self._loop.time()
        self._node.tasks.spawn(self._watch(partition))

    def _follow_splits(self) -> None:
        if self._workers:
            for partition in self._node.topology.map.partitions[len(self._partitions) :]:
                self._begin_watching(partition)
        for workers in self._workers.values():
            for worker in workers:
                worker.follow_splits()

    def _detach(self, partition: int, session: bytes) -> None:
        for worker in self._workers.get(session, ()):
            worker.detach(partition)

    def _pass_on(self, pushed: Pushed) -> None:
        for worker in self._workers.get(pushed.session, ()):
            worker.take_pushed(pushed)

    def _put(self, partition: int, lane_heads: dict[bytes, list[ReadyRange]]) -> None:
        """Replaces the offers of these lanes, and wakes the workers that wait for their queues."""
        known = self._partitions[partition].offers
        changed: dict[Queue, None] = {}
        for index, ranges in lane_heads.items():
            lane = lane_of(index)
            queue = lane.audience
            if ranges:
                unclaimed = [ReadyRange(ready.due_ms, ready.count) for ready in ranges]
                known.setdefault(queue, {})[index] = Offer(lane, ranges, unclaimed)
            elif known.get(queue, {}).pop(index, None) and not known[queue]:
                del known[queue]
            changed[queue] = None
        if known:
            self._offering[partition] = self._partitions[partition]
        else:
            self._offering.pop(partition, None)
        # An emptied lane counts too: a worker may have been keeping a slot for it.
        for queue in changed:
            self._offer_to_waiting_workers(queue, known)

    def _offer_to_waiting_workers(
        self, queue: Queue, offers: dict[Queue, dict[bytes, Offer]]
    ) -> None:
        """Chooses the workers: each claims in turn, longest waiting first, while tasks remain."""
        for worker in list(self._waiting.get(queue, ())):
            worker.claim_tasks()
            if not any(offer.unclaimed[-1].count for offer in offers.get(queue, {}).values()):
                break

    async def _watch(self, partition: int) -> None:
        """Long-polls a partition's leader for changes to its offers, while there are workers."""
        known, node = self._partitions[partition], self._node
        term = 0
        declined: tuple[bytes, ...] = ()
        await node.settings.loaded()
        while True:
            if not self._workers:
                self._forget(partition)
                term = 0
                await self._wanted.wait()
            leader = node.topology.leader_of(partition)
            # Out of touch, it asks for all the offers, so that the leader answers at once.
            watch = WatchOffers(known.version, declined) if term else WatchOffers(NO_VERSION)
            try:
                watched = await node.router.try_leader(partition, watch)
            except Unavailable:
                if partition not in self.down:
                    self.down[partition] = self._loop.time()
                    for worker in chain.from_iterable(self._workers.values()):
                        worker.lose_leader(partition)
                self._forget(partition)
                term = 0
                await node.topology.changed.wait(RETRY_S)
                continue
            # There is a new leader, or contact was lost. A notice to attach again may have been
            # missed, so every session that may have leases there attaches again.
            if leader is not None and watched.offers.version[0] != term:
                term = watched.offers.version[0]
                self.down.pop(partition, None)
                self._forget(partition)
                self.introductions.repeat(leader)
                for worker in chain.from_iterable(self._workers.values()):
                    worker.find_leader(partition)
            for session in watched.detached:
                self._detach(partition, session)
            self.update(partition, watched.offers)
            declined = tuple(
                index for index in watched.offers.lanes if self._has_no_room_for(known.offer(index))
            )
            if known.has_more:
                # Yield, since a leader on this node answers without doing so.
                await asyncio.sleep(0)
