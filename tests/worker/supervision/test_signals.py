"""Signals reach a worker and its children in several ways, and each of them is a drain."""

import contextlib
import re
import shlex
import signal

import psutil
import pytest

import raftsched
from raftsched import Outcome, State
from raftsched.cli.commands.worker import run as run_command
from raftsched.worker.supervision.signals import catching_stop_signals
from tests.worker.processes import ROOT, pid_in, worker_process
from tests.worker.scripted import until

both_ways = pytest.mark.parametrize(
    "flags", [[], ["--processes", "1"]], ids=["alone", "supervised"]
)

POOLS = """
import multiprocessing, signal, time, raftsched

signal.signal(signal.SIGTERM, lambda *_: None)  # as a web server does

app = raftsched.App()

def add_up():
    total = 0
    for _ in range(5):
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.apply_async(time.sleep, [600])  # Only SIGTERM ends this child.
            # This comes last: Pool.terminate can deadlock while a task is still unsent.
            total += pool.apply(abs, [-1])
    return total

app.task(name="on_thread")(add_up)
app.task(name="isolated", isolate=True)(add_up)
"""

# Its main loop is slow to notice a signal, as it is on a busy machine.
SLOW_TO_NOTICE = """
from raftsched.worker import session
from tests.worker.handlers import app

session.TICK_S = 0.4
"""


def outcomes(app, task):
    return [attempt.outcome for attempt in app.client.get(task.id).attempts]


def is_draining(app):
    return [worker.slots for worker in app.client.workers()] == [0]


def test_a_handler_can_use_a_pool_of_forked_processes(app, tmp_path):
    (tmp_path / "pools.py").write_text(POOLS)
    with worker_process(app.settings, app=["pools"], cwd=tmp_path) as process:
        tasks = [app.client.submit(each) for each in ("on_thread", "isolated")]
        assert [app.client.wait(task.id, timeout=60).result for task in tasks] == [5, 5]
        process.terminate()
        assert process.wait(30) == 0


def test_sighup_drains_however_often_it_comes(app, tmp_path):
    files = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}

    def as_on_a_terminal():  # The tests may be running under nohup.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with worker_process(app.settings, preexec_fn=as_on_a_terminal) as process:
        task = app.client.submit("gated", files)
        pid_in(tmp_path / "started")
        process.send_signal(signal.SIGHUP)
        until(lambda: is_draining(app))
        process.send_signal(signal.SIGHUP)
        (tmp_path / "gate").touch()
        assert process.wait(30) == 0
    assert outcomes(app, task) == [Outcome.SUCCEEDED]


def test_sighup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with catching_stop_signals() as received:
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
        assert received == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, previous)


@both_ways
def test_sigterm_to_every_process_costs_no_task_an_attempt(app, tmp_path, flags):
    def job(name):
        note_start = f"echo {name} >> starts; echo $$ > {name}~; mv {name}~ {name}"
        return {"command": f"{note_start}; exec sleep 600", "cwd": here}

    here, gate = str(tmp_path), tmp_path / "gate"
    (tmp_path / "slow.py").write_text(SLOW_TO_NOTICE)
    with worker_process(app.settings, "--allow-shell", *flags, app=["slow"], cwd=here) as process:
        handler = app.client.submit("isolated_gated", {"started": f"{here}/a", "gate": str(gate)})
        command = app.client.submit("shell", job("b"), max_attempts=1)
        once = app.client.submit("shell", job("c"), at_most_once=True)
        for name in "abc":
            pid_in(tmp_path / name)
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        until(lambda: is_draining(app))
        gate.touch()
        assert process.wait(30) == 0
    assert outcomes(app, handler) == [Outcome.SUCCEEDED]
    assert sorted((tmp_path / "starts").read_text().split()) == ["b", "c"]
    assert not app.client.get(command.id).state.finished
    assert Outcome.FAILED not in outcomes(app, command)
    once = app.client.get(once.id)
    assert once.state is State.FAILED and "all of the worker's processes" in once.attempts[0].error


def test_the_workers_unit_signals_only_the_worker():
    text = (ROOT / "cluster/raftsched-worker.service").read_text()
    unit = dict(re.findall(r"^(\w+)=(.*)", text, re.M))
    _, noun, verb, *arguments = shlex.split(unit["ExecStart"])
    assert (noun, verb, unit["KillMode"]) == ("worker", "run", "mixed")
    assert run_command.make_context("run", arguments).params["target"] == "tasks:app"


def test_a_with_block_begins_once_the_workflows_are_registered(app):
    app.workflow("etl", [app.task(name="load")(lambda: 7).step()])
    with raftsched.Worker(app):
        assert app.client.get_workflow("etl").name == "etl"


def test_a_with_block_does_not_begin_if_a_schedule_is_refused(app):
    app.schedule(cron="0 0 31 4 *")(app.task(name="never")(lambda: None))
    with pytest.raises(raftsched.InvalidArgument, match="schedule 'never'"):
        raftsched.Worker(app).__enter__()
