"""Steps on the test cluster: their records, types and misuse."""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from functools import partial

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import raftsched
from raftsched import State, context, limits
from raftsched.errors import OutcomeUnknown
from raftsched.testing.crash_points import WatchedContext
from tests.worker.durable.rig import DAY, RECEIPT, Receipt, deploy, end_of


def test_a_recorded_step_is_not_run_again_and_progress_restores_attempts(app, cluster, ran):
    @app.task(max_attempts=2)
    def job():
        for index in range(5):
            before = len(ran)
            context().step("part", ran.append, index)
            if len(ran) > before:
                raise ConnectionError
        return "done"

    assert end_of(cluster, job).result == "done"
    assert ran == [0, 1, 2, 3, 4]


def annotated() -> Receipt:
    return RECEIPT


def postponed(count) -> "list[Receipt]":
    return [RECEIPT] * count


class Gateway:
    def __call__(self) -> tuple[int, int]:
        return 1, 2

    def pay(self) -> Decimal:
        return Decimal("1.50")


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (annotated, {}, RECEIPT),
        (partial(postponed, 2), {}, [RECEIPT, RECEIPT]),
        (partial(Receipt, RECEIPT.amount, RECEIPT.at), {}, RECEIPT),
        (Gateway(), {}, (1, 2)),
        (Gateway().pay, {}, Decimal("1.50")),
        (lambda: (1, {2: Decimal(3)}), {}, [1, {"2": "3"}]),
        (lambda: RECEIPT.at, {"returns": datetime}, RECEIPT.at),
        (lambda: None, {}, None),
    ],
)
def test_the_first_run_gets_the_value_that_a_replay_gets(app, cluster, function, options, expected):
    seen = []

    @app.task
    def job():
        seen.append(context().options(**options).step("get", function))
        context().sleep(1)

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert list(map(repr, seen)) == [repr(expected)] * 2


def test_a_deploy_may_add_and_move_steps(app, cluster, ran):
    def note(name: str) -> str:
        ran.append(name)
        return name.upper()

    def run(*names):
        results = [context().step(name, note, name) for name in names]
        context().sleep(DAY)
        return results

    job = app.task(name="job")(lambda: run("a", "b", "a"))
    task = job.submit()
    cluster.advance()
    deploy(app, "job", lambda: run("b", "new", "a", "a", "a"))
    assert cluster.client.wait(task.id, 2 * DAY).result == ["B", "NEW", "A", "A", "A"]
    assert ran == ["a", "b", "a", "new", "a"]


def test_a_record_that_no_longer_fits_waits_for_a_release_that_it_fits(app, cluster, ran):
    def release(returns):
        def job():
            try:
                value = context().options(returns=returns).step("get", lambda: ran.append(1) or "x")
            except Exception:
                context().step("compensate", ran.append, "compensated")
                raise
            context().sleep(DAY)
            return value

        return job

    task = app.task(release(str)).submit()
    cluster.advance()
    deploy(app, "job", release(Receipt))
    failed = cluster.client.wait(task.id, 2 * DAY)
    assert "result of step 'get' does not fit its type: Expected `object`" in failed.error
    deploy(app, "job", release(str))
    cluster.client.retry(task.id)
    assert cluster.client.wait(task.id, DAY).result == "x"
    assert ran == [1]


def test_each_step_has_a_key_of_its_own_that_its_tries_share(app, cluster):
    keys = []

    def flaky():
        keys.append(context().idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    @app.task
    def job():
        for name in "aab":
            context().step(name, flaky)
        return context().idempotency_key

    first, second = end_of(cluster, job), end_of(cluster, job)
    assert keys[0] == keys[1]
    assert len({*keys, first.result, second.result}) == 3 + 3 + 2
    assert first.result == first.idempotency_key


async def coroutine():
    pass


def on_loop(call):
    async def main():
        call()

    asyncio.run(main())


def in_two_threads(ctx):
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ctx.step, "part", int).result()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ctx: ctx.step("outer", ctx.step, "inner", int), "'outer' makes a durable call"),
        (lambda ctx: ctx.step("outer", ctx.sleep, 1), "'outer' makes a durable call"),
        (lambda ctx: ctx.step("outer", ctx.join, []), "'outer' makes a durable call"),
        (lambda ctx: ctx.step("outer", ctx.restart), "'outer' makes a durable call"),
        (lambda ctx: ctx.step("a", coroutine), "use `await ctx.step_async"),
        (lambda ctx: ctx.step("a", lambda: coroutine()), "use `await ctx.step_async"),
        (lambda ctx: ctx.step("a", object), "step 'a' cannot be written as JSON"),
        (lambda ctx: ctx.step("a", lambda: "x" * limits.MAX_RESULT_BYTES), "the limit is"),
        (lambda ctx: ctx.options(returns="Nowhere").step("a", int), "cannot be used as a type"),
        (lambda ctx: on_loop(lambda: ctx.sleep(1)), "ctx.sleep would block the event loop"),
        (lambda ctx: on_loop(lambda: ctx.step("a", int)), "await ctx.step_async"),
        (in_two_threads, "'part' is used by more than one thread"),
    ],
)
def test_misuse_is_a_dead_letter_whatever_is_caught(app, cluster, ran, misuse, message):
    @app.task
    def job():
        try:
            misuse(context())
        except Exception:
            context().step("compensate", ran.append, "compensated")

    task = end_of(cluster, job)
    assert (task.state, len(task.attempts), ran) == (State.FAILED, 1, [])
    assert message in task.error


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step("", int),
        lambda ctx: ctx.step("a\nb", int),
        lambda ctx: ctx.step("é" * 200, int),
        lambda ctx: ctx.step(int, int),
        lambda ctx: ctx.step("called already", 7),
        lambda ctx: ctx.options(max_attempts=0),
        lambda ctx: ctx.options(timeout=1),
        lambda ctx: ctx.sleep(-1),
        lambda ctx: ctx.sleep("1h"),
        lambda ctx: ctx.sleep(datetime(2030, 1, 1)),  # noqa: DTZ001
        lambda ctx: ctx.receive("a", timeout=-1),
        lambda ctx: ctx.start("ship"),
        lambda ctx: ctx.start(raftsched.NewTask("no spaces")),
        lambda ctx: ctx.join(["id"]),
        lambda ctx: ctx.restart(unknown=1),
    ],
)
def test_a_bad_argument_records_nothing(app, cluster, call):
    @app.task
    def job():
        with pytest.raises((raftsched.InvalidArgument, TypeError)):
            call(context())

    task = end_of(cluster, job)
    assert task.state is State.SUCCEEDED and not list(cluster.client.journal(task.id))


def test_a_def_handler_may_block_in_an_async_test(app):
    job = app.task(name="job")(lambda: context().step("a", int, "7"))

    async def test():
        with raftsched.testing.cluster(app) as cluster:
            return end_of(cluster, job).result

    assert asyncio.run(test()) == 7


def test_a_thousand_steps_are_replayed_from_one_read(app, cluster, monkeypatch, caplog):
    @app.task
    def job():
        total = sum(context().step("add", int, n) for n in range(1000))
        context().sleep(DAY)
        return total

    task = job.submit()
    cluster.advance()
    methods, call = [], cluster.call
    monkeypatch.setattr(cluster, "call", lambda m, r: methods.append(m) or call(m, r))
    assert cluster.client.wait(task.id, 2 * DAY).result == sum(range(1000))
    assert [m.rpartition("/")[2] for m in methods if "Journal" in m] == ["ReadJournal"]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_step_that_an_operator_runs_again_has_a_new_key(app, cluster, ran):
    @app.task
    def job():
        for name in "ab":
            context().step(name, lambda: ran.append(context().idempotency_key))

    task = end_of(cluster, job)
    cluster.client.retry(task.id, from_step="b")
    assert cluster.client.wait(task.id, 60).state is State.SUCCEEDED
    assert len(ran) == len(set(ran)) == 3


def test_a_task_function_can_be_a_step(app, cluster):
    pay = app.task(annotated)
    job = app.task(name="job")(lambda: context().step("pay", pay) == RECEIPT)
    assert end_of(cluster, job).result is True


@pytest.mark.parametrize("is_async", [False, True])
def test_each_try_has_a_span_and_children_continue_the_trace(app, cluster, monkeypatch, is_async):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    child, errors = app.task(name="child")(lambda: None), [raftsched.Snooze(1), OSError()]

    def flaky():
        if errors:
            raise errors.pop()

    def plain():
        context().step("flaky", flaky)
        context().start(child.new_task())

    async def coroutine():
        await context().step_async("flaky", flaky)
        await context().start_async(child.new_task())

    end_of(cluster, app.task(name="job")(coroutine if is_async else plain))
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert [(s.name, s.status.is_ok, s.parent and names[s.parent.span_id]) for s in spans] == [
        ("step flaky", False, "process job"),
        ("process job", True, None),
        *[("step flaky", True, "process job"), ("process job", True, None)] * 2,
        ("process child", True, "process job"),
    ]


def test_a_write_whose_answer_is_lost_is_sent_again_without_its_step(
    app, cluster, ran, monkeypatch
):
    repeats, write = [], WatchedContext.write

    def lose_two_answers(self, writes, may_block, is_repeat):
        repeats.append(is_repeat)
        results = yield from write(self, writes, may_block, is_repeat)
        if 2 <= len(repeats) <= 3:  # The first write comes before the step.
            raise OutcomeUnknown("no answer")
        return results

    monkeypatch.setattr(WatchedContext, "write", lose_two_answers)
    job = app.task(name="job")(lambda: context().step("a", lambda: ran.append(1) or "kept"))
    task = end_of(cluster, job)
    assert (task.result, len(task.attempts), ran) == ("kept", 1, [1])
    assert repeats == [False, False, True, True]


def test_a_full_journal_is_a_dead_letter_whatever_is_caught(app, cluster, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JOURNAL_ENTRIES", 3)

    @app.task
    def job():
        for _ in range(5):
            with contextlib.suppress(Exception):
                context().step("a", int)

    task = end_of(cluster, job)
    assert (task.state, len(task.attempts)) == (State.FAILED, 1)
    assert "limit of 3 entries; start the function afresh" in task.error
