"""The executor alone: the test plays the runners and the clock."""

import time

import pytest

from raftsched.v1 import task_pb2 as pb
from raftsched.worker import Handler
from raftsched.worker.connection.prefetch import MAX_PREFETCH, MAX_WAIT_S, Prefetch
from raftsched.worker.execution.attempt import Attempt, Pool
from raftsched.worker.execution.executor import UNWIND_S, Executor
from raftsched.worker.execution.invoke import report_of
from tests.worker.scripted import leased


class Rig(Pool):
    def __init__(self, slots=1):
        self.outcomes = []
        self.interrupted = []
        self.prefetch = Prefetch()
        self.executor = Executor(
            slots, self.prefetch, lambda key, report: self.outcomes.append((key[0], report.outcome))
        )
        super().__init__(self.executor)

    def wake(self):
        pass

    def close(self):
        pass

    def interrupt(self, attempt):
        self.interrupted.append(attempt)

    def deliver(self, task_id, **options):
        task = leased("h", task_id, **options)
        attempt = Attempt(task, (task_id, 1), Handler("h", print), self, time.monotonic())
        self.executor.accept(attempt)
        self.executor.enqueue(attempt, task.options.priority)
        self.executor.fill(time.monotonic())
        return attempt

    def start(self):
        attempt = self.inbox.popleft()
        if not self.executor.begin(attempt):
            self.executor.finish(attempt, None)
            return None
        return attempt

    def succeed(self, attempt):
        self.executor.finish(attempt, report_of(attempt.leased, pb.OUTCOME_SUCCEEDED))

    def tick(self, ahead_s):
        self.executor.tick(time.monotonic() + ahead_s)


@pytest.fixture
def rig():
    return Rig()


def test_waiting_tasks_start_by_priority_and_then_in_order(rig):
    rig.deliver("running")
    rig.deliver("low", priority=pb.PRIORITY_LOW)
    rig.deliver("normal-1", priority=pb.PRIORITY_NORMAL)
    rig.deliver("normal-2")
    rig.deliver("critical", priority=pb.PRIORITY_CRITICAL)
    while rig.inbox:
        assert len(rig.inbox) == 1
        rig.succeed(rig.start())
    order = [task_id for task_id, _ in rig.outcomes]
    assert order == ["running", "critical", "normal-1", "normal-2", "low"]


def test_a_task_that_has_waited_too_long_is_released_and_prefetch_stops(rig):
    rig.prefetch.tasks = 100
    rig.deliver("running")
    rig.start()
    rig.deliver("waiting")
    rig.tick(-1)
    assert rig.outcomes == []
    rig.tick(MAX_WAIT_S + 0.1)
    assert rig.outcomes == [("waiting", pb.OUTCOME_RELEASED)]
    assert rig.prefetch.tasks == 0


def test_a_task_revoked_while_it_waits_is_reported_once_and_never_starts(rig):
    rig.deliver("running")
    running = rig.start()
    rig.executor.revoke(rig.deliver("waiting").key)
    rig.succeed(running)
    assert rig.start() is None
    assert rig.outcomes == [("waiting", pb.OUTCOME_CANCELLED), ("running", pb.OUTCOME_SUCCEEDED)]


def test_a_task_past_its_expire_time_is_released(rig):
    rig.deliver("late").leased.expire_time.FromSeconds(1)
    assert rig.start() is None
    assert rig.outcomes == [("late", pb.OUTCOME_RELEASED)]


def test_a_drain_releases_all_that_has_not_started():
    rig = Rig(slots=2)
    for task_id in ("running", "in-a-slot", "waiting"):
        rig.deliver(task_id)
    running = rig.start()
    rig.executor.drain()
    rig.tick(0)
    assert rig.start() is None
    rig.succeed(running)
    assert rig.executor.usable_slots == 0
    assert dict(rig.outcomes) == {
        "running": pb.OUTCOME_SUCCEEDED,
        "in-a-slot": pb.OUTCOME_RELEASED,
        "waiting": pb.OUTCOME_RELEASED,
    }


def test_a_result_after_the_timeout_is_a_timeout_though_no_tick_saw_it(rig):
    rig.deliver("slow", timeout={"seconds": 1})
    attempt = rig.start()
    attempt.started_s -= 2
    rig.succeed(attempt)
    assert rig.outcomes == [("slow", pb.OUTCOME_TIMED_OUT)]


def test_a_timeout_of_zero_is_no_limit(rig):
    rig.deliver("endless", timeout={})
    attempt = rig.start()
    rig.tick(1e9)
    assert not attempt.cancelled


def test_a_revoked_handler_is_told_then_interrupted_and_reported_only_when_it_ends(rig):
    rig.deliver("stubborn", cancel_grace={"seconds": 100})
    attempt = rig.start()
    rig.executor.revoke(attempt.key)
    rig.tick(50)
    assert (attempt.cancelled, rig.interrupted) == (True, [])
    rig.tick(101)
    assert (rig.interrupted, rig.outcomes) == ([attempt], [])
    rig.tick(102 + UNWIND_S)
    assert (rig.outcomes, rig.executor.stuck) == ([], [attempt])
    rig.succeed(attempt)
    rig.tick(200)
    assert (rig.outcomes, rig.executor.stuck) == ([("stubborn", pb.OUTCOME_CANCELLED)], [])


def measured(finished, slot_time_s, cpu_s, round_trip_s=0.0):
    prefetch = Prefetch()
    for _ in range(30):
        prefetch.note_round_trip(round_trip_s)
    prefetch.finished, prefetch.slot_time_s = finished, slot_time_s
    prefetch.update(now_s=0.0, cpu_s=cpu_s, slots=16)
    return prefetch


@pytest.mark.parametrize(
    ("prefetch", "tasks"),
    [
        (Prefetch(), 0),
        (measured(1, 10.0, 0.001), 0),
        (measured(16, 16 * 0.05, 0.001), 16),
        (measured(16, 16 * 0.05, 0.001, round_trip_s=0.2), 64),
        (measured(1, 0.01, 0.01), 5),
        (measured(1000, 0.01, 0.005), MAX_PREFETCH),
    ],
    ids=["unmeasured", "long", "waiting", "far-away", "computing", "tiny"],
)
def test_prefetch_covers_50_ms_of_work_or_a_round_trip(prefetch, tasks):
    assert prefetch.tasks == pytest.approx(tasks, rel=0.1)


def test_prefetch_returns_to_zero_when_nothing_finishes():
    prefetch = measured(1000, 0.01, 0.005)
    prefetch.update(now_s=MAX_WAIT_S + 0.1, cpu_s=0.005, slots=16)
    assert prefetch.tasks == 0
