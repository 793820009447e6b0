"""`raftctl worker` as a process, against a real cluster."""

import json
import signal

import psutil
import pytest

from raftsched import Outcome, State
from tests.worker.processes import is_gone, pid_in, raftctl, worker_process
from tests.worker.scripted import until


@pytest.fixture
def files(tmp_path):
    return {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}


def outcomes(app, task):
    return [attempt.outcome for attempt in app.client.get(task.id).attempts]


def is_draining(app):
    return [worker.slots for worker in app.client.workers()] == [0]


@pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_sigterm_finishes_what_runs_and_takes_nothing_more(app, files, tmp_path, flags):
    with worker_process(app.settings, *flags) as process:
        running = app.client.submit("gated", files)
        pid_in(tmp_path / "started")
        process.terminate()
        until(lambda: is_draining(app))
        later = app.client.submit("pid")
        (tmp_path / "gate").touch()
        assert process.wait(30) == 0
    assert outcomes(app, running) == [Outcome.SUCCEEDED]
    assert app.client.get(later.id).state in (State.SCHEDULED, State.QUEUED)


@pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_a_second_signal_stops_at_once(app, tmp_path, flags):
    with worker_process(app.settings, *flags) as process:
        app.client.submit("isolated_sleep", {"started": str(tmp_path / "started")})
        child = pid_in(tmp_path / "started")
        process.send_signal(signal.SIGINT)
        until(lambda: is_draining(app))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 1
    until(lambda: is_gone(child))


@pytest.mark.parametrize("task_type", ["hold_gil", "block_loop"])
def test_a_handler_that_hogs_the_process_keeps_its_lease(app, task_type):
    with worker_process(app.settings, "--lease", "2s"):
        task = app.client.submit(task_type, {"seconds": 5})
        app.client.wait(task.id, timeout=60)
    assert outcomes(app, task) == [Outcome.SUCCEEDED]


def test_a_frozen_worker_loses_its_lease_and_is_told_when_it_thaws(app, files, tmp_path):
    with worker_process(app.settings, "--lease", "1s", "--concurrency", "1") as process:
        task = app.client.submit("gated", files, max_lost_leases=1, cancel_grace=1000)
        pid_in(tmp_path / "started")
        process.send_signal(signal.SIGSTOP)
        assert app.client.wait(task.id, timeout=60).state is State.FAILED
        process.send_signal(signal.SIGCONT)
        # The only slot comes free when the handler has been told.
        assert app.client.wait(app.client.submit("pid").id, timeout=60).result == process.pid
    assert outcomes(app, task) == [Outcome.LEASE_LOST]


@pytest.mark.parametrize("task_type", ["gated", "isolated_gated"])
def test_an_exclusive_handler_does_not_outlive_a_frozen_workers_lease(app, tmp_path, task_type):
    files = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    with worker_process(app.settings, "--lease", "2s") as process:
        task = app.client.submit(task_type, files, exclusive=True)
        child = pid_in(tmp_path / "started")
        process.send_signal(signal.SIGSTOP)
        until(lambda: Outcome.LEASE_LOST in outcomes(app, task))
        assert is_gone(child)


@pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_a_killed_worker_leaves_no_process_and_loses_its_lease(app, tmp_path, flags):
    payload = {"started": str(tmp_path / "started"), "grandchild": str(tmp_path / "grandchild")}
    with worker_process(app.settings, "--lease", "1s", *flags) as process:
        task = app.client.submit("isolated_stubborn", payload)
        pid_in(tmp_path / "started")
        family = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
    assert pid_in(tmp_path / "grandchild") in family
    until(lambda: all(map(is_gone, family)))
    until(lambda: Outcome.LEASE_LOST in outcomes(app, task))


def test_a_process_that_dies_is_replaced(app):
    def sessions():
        return {worker.session_id for worker in app.client.workers()}

    with worker_process(app.settings, "--processes", "2", "--lease", "1s"):
        until(lambda: len(sessions()) == 2)
        before = sessions()
        app.client.submit("kill_worker", max_lost_leases=1)
        until(lambda: len(now := sessions()) == 2 and len(now - before) == 1)


def test_the_list_shows_a_connected_worker(app):
    where = ["--endpoints", ",".join(app.settings.endpoints), "--tenant", app.settings.tenant]
    with worker_process(app.settings, "--queue", "mail", "--concurrency", "5") as process:
        until(app.client.workers)
        [listed] = json.loads(raftctl("worker", "list", "-o", "json", *where).stdout)
        table = raftctl("worker", "list", *where).stdout
    assert listed["name"].endswith(f":{process.pid}")
    assert (listed["queues"], listed["slots"]) == (["mail"], 5)
    assert table.splitlines()[1].split()[:3] == [listed["name"], listed["host"], "mail"]
