"""However stale the leader's plans are, replicas agree and each tick is accounted for once."""

import itertools
from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from jepsen.simulator.audit import audit
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.schedules import queries, run_names
from raftsched.core.schedules.commands import (
    ChangeSchedule,
    Plan,
    PutSchedules,
    ScheduleAction,
    ScheduleToPut,
    Tick,
)
from raftsched.core.schedules.records import Misfire, Overlap, StoredDefinition
from raftsched.core.tasks.commands import ChangeTasks, Complete, Operation, Report
from raftsched.core.tasks.records import Outcome
from raftsched.core.tasks.spec import Spec
from raftsched.limits import SECOND_US
from raftsched.node.leader.schedules import plans
from raftsched.storage import keys
from raftsched.storage.memory import MemoryDisk
from raftsched.timing.calendar import Calendar
from tests.core.rig import START_US, TENANT, apply_entry, entry_of, found, plan_grant

KEY = keys.schedule(TENANT, "s")

definitions = st.builds(
    StoredDefinition,
    # One grid under two rules, so that an update may change the calendar and keep the ticks.
    st.sampled_from([Calendar.of(every_us=SECOND_US), Calendar.of(cron="* * * * * *")]),
    st.sampled_from(
        [Spec(TENANT, "job", labels=labels).encode() for labels in ((), (("a", "b"),))]
    ),
    st.sampled_from([0, None]),
    st.sampled_from(Overlap),
    st.sampled_from(Misfire),
    grace_us=st.just(SECOND_US),
    catch_up_us=st.just(3 * SECOND_US),
    pause_after_failures=st.sampled_from([0, 2]),
)
# A command may be left for a later entry, so that it is applied to a state that has moved on.
held_back = st.booleans()


class Schedules(RuleBasedStateMachine):
    """One replica writes out every entry, and the other holds them."""

    def __init__(self):
        super().__init__()
        self.store, self.holding = (
            WriteBack(found(MemoryDisk().open_state(1, create=True))) for _ in range(2)
        )
        self.now_us = START_US
        self.requests = map(str, itertools.count())
        self.queued = []
        self.leases = []

    @property
    def schedule(self):
        return queries.read_schedule(self.store, KEY)

    @initialize(definition=definitions)
    def create(self, definition):
        self.put(definition, hold=False)

    @rule(definition=definitions, hold=held_back)
    def put(self, definition, hold):
        request, encoded = next(self.requests), definition.encode()
        plan = plans.plan_put(KEY, self.schedule, encoded, self.now_us)
        wanted = ScheduleToPut("s", encoded, request.encode(), plan)
        self.propose(PutSchedules(TENANT, request, [wanted]), hold)

    @rule(
        action=st.sampled_from([a for a in ScheduleAction if a is not ScheduleAction.DELETE]),
        hold=held_back,
    )
    def act(self, action, hold):
        plan = Plan(self.schedule.revision, self.schedule.cursor)
        if action is ScheduleAction.RESUME:
            plan = plans.plan_resume(KEY, self.schedule, self.now_us)
        past_us = START_US - 2 * SECOND_US, START_US
        command = ChangeSchedule(TENANT, next(self.requests), action, "s", 0, *past_us, 3, plan)
        self.propose(command, hold)

    @rule(
        span_ms=st.sampled_from([0, 10, 1000, 2500, 6000]), most=st.integers(1, 3), hold=held_back
    )
    def tick(self, span_ms, most, hold):
        self.now_us += span_ms * 1000
        if segment := self.schedule.segment:
            move = plans.plan_move(KEY, self.schedule, self.now_us, self.now_us, most)
            is_planned = any(isinstance(each, Tick) for each in self.queued)
            self.propose(Tick([] if is_planned else [segment], self.now_us, [move]), hold)

    @rule()
    def grant(self):
        self.commit()
        self.queued.append(plan_grant(self.store, self.now_us // 1000, 2))
        [[leased]] = self.commit()
        self.leases += [(keys.id_of(key), record.attempts[-1].token) for key, record in leased]

    @precondition(lambda self: self.leases)
    @rule(outcome=st.sampled_from([Outcome.SUCCEEDED, Outcome.FAILED_PERMANENTLY]), hold=held_back)
    def report(self, outcome, hold):
        self.propose(Complete(TENANT, [Report(*self.leases.pop(), outcome)]), hold)

    @rule(operation=st.sampled_from([Operation.CANCEL, Operation.RETRY]), hold=held_back)
    def change_the_latest_runs(self, operation, hold):
        ids = [seen.id for seen, _ in self.listed() if seen][-2:]
        self.propose(ChangeTasks(TENANT, next(self.requests), operation, ids), hold)

    def teardown(self):
        self.commit()
        assert list(self.holding.freeze()) == list(self.store.freeze())

    def propose(self, command, hold):
        self.queued.append(command)
        if not hold:
            self.commit()

    def commit(self):
        entry, self.queued = entry_of(self.now_us, self.queued), []
        apply_entry(self.holding, entry)
        answers = apply_entry(self.store, entry)
        assert list(audit(dict(self.store.freeze()))) == []
        if self.schedule:
            self.check_ticks()
        return answers

    def listed(self):
        return queries.list_runs(self.store, queries.ListRuns(TENANT, "s", 10**6), self.now_us).runs

    def check_ticks(self):
        accounts = Counter()
        for seen, skip in self.listed():
            if skip:
                accounts.update(ticks := range(skip.first_us, skip.last_us + 1, SECOND_US))
                assert len(ticks) == skip.count
            elif run_names.run_cause_of(seen.id.encode()) is run_names.Cause.TICK:
                accounts[seen.record.sent_due_us] += 1
                assert seen.record.sent_due_us <= seen.record.first_due_us <= seen.record.created_us
        handled = range(START_US + SECOND_US, self.schedule.cursor.tick_us, SECOND_US)
        assert accounts == Counter(handled)
        assert len(handled) == self.schedule.runs + self.schedule.skipped


TestSchedules = Schedules.TestCase
TestSchedules.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
