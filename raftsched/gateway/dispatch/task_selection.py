"""Chooses which of the ready tasks to lease for one worker.

The offered lanes are grouped into work classes, by tenant, queue, priority and type. A `Rotation`
decides whose turn it is, by priority and weight. Within a class, the earliest due tasks go first.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from raftsched.core.api import Handling, Lane, Priority, Rotation, WorkClass
from raftsched.gateway.dispatch.batches import BatchDemand
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.messages import ReadyRange

MAX_PARTITIONS_PER_ROUND = 8

Queue = tuple[str, str]  # a tenant and a queue, as in `Lane.audience`
LaneCounts = dict[int, dict[bytes, int]]  # how many tasks to lease, by partition and lane


@dataclass(slots=True)
class WorkerDemand:
    """What a worker serves, and how many more tasks it can take now."""

    queues: list[Queue]
    types: frozenset[str]  # empty for all
    # Those that it can lease from now.
    partitions: set[int]
    # Its free slots, plus the tasks that it can prefetch.
    room: int
    free_slots: int
    free_reserve: int  # further slots, for critical tasks only
    # It already holds a task with `Handling.ALONE`, and may not take another.
    holds_alone: bool
    batches: BatchDemand | None = None  # If set, `BatchSelector` makes the selection.


@dataclass(slots=True)
class Offer:
    """The ready tasks of one lane: as the leader offered them, and less this gateway's claims."""

    lane: Lane
    offered: list[ReadyRange]  # A leader on this node shares these, so they must not change.
    unclaimed: list[ReadyRange]


def work_class_of(lane: Lane) -> WorkClass:
    return WorkClass(lane.tenant, lane.queue, lane.priority, lane.type)


class TaskSelector:
    """Makes one selection for one worker."""

    def __init__(
        self,
        demand: WorkerDemand,
        policy: DispatchPolicy,
        offers: Iterable[tuple[int, bytes, Offer]],
    ) -> None:
        """Each offer comes with its partition and lane."""
        self._policy = policy
        self._demand = demand
        self._room = self._free_slots = 0
        self._is_in_reserve = demand.free_reserve > 0  # The reserved slots are dealt first.
        self._holds_alone = demand.holds_alone
        self._wants: LaneCounts = {}
        self._ranges: defaultdict[WorkClass, list[tuple[int, int, bytes, Lane, ReadyRange]]] = (
            defaultdict(list)
        )
        for partition, index, offer in offers:
            lane = offer.lane
            if ranges := [
                (r.due_ms, partition, index, lane, r) for r in offer.unclaimed if r.count
            ]:
                self._ranges[work_class_of(lane)] += ranges
        for ranges in self._ranges.values():
            ranges.sort(key=itemgetter(0))
            ranges.reverse()

    def select(self, rotation: Rotation) -> LaneCounts:
        """Chooses tasks that fit the worker, and subtracts them from the unclaimed counts."""
        demand = self._demand
        if self._is_in_reserve:
            self._room = self._free_slots = demand.free_reserve
            rotation.deal(
                [p for p in self._ranges if p.priority == Priority.CRITICAL], self._take_share
            )
            self._is_in_reserve = False
        self._room, self._free_slots = demand.room, demand.free_slots
        rotation.deal(self._ranges, self._take_share)
        return self._wants

    def _take_share(self, work_class: WorkClass) -> int | None:
        """Takes one turn's tasks from a class, and returns how many.

        It returns 0 if the class has nothing left, and None if it has tasks that do not fit now.
        """
        # Large shares cost less to compute, and the rotation evens out the error in later turns.
        share = self._room if len(self._ranges) == 1 else self._room // (4 * len(self._ranges)) + 1
        ranges, taken = self._ranges[work_class], 0
        is_limited = self._policy.is_limited(work_class.tenant, work_class.queue, work_class.type)
        while ranges:
            _, partition, index, lane, ready = ranges[-1]
            if lane.handling == Handling.ALONE and self._holds_alone:
                ranges.pop()
                continue
            needs_slot = is_limited or lane.handling != Handling.PREFETCH
            count = min(ready.count, share - taken, self._free_slots if needs_slot else self._room)
            is_too_wide = (
                len(self._wants) == MAX_PARTITIONS_PER_ROUND and partition not in self._wants
            )
            if count <= 0 or is_too_wide:
                # Stop here. If this task needs a slot, prefetching later tasks would starve it.
                return taken or None
            if lane.handling == Handling.ALONE:
                count, self._holds_alone = 1, True
            lanes = self._wants.setdefault(partition, {})
            lanes[index] = lanes.get(index, 0) + count
            ready.count, taken = ready.count - count, taken + count
            self._free_slots -= count
            # Prefetch nothing beside a task that needs a slot, or that slot could be taken from it.
            self._room = self._free_slots if needs_slot else self._room - count
            if not ready.count:
                ranges.pop()
        return taken
