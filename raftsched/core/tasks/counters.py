"""The counters that a partition keeps as its state changes: by queue, by lane and by tenant."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import add
from typing import TypeVar

from msgspec import Struct, msgpack, structs

from raftsched.core.monitoring import forecast_counters
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.tasks.spec import Spec
from raftsched.limits import DAY_US, TASK_OVERHEAD_BYTES
from raftsched.storage import keys
from raftsched.storage.interface import Store

_Tasks = Sequence[tuple[bytes, TaskRecord]]
_STATES = max(State) + 1
_RUNNING, _FIRST_FINISHED = int(State.RUNNING), int(State.SUCCEEDED)
_FAILED = int(State.FAILED)
_FAILURES = Outcome.FAILED, Outcome.FAILED_PERMANENTLY, Outcome.TIMED_OUT


class Usage(Struct, array_like=True, gc=False):
    """What a tenant used on one day."""

    tasks: int = 0
    attempts: int = 0
    run_us: int = 0
    bytes: int = 0


class Holdings(Struct, array_like=True, gc=False):
    """What a tenant stores now, which its quotas bound."""

    pending: int = 0  # tasks that have not finished
    stored_bytes: int = 0
    schedules: int = 0


Counters = TypeVar("Counters", Usage, Holdings)


def add_counters(one: Counters, other: Counters) -> Counters:
    return type(one)(*map(add, structs.astuple(one), structs.astuple(other)))


def no_counts() -> list[int]:
    """A queue's counts are indexed by state."""
    return [0] * _STATES


class CounterEdits:
    """One log entry's changes to the counters, summed so that each counter is written once."""

    def __init__(self, now_us: int) -> None:
        self._now_us = now_us
        self.running: list[bytes] = []  # the keys of the running counts that have changed
        # The change in cancelled attempts that still count as running, by `Spec.counts_key`.
        self.stopping: Counter[bytes] = Counter()
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        self.holdings: defaultdict[str, Holdings] = defaultdict(Holdings)
        self.activity: defaultdict[QueueName, Activity] = defaultdict(Activity)

    def made(self, spec: Spec, tasks: _Tasks) -> None:
        """Count new tasks. Each record notes its size, so that deleting it subtracts the same."""
        count = size = 0
        for _, record in tasks:
            if not record.stored_bytes:
                record.stored_bytes = len(record.payload) + TASK_OVERHEAD_BYTES
                count, size = count + 1, size + record.stored_bytes
        self.activity[tenant := spec.tenant, spec.queue].submitted += count
        usage = self.usage[tenant]
        usage.tasks += count
        usage.bytes += size - count * TASK_OVERHEAD_BYTES
        self.holdings[tenant].stored_bytes += size

    def resized(self, tenant: str, record: TaskRecord) -> None:
        size = len(record.payload) + len(record.result) + TASK_OVERHEAD_BYTES
        self.holdings[tenant].stored_bytes += size - record.stored_bytes
        record.stored_bytes = size

    def deleted(self, tenant: str, record: TaskRecord) -> None:
        self.holdings[tenant].stored_bytes -= record.stored_bytes

    def succeeded(self, spec: Spec, tasks: _Tasks) -> None:
        started_us = size = 0
        for _, record in tasks:
            started_us += record.attempts[-1].started_us
            if record.result:
                record.stored_bytes += len(record.result)
                size += len(record.result)
        tenant, run_us = spec.tenant, max(len(tasks) * self._now_us - started_us, 0)
        usage, activity = self.usage[tenant], self.activity[tenant, spec.queue]
        usage.attempts += len(tasks)
        usage.run_us += run_us
        activity.succeeded += len(tasks)
        activity.run_us += run_us
        if size:
            usage.bytes += size
            self.holdings[tenant].stored_bytes += size

    def did_not_succeed(self, spec: Spec, record: TaskRecord) -> None:
        """Count a task's latest attempt, which has just ended in any way but success."""
        if (attempt := record.attempts[-1]).outcome is not Outcome.RELEASED:
            usage, activity = self.usage[spec.tenant], self.activity[spec.tenant, spec.queue]
            activity.failed += attempt.outcome in _FAILURES
            activity.lost_leases += attempt.outcome is Outcome.LEASE_LOST
            usage.attempts += 1
            usage.run_us += max(self._now_us - attempt.started_us, 0)

    def write_to(
        self, changes: dict[bytes, bytes | None], store: Store, counts: Mapping[bytes, list[int]]
    ) -> None:
        """`counts` has the change in each state, by `Spec.counts_key`."""

        def grow(key: bytes, growth: Sequence[int]) -> None:
            if any(growth):
                stored = changes[key] if key in changes else store.get(key)
                total = growth if stored is None else [*map(add, msgpack.decode(stored), growth)]
                changes[key] = msgpack.encode(total) if any(total) else None

        for lane_key, growth in counts.items():
            tenant, queue_key, running_key = _owners(lane_key)
            grow(queue_key, growth)
            if running := growth[_RUNNING]:
                grow(running_key, [running])
                self.running.append(running_key)
            if pending := sum(growth[:_FIRST_FINISHED]):
                grow(lane_key, [pending])
                self.holdings[tenant].pending += pending
        for lane_key, stopping in self.stopping.items():
            grow(running_key := _owners(lane_key)[2], [stopping])
            self.running.append(running_key)
        forecast_counters.count_endings(changes, store, self.activity, self._now_us)
        for lane_key, growth in counts.items():
            if growth[_FAILED] < 0 or sum(growth) < 0:
                forecast_counters.forget_if_emptied(changes, store, _owners(lane_key)[1])
        for name, activity in self.activity.items():
            if activity.dead_letters:  # This entry may also have removed them, for a net of zero.
                forecast_counters.forget_if_emptied(changes, store, keys.counts(*name))
        for tenant, holdings in self.holdings.items():
            grow(keys.holdings(tenant), structs.astuple(holdings))
        for tenant, usage in self.usage.items():
            grow(keys.usage(self._now_us // DAY_US, tenant), structs.astuple(usage))


@lru_cache(maxsize=4096)
def _owners(lane_key: bytes) -> tuple[str, bytes, bytes]:
    """A lane's tenant, the key of its queue's counts, and the key of its running count."""
    tenant, queue, task_type = keys.parts_of_pending(lane_key)
    return tenant, keys.counts(tenant, queue), keys.running(tenant, queue, task_type)
