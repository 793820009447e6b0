"""Handlers that do not stop when told to, or that wait for each other, in an embedded worker."""

import asyncio
import contextlib
import logging
import threading
from concurrent.futures import CancelledError

import pytest

import raftsched
from raftsched import Outcome, State, WaitReason, Worker
from raftsched.v1.task_pb2 import OUTCOME_CANCELLED, OUTCOME_SUCCEEDED
from raftsched.v1.worker_service_pb2 import Revocation
from raftsched.worker.connection import updates
from raftsched.worker.execution import deadlock, executor
from tests.worker.scripted import leased, until


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(executor, "UNWIND_S", 0.05)
    monkeypatch.setattr(deadlock, "REPORT_AFTER_S", 0.05)
    monkeypatch.setattr(updates, "MEASURE_EVERY_S", 0.05)


class Stubborn:
    """Registers a handler whose first call ignores every request to stop until `gate` is set."""

    def __init__(self, app, kind="def", **options):
        self.gate, self.calls = threading.Event(), []

        def on_thread():
            self.calls.append(self.gate.is_set())
            print("working")
            self.gate.wait(60)

        async def on_loop():
            self.calls.append(self.gate.is_set())
            while not self.gate.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)

        register = app.task(name="h", cancel_grace=0, retry_delay=0.01, **options)
        self.submit = register(on_thread if kind == "def" else on_loop).submit


def outcomes(task):
    return [attempt.outcome for attempt in task.attempts]


def explained(app, task, phrase):
    until(lambda: phrase in (app.client.explain(task.id).message or ""))
    return app.client.explain(task.id)


def errors(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_handler_past_its_timeout_is_not_retried_beside_itself(app, caplog, kind):
    stubborn = Stubborn(app, kind, timeout=0.3)
    with Worker(app):
        task = stubborn.submit()
        told = explained(app, task, "is embedded in a program and cannot stop it")
        assert (told.task.state, told.reason) == (State.RUNNING, WaitReason.STILL_RUNNING)
        stubborn.gate.set()
        assert outcomes(app.client.wait(task.id, 60)) == [Outcome.TIMED_OUT, Outcome.SUCCEEDED]
    assert stubborn.calls == [False, True]
    assert errors(caplog)[0] == f"h task {task.id} is stuck: {told.message}"


def test_a_retry_after_a_cancel_waits_for_the_handler_and_its_log_is_kept(app):
    stubborn = Stubborn(app)
    with Worker(app):
        task = stubborn.submit()
        until(lambda: stubborn.calls)
        app.client.cancel(task.id)
        app.client.retry(task.id)
        assert explained(app, task, "cannot stop it").task.state is State.QUEUED
        stubborn.gate.set()
        assert outcomes(app.client.wait(task.id, 60)) == [Outcome.CANCELLED, Outcome.SUCCEEDED]
    assert stubborn.calls == [False, True]
    assert [each.text for each in app.client.logs(task.id)] == ["working\n"] * 2


def test_a_worker_runs_no_retry_beside_its_own_attempt_that_lost_the_lease(node):
    app = raftsched.App(node.endpoint)
    stubborn = Stubborn(app)
    retry = leased("h", token=2)
    retry.attempt = 2
    with Worker(app, lease=2):
        stream = node.stream()
        stream.send(tasks=[leased("h")])
        until(lambda: stubborn.calls)
        stream.send(tasks=[retry], revocations=[Revocation(task_id="t", fencing_token=1)])
        stream.round_trip()
        stubborn.gate.set()
        assert stream.outcomes(2) == [("t", 1, OUTCOME_CANCELLED), ("t", 2, OUTCOME_SUCCEEDED)]
    assert stubborn.calls == [False, True]


def test_a_stuck_handler_keeps_its_lease_after_its_worker_has_stopped(app):
    stubborn = Stubborn(app, timeout=0.05, max_attempts=1)
    with Worker(app, lease=2):
        task = stubborn.submit()
        until(lambda: stubborn.calls)
    with pytest.raises(TimeoutError, match="still RUNNING"):
        app.client.wait(task.id, timeout=3)
    stubborn.gate.set()
    assert outcomes(app.client.wait(task.id, 60)) == [Outcome.TIMED_OUT]


def test_parents_that_fill_the_slots_are_a_deadlock_that_a_cancel_ends(app, caplog):
    child = app.task(name="child")(lambda: "done")
    together, children, ended = threading.Barrier(3), [], []

    @app.task(cancel_grace=1000)
    def parent():
        together.wait(60)
        children.append(task := child.submit())
        try:
            return app.client.wait(task.id).result
        except CancelledError:
            ended.append(raftsched.context().task_id)
            raise

    with Worker(app, concurrency=3):
        first, *others = [parent.submit() for _ in range(3)]
        told = explained(app, first, "is deadlocked")
        assert told.reason is WaitReason.DEADLOCK
        assert told.blockers[0] in [each.id for each in children]
        assert explained(app, children[0], "deadlocked").reason is WaitReason.DEADLOCK
        app.client.cancel(first.id)
        assert [app.client.wait(each.id, 60).result for each in others] == ["done"] * 2
    assert ended == [first.id]
    [logged] = errors(caplog)
    assert "is deadlocked: the handlers in all 3 of its slots" in logged


def test_waiting_for_another_workers_tasks_is_no_deadlock(app, caplog):
    @app.task(cancel_grace=1000)
    def parent():
        app.client.wait(app.client.submit("elsewhere", id="child").id)

    with Worker(app, concurrency=1):
        task = parent.submit()
        assert explained(app, task, "waits for task child").reason is WaitReason.DEPENDENCY
        app.client.cancel(task.id)
    assert errors(caplog) == []
