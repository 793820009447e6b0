"""One half of a state that is being divided. Its counters always add up to the rows that it has."""

from collections import Counter, defaultdict
from operator import add

from msgspec import msgpack, structs

from raftsched.core.finding import timelines
from raftsched.core.machine.segments import Head, Segment, read_head
from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.monitoring.forecast_counters import Rule, count_rules, count_timers, rule_of
from raftsched.core.schedules.records import decode_schedule
from raftsched.core.splits import rows
from raftsched.core.tasks.counters import Holdings, no_counts
from raftsched.core.tasks.records import FINISHED, State, decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.records import decode_workflow
from raftsched.storage import keys
from raftsched.storage.interface import Store

decode_segment = msgpack.Decoder(Segment).decode

_COUNTED = frozenset(keys.TASKS + keys.SCHEDULES + keys.WORKFLOWS + keys.OUTBOX) | rows.SEGMENTS


class Half:
    """Collects one step's rows, and then writes them together with their counters."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.keyed_ready: Counter[tuple[str, str]] = Counter()  # tasks in keys' lanes, by queue
        self._begin_step()

    def put(self, key: bytes, value: bytes | None, *, is_new: bool = False) -> None:
        """Sets a row, at most once in a step. `is_new` spares reading what it replaces."""
        old = None if is_new else self.store.get(key)
        if value == old:
            return
        self._changes[key] = value
        if key[0] in _COUNTED:
            if old is not None:
                self._count(key, old, -1)
            if value is not None:
                self._count(key, value, +1)
        elif key[0] in rows.TIMELINES and (count_key := timelines.count_key(key)):
            self._error_groups[count_key] += (value or b"").count(b"\n") - (old or b"").count(b"\n")

    def touch_head(self, index: bytes) -> None:
        self._members[index] += 0

    def end_step(self, whole: Store) -> None:
        changes, store = self._changes, WriteBack(self.store)
        for index, growth in self._members.items():
            # The whole's floor is below both halves' segments. It has none in mid-restore.
            head = read_head(whole, index)
            head = head if head.count else Head(floor=index)
            head.count = read_head(store, index).count + growth
            changes[keys.HEADS + index] = msgpack.encode(head) if head.count else None
        for key, growths in self._counters().items():
            stored = store.get(key)
            total = growths if stored is None else [*map(add, msgpack.decode(stored), growths)]
            changes[key] = msgpack.encode(total) if any(total) else None
        count_timers(changes, store, self._timers)
        count_rules(changes, store, self._rules)
        store.write(changes)
        store.drain()
        self._begin_step()

    def _begin_step(self) -> None:
        self._changes: Rows = {}
        self._members: Counter[bytes] = Counter()  # by index
        self._timers: list[tuple[bytes, bytes, int]] = []
        self._rules: Counter[Rule | None] = Counter()
        self._tasks: Counter[tuple[bytes, State]] = Counter()  # by spec and state
        self._stopping: Counter[bytes] = Counter()  # by spec
        self._error_groups: Counter[bytes] = Counter()  # by the key of their counts
        self._holdings: defaultdict[str, Holdings] = defaultdict(Holdings)

    def _count(self, key: bytes, value: bytes, sign: int) -> None:
        if key.startswith(keys.TASKS):
            record = decode_record(value)
            self._tasks[record.spec, record.state] += sign
            size = record.stored_bytes + sum([each.log_bytes for each in record.attempts])
            size += record.durable.stored_bytes if record.durable is not None else 0
            self._holdings[decode_spec(record.spec).tenant].stored_bytes += sign * size
            if record.stopping is not None:
                self._stopping[record.stopping.spec] += sign
        elif key.startswith(keys.SCHEDULES):
            self._holdings[keys.tenant_of(key)].schedules += sign
            self._rules[rule_of(decode_schedule(value))] += sign
        elif key.startswith(keys.WORKFLOWS):
            self._holdings[keys.tenant_of(key)].stored_bytes += sign * decode_workflow(value).size
        else:
            segment = decode_segment(value)
            self._members[keys.index_of(key)] += (growth := sign * len(segment.members))
            if key.startswith(keys.KEY_LANES):
                self.keyed_ready[keys.tenant_and_queue(key)] += growth
            elif key.startswith(keys.TIMERS):
                assert isinstance(segment.tag, bytes)
                self._timers.append((key, segment.tag, growth))

    def _counters(self) -> dict[bytes, list[int]]:
        """The growth of the counters of queues, lanes, running tasks, error groups and tenants."""
        by_state: defaultdict[bytes, list[int]] = defaultdict(no_counts)
        single = self._error_groups.copy()
        for (encoded, state), growth in self._tasks.items():
            spec = decode_spec(encoded)
            by_state[keys.counts(spec.tenant, spec.queue)][state] += growth
            if state not in FINISHED:
                single[spec.counts_key] += growth
                self._holdings[spec.tenant].pending += growth
            if state is State.RUNNING:
                single[keys.running(spec.tenant, spec.queue, spec.type)] += growth
        for encoded, growth in self._stopping.items():
            spec = decode_spec(encoded)
            single[keys.running(spec.tenant, spec.queue, spec.type)] += growth
        return {
            **by_state,
            **{key: [growth] for key, growth in single.items()},
            **{keys.holdings(t): list(structs.astuple(h)) for t, h in self._holdings.items()},
        }
