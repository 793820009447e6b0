"""Counts a worker's slots when it runs some task types in batches.

The worker forms the batches. The gateway only needs to know how many slots they take and how many
more tasks fit. It assumes that the tasks it has sent fill one batch after another, so it never
waits for the worker to say so. The worker corrects it about batches that it has closed early.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raftsched import limits
from raftsched.core.api import Priority, decode_spec, lane_of
from raftsched.gateway import fields
from raftsched.gateway.dispatch.holdings import HeldLeases, Holdings, Kind
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.node.leader.leasing.messages import Delivery
from raftsched.v1 import worker_service_pb2 as pb

_Claimed = Mapping[int, Mapping[bytes, int]]  # tasks about to be asked for, by partition and lane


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

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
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

    def mark(self, held: HeldLeases, tasks: Iterable[Delivery]) -> None:
        """Records which of these new leases are of batch types."""
        for each in tasks:
            if (spec := decode_spec(each.spec)).type in self.types:
                held.batched.setdefault((spec.tenant, spec.queue, spec.type), set()).add(each.token)

    def demand(self, claimed: _Claimed, slots: int, most_tasks: int) -> "BatchDemand":
        # All that the worker holds, until it has the receipts, must fit in its next Hello.
        room = limits.MAX_WORKER_TASKS - sum(
            len(each.unreported) + len(each.reported) + sum(each.wants.values())
            for each in self._holdings.values()
        )
        return BatchDemand(self, self._counts(claimed), slots, room, min(room, most_tasks))

    def tasks_without_slots(self, claimed: _Claimed) -> int:
        """How many fewer slots the batches take than they have tasks."""
        return sum([each.tasks - each.slots for each in self._counts(claimed).values()])

    def critical_without_slots(self) -> int:
        """Like `tasks_without_slots`, for the critical tasks alone.

        The worker does not say which batches they are in. So they are taken to be in the batch that
        is gathering, and then in as few others as possible, so the reserve stays free if in doubt.
        """
        critical = Counter[Kind]()
        for held in self._holdings.values():
            for kind, tokens in held.batched.items():
                critical[kind] += len(tokens & held.critical)
            for index, wanted in held.wants.items():
                if (lane := lane_of(index)).priority == Priority.CRITICAL:
                    critical[lane.tenant, lane.queue, lane.type] += wanted
        without_slots = 0
        for kind, count in self._counts({}).items():
            size, gathers_without_slot = (
                self.max_size(kind),
                self.types[kind[2]].gathers_without_slot,
            )
            gathering = -count.lacking % size if gathers_without_slot else 0
            without_slots += critical[kind] - math.ceil(max(critical[kind] - gathering, 0) / size)
        return without_slots

    def slots_taken_by(self, tenant: str) -> int:
        """The tenant's leases, with each batch counted as one."""
        own = [count for kind, count in self._counts_of([]).items() if kind[0] == tenant]
        return self._holdings.count_of(tenant) - sum(each.tasks - each.slots for each in own)

    def _counts(self, claimed: _Claimed) -> dict[Kind, "BatchCount"]:
        """Counts the batches that the held tasks make, with those that are on their way."""
        wanted = [each.wants for each in self._holdings.values()]
        return self._counts_of([*wanted, *claimed.values()])

    def _counts_of(self, wanted: Iterable[Mapping[bytes, int]]) -> dict[Kind, "BatchCount"]:
        tasks = Counter(dict.fromkeys(self._usage, 0))
        for held in self._holdings.values():
            for kind, tokens in held.batched.items():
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
    room: int  # how many more tasks the worker may hold
    max_tasks: int  # how many of those one selection may take

    @property
    def is_gathering(self) -> bool:
        return self.max_tasks > 0 and any(each.lacking for each in self.counts.values())
