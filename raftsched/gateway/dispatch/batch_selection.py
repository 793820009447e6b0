"""Chooses ready tasks for a worker that runs some types in batches.

To begin a batch takes a slot and one turn of the rotation, just as one plain task does, so neither
sort of work starves the other. To fill a batch that has begun takes neither.
"""

from collections import Counter

from raftsched.core.api import Handling, Priority, Rotation, WorkClass
from raftsched.gateway.dispatch.holdings import Kind
from raftsched.gateway.dispatch.task_selection import (
    MAX_PARTITIONS_PER_ROUND,
    LaneCounts,
    TaskSelector,
)


class BatchSelector(TaskSelector):
    """Makes one selection for a worker whose demand has `batches`."""

    def select(self, rotation: Rotation) -> LaneCounts:
        assert self._demand.batches is not None
        self._batching = self._demand.batches
        self._left = self._batching.max_tasks
        self._slots = Counter({kind: each.slots for kind, each in self._batching.counts.items()})
        self._lacking = Counter({kind: n.lacking for kind, n in self._batching.counts.items()})
        if self._demand.room >= 0:  # Otherwise the worker already has more than it can run.
            for work_class in sorted(self._ranges, key=lambda each: each.priority):
                self._fill_begun(work_class)
        return super().select(rotation)

    def _fill_begun(self, work_class: WorkClass) -> None:
        """Fills a batch from an earlier selection, which may take its slot only once it is full."""
        kind, demand = _kind_of(work_class), self._demand
        if not self._lacking[kind]:
            return
        self._fill(work_class)
        if self._lacking[kind] or not self._batching.batches.types[kind[2]].gathers_without_slot:
            return
        self._slots[kind] += 1
        if work_class.priority == Priority.CRITICAL and demand.free_reserve:
            demand.free_reserve -= 1
        else:
            demand.room, demand.free_slots = demand.room - 1, demand.free_slots - 1

    def _take_share(self, work_class: WorkClass) -> int | None:
        if work_class.type not in self._batching.batches.types:
            return super()._take_share(work_class)
        kind, ranges = _kind_of(work_class), self._ranges[work_class]
        self._fill(work_class)  # A more urgent class may have begun a batch in this selection.
        if not self._has_tasks(work_class) or self._left <= 0 or not self._may_begin(kind):
            return 0
        _, partition, _, lane, _ = ranges[-1]
        is_limited = self._policy.is_limited(*kind)
        needs_slot = is_limited or lane.handling != Handling.PREFETCH
        if (self._free_slots if needs_slot else self._room) <= 0 or self._is_too_wide(partition):
            return None
        self._slots[kind] += 1
        self._free_slots -= 1
        self._room = self._free_slots if needs_slot else self._room - 1
        if lane.handling == Handling.ALONE:
            self._holds_alone = True
            self._take(work_class, 1)
        else:
            self._lacking[kind] = self._batching.batches.max_size(kind)
            self._fill(work_class)
        return 1

    def _may_begin(self, kind: Kind) -> bool:
        # A batch that could not be filled waits, unless its kind would then have none at all.
        room = self._batching.room - (self._batching.max_tasks - self._left)
        if self._slots[kind] and room < self._batching.batches.max_size(kind):
            return False
        # Prefetch is measured in small tasks, so it is allowed only one batch beyond the slots.
        return self._slots[kind] <= self._batching.slots

    def _fill(self, work_class: WorkClass) -> None:
        """Adds the class's tasks to the batch that is gathering, if there is one."""
        kind, ranges = _kind_of(work_class), self._ranges[work_class]
        while (most := min(self._lacking[kind], self._left)) > 0 and self._has_tasks(work_class):
            _, partition, _, lane, _ = ranges[-1]
            if lane.handling == Handling.ALONE or self._is_too_wide(partition):
                return
            self._lacking[kind] -= self._take(work_class, most)

    def _has_tasks(self, work_class: WorkClass) -> bool:
        ranges = self._ranges[work_class]
        while ranges and self._holds_alone and ranges[-1][3].handling == Handling.ALONE:
            ranges.pop()
        return bool(ranges)

    def _is_too_wide(self, partition: int) -> bool:
        return len(self._wants) == MAX_PARTITIONS_PER_ROUND and partition not in self._wants

    def _take(self, work_class: WorkClass, most: int) -> int:
        """Claims tasks from the class's earliest range, and returns how many."""
        ranges = self._ranges[work_class]
        _, partition, index, _, ready = ranges[-1]
        count = min(ready.count, most)
        lanes = self._wants.setdefault(partition, {})
        lanes[index] = lanes.get(index, 0) + count
        ready.count -= count
        self._left -= count
        if not ready.count:
            ranges.pop()
        return count


def _kind_of(work_class: WorkClass) -> Kind:
    return work_class.tenant, work_class.queue, work_class.type
