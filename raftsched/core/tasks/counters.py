"""The counters that a partition keeps as its state changes: by queue, by lane and by tenant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import add
from typing import TypeVar

from msgspec import Struct, msgpack, structs

from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.monitoring import forecast_counters
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.tasks.spec import Spec
from raftsched.limits import DAY_US, TASK_OVERHEAD_BYTES
from raftsched.storage import keys

_Tasks = Sequence[tuple[bytes, TaskRecord]]
_STATES = max(State) + 1
_RUNNING, _FIRST_FINISHED = int(State.RUNNING), int(State.SUCCEEDED)
_FAILED = int(State.FAILED)
_FAILURES = Outcome.FAILED, Outcome.FAILED_PERMANENTLY, Outcome.TIMED_OUT

_decode_counts = msgpack.Decoder(list[int]).decode
_holdings_key = lru_cache(maxsize=4096)(keys.holdings)
_usage_key = lru_cache(maxsize=4096)(keys.usage)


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
        self.stopping: defaultdict[bytes, int] = defaultdict(int)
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
        size = record.payload_bytes + len(record.result) + TASK_OVERHEAD_BYTES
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

    def write_to(self, changes: Rows, store: WriteBack, counts: Mapping[bytes, list[int]]) -> None:
        """`counts` has the change in each state, by `Spec.counts_key`."""
        shrunk = []  # the queues that may have lost their last task or their last dead letter
        for lane_key, growth in counts.items():
            tenant, queue_key, running_key = _owners(lane_key)
            _grow(changes, store, queue_key, growth)
            if running := growth[_RUNNING]:
                _grow(changes, store, running_key, (running,))
                self.running.append(running_key)
            if pending := sum(growth[:_FIRST_FINISHED]):
                _grow(changes, store, lane_key, (pending,))
                self.holdings[tenant].pending += pending
            if growth[_FAILED] < 0 or sum(growth) < 0:
                shrunk.append(queue_key)
        for lane_key, stopping in self.stopping.items():
            _grow(changes, store, running_key := _owners(lane_key)[2], (stopping,))
            self.running.append(running_key)
        for name, activity in self.activity.items():
            if activity.succeeded or activity.dead_letters:
                forecast_counters.count_endings(changes, store, name, activity, self._now_us)
            if activity.dead_letters:  # This entry may also have removed them, for a net of zero.
                shrunk.append(keys.counts(*name))
        for queue_key in shrunk:
            forecast_counters.forget_if_emptied(
                changes, queue_key, _read(changes, store, queue_key)
            )
        for tenant, holdings in self.holdings.items():
            _grow(changes, store, _holdings_key(tenant), structs.astuple(holdings))
        for tenant, usage in self.usage.items():
            _grow(
                changes, store, _usage_key(self._now_us // DAY_US, tenant), structs.astuple(usage)
            )


def _read(changes: Rows, store: WriteBack, key: bytes) -> Sequence[int] | None:
    return changes[key] if key in changes else store.decoded(key, _decode_counts)


def _grow(changes: Rows, store: WriteBack, key: bytes, growth: Sequence[int]) -> None:
    """Add to a row of counters. A row of zeros is not stored."""
    if any(growth):
        before = _read(changes, store, key)
        total = growth if before is None else [*map(add, before, growth)]
        changes[key] = total if any(total) else None


@lru_cache(maxsize=4096)
def _owners(lane_key: bytes) -> tuple[str, bytes, bytes]:
    """A lane's tenant, the key of its queue's counts, and the key of its running count."""
    tenant, queue, task_type = keys.parts_of_pending(lane_key)
    return tenant, keys.counts(tenant, queue), keys.running(tenant, queue, task_type)
