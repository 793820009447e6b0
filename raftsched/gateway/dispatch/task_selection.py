"""Chooses, from what the partitions offer, the tasks to ask for on behalf of one worker."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from raftsched.core.api import Handling, Lane, Priority, Rotation, WorkClass
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.messages import ReadyRange

MAX_PARTITIONS_PER_ROUND = 8

Queue = tuple[str, str]  # as in `Lane.audience`
LaneCounts = dict[int, dict[bytes, int]]  # counts by partition and lane


@dataclass(slots=True)
class WorkerDemand:
    queues: list[Queue]
    types: frozenset[str]  # empty for all
    partitions: set[int]
    room: int
    free_slots: int
    free_reserve: int  # further slots, for critical tasks only
    holds_alone: bool


@dataclass(slots=True)
class Offer:
    lane: Lane
    offered: list[ReadyRange]  # A leader on this node shares these, so they must not change.
    unclaimed: list[ReadyRange]


def work_class_of(lane: Lane) -> WorkClass:
    return WorkClass(lane.tenant, lane.queue, lane.priority, lane.type)


class TaskSelector:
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
        """Count the tasks that fit as taken, until their leaders say otherwise."""
        demand = self._demand
        if demand.free_reserve > 0:
            self._room = self._free_slots = demand.free_reserve
            rotation.deal(
                [p for p in self._ranges if p.priority == Priority.CRITICAL], self._take_share
            )
        self._room, self._free_slots = demand.room, demand.free_slots
        rotation.deal(self._ranges, self._take_share)
        return self._wants

    def _take_share(self, work_class: WorkClass) -> int | None:
        # Large shares are cheap, and the rotation makes up for their coarseness afterwards.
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
                # If it waits for a slot, prefetching what comes after it would starve it.
                return taken or None
            if lane.handling == Handling.ALONE:
                count, self._holds_alone = 1, True
            lanes = self._wants.setdefault(partition, {})
            lanes[index] = lanes.get(index, 0) + count
            ready.count, taken = ready.count - count, taken + count
            self._free_slots -= count
            # A task that was prefetched beside it could be given its slot.
            self._room = self._free_slots if needs_slot else self._room - count
            if not ready.count:
                ranges.pop()
        return taken
