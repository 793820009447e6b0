"""Sleeps, signals, cancels and restarts on the test cluster, and what surrounds a handler."""

import asyncio
import contextlib
import logging
import shlex
from datetime import timedelta

import pytest

import raftsched
from raftsched import Outcome, State, context
from tests.worker.durable.rig import DAY, RECEIPT, Receipt, decline, deploy, end_of


def test_sleeps_end_on_time_and_spend_no_attempt(app, cluster):
    start = cluster.now

    @app.task(max_attempts=1, timeout=5)
    def job():
        context().sleep(timedelta(days=3))
        context().sleep(start + timedelta(days=5))
        context().sleep(start + timedelta(days=6) - cluster.now)  # negative on the next replay
        context().sleep(0)
        context().sleep(DAY)
        return (cluster.now - start).total_seconds(), context().attempt

    assert end_of(cluster, job).result == [pytest.approx(7 * DAY, abs=1), 1]


def test_except_does_not_see_a_suspension_and_a_step_in_finally_runs_once(app, cluster, ran):
    @app.task
    def job():
        try:
            context().sleep(DAY)
            ran.append("woke")
        except Exception:
            ran.append("caught")
        finally:
            context().step("clean up", ran.append, "cleaned")

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert ran == ["woke", "cleaned"]


def swallow(ctx):
    with contextlib.suppress(BaseException):
        ctx.sleep(DAY)


def return_in_finally(ctx):
    try:
        ctx.sleep(DAY)
    finally:
        return  # noqa: B012


def raise_another(ctx):
    try:
        ctx.sleep(DAY)
    except BaseException as error:
        raise raftsched.PermanentError from error


@pytest.mark.parametrize("sleep", [swallow, return_in_finally, raise_another])
@pytest.mark.parametrize("has_step", [False, True])
def test_a_swallowed_suspension_still_suspends(app, cluster, ran, sleep, has_step):
    @app.task
    def job():
        sleep(context())
        return has_step and context().step("after", ran.append, 1)

    task = end_of(cluster, job, DAY - 1)
    assert (task.state, ran) == (State.SCHEDULED, [])
    assert cluster.client.wait(task.id, 2).state is State.SUCCEEDED
    assert len(ran) == has_step


def test_signals_come_typed_in_order_and_a_timeout_is_recorded(app, cluster):
    @app.task
    def job():
        got = [context().receive("paid", Receipt) == RECEIPT]
        for _ in range(4):
            try:
                got.append(context().receive("vote", int, timeout=DAY))
            except TimeoutError:
                got.append("late")
            except raftsched.InvalidArgument as error:
                got.append(str(error).partition(":")[0])
        return got

    task = job.submit()
    for vote in 1, "many":
        cluster.client.signal(task.id, "vote", vote)
    cluster.advance(10 * DAY)
    cluster.client.signal(task.id, "paid", RECEIPT)
    cluster.advance(DAY + 1)
    cluster.client.signal(task.id, "vote", 2)
    unfit = "signal 'vote' does not fit its type"
    assert cluster.client.wait(task.id, 1).result == [True, 1, unfit, "late", 2]


def test_an_uncaught_timeout_is_not_retried(app, cluster):
    task = end_of(cluster, app.task(name="job")(lambda: context().receive("go", timeout=1)))
    assert task.error.startswith("TimeoutError: no signal 'go'")
    assert [each.outcome for each in task.attempts][-1] is Outcome.FAILED_PERMANENTLY


@pytest.mark.parametrize("call", ["receive", "step", "join"])
def test_a_dead_letter_that_a_replay_cannot_mend_says_how_to_retry_it(app, cluster, ran, call):
    @app.task(max_attempts=1)
    def work():
        assert "mended" in ran

    @app.task(max_attempts=1)
    def job():
        ctx = context()
        if call == "receive":
            return ctx.receive("go", timeout=DAY)
        ctx.step("the work", int)
        try:
            if call == "step":
                ctx.step("the work", work)
            else:
                ctx.join([ctx.start(work.new_task())])
        finally:
            ctx.step("clean up", int)

    task = end_of(cluster, job)
    ran.append("mended")
    cluster.client.replay_dead_letters([task.id])
    task = cluster.client.wait(task.id, 60)
    task_id, flag, label = shlex.split(task.error.split("raftctl task retry ")[1].splitlines()[0])
    assert (task_id, flag) == (task.id, "--from-step")
    cluster.client.retry(task_id, from_step=label)
    cluster.client.signal(task_id, "go")
    assert cluster.client.wait(task_id, 60).state is State.SUCCEEDED


def test_a_dead_letter_that_a_replay_mends_has_no_such_advice(app, cluster, ran):
    task = end_of(cluster, app.task(name="job")(lambda: context().step("charge", decline, ran)))
    assert task.state is State.FAILED and "--from-step" not in task.error


@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx: ctx.sleep(DAY),
        lambda ctx: ctx.receive("go"),
        lambda ctx: ctx.options(retry_delay=DAY).step("flaky", lambda: 1 / 0),
        lambda ctx: ctx.join([ctx.start(raftsched.NewTask("unserved"))]),
    ],
)
def test_a_cancel_raises_in_the_function_which_may_compensate_at_length(app, cluster, ran, wait):
    @app.task
    def job():
        ctx = context()
        ctx.step("charge", ran.append, "charge")
        try:
            wait(ctx)
            ctx.step("ship", ran.append, "ship")
        except raftsched.Cancelled:
            ctx.step("refund", ran.append, "refund")
            ctx.sleep(2 * DAY, name="cool off")
            ctx.step("apologise", ran.append, "apologise")
            raise

    task = end_of(cluster, job, 60)
    cluster.client.cancel(task.id)
    cluster.advance(DAY)
    assert ran == ["charge", "refund"]
    assert cluster.client.wait(task.id, 2 * DAY).state is State.CANCELLED
    assert ran == ["charge", "refund", "apologise"]
    assert cluster.describe_failures().count("attempt") == 0


def test_a_step_that_was_running_at_a_cancel_is_recorded_and_no_other_begins(app, cluster, ran):
    def charge():
        ran.append("charge")
        cluster.client.cancel(context().task_id)
        return "receipt"

    @app.task
    def job():
        receipt = context().step("charge", charge)
        try:
            context().sleep(0)
            context().step("ship", ran.append, "ship")
        except raftsched.Cancelled:
            context().step("refund", ran.append, f"refund {receipt}")

    assert end_of(cluster, job).state is State.CANCELLED
    assert ran == ["charge", "refund receipt"]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_first_step_that_a_cancel_stops_can_be_compensated(app, cluster, ran, is_restarted):
    def charge():
        cluster.client.cancel(context().task_id)
        raise InterruptedError

    @app.task
    def job(restarts: bool = is_restarted):
        if restarts:
            context().step("earlier", int)
            context().restart(False)
        try:
            context().step("charge", charge)
        except raftsched.Cancelled:
            context().step("refund", ran.append, "refund")

    assert (end_of(cluster, job).state, ran) == (State.CANCELLED, ["refund"])


def test_a_first_step_does_not_start_after_a_cancel_that_its_worker_has_not_heard_of(
    app, cluster, ran, monkeypatch
):
    monkeypatch.setattr(cluster, "_heartbeat", lambda running: None)

    @app.task
    def job():
        cluster.client.cancel(context().task_id)
        context().step("charge", ran.append, "charge")

    assert (end_of(cluster, job).state, ran) == (State.CANCELLED, [])


def test_first_steps_that_start_together_announce_themselves_once(app, cluster, monkeypatch):
    @app.task
    async def job():
        await asyncio.gather(*(context().step_async("part", asyncio.sleep, 0) for _ in range(5)))

    sent, call = [], cluster.call
    monkeypatch.setattr(cluster, "call", lambda m, r: sent.append(r) or call(m, r))
    assert end_of(cluster, job).state is State.SUCCEEDED
    kinds = [write.WhichOneof("kind") for each in sent for write in getattr(each, "writes", ())]
    assert kinds == ["begin"] + ["step"] * 5


def test_a_restart_has_new_arguments_and_keys_an_empty_journal_and_the_mailbox(app, cluster, ran):
    @app.task
    def count(total: int, last: Receipt | None = None):
        ctx = context()
        try:
            if (more := ctx.receive("add", int)) == 0:
                return total, last == RECEIPT
            with contextlib.suppress(BaseException):
                ctx.restart(total + more, last=RECEIPT)
        finally:
            ctx.step("round", lambda: ran.append(ctx.idempotency_key))

    task = count.submit(0)
    for more in 1, 2, 3, 0:
        cluster.client.signal(task.id, "add", more)
    assert cluster.client.wait(task.id, 60).result == [6, True]
    assert len(set(ran)) == 4 and len(list(cluster.client.journal(task.id))) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_a_suspension_is_no_error_to_middleware_or_the_log(app, cluster, caplog, is_async):
    seen = []

    @app.middleware
    def watch(ctx):
        try:
            yield
        except BaseException as error:
            seen.append(error)
            raise
        seen.append("returned")

    def plain():
        context().sleep(DAY)

    async def coroutine():
        await context().sleep_async(DAY)

    assert end_of(cluster, app.task(coroutine if is_async else plain)).state is State.SUCCEEDED
    assert seen == ["returned"] * 2
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


class Reversing:
    def encode(self, data):
        return data[::-1]

    decode = encode


def test_nothing_readable_reaches_the_cluster_under_a_codec(ran, monkeypatch):
    app = raftsched.App(codec=Reversing())
    app.on_submit(lambda task: task.headers.update(token="secret"))

    @app.task(max_attempts=1)
    def child(word: str) -> str:
        if word == "fail":
            raise ValueError("secret")
        return f"{word} {context().headers['token']}"

    @app.task(max_attempts=1)
    def job(word: str = ""):
        ctx = context()
        if not word:
            ctx.restart("secret")
        got = [ctx.step("say", str, word), ctx.receive("tell", str)]
        try:
            ctx.step("fail", int, word)
        except ValueError as error:
            got.append(str(error)[-8:])
        children = ctx.start_many([child.new_task(word), child.new_task("fail")])
        said, failure = ctx.join(children, return_exceptions=True)
        return [*got, said, "ValueError: secret" in str(failure)]

    with raftsched.testing.cluster(app) as cluster:
        sent, call = [], cluster.call
        monkeypatch.setattr(cluster, "call", lambda m, r: sent.append(str(r)) or call(m, r))
        task = job.submit()
        cluster.client.signal(task.id, "tell", "secret")
        result = cluster.client.wait(task.id, 60).result
    assert result == ["secret", "secret", "'secret'", "secret secret", True]
    assert any("writes" in each for each in sent) and not any("secret" in each for each in sent)


def test_a_durable_function_runs_straight_through_as_a_plain_call(app, ran):
    @app.task
    def ship(box: int) -> Receipt:
        context().sleep(5)
        return context().step("print", lambda: RECEIPT)

    @app.task
    def job():
        ctx = context()
        with contextlib.suppress(ValueError):
            ctx.options(max_attempts=2).step("charge", decline, ran)
        ctx.sleep(DAY)
        with pytest.raises(TimeoutError):
            ctx.receive("veto", timeout=DAY)
        children = [ctx.start(ship.new_task(1)), ctx.start(raftsched.NewTask("mail", {"to": 7}))]
        ctx.restart(ctx.receive("approval", bool), results=ctx.join(children))

    given = {"signals": {"approval": [True]}, "children": {"mail": lambda to: to + 1}}
    with raftsched.testing.context(**given) as ctx, pytest.raises(raftsched.Restart) as restart:
        job()
    assert (restart.value.args, restart.value.kwargs) == ((True,), {"results": [RECEIPT, 8]})
    assert (ctx.steps, ctx.sleeps) == (["charge"] * 2, [timedelta(days=1)])
    assert [task.type for task in ctx.started] == ["ship", "mail"]
    with raftsched.testing.context() as ctx, pytest.raises(RuntimeError, match="signals="):
        ctx.receive("approval")


def test_a_test_can_wait_for_a_year_in_a_few_calls(app, cluster, monkeypatch):
    job = app.task(name="job")(lambda: context().sleep(365 * DAY))
    start, methods, call = cluster.now, [], cluster.call
    monkeypatch.setattr(cluster, "call", lambda m, r: methods.append(m) or call(m, r))
    job.wait(job.submit(), 400 * DAY)
    assert (cluster.now - start).total_seconds() == pytest.approx(365 * DAY, abs=1)
    assert sum(method.endswith("WaitTask") for method in methods) < 50


@pytest.mark.parametrize(
    ("cancel_in", "steps"), [("", ["charge", "ship"]), ("charge", ["charge", "refund"])]
)
def test_an_async_function_can_be_called_plainly_and_cancelled(app, cancel_in, steps):
    def work(name):
        if name == cancel_in:
            context().cancel()

    @app.task
    async def job():
        try:
            await context().step_async("charge", work, "charge")
            await asyncio.gather(context().sleep_async(DAY), context().receive_async("go"))
            await context().step_async("ship", work, "ship")
        except raftsched.Cancelled:
            await context().step_async("refund", work, "refund")

    with raftsched.testing.context(signals={"go": [None]}) as ctx:
        asyncio.run(job())
    assert ctx.steps == steps


def test_a_signal_that_no_longer_fits_is_kept_for_a_release_that_it_fits(app, cluster):
    def release(kind):
        return lambda: [context().receive("count", kind), context().sleep(DAY)][0]

    task = app.task(name="job")(release(int)).submit()
    cluster.client.signal(task.id, "count", 7)
    cluster.advance()
    deploy(app, "job", release(Receipt))
    assert "signal 'count' does not fit its type" in cluster.client.wait(task.id, 2 * DAY).error
    deploy(app, "job", release(int))
    cluster.client.retry(task.id)
    assert cluster.client.wait(task.id, DAY).result == 7
