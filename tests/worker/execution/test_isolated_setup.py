"""An isolated process is set up as its worker is, loses no logs, and is replaced if it leaks."""

import json
import os
import subprocess
import sys

import pytest

from raftsched import Outcome, State
from tests.worker.processes import ROOT, is_gone, worker_process
from tests.worker.scripted import until

# As with Django, the handlers' module can be imported only once the app's has set things up.
SITE = """
import builtins, os, raftsched
if os.path.exists("broken"):
    raise RuntimeError("no settings")
builtins.is_set_up = True
app = raftsched.App()
import jobs
"""
JOBS = """
import atexit, logging, os, pathlib
assert is_set_up
from shop import app

kept = []

@app.task(isolate=True)
def work(crash=False):
    logging.getLogger("shop").info("working")
    if crash:
        os._exit(7)
    atexit.register(pathlib.Path("flushed").touch)

@app.task(isolate=True)
def chatter():
    for n in range(20_000):
        print(n)

@app.task(isolate=True)
def leak(mebibytes=0, files=0):
    kept.append([b"x" * mebibytes * 2**20, *(os.dup(1) for _ in range(files))])
    return os.getpid()
"""
SCRIPT = """
import logging, raftsched

app = raftsched.App()

@app.task(isolate=True)
def charge():
    print("before")
    logging.getLogger("shop").debug("card %s", "4111")
    logging.getLogger("shop").info("charging %s", "4111", extra={"unpicklable": lambda: None})
    print("after")
    logging.getLogger("bank").error("no", exc_info=ValueError("declined"))

if __name__ == "__main__":
    console = logging.StreamHandler()
    console.setLevel(logging.INFO)
    console.addFilter(lambda r: r.name != "shop" or not setattr(r, "args", ("****",)))
    logging.basicConfig(level=logging.DEBUG, format="[%(name)s] %(message)s", handlers=[console])
    with raftsched.Worker(app):
        app.client.wait(charge.options(id="t", max_attempts=1).submit().id)
"""


@pytest.fixture
def shop(app, tmp_path):
    (tmp_path / "shop.py").write_text(SITE)
    (tmp_path / "jobs.py").write_text(JOBS)
    with (
        (tmp_path / "stderr").open("w") as stderr,
        worker_process(
            *(app.settings, "--log-format", "json", "--concurrency", "1"),
            app=["shop:app"],
            cwd=tmp_path,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
        ) as process,
    ):
        yield process


def run(app, task_type, payload=None, **options):
    return app.client.wait(app.client.submit(task_type, payload, **options).id, timeout=60)


def log_of(app, task_id):
    return "".join(log.text for log in app.client.logs(task_id))


def test_the_process_imports_the_app_and_logs_as_the_worker_does(app, shop, tmp_path):
    task = run(app, "work", max_attempts=1, max_lost_leases=1)
    assert (task.state, log_of(app, task.id)) == (State.SUCCEEDED, "INFO shop: working\n")
    chatter = log_of(app, run(app, "chatter").id)
    assert chatter.startswith("0\n1\n") and chatter.endswith("19998\n19999\n")
    shop.terminate()
    assert shop.wait(30) == 0
    lines = map(json.loads, (tmp_path / "stderr").read_text().splitlines())
    assert [each["task_id"] for each in lines if each["event"] == "working"] == [task.id]
    assert (tmp_path / "flushed").exists()


def test_a_crash_keeps_the_log_and_a_failed_import_is_a_failure(app, shop, tmp_path):
    crashed = run(app, "work", {"crash": True}, max_lost_leases=1)
    assert log_of(app, crashed.id) == "INFO shop: working\n"
    (tmp_path / "broken").touch()
    [attempt] = run(app, "work", max_attempts=1).attempts
    assert attempt.outcome is Outcome.FAILED
    assert "could not import the app: RuntimeError: no settings" in attempt.error
    assert 'shop.py", line' in attempt.error


def test_a_process_that_leaks_is_replaced_between_tasks(app, shop):
    def pids(*payloads):
        return [run(app, "leak", each).result for each in payloads]

    # What the first task loads is no leak.
    first, second, third, fresh = pids({"files": 300}, {"mebibytes": 130}, {"mebibytes": 130}, {})
    assert first == second == third != fresh
    until(lambda: is_gone(first))
    same, another = pids({"files": 300}, {})
    assert fresh == same != another


def test_logging_that_only_a_scripts_main_block_sets_up_applies(app, endpoints, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": app.settings.tenant}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | settings | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("[shop] charging ****\n") == 1 and "card" not in done.stderr
    assert "ValueError: declined" in done.stderr
    assert (
        log_of(app, "t")
        == "before\nINFO shop: charging ****\nafter\nERROR bank: no\nValueError: declined\n"
    )
