"""Counts a worker's slots when it runs some task types in batches.

The worker forms the batches. The gateway only needs to know how many slots they take and how many
more tasks fit. It assumes that the tasks it has sent fill one batch after another, so it never
waits for the worker to say so. The worker corrects it about batches that it has closed early.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raftsched import limits
from raftsched.core.api import lane_of
from raftsched.gateway import fields
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.v1 import worker_service_pb2 as pb

# A tenant, a queue and a type. Only tasks of one kind share a batch.
Kind = tuple[str, str, str]


class _Type(NamedTuple):
    max_size: int
    gathers_without_slot: bool


class _Usage(NamedTuple):
    """The batches of one kind that take no more new tasks, as the worker last described them."""

    tasks: int = 0
    slots: int = 0
    max_size: int = 0


class WorkerBatches:
    """What a worker has said about its batches. It is false if the worker has no batch types."""

    def __init__(self) -> None:
        self.types: dict[str, _Type] = {}
        self._usage: dict[Kind, _Usage] = {}

    def __bool__(self) -> bool:
        return bool(self.types)

    def update(self, capacity: pb.Capacity, tenants: ServedTenants) -> None:
        fields.batch(capacity.batch_types, "batch_types", limits.MAX_WORKER_NAMES)
        fields.batch(capacity.batch_usage, "batch_usage")
        self.types = {
            fields.name(each.type, "a batch's type"): _Type(
                fields.number(each.max_size, "max_size", 1, limits.MAX_BATCH_SIZE),
                each.gathers_without_slot,
            )
            for each in capacity.batch_types
        }
        most = 4 * limits.MAX_WORKER_TASKS
        self._usage = {
            (tenants.tenant_of(each.tenant), each.queue or limits.DEFAULT_QUEUE, each.type): _Usage(
                fields.number(each.tasks, "a batch usage's tasks", 0, most),
                fields.number(each.slots, "a batch usage's slots", 0, most),
                fields.number(each.max_size, "max_size", 0, limits.MAX_BATCH_SIZE),
            )
            for each in capacity.batch_usage
            if each.type in self.types
        }

    def describe(self) -> list[pb.BatchType]:
        return [pb.BatchType(type=name, **each._asdict()) for name, each in self.types.items()]

    def max_size(self, kind: Kind) -> int:
        return self._usage.get(kind, _Usage()).max_size or self.types[kind[2]].max_size

    def count(
        self, held: Iterable[Mapping[Kind, set[int]]], wanted: Iterable[Mapping[bytes, int]]
    ) -> dict[Kind, "BatchCount"]:
        """Counts batches, given the held leases by kind and the tasks on their way by lane."""
        tasks = Counter(dict.fromkeys(self._usage, 0))
        for by_kind in held:
            for kind, tokens in by_kind.items():
                tasks[kind] += len(tokens)
        for by_lane in wanted:
            for index, count in by_lane.items():
                lane = lane_of(index)
                tasks[lane.tenant, lane.queue, lane.type] += count
        return {kind: self._count(kind, n) for kind, n in tasks.items() if kind[2] in self.types}

    def _count(self, kind: Kind, tasks: int) -> "BatchCount":
        usage, size = self._usage.get(kind, _Usage()), self.max_size(kind)
        full, gathering = divmod(max(tasks - usage.tasks, 0), size)
        keeps_slot = gathering > 0 and not self.types[kind[2]].gathers_without_slot
        return BatchCount(tasks, usage.slots + full + keeps_slot, -gathering % size)


class BatchCount(NamedTuple):
    """A worker's batches of one kind."""

    tasks: int = 0
    slots: int = 0
    lacking: int = 0  # how many more tasks fit in the batch that is gathering, if there is one


@dataclass(slots=True)
class BatchDemand:
    """The part of a `WorkerDemand` that is about batches."""

    batches: WorkerBatches
    counts: dict[Kind, BatchCount]
    slots: int  # all of the worker's
    max_tasks: int  # in all batches together, now

    @property
    def is_gathering(self) -> bool:
        return self.max_tasks > 0 and any(each.lacking for each in self.counts.values())
