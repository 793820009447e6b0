"""Groups items into batches, by size, bytes and time. The caller gives the time and locks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from raftsched.v1.worker_service_pb2 import LeasedTask
from raftsched.worker.handler import BatchLimits
from raftsched.worker.task_context import Context

C = TypeVar("C", bound=Context)

# A tenant, a queue and a type. Only items of one kind share a batch.
Kind = tuple[str, str, str]

# Each failure divides the size of an item's next batch by this. With the default of four attempts,
# 500 becomes 63, 8 and 1.
SHRINK_FACTOR = 8
# A batch closes this long before the start deadline of any of its items.
EXPIRY_MARGIN_S = 1.0


def kind_of(item: Context) -> Kind:
    return item.tenant, item.queue, item.type


def retry_size(task: LeasedTask, max_size: int) -> int:
    """The largest batch in which an item may be tried again, or 0 if it has not failed before.

    An item that has only one chance left runs alone, so that no other can make it a dead letter.
    """
    failures, lost_leases = task.failures, task.lost_leases
    if not (failures or lost_leases):
        return 0
    options = task.options
    if 0 < failures >= options.max_attempts - 1 or 0 < lost_leases >= options.max_lost_leases - 1:
        return 1
    return max(math.ceil(max_size * SHRINK_FACTOR ** -float(failures + lost_leases)), 1)


@dataclass(eq=False)
class Group(Generic[C]):
    """The items of one batch, while they gather."""

    kind: Kind
    retry_size: int
    limits: BatchLimits
    closes_s: float
    item_bytes: dict[C, int] = field(default_factory=dict)
    total_bytes: int = 0

    @property
    def items(self) -> list[C]:
        return list(self.item_bytes)


class Gatherer(Generic[C]):
    """Holds the open groups: for each kind, one of new items and one for each size of retry."""

    def __init__(self) -> None:
        self._open: dict[tuple[Kind, int], Group[C]] = {}
        # For kinds whose batches reach `max_bytes` first: about how many items that takes. A worker
        # asks for no more, since the cluster counts only items.
        self.fitting: dict[Kind, int] = {}

    def __iter__(self) -> Iterator[Group[C]]:
        return iter(self._open.values())

    def add(self, item: C, limits: BatchLimits, now_s: float, unix_s: float) -> list[Group[C]]:
        """Add an item, and return the groups that this closes. `unix_s` is now, as a timestamp."""
        task, kind, closed = item.leased, kind_of(item), []
        size = retry_size(task, limits.max_size)
        item_bytes = len(task.payload) + len(task.inputs)
        group = self._open.get((kind, size))
        if group is not None and group.total_bytes + item_bytes > limits.max_bytes:
            closed.append(self._close(group))
            self._note_fit(group, len(group.item_bytes))
            group = None
        if group is None:
            group = self._open[kind, size] = Group(kind, size, limits, now_s + limits.max_wait_s)
        group.item_bytes[item] = item_bytes
        group.total_bytes += item_bytes
        if task.HasField("expire_time"):
            left_s = task.expire_time.ToMicroseconds() / 1e6 - unix_s
            group.closes_s = min(group.closes_s, now_s + left_s - EXPIRY_MARGIN_S)
        if group.total_bytes >= limits.max_bytes:
            closed.append(self._close(group))
            self._note_fit(group, len(group.item_bytes))
        elif len(group.item_bytes) >= (size or self.fitting.get(kind, limits.max_size)):
            closed.append(self._close(group))
        return closed

    def remove(self, item: C) -> None:
        for key, group in self._open.items():
            if item in group.item_bytes:
                group.total_bytes -= group.item_bytes.pop(item)
                if not group.item_bytes:
                    del self._open[key]
                return

    def close_due(self, now_s: float) -> list[Group[C]]:
        """Close the groups that have waited long enough, and return them."""
        return [self._close(each) for each in list(self) if each.closes_s <= now_s]

    def _close(self, group: Group[C]) -> Group[C]:
        del self._open[group.kind, group.retry_size]
        if group.kind in self.fitting:  # The items may have become smaller.
            share = max(group.total_bytes, 1) / group.limits.max_bytes
            self._note_fit(group, max(int(len(group.item_bytes) / share), 1))
        return group

    def _note_fit(self, group: Group[C], count: int) -> None:
        if group.retry_size:
            return
        if count < group.limits.max_size:
            self.fitting[group.kind] = count
        else:
            self.fitting.pop(group.kind, None)
