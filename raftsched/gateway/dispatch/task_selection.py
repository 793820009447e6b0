"""Chooses, from what the partitions offer, the tasks to ask for on behalf of one worker."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from raftsched.core.api import Handling, Lane, Priority, Rotation, WorkClass
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.messages import ReadyRange

MAX_PARTITIONS_A_ROUND = 8

Queue = tuple[str, str]  # as in `Lane.audience`
Wants = dict[int, dict[bytes, int]]  # counts by partition and lane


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


class Claim:
    def __init__(
        self,
        appetite: WorkerDemand,
        policy: DispatchPolicy,
        offers: Iterable[tuple[int, bytes, Offer]],
    ) -> None:
        """Each offer comes with its partition and lane."""
        self._policy = policy
        self._appetite = appetite
        self._room = self._free_slots = 0
        self._holds_alone = appetite.holds_alone
        self._wants: Wants = {}
        self._runs: defaultdict[WorkClass, list[tuple[int, int, bytes, Lane, ReadyRange]]] = (
            defaultdict(list)
        )
        for partition, index, offer in offers:
            lane = offer.lane
            if runs := [(r.due_ms, partition, index, lane, r) for r in offer.unclaimed if r.count]:
                self._runs[work_class_of(lane)] += runs
        for runs in self._runs.values():
            runs.sort(key=itemgetter(0))
            runs.reverse()

    def make(self, rotation: Rotation) -> Wants:
        """Count the tasks that fit as taken, until their leaders say otherwise."""
        appetite = self._appetite
        if appetite.free_reserve > 0:
            self._room = self._free_slots = appetite.free_reserve
            rotation.deal([p for p in self._runs if p.priority == Priority.CRITICAL], self._give)
        self._room, self._free_slots = appetite.room, appetite.free_slots
        rotation.deal(self._runs, self._give)
        return self._wants

    def _give(self, place: WorkClass) -> int | None:
        # Large shares are cheap, and the rotation makes up for their coarseness afterwards.
        share = self._room if len(self._runs) == 1 else self._room // (4 * len(self._runs)) + 1
        runs, taken = self._runs[place], 0
        is_limited = self._policy.is_limited(place.tenant, place.queue, place.type)
        while runs:
            _, partition, index, lane, run = runs[-1]
            if lane.handling == Handling.ALONE and self._holds_alone:
                runs.pop()
                continue
            needs_slot = is_limited or lane.handling != Handling.PREFETCH
            count = min(run.count, share - taken, self._free_slots if needs_slot else self._room)
            is_too_wide = (
                len(self._wants) == MAX_PARTITIONS_A_ROUND and partition not in self._wants
            )
            if count <= 0 or is_too_wide:
                # If it waits for a slot, prefetching what comes after it would starve it.
                return taken or None
            if lane.handling == Handling.ALONE:
                count, self._holds_alone = 1, True
            lanes = self._wants.setdefault(partition, {})
            lanes[index] = lanes.get(index, 0) + count
            run.count, taken = run.count - count, taken + count
            self._free_slots -= count
            # A task that was prefetched beside it could be given its slot.
            self._room = self._free_slots if needs_slot else self._room - count
            if not run.count:
                runs.pop()
        return taken
