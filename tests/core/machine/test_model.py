"""Replicas that apply the same entries hold the same bytes, and mean what the reference means."""

import itertools
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from msgspec import msgpack

from raftsched.core.machine.segments import first_segments
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import payloads
from raftsched.core.tasks.commands import (
    ChangeTasks,
    Complete,
    Expire,
    Fire,
    Grant,
    Operation,
    Reclaim,
    Report,
    Submission,
    Submit,
    Sweep,
)
from raftsched.core.tasks.records import PENDING, Outcome, State, decode_record
from raftsched.core.tasks.spec import Spec
from raftsched.limits import SECOND_US
from raftsched.storage import keys
from raftsched.storage.memory import MemoryDisk
from raftsched.storage.rocks import StateStore, new_block_cache
from tests.core.machine.reference import UNFINISHED, WAITING, Reference
from tests.core.rig import (
    START_US,
    TENANT,
    apply_entry,
    check_indexes,
    entry_of,
    found,
    plan_grant,
)

SPECS = [
    Spec(TENANT, "job", retry_jitter=0, retention_us=4 * SECOND_US, **options).encode()
    for options in (
        {},
        {"max_attempts": 2, "max_lost_leases": 2, "labels": (("user", "7"),)},
        {"at_most_once": True, "queue": "other", "labels": (("user", "8"),)},
    )
]
SESSIONS = [keys.session(TENANT, name) for name in ("a", "b")]

ids = st.sampled_from("abcde")
spans_us = st.sampled_from([0, 0, SECOND_US, 3 * SECOND_US])
# A command may be left for the next entry, so that later plans are made on stale state.
held_back = st.booleans()


class Replicas(RuleBasedStateMachine):
    """The one in memory writes out every entry. The one on RocksDB holds them, and crashes."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.memory = WriteBack(found(MemoryDisk().open_state(1, create=True)))
        self.rocks = WriteBack(found(self.open_rocks(create=True)))
        self.undrained = []
        self.reference = Reference()
        self.now_us = START_US
        self.requests = map(str, itertools.count())
        self.queued = []
        self.planned = []
        self.leases = []

    def open_rocks(self, create=False):
        return StateStore(Path(self.directory.name), new_block_cache(), create=create)

    def teardown(self):
        try:
            self.catch_up()
            self.compare()
        finally:
            self.rocks.close()
            self.directory.cleanup()

    @rule(
        tasks=st.lists(
            st.tuples(ids, st.integers(0, 2), spans_us, spans_us, st.booleans()),
            min_size=1,
            max_size=4,
        ),
        hold=held_back,
    )
    def submit(self, tasks, hold):
        request = next(self.requests)
        payload = request.encode().ljust(payloads.APART_FROM_BYTES * (int(request) % 2))
        sent = [
            Submission(id, spec, payload, -delay, life and self.now_us + life, replace)
            for id, spec, delay, life, replace in tasks
        ]
        self.propose(Submit(TENANT, "test", request, SPECS, sent), hold)

    @rule(operation=st.sampled_from(Operation), id=ids, delay_us=spans_us, hold=held_back)
    def change(self, operation, id, delay_us, hold):
        due_us = -delay_us if operation is Operation.RESCHEDULE else 0
        self.propose(ChangeTasks(TENANT, next(self.requests), operation, [id], due_us=due_us), hold)

    @precondition(lambda self: self.leases)
    @rule(age=st.integers(0, 3), outcome=st.sampled_from(list(Outcome)[1:]), hold=held_back)
    def report(self, age, outcome, hold):
        id, token = self.leases[-1 - age % len(self.leases)]
        self.propose(Complete(TENANT, [Report(id, token, outcome, snooze_us=SECOND_US)]), hold)

    @rule(count=st.integers(1, 4), session=st.sampled_from(SESSIONS), hold=held_back)
    def grant(self, count, session, hold):
        self.plan(plan_grant(self.memory, self.now_us // 1000, count, session), hold)

    @rule(session=st.sampled_from(SESSIONS), hold=held_back)
    def reclaim(self, session, hold):
        if leases := first_segments(self.memory, session, None, 2):
            self.plan(Reclaim(leases, Outcome.LEASE_LOST), hold)

    @rule(span_us=spans_us, hold=held_back)
    def let_time_pass(self, span_us, hold):
        self.now_us += span_us
        for command in self.due_duties():
            self.plan(command, hold)

    @rule()
    def compare(self):
        assert list(self.rocks.freeze()) == list(self.memory.freeze())
        self.undrained = []

    @rule()
    def crash(self):
        self.rocks.close()
        self.rocks = WriteBack(self.open_rocks())
        for entry in self.undrained:
            apply_entry(self.rocks, entry)

    def due_duties(self):
        for duty, index in (Fire, keys.TIMERS), (Expire, keys.DEADLINES), (Sweep, keys.HISTORY):
            if due := first_segments(self.memory, index, self.now_us // 1000, 2):
                yield duty(due)

    def catch_up(self):
        """Once the duties have nothing left to do, nothing that is due has been missed."""
        self.commit()
        while duties := list(self.due_duties()):
            self.queued += duties
            self.commit()
        self.propose(plan_grant(self.memory, self.now_us // 1000, 100), hold=False)
        for task in self.reference.tasks.values():
            assert task.state is not WAITING or task.due_us > self.now_us
            is_history = task.state not in (*UNFINISHED, State.FAILED)
            assert not is_history or self.now_us < task.finished_us + task.spec.retention_us

    def plan(self, command, hold):
        """Like a leader, it has one command of each duty under way, behind what is queued."""
        if not any(type(each) is type(command) for each in self.planned):
            self.planned.append(command)
        if not hold:
            self.commit()

    def propose(self, command, hold):
        self.queued.append(command)
        if not hold:
            self.commit()

    def commit(self):
        commands, self.queued, self.planned = self.queued + self.planned, [], []
        for place, command in enumerate(commands):
            self.follow(command, commands[:place])
        entry = entry_of(self.now_us, commands)
        answers = msgpack.encode(apply_entry(self.memory, entry))
        assert msgpack.encode(apply_entry(self.rocks, entry)) == answers
        self.undrained.append(entry)
        check_indexes(self.memory)
        assert meaning_of(self.memory) == self.expected_meaning()

    def follow(self, command, earlier):
        """Have the reference do the same, checking that each task a plan names is fit for it."""
        reference, now_us = self.reference, self.now_us
        reference.now_us = now_us
        match command:
            case Submit():
                reference.submit(command)
            case ChangeTasks():
                reference.change(command.operation, command.ids[0], -command.due_us)
            case Complete(reports=[report]):
                task = reference.tasks.get(report.id)
                if task and task.state is State.RUNNING and task.token == report.token:
                    reference.end_attempt(report.id, report.outcome, report.snooze_us)
            case Reclaim():
                for id in self.listed(command.leases, earlier):
                    assert reference.tasks[id].session == keys.index_of(command.leases[0])
                    reference.end_attempt(id, Outcome.LEASE_LOST)
            case Expire():
                for id in self.listed(command.deadlines, earlier):
                    assert 0 < reference.tasks[id].expires_us < now_us
                    assert reference.tasks[id].state in (WAITING, State.PAUSED)
                    reference.finish(id, State.EXPIRED)
            case Sweep():
                for id in self.listed(command.history, earlier):
                    task = reference.tasks.pop(id)
                    assert task.state not in (*UNFINISHED, State.FAILED)
                    assert task.finished_us + task.spec.retention_us <= now_us
            case Grant(orders=[order]):
                for key, count in order.picks:
                    for id in self.listed([key], earlier)[:count]:
                        self.check_lease(id, order.session)

    def listed(self, segments, earlier):
        """The ids that these segments hold once the entry's earlier commands are applied."""
        copy = WriteBack(MemoryDisk().put_state(1, dict(self.memory.freeze())))
        apply_entry(copy, entry_of(self.now_us, earlier))
        held = [msgpack.decode(stored)[0] for stored in copy.get_many(segments) if stored]
        return [keys.id_of(key) for each in held for key in each if key.startswith(keys.TASKS)]

    def check_lease(self, id, session):
        task = self.reference.tasks[id]
        assert task.state is WAITING and task.due_us <= self.now_us
        if 0 < task.expires_us < self.now_us:
            self.reference.finish(id, State.EXPIRED)
        else:
            task.state, task.session = State.RUNNING, session
            task.token = START_US + len(self.leases) + 1
            self.leases.append((id, task.token))

    def expected_meaning(self):
        return {
            id: (t.state, t.payload, t.due_us, t.generation, t.failures, t.lost_leases)
            for id, t in self.reference.tasks.items()
        }


def meaning_of(store):
    records = {
        keys.id_of(key): payloads.whole(store, key, decode_record(stored))
        for key, stored in store.scan(keys.TASKS, keys.end_of(keys.TASKS))
    }
    return {
        id: (
            WAITING if r.state in PENDING else r.state,
            *(r.payload, r.due_us, r.generation, r.failures, r.lost_leases),
        )
        for id, r in records.items()
    }


TestReplicas = Replicas.TestCase
TestReplicas.settings = settings(
    max_examples=40,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
