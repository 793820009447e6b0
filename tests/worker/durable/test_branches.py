"""`async def` functions, and calls that are made side by side."""

import asyncio
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import raftsched
from raftsched import State, context
from raftsched.testing.crash_points import WatchedContext
from tests.worker.durable.rig import DAY, RECEIPT, Receipt, end_of


@pytest.fixture(autouse=True)
def asyncio_complains_of_nothing(caplog):
    yield
    gc.collect()
    records = caplog.get_records("call") + caplog.records
    assert not [r for r in records if r.name == "asyncio" and r.levelno >= logging.ERROR]


@pytest.fixture
def slowly(ran):
    async def slowly(value, turns=200):
        for _ in range(turns):
            await asyncio.sleep(0)
        ran.append(value)
        return value

    return slowly


@pytest.mark.parametrize("has_shared_loop", [False, True])
def test_every_call_has_an_async_twin(app, has_shared_loop):
    if has_shared_loop:

        @app.lifespan
        async def pool():
            yield

    async def pay() -> Receipt:
        return RECEIPT

    def is_off_the_loop():
        return asyncio._get_running_loop() is None

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    @app.task
    async def job(first: bool = True):
        ctx = context()
        if first:
            ctx.restart(first=False)
        assert await ctx.step_async("pay", pay) == RECEIPT
        assert await ctx.step_async("block", is_off_the_loop)
        assert await ctx.options(returns=Receipt).step_async("lambda", lambda: pay()) == RECEIPT
        await ctx.sleep_async(DAY)
        children = [await ctx.start_async(double.new_task(await ctx.receive_async("n", int)))]
        children += await ctx.start_many_async([double.new_task(5)])
        return await ctx.join_async(children)

    with raftsched.testing.cluster(app) as cluster:
        task = end_of(cluster, job)
        cluster.client.signal(task.id, "n", 4)
        assert job.wait(task, 60) == [8, 10]


def test_steps_of_one_name_keep_their_results_in_whatever_order_they_run(app, cluster, slowly, ran):
    seen = []

    @app.task
    async def job():
        calls = [context().step_async("part", slowly, n, 50 * (n * 7 % 10)) for n in range(10)]
        order = range(10) if seen else reversed(range(10))
        tasks = {n: asyncio.create_task(calls[n]) for n in order}
        seen.append([await tasks[n] for n in range(10)])
        await context().sleep_async(DAY)

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert seen == [list(range(10))] * 2 and sorted(ran) == list(range(10))


def test_a_name_that_two_branches_share_is_refused_before_a_result_is_swapped(app, cluster):
    got = []

    async def branch(days):
        await context().sleep_async(days * DAY, name=f"wait-{days}")
        got.append((days, await context().step_async("part", int, days)))

    @app.task
    async def job():
        await asyncio.gather(branch(2), branch(1), return_exceptions=True)

    task = end_of(cluster, job)
    assert task.state is State.FAILED and "'part' is used by more than one" in task.error
    assert set(got) == {(1, 1)}


def test_branches_that_share_a_default_name_are_told_how_to_give_one(app, cluster):
    async def branch():
        await context().sleep_async(DAY)

    @app.task
    async def job():
        await asyncio.gather(branch(), branch())

    assert 'as in name=f"sleep-{index}"' in end_of(cluster, job).error


async def gather(*calls):
    await asyncio.gather(*calls)


async def gather_exceptions(*calls):
    await asyncio.gather(*calls, return_exceptions=True)


async def task_group(*calls):
    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(call)


async def wait(*calls):
    await asyncio.wait(map(asyncio.create_task, calls))


async def in_background(first, *others):
    tasks = list(map(asyncio.create_task, others))
    await first
    await gather(*tasks)


async def nested(first, *others):
    await task_group(gather(asyncio.wait_for(first, 60)), gather(task_group(*others)))


WAYS = [gather, gather_exceptions, task_group, wait, in_background, nested]


@pytest.mark.parametrize("together", WAYS)
def test_a_suspension_waits_for_all_that_can_go_on(app, cluster, slowly, ran, together):
    async def chain():
        try:
            for value in "ab":
                await context().step_async("chain", slowly, value)
            await context().receive_async("go")
        finally:
            await context().step_async("clean up", slowly, "cleaned")

    @app.task(max_attempts=1)
    async def job():
        ctx = context()
        await together(ctx.sleep_async(DAY), chain(), ctx.step_async("slow", slowly, "c", 2000))
        ran.append("joined")

    task = end_of(cluster, job, 60)
    assert (task.state, sorted(ran)) == (State.SCHEDULED, ["a", "b", "c"])
    cluster.client.signal(task.id, "go")
    cluster.advance(60)
    assert ran[3:] == ["cleaned"]
    assert cluster.client.wait(task.id, DAY).state is State.SUCCEEDED
    assert ran[3:] == ["cleaned", "joined"]


def test_a_def_handler_may_run_a_loop_of_its_own(app, cluster, slowly, ran):
    async def both():
        await task_group(context().sleep_async(DAY), context().step_async("a", slowly, "a"))

    @app.task
    def job():
        asyncio.run(both())
        context().step("b", ran.append, "b")

    task = end_of(cluster, job, 60)
    assert ran == ["a"]
    assert cluster.client.wait(task.id, DAY).state is State.SUCCEEDED and ran == ["a", "b"]


@pytest.mark.parametrize("winner", ["signal", "sleep"])
def test_a_race_has_the_same_winner_on_every_replay(app, cluster, winner):
    seen = []

    @app.task
    async def job():
        ctx = context()
        racers = {
            asyncio.create_task(ctx.receive_async("go")): "signal",
            asyncio.create_task(ctx.sleep_async(DAY)): "sleep",
        }
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        seen.append([racers[each] for each in done])
        await ctx.sleep_async(5 * DAY)

    task = end_of(cluster, job, 60 if winner == "signal" else 2 * DAY)
    cluster.client.signal(task.id, "go")
    assert cluster.client.wait(task.id, 9 * DAY).state is State.SUCCEEDED
    assert seen == [[winner]] * 3


def test_steps_that_outlive_a_failure_are_recorded(app, cluster, slowly, ran):
    began = asyncio.Event()

    async def slow():
        began.set()
        await slowly("step", 2000)

    async def fail_once():
        await began.wait()
        ran.append("outside")
        if context().attempt == 1:
            raise ConnectionError

    @app.task
    async def job():
        await asyncio.gather(context().step_async("slow", slow), fail_once())

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert ran == ["outside", "step", "outside"]


@pytest.mark.parametrize("together", [gather, gather_exceptions, task_group])
def test_a_cancel_reaches_every_open_call(app, cluster, slowly, ran, together):
    @app.task
    async def job():
        ctx = context()
        if ctx.attempt == 1 and not ran:
            await ctx.step_async("first", slowly, "first")
            raise raftsched.Snooze(DAY)
        try:
            steps = [ctx.step_async("ship", slowly, box) for box in range(3)]
            await together(*steps, ctx.sleep_async(9 * DAY), ctx.start_async(job.new_task()))
        finally:
            await ctx.step_async("refund", slowly, "refund")

    task = end_of(cluster, job, 60)
    cluster.client.cancel(task.id)
    assert cluster.client.wait(task.id, 60).state is State.CANCELLED
    assert ran == ["first", "refund"] and len(list(cluster.client.list())) == 1


def test_more_waits_than_a_report_can_name(app, cluster):
    @app.task
    async def job():
        await gather(*(context().sleep_async(DAY * (2 - n // 149)) for n in range(150)))

    task = end_of(cluster, job, 1)
    assert (task.scheduled_time - cluster.now).total_seconds() < DAY
    assert cluster.client.wait(task.id, 3 * DAY).state is State.SUCCEEDED


def test_a_suspension_waits_for_a_step_on_another_thread(app, cluster, ran):
    began, suspended = threading.Event(), threading.Event()

    def slow():
        began.set()
        assert suspended.wait(30)
        ran.append(context().type)

    @app.task
    def job():
        pool = ThreadPoolExecutor(1)
        step = pool.submit(context().step, "slow", slow)
        pool.shutdown(wait=False)
        assert began.wait(30)
        try:
            context().sleep(DAY)
        finally:
            suspended.set()
        step.result()

    assert end_of(cluster, job).state is State.SUCCEEDED and ran == ["job"]


def test_steps_that_one_commit_records_are_replayed_in_the_order_that_they_came(
    app, cluster, slowly
):
    seen = []

    @app.task
    async def job():
        ctx = context()
        steps = [ctx.step_async("part", slowly, n, 100 * (3 - n)) for n in range(4)]
        finished = asyncio.as_completed([asyncio.create_task(step) for step in steps])
        seen.append([await each for each in finished])
        await ctx.sleep_async(DAY)

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert seen == [[3, 2, 1, 0]] * 2


def test_a_replay_waits_for_a_branch_that_has_not_started_if_its_result_came_first(
    app, cluster, slowly
):
    seen = []

    @app.task
    async def job():
        async def take(name, turns):
            order.append(await context().step_async(name, slowly, name, turns))

        await context().step_async("read the journal", int)
        seen.append(order := [])
        branch = asyncio.create_task(take("fast", 0))
        await take("slow", 200)
        await branch
        await context().sleep_async(DAY)

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert seen == [["fast", "slow"]] * 2


def test_an_answer_that_is_overtaken_keeps_its_place(app, cluster, slowly, monkeypatch):
    seen, write = [], WatchedContext.write

    def answer_late(self, writes, *how):
        results = yield from write(self, writes, *how)
        if writes[0].name == "first":
            recorded.set()
            yield 0.05
        return results

    async def second():
        await asyncio.to_thread(recorded.wait, 30)
        return "second"

    @app.task
    async def job():
        ctx = context()
        steps = ctx.step_async("first", slowly, "first"), ctx.step_async("second", second)
        seen.append([await each for each in asyncio.as_completed(steps)])
        await ctx.sleep_async(DAY)

    recorded = threading.Event()
    monkeypatch.setattr(WatchedContext, "write", answer_late)
    assert end_of(cluster, job).state is State.SUCCEEDED
    assert seen == [["first", "second"]] * 2
