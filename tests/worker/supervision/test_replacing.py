"""`raftctl worker run` stops a thread that outlasts its grace period by replacing its process."""

import contextlib

import psutil
import pytest

from raftsched import Outcome
from tests.worker.processes import is_gone, pid_in, worker_process
from tests.worker.scripted import until

STUCK = """
import fcntl, os, subprocess, threading
import raftsched
from tests.worker.handlers import app, note_pid

@app.task
def hang(here):
    lock = open(f"{here}/lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It fails while an earlier attempt runs.
    if raftsched.context().attempt > 1:
        return "alone"
    os.chdir("/")
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    command = subprocess.Popen(["sleep", "600"], pass_fds=[lock.fileno()])
    note_pid(f"{here}/command", command.pid)
    command.wait()
"""


def outcomes(task):
    return [attempt.outcome for attempt in task.attempts]


@contextlib.contextmanager
def stuck_worker(app, tmp_path, *flags, more_code=""):
    """A worker whose drain has begun, and waits for a task that ends once there is a `gate`."""
    (tmp_path / "stuck.py").write_text(STUCK + more_code)
    files = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    with worker_process(app.settings, *flags, app=["stuck"], cwd=tmp_path) as process:
        app.client.submit("gated", files, id="other")
        pid_in(tmp_path / "started")
        app.client.submit("hang", {"here": str(tmp_path)}, id="stuck", timeout=0.2, cancel_grace=0)
        command = pid_in(tmp_path / "command")
        until(lambda: [worker.slots for worker in app.client.workers()] == [0])
        assert not is_gone(command)
        yield process
        until(lambda: is_gone(command))
    assert outcomes(app.client.get("other")) == [Outcome.SUCCEEDED]


@pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_the_other_tasks_finish_and_the_retry_runs_in_a_fresh_process(app, tmp_path, flags):
    with stuck_worker(app, tmp_path, *flags) as process:
        (tmp_path / "gate").touch()
        stuck = app.client.wait("stuck", timeout=60)
        assert (outcomes(stuck), stuck.result) == ([Outcome.TIMED_OUT, Outcome.SUCCEEDED], "alone")
        # No zombie is left.
        until(lambda: not any(is_gone(each.pid) for each in psutil.Process(process.pid).children()))
        process.terminate()
        assert process.wait(30) == 0


def test_a_worker_that_is_told_to_stop_ends_in_spite_of_the_thread(app, tmp_path):
    with stuck_worker(app, tmp_path) as process:
        process.terminate()
        (tmp_path / "gate").touch()
        assert process.wait(30) == 0
    until(lambda: outcomes(app.client.get("stuck")) == [Outcome.TIMED_OUT])


# Each has the worker send itself SIGTERM at one stage of its replacement.
TERMINATE = {
    "cleaning up": """
import logging
handler = logging.NullHandler()
handler.close = lambda: os.kill(os.getpid(), 15)
""",
    "starting Python": """
import signal, sys
sys.addaudithook(lambda event, _: event == "os.exec" and signal.raise_signal(15))
""",
    "importing the app": """
if os.path.exists("gate"):
    os.kill(os.getpid(), 15)
""",
}


@pytest.mark.parametrize("stage", TERMINATE)
def test_sigterm_during_the_replacement_is_a_clean_exit(app, tmp_path, stage):
    with stuck_worker(app, tmp_path, more_code=TERMINATE[stage]) as process:
        (tmp_path / "gate").touch()
        assert process.wait(30) == 0
