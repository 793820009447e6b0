"""Handlers with isolate=True, against a real cluster."""

import os

import pytest

from raftsched import Outcome, State, Worker
from tests.worker import handlers
from tests.worker.processes import is_gone, pid_in
from tests.worker.scripted import until


@pytest.fixture
def worker(app):
    app.handlers.update(handlers.app.handlers)
    return Worker(app, concurrency=1)


def run(app, task_type, payload=None, **options):
    return app.client.wait(app.client.submit(task_type, payload, **options).id, timeout=60)


def test_one_process_runs_task_after_task_and_ends_with_the_worker(app, worker):
    with worker:
        pid = run(app, "isolated_pid").result
        task = run(app, "isolated_async", {"value": 7})
        assert task.result == [7, task.id]
        assert run(app, "isolated_pid").result == pid != os.getpid()
    assert is_gone(pid)


def test_a_task_that_kills_its_process_loses_leases_until_it_is_a_dead_letter(app, worker):
    with worker:
        task = run(app, "isolated_exit", max_lost_leases=2)
        assert run(app, "isolated_pid").state is State.SUCCEEDED
    assert task.state is State.FAILED
    assert [attempt.outcome for attempt in task.attempts] == [Outcome.LEASE_LOST] * 2
    assert "exit code 7" in task.attempts[0].error


def test_a_handler_that_heeds_a_cancel_keeps_its_process(app, worker, tmp_path):
    files = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    with worker:
        task = app.client.submit("isolated_gated", files, cancel_grace=1000)
        pid = pid_in(tmp_path / "started")
        app.client.cancel(task.id)
        assert run(app, "isolated_pid").result == pid


def test_a_handler_that_ignores_a_cancel_is_killed_with_what_it_started(app, worker, tmp_path):
    files = {"started": str(tmp_path / "started"), "grandchild": str(tmp_path / "grandchild")}
    with worker:
        task = app.client.submit("isolated_stubborn", files, cancel_grace=0.05)
        pids = pid_in(tmp_path / "started"), pid_in(tmp_path / "grandchild")
        app.client.cancel(task.id)
        until(lambda: all(map(is_gone, pids)))
        assert run(app, "isolated_pid").state is State.SUCCEEDED
