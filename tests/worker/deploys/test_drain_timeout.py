import threading

import psutil
import pytest

import raftsched
from raftsched import Outcome, State
from tests.worker.deploys import long_jobs
from tests.worker.processes import is_gone, worker_process
from tests.worker.scripted import until

JOBS = ("tests.worker.deploys.long_jobs:app",)
FLAGS = "--drain-timeout", "0s", "--allow-shell"
KINDS = "thread", "coroutine", "isolated", "shell"
FRAGILE = {"max_attempts": 1, "max_lost_leases": 1, "cancel_grace": 0.1}


def starts(path):
    return path.read_text().split() if path.exists() else []


def payload_of(kind, path):
    if kind != "shell":
        return {"path": str(path)}
    command = """trap '' TERM; echo attempt-$RAFTSCHED_ATTEMPT >> "$F"
        until [ -e "$F.done" ]; do sleep 0.05; done"""
    return {"command": command, "env": {"F": str(path)}}


def stop_as_a_container_does(process):
    """Send SIGTERM, and kill whatever the process leaves behind when it exits."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    code = process.wait(30)
    for each in family:
        if not is_gone(each.pid):
            each.kill()
    return code


def test_three_deploys_cost_no_kind_of_handler_an_attempt_or_a_lease(app, tmp_path):
    paths = {kind: tmp_path / kind for kind in KINDS}
    tasks = [app.client.submit(kind, payload_of(kind, paths[kind]), **FRAGILE) for kind in KINDS]
    once = app.client.submit(
        "thread", {"path": str(tmp_path / "once")}, at_most_once=True, cancel_grace=0.1
    )
    for deploy, flags in enumerate([(), ("--processes", "1"), ()], start=1):
        with worker_process(app.settings, *FLAGS, *flags, app=JOBS) as process:
            until(lambda n=deploy: all(len(starts(path)) == n for path in paths.values()))
            until(lambda: starts(tmp_path / "once"))
            assert stop_as_a_container_does(process) == 0
        for task in tasks:
            attempts = app.client.get(task.id).attempts
            assert [each.outcome for each in attempts] == [Outcome.SNOOZED] * deploy
            assert "drain timeout" in attempts[-1].error
    for path in paths.values():
        path.with_suffix(".done").touch()
    with worker_process(app.settings, *FLAGS, app=JOBS):
        assert {app.client.wait(task.id, timeout=30).state for task in tasks} == {State.SUCCEEDED}
    assert [starts(path) for path in paths.values()] == [["attempt-1"] * 4] * len(KINDS)
    once = app.client.get(once.id)
    assert once.state is State.FAILED and "at-most-once task is not run again" in once.error
    assert len(starts(tmp_path / "once")) == 1


def test_an_embedded_worker_hands_a_thread_back_only_when_it_has_returned(app):
    began, may_return = threading.Event(), threading.Event()

    @app.task(**FRAGILE)
    def stubborn():
        began.set()
        may_return.wait(60)

    task = stubborn.submit()
    with raftsched.Worker(app, drain_timeout=0):
        assert began.wait(30)
    assert app.client.get(task.id).state is State.RUNNING
    may_return.set()
    until(lambda: app.client.get(task.id).state is State.QUEUED)
    assert [each.outcome for each in app.client.get(task.id).attempts] == [Outcome.SNOOZED]


def test_handlers_see_the_drain_and_may_finish_within_its_timeout(app, tmp_path):
    began = threading.Event()
    isolated = app.task(isolate=True)(long_jobs.isolated_polite.function)

    @app.task
    def polite():
        before = raftsched.context().draining
        began.set()
        until(lambda: raftsched.context().draining)
        return before

    tasks = polite.submit(), isolated.submit(str(tmp_path / "job"))
    with raftsched.Worker(app):
        until(lambda: began.is_set() and starts(tmp_path / "job"))
    assert [app.client.get(task.id).result for task in tasks] == [False, "saw the drain"]


@pytest.mark.parametrize("name", ["drain_timeout", "mismatch_wait"])
@pytest.mark.parametrize("value", [-1, "20s", None, float("nan")])
def test_a_bad_duration_is_refused(name, value):
    with pytest.raises(raftsched.InvalidArgument, match=name):
        raftsched.Worker(long_jobs.app, **{name: value})
