"""The state machine's part in order by key, with the stored state audited after every entry."""

from itertools import count
from random import Random

import pytest

from jepsen.simulator.audit import audit
from raftsched.core.machine.segments import first_segments, read_heads
from raftsched.core.ordering import commands
from raftsched.core.ordering.commands import ReviewPlaces, SetOrder, SortBacklog, is_backlog
from raftsched.core.ordering.records import OrderedQueue, read_ordered_queue
from raftsched.core.tasks.commands import ChangeTasks, NewLinks, Operation, Submission, Submit
from raftsched.core.tasks.records import FINISHED, Outcome, State, decode_record, encode_record
from raftsched.core.tasks.spec import Mode, ModeKind, Priority, Spec
from raftsched.core.workflows.commands import Advance, Open
from raftsched.core.workflows.links import Deletion
from raftsched.limits import SECOND_US
from raftsched.storage import keys
from tests.core.rig import TENANT, Partition, apply_entry, entry_of, plan_grant

QUEUE = "default"
HOUR_US = 3600 * SECOND_US
ORDER_ROWS = keys.ORDERED_QUEUES, keys.KEY_ORDERS, keys.PLACES, keys.HELD_KEYS, keys.BEHIND


class Ordered(Partition):
    """Ids are written `a1` for the task `1` with the key `a`."""

    def __init__(self, is_ordered=True):
        super().__init__()
        self.tokens = {}
        self._versions = count(1)
        if is_ordered:
            self.switch(True)

    def apply(self, *commands):
        self.now_us += 1000
        answers = apply_entry(self.store, entry_of(self.now_us, commands))
        assert list(audit(dict(self.store.freeze()))) == []
        return answers

    def switch(self, is_ordered, passes=False, queue=QUEUE):
        self.apply(SetOrder(TENANT, queue, is_ordered, passes, (1, next(self._versions))))

    def adding(self, *names, due_us=0, expires_us=0, replace=False, after=(), **options):
        spec = Spec(TENANT, options.pop("type", "job"), **{"keyed": True, **options}).encode()
        tasks = [Submission(full(each), 0, b"", due_us, expires_us, replace) for each in names]
        for task in tasks if after else ():
            task.linking = NewLinks(tuple(map(full, after)))
        return Submit(TENANT, "test", self._new_request(), [spec], tasks)

    def add(self, *names, **fields):
        return self.apply(self.adding(*names, **fields))[0]

    def do(self, operation, name, **fields):
        return self.change(operation, full(name), **fields)

    def start(self):
        """Leases all that can start, and returns their names."""
        for index, _ in list(read_heads(self.store, keys.OPENINGS)):
            self.apply(Open(first_segments(self.store, index, self.now_us // 1000 + 1, 100)))
        while jobs := first_segments(self.store, keys.PENDING_WORK, None, 100):
            self.apply(Advance(jobs))
        [[leased]] = self.apply(plan_grant(self.store, self.now_us // 1000 + 1, 1000))
        started = {short(keys.id_of(key)): record.attempts[-1].token for key, record in leased}
        self.tokens |= started
        return sorted(started)

    def end(self, name, outcome=Outcome.SUCCEEDED, **fields):
        return self.report(self.tokens.pop(name), outcome, full(name), **fields)

    def drain(self):
        """Runs all that can run, and returns the names in the order of their starts."""
        started = []
        while names := self.start():
            started += names
            for name in names:
                self.end(name)
        return started

    def take_step(self, most=2):
        """Does a little of what the leader does after a switch. Returns whether it did any."""
        queue = read_ordered_queue(self.store, TENANT, QUEUE)
        if queue.unsorted:
            rows = list(self.store.scan(queue.unsorted, keys.end_of(keys.TASKS)))
            found = [key for key, each in rows[:most] if is_backlog(decode_record(each), QUEUE)]
            rest = rows[most - 1][0] + b"\0" if len(rows) > most else b""
            self.apply(SortBacklog(TENANT, QUEUE, queue.switched_us, found, rest))
            return True
        if queue == OrderedQueue() or (queue.is_ordered and not queue.passes_dead_letters):
            return False
        prefix = keys.of_queue(keys.HELD_KEYS if queue.is_ordered else keys.PLACES, TENANT, QUEUE)
        ids = [each.decode() for _, each in self.store.scan(prefix, keys.end_of(prefix))]
        self.apply(ReviewPlaces(TENANT, QUEUE, queue.switched_us, ids[:most], len(ids) < most))
        return bool(ids)

    def settle(self):
        while self.take_step():
            pass

    def rows(self):
        return [key for key, _ in self.store.freeze() if key.startswith(ORDER_ROWS)]


def full(name):
    return f"{name[0]}~~{name[1:]}"


def short(task_id):
    return task_id.replace("~~", "")


def test_a_keys_tasks_start_one_at_a_time_across_types_and_priorities():
    p = Ordered()
    p.add("a9", priority=Priority.LOW)
    p.add("a5", "a7", "b1", type="other")
    p.add("a1", priority=Priority.CRITICAL)
    assert p.start() == ["a9", "b1"]
    assert p.start() == []
    p.end("a9")
    assert p.drain() == ["a5", "a7", "a1"]


def test_tasks_without_a_key_and_tasks_of_other_queues_are_not_ordered():
    p = Ordered()
    p.add("a1", "a2", keyed=False)
    p.add("a3", "a4", queue="other")
    p.add("a5", "a6")
    assert p.start() == ["a1", "a2", "a3", "a4", "a5"]


@pytest.mark.parametrize(
    "outcome", [Outcome.FAILED, Outcome.SNOOZED, Outcome.RELEASED, Outcome.TIMED_OUT, None]
)
def test_a_task_that_goes_again_keeps_its_place(outcome):
    p = Ordered()
    p.add("a1", "a2")
    p.start()
    if outcome is None:
        p.lose_leases()
    else:
        p.end("a1", outcome, snooze_us=SECOND_US)
    p.advance(HOUR_US)
    assert p.drain() == ["a1", "a2"]


def test_a_task_that_is_due_later_holds_up_its_key_until_it_is_cancelled():
    p = Ordered()
    p.add("a1", due_us=-HOUR_US)
    p.add("a2", "b1", priority=Priority.HIGH)
    assert p.drain() == ["b1"]
    p.do(Operation.CANCEL, "a1")
    assert p.drain() == ["a2"]


def test_a_task_whose_turn_comes_early_waits_for_its_time():
    p = Ordered()
    p.add("a1")
    p.add("a2", due_us=-HOUR_US)
    p.add("a3", due_us=-SECOND_US)
    p.advance(2 * SECOND_US)
    assert p.drain() == ["a1"]
    p.advance(HOUR_US)
    assert p.drain() == ["a2", "a3"]


def test_a_cancelled_head_holds_its_key_until_its_handler_has_stopped():
    p = Ordered()
    p.add("a1", "a2")
    p.start()
    p.do(Operation.CANCEL, "a1")
    assert p.start() == []
    p.end("a1", Outcome.CANCELLED)
    assert p.drain() == ["a2"]


def test_pausing_and_rescheduling_keep_the_place():
    p = Ordered()
    p.add("a1", "a2", "a3")
    p.do(Operation.PAUSE, "a1")
    p.do(Operation.RESCHEDULE, "a2", due_us=-HOUR_US)
    p.do(Operation.RESCHEDULE, "a3", due_us=1)
    assert p.drain() == []
    p.do(Operation.RESUME, "a1")
    assert p.drain() == ["a1"]
    p.advance(HOUR_US)
    assert p.drain() == ["a2", "a3"]


def test_a_task_that_misses_its_start_deadline_gives_up_its_place():
    p = Ordered()
    p.add("a1", "a2", expires_us=p.now_us + SECOND_US)
    p.add("a3")
    p.advance(2 * SECOND_US)
    assert [p.state(full(each)) for each in ("a1", "a2")] == [State.EXPIRED] * 2
    assert p.drain() == ["a3"]


def held():
    p = Ordered()
    p.add("a1", "a2", "b1", retention_us=SECOND_US)
    p.start()
    p.end("a1", Outcome.FAILED_PERMANENTLY)
    p.end("b1")
    return p


@pytest.mark.parametrize(
    ("free", "then"),
    [
        (lambda p: p.do(Operation.REPLAY, "a1"), ["a1", "a2"]),
        (lambda p: p.do(Operation.PURGE, "a1"), ["a2"]),
        (lambda p: p.add("a1", replace=True), ["a1", "a2"]),
        (lambda p: (p.switch(True, passes=True), p.settle()), ["a2"]),
        (lambda p: (p.switch(False), p.settle()), ["a2"]),
    ],
    ids=["replay", "purge", "replace", "continue", "unordered"],
)
def test_a_dead_letter_holds_its_key_past_its_retention_until(free, then):
    p = held()
    p.advance(1000 * HOUR_US)
    assert p.drain() == []
    free(p)
    assert p.drain() == then


def test_a_replay_goes_before_later_tasks_but_waits_for_one_that_is_running():
    p = Ordered()
    p.switch(True, passes=True)
    p.add("a1", "a2", "a3")
    p.start()
    p.end("a1", Outcome.FAILED_PERMANENTLY)
    assert p.start() == ["a2"]
    p.do(Operation.REPLAY, "a1")
    assert p.start() == []
    p.end("a2")
    assert p.drain() == ["a1", "a3"]


def test_a_replacement_takes_the_place_of_an_unfinished_task_only():
    p = Ordered()
    p.add("a1", "a2", "a3", "a4")
    p.start()
    p.end("a1")
    assert p.start() == ["a2"]
    p.add("a1", "a2", "a3", replace=True)
    p.end("a2")
    assert p.drain() == ["a2", "a3", "a4", "a1"]


def test_a_replacement_in_another_queue_frees_the_key_once_the_old_attempt_has_stopped():
    p = Ordered()
    p.add("a1", "a2")
    p.start()
    p.do(Operation.CANCEL, "a1")
    p.add("a1", replace=True, queue="other")
    assert p.start() == []
    p.end("a1", Outcome.CANCELLED)
    assert p.start() == ["a1", "a2"]


def test_a_task_keeps_its_place_while_it_waits_for_its_dependencies():
    p = Ordered()
    p.add("a0", queue="other")
    p.add("a1", after=["a0"])
    p.add("a2")
    assert p.drain() == ["a0", "a1", "a2"]


@pytest.mark.parametrize("again", ["retry", "replace"])
def test_a_dependency_that_goes_again_does_not_wait_behind_its_dependent(again):
    p = Ordered()
    p.add("a0", queue="other", due_us=-HOUR_US)
    p.add("a1")
    p.add("a2", after=["a0", "a1"])
    assert p.drain() == ["a1"]
    p.do(Operation.RETRY, "a1") if again == "retry" else p.add("a1", replace=True)
    p.advance(HOUR_US)
    assert p.drain() == ["a0", "a1", "a2"]


def test_shards_run_together_within_their_parents_turn():
    p = Ordered()
    p.add("a1")
    p.add("a2", mode=Mode(ModeKind.SHARDED, 2))
    p.add("a3")
    assert p.start() == ["a1"]
    p.end("a1")
    shards = p.start()
    assert len(shards) == 2
    p.do(Operation.CANCEL, "a2")
    for shard in shards:
        assert p.start() == []
        p.end(shard, Outcome.CANCELLED)
    assert p.drain() == ["a3"]


def test_no_task_of_a_call_overtakes_one_whose_id_is_still_being_deleted():
    p = Ordered()
    p.add("a1")
    p.add("a2", after=["a1"])
    p.do(Operation.CANCEL, "a2")
    record = decode_record(p.store.get(key := keys.task(TENANT, full("a2"))))
    record.links.deletion = Deletion.DOOMED  # as between the entries of a long deletion
    p.store.write({key: encode_record(record)}, {key: record})
    [answers] = apply_entry(p.store, entry_of(p.now_us, [p.adding("a3", "a2", "a4", "b1")]))
    assert [getattr(each, "reason", "") for each in answers] == ["", *["UNAVAILABLE"] * 2, ""]


def test_a_backlog_is_sorted_by_acceptance_and_a_call_keeps_its_order():
    p = Ordered(is_ordered=False)
    p.add("a50", "a40")
    assert p.start() == ["a40", "a50"]
    p.add("a9", "a10", "a2", "b2", "b1", priority=Priority.LOW)
    p.add("a1", priority=Priority.HIGH)
    p.switch(True)
    p.add("a0", "c1")
    assert p.start() == []
    p.settle()
    assert p.drain() == ["b2", "c1", "b1"]
    p.end("a50")
    assert p.start() == []
    p.end("a40")
    assert p.drain() == ["a9", "a10", "a2", "a1", "a0"]


def test_a_step_of_sorting_is_bounded_and_keeps_the_order_of_a_large_call(monkeypatch):
    monkeypatch.setattr(commands, "STEP_TASKS", 10)
    p = Ordered(is_ordered=False)
    names = [f"a{number}" for number in range(300, 0, -1)]
    p.add(*names)
    p.switch(True)
    p.take_step(most=1000)
    assert 0 < sum(row.startswith(keys.PLACES) for row in p.rows()) < 300
    while p.take_step(most=1000):
        pass
    places = p.store.scan(keys.PLACES, keys.end_of(keys.PLACES))
    assert [short(task_id.decode()) for _, task_id in places] == names


def test_dependents_in_a_backlog_cannot_deadlock_and_old_dead_letters_hold_nothing():
    p = Ordered(is_ordered=False)
    p.add("a9")
    p.start()
    p.end("a9", Outcome.FAILED_PERMANENTLY)
    p.apply(p.adding("a3"), p.adding("a2", after=["a3"]), p.adding("a1", after=["a2"]))
    p.switch(True)
    p.add("a0", after=["a1"])
    p.settle()
    assert p.drain() == ["a3", "a2", "a1", "a0"]


def test_turning_the_order_off_frees_every_task_and_leaves_no_row():
    p = Ordered()
    p.add("a1", "a2", "a3", "b1", "b2")
    p.add("a4", due_us=-HOUR_US)
    p.switch(False)
    p.settle()
    assert p.rows() == []
    p.advance(HOUR_US)
    assert p.start() == ["a1", "a2", "a3", "a4", "b1", "b2"]


def test_a_leader_with_older_settings_does_not_turn_the_order_off():
    p = Ordered()
    p.switch(True)
    p.apply(SetOrder(TENANT, QUEUE, False, False, (1, 1)))
    p.add("a1", "a2")
    assert p.start() == ["a1"]


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_changes_keeps_the_state_sound_and_strands_nothing(seed):
    random, p = Random(seed), Ordered(is_ordered=seed % 2 == 0)
    names = [f"{key}{number}" for key in "ab" for number in range(5)]

    def command():
        if random.random() < 0.5:
            operation, name = random.choice(list(Operation)), random.choice(names)
            return ChangeTasks(TENANT, p._new_request(), operation, [full(name)], due_us=-2000)
        name, kind = random.choice(names), random.random()
        return p.adding(
            *([name] if kind < 0.3 else random.sample(names, 2)),
            due_us=random.choice([0, 0, -SECOND_US]),
            expires_us=random.choice([0, 0, 0, p.now_us + 2 * SECOND_US]),
            replace=kind > 0.6,
            after=[random.choice([e for e in names if e[0] == name[0]])] * (kind < 0.2),
            mode=Mode(ModeKind.SHARDED, 2) if 0.2 < kind < 0.3 else None,
            queue=random.choice([QUEUE] * 5 + ["other"]),
            max_attempts=2,
            retention_us=SECOND_US,
        )

    for _ in range(150):
        match random.randrange(12):
            case 0:
                p.switch(random.random() < 0.7, passes=random.random() < 0.3)
            case 1 | 2:
                p.take_step()
            case 3 | 4:
                p.start()
            case 5 | 6 if p.tokens:
                outcomes = Outcome.SUCCEEDED, Outcome.FAILED, Outcome.FAILED_PERMANENTLY
                p.end(random.choice(sorted(p.tokens)), random.choice(outcomes))
            case 7:
                p.advance(SECOND_US) if random.random() < 0.8 else p.lose_leases()
            case _:
                p.apply(*(command() for _ in range(random.randint(1, 3))))
    p.switch(True, passes=True)
    p.settle()
    p.lose_leases()
    for _ in range(2 * len(names)):
        for key, _ in list(p.store.scan(keys.TASKS, keys.end_of(keys.TASKS))):
            if p.state(task_id := keys.id_of(key)) is State.PAUSED:
                p.change(Operation.RESUME, task_id)
        p.drain()
        if all(p.state(full(each)) in {None, *FINISHED} for each in names):
            break
        p.advance(HOUR_US)
    assert [each for each in names if p.state(full(each)) not in {None, *FINISHED}] == []
    assert p.rows() == [keys.ordered_queue(TENANT, QUEUE)]
