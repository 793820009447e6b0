import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.v1.task_pb2 import (
    OUTCOME_FAILED,
    OUTCOME_FAILED_PERMANENTLY,
    OUTCOME_SNOOZED,
    OUTCOME_SUCCEEDED,
)
from raftsched.worker import Context, Handler, PermanentError, Snooze, context
from raftsched.worker.execution.invoke import run_async, run_sync
from raftsched.worker.handler import AttemptFailed
from tests.worker.scripted import leased


@pytest.fixture(params=["def", "async def"])
def run(request):
    def run(function, task=None, **fields):
        task = task or leased("h", **fields)
        if request.param == "def":
            return run_sync(Handler("h", function), task)

        async def awaitable(*args, **kwargs):
            return function(*args, **kwargs)

        return asyncio.run(run_async(Handler("h", awaitable), task))

    return run


def raising(error):
    def handler():
        raise error.with_traceback(None)

    return handler


@pytest.mark.parametrize(
    "content_type", ["", "application/json", "Application/JSON; charset=utf-8", "a/b+json"]
)
def test_a_json_object_becomes_keyword_arguments(run, content_type):
    report = run(lambda a, b: a - b, payload=b'{"b": 1, "a": 3}', content_type=content_type)
    assert (report.task_id, report.fencing_token) == ("t", 1)
    assert (report.outcome, report.result) == (OUTCOME_SUCCEEDED, b"2")


def test_an_empty_payload_is_no_arguments(run):
    assert run(lambda: "ok").result == b'"ok"'


@pytest.mark.parametrize("payload", [b"", b"\xff\x00"])
def test_another_content_type_is_one_bytes_argument(run, payload):
    assert run(lambda data: data == payload, payload=payload, content_type="a/b").result == b"true"


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"{", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1]", "must be a JSON object"),
    ],
    ids=["cut", "not-utf8", "deep", "list"],
)
def test_an_unusable_payload_fails_for_good(run, payload, cause):
    report = run(lambda **_: None, payload=payload)
    assert report.outcome == OUTCOME_FAILED_PERMANENTLY
    assert cause in report.error


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (object, "cannot be written as JSON"),
        (lambda: "\ud800", "cannot be written as JSON"),
        (lambda: "x" * (limits.MAX_RESULT_BYTES - 1), f"the limit is {limits.MAX_RESULT_BYTES}"),
        (lambda: asyncio.sleep(0), "returned a coroutine"),
    ],
)
def test_an_unusable_result_fails_for_good(run, function, cause):
    report = run(function)
    assert (report.outcome, report.result) == (OUTCOME_FAILED_PERMANENTLY, b"")
    assert cause in report.error


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("no"), OUTCOME_FAILED),
        (SystemExit("no"), OUTCOME_FAILED),
        (asyncio.CancelledError("no"), OUTCOME_FAILED),
        (PermanentError("no"), OUTCOME_FAILED_PERMANENTLY),
    ],
)
def test_an_error_is_told_with_the_handlers_traceback(run, error, outcome):
    report = run(raising(error))
    assert report.outcome == outcome
    assert report.error.splitlines()[0].endswith(f"{type(error).__name__}: no")
    assert "raise error" in report.error
    assert "invoke.py" not in report.error


def test_a_long_error_keeps_both_ends_within_the_limit(run, caplog):
    # pytest-xdist cannot send a captured log that holds a lone surrogate.
    caplog.set_level("CRITICAL", "raftsched")
    report = run(raising(ValueError("start \ud800" + "€" * 10_000 + "end")))
    assert len(report.error.encode()) <= limits.MAX_ERROR_BYTES
    assert report.error.startswith("ValueError: start \\ud800€")
    assert report.error.endswith("€end")


def test_a_snooze_carries_its_delay(run):
    report = run(raising(Snooze(1.5)))
    assert report.outcome == OUTCOME_SNOOZED
    assert report.snooze.ToTimedelta() == timedelta(seconds=1.5)


@pytest.mark.parametrize("delay", [-1, float("nan"), timedelta(days=40_000)])
def test_a_snooze_refuses_a_delay_out_of_range(delay):
    with pytest.raises(InvalidArgument, match="delay must be"):
        Snooze(delay)


def test_the_context_describes_the_task_and_ends_with_it(run):
    task = leased("h", token=9, queue="mail", labels={"user": "7"})
    task.idempotency_key = "once"
    task.scheduled_time.FromSeconds(86_400)
    seen = []
    run(lambda: seen.append(context()), task)
    [ctx] = seen
    assert (ctx.task_id, ctx.type, ctx.queue, ctx.labels) == ("t", "h", "mail", {"user": "7"})
    assert (ctx.attempt, ctx.fencing_token, ctx.idempotency_key) == (1, 9, "once")
    assert ctx.scheduled_time == datetime(1970, 1, 2, tzinfo=UTC)
    assert (ctx.shard_index, ctx.shard_count, ctx.inputs, ctx.cancelled) == (0, 1, {}, False)
    with pytest.raises(RuntimeError, match="inside a running handler"):
        context()


def test_waiting_for_a_cancel_says_whether_it_came():
    ctx = Context(leased("h"))
    assert not ctx.wait_cancelled(0)
    assert not asyncio.run(ctx.wait_cancelled_async(timedelta(0)))
    ctx.cancel()
    assert ctx.wait_cancelled()
    assert asyncio.run(ctx.wait_cancelled_async())


def test_importing_the_package_does_not_import_grpc():
    check = "import sys; from raftsched.worker import Worker; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("error", [ValueError("no"), PermanentError("no"), AttemptFailed("no")])
def test_a_failure_is_logged_as_an_error_with_its_exception(run, error, caplog):
    run(raising(error))
    [record] = caplog.records
    assert (record.levelname, record.exc_info[1]) == ("ERROR", error)
    assert record.getMessage().startswith("h task t failed: ")


def test_a_snooze_is_not_logged(run, caplog):
    run(raising(Snooze(1)))
    assert caplog.records == []
