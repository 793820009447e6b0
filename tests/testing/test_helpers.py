import asyncio
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import raftsched
import raftsched.testing
from raftsched import State
from tests.worker.processes import ROOT

app = raftsched.App()


@app.task
def divide(by: int):
    return 1 / by


@app.task
async def describe():
    ctx = raftsched.context()
    ctx.report_progress(0.5, "half")
    return ctx.attempt, ctx.headers, ctx.inputs, ctx.tick, ctx.draining, ctx.cancelled


def test_a_handler_is_called_with_the_context_that_the_test_gives():
    tick = datetime(2030, 1, 1, tzinfo=UTC)
    given = {"headers": {"user": "7"}, "inputs": {"load": {1, 2}}, "tick": tick, "draining": True}
    with raftsched.testing.context(attempt=2, **given) as ctx:
        assert asyncio.run(describe()) == (2, *given.values(), False)
        ctx.cancel()
        assert raftsched.context().wait_cancelled(60)
    assert ctx.progress == [(0.5, "half")]
    with pytest.raises(RuntimeError, match="only inside"):
        raftsched.context()


@pytest.mark.parametrize(
    "given",
    [{"attempt": 0}, {"shard_index": 1}, {"tick": datetime(2030, 1, 1)}],  # noqa: DTZ001
)
def test_a_context_that_no_worker_would_give_is_refused(given):
    with pytest.raises(raftsched.InvalidArgument, match=next(iter(given))):
        raftsched.testing.context(**given).__enter__()


def test_submitted_lists_tasks_in_order_and_runs_none():
    with raftsched.testing.cluster(app) as cluster:
        assert cluster.submitted() == []
        divide.options(id="z").submit(1)
        describe.submit()
        app.client.submit_many([divide.options(id="a").new_task(2)])
        divide.options(id="z").submit(1)
        assert [task.payload for task in cluster.submitted(divide)] == [{"by": 1}, {"by": 2}]
        assert [task.state for task in cluster.submitted()] == [State.QUEUED] * 3
        assert len(cluster.submitted("describe")) == 1


def test_a_failed_assertion_carries_the_handlers_traceback_once():
    with pytest.raises(AssertionError) as caught, raftsched.testing.cluster(app) as cluster:
        task = divide.submit(0)
        cluster.advance(60)
        assert cluster.client.get(task.id).state is State.SUCCEEDED
    [note] = caught.value.__notes__
    assert note.count("return 1 / by") == 1 and "and 3 more like it" in note


def test_a_payload_that_does_not_fit_waits_for_no_other_worker():
    with raftsched.testing.cluster(app) as cluster:
        task = cluster.client.submit("divide", {"by": "x"})
        assert "'by'" in cluster.client.wait(task.id, timeout=10).error


SUITE = """
import pytest, raftsched

pytest_plugins = ["raftsched.testing.pytest_plugin"]
app = raftsched.App()

@app.task
def explode():
    raise LookupError("the handler's own")

@pytest.fixture
def raftsched_app():
    return app

def test_fails(raftsched_cluster):
    explode.submit()
    raftsched_cluster.advance()
    assert raftsched_cluster.submitted()[0].state == "SUCCEEDED"

def test_starts_afresh(raftsched_cluster):
    assert raftsched_cluster.submitted() == []
"""


def test_the_fixture_shows_a_handlers_traceback_beside_a_failed_test(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-Werror", "-p", "no:logging", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert "in explode" in done.stdout.partition("raftsched handlers that failed")[2]
