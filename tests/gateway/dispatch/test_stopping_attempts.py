"""While a handler may be running, its limits are held and nothing starts beside it."""

import asyncio
import random
from contextlib import suppress

import pytest

from jepsen.simulator.audit import audit
from raftsched.core.catalog.settings import Limits
from raftsched.errors import AlreadyExists, FailedPrecondition, NotFound, Unavailable
from raftsched.v1 import monitor_service_pb2 as monitor
from tests.gateway.rig import Worker, lease_of, on_cluster, outcome_name, seconds
from tests.node.leader.limits.rig import set_key_limits, set_queue

GRACE = {"cancel_grace": seconds(1)}
BACKSTOP_S = 15  # the grace, the leader's slack, and its next look at the session


def say_stopping(worker, task, holdup=""):
    worker.say(updates=[{**lease_of(task), "stopping": True, "holdup": holdup}])


async def cancelled(rig, worker, task_id="t", **fields):
    await rig.submit(task_id, options=GRACE, **fields)
    [task] = await worker.gets(1)
    await rig.call("CancelTask", id=task.id)
    await rig.until(lambda: worker.revocations)
    assert await rig.state(task.id) == "CANCELLED"
    return task


async def put_schedule(rig, overlap, shards=0):
    task = {"type": "job", "options": {"shards": shards, "cancel_grace": seconds(600)}}
    definition = {"name": "s", "every": seconds(2), "overlap": overlap, **task}
    await rig.call("PutSchedule", definition=definition)


async def gets_no_more(worker, for_s=3):
    count = len(worker.tasks)
    await asyncio.sleep(for_s)
    return len(worker.tasks) == count


@on_cluster(partitions=1)
async def test_the_leader_leaves_a_timeout_to_a_worker_that_says_the_handler_still_runs(rig):
    worker = Worker(rig, via=rig.other_than(rig.leader_of(1)))
    await rig.submit("t", options={"timeout": seconds(1), **GRACE})
    [task] = await worker.gets(1)
    say_stopping(worker, task, "it is stuck")
    assert await gets_no_more(worker, BACKSTOP_S)
    rig.leader_of(1).kill()
    assert await gets_no_more(worker, 2 * BACKSTOP_S)
    told = await rig.call("ExplainTask", id="t")
    assert (told.reason, told.message) == (monitor.WAIT_REASON_STILL_RUNNING, "it is stuck")
    worker.report(task, "TIMED_OUT")
    await worker.gets(2)
    assert outcome_name((await rig.get("t")).attempts[0]) == "TIMED_OUT"


@pytest.mark.parametrize("set_limit", [set_queue, set_key_limits])
@on_cluster(nodes=1)
async def test_a_cancelled_attempt_counts_against_its_limits_until_it_is_reported(rig, set_limit):
    await set_limit(rig, max_running=1)
    worker = Worker(rig)
    task = await cancelled(rig, worker, key="k")
    say_stopping(worker, task)
    waiting = await rig.submit("next", key="k")
    assert await gets_no_more(worker, BACKSTOP_S)
    assert (await rig.call("ExplainTask", id=waiting.id)).blockers == [task.id]
    worker.report(task)
    await worker.gets(2, within_s=1)
    assert worker.receipts[0].error.reason == "STALE_TOKEN"
    assert await rig.state(task.id) == "CANCELLED"


@pytest.mark.parametrize("again", ["retry", "replace"])
@on_cluster(nodes=1, partitions=1)
async def test_a_cancelled_task_runs_again_only_once_its_handler_has_stopped(rig, again):
    worker = Worker(rig)
    task = await cancelled(rig, worker)
    if again == "retry":
        await rig.call("RetryTask", id="t")
    else:
        await rig.submit("t", replace=True, options={"priority": "PRIORITY_HIGH"})
    await rig.call("PauseTask", id="t")
    await rig.call("ResumeTask", id="t")
    assert await gets_no_more(worker)
    assert (await rig.call("ExplainTask", id="t")).reason == monitor.WAIT_REASON_STILL_RUNNING
    worker.report(task, "CANCELLED")
    await worker.gets(2, within_s=1)


@pytest.mark.parametrize(("fate", "within_s"), [("silent", 15), ("dead", 15), ("unaware", 2)])
@on_cluster(nodes=1, partitions=1)
async def test_a_worker_that_never_reports_does_not_hold_the_task_for_ever(rig, fate, within_s):
    worker = Worker(rig)
    task = await cancelled(rig, worker)
    await rig.call("RetryTask", id="t")
    if fate == "dead":
        say_stopping(worker, task)
        await asyncio.sleep(1)
        worker.kill()
        await Worker(rig, "heir").gets(1, within_s)
        return
    if fate == "unaware":
        worker.forget(task)
        worker.hang_up()
    await worker.gets(2, within_s)


@on_cluster(nodes=1, partitions=1)
async def test_a_short_retention_does_not_free_the_limit(rig):
    await set_queue(rig, max_running=1)
    worker = Worker(rig)
    await rig.submit("t", options={"retention": seconds(1), "cancel_grace": seconds(600)})
    [task] = await worker.gets(1)
    await rig.call("CancelTask", id="t")
    await rig.submit("next")
    assert await gets_no_more(worker, 15)
    worker.report(task, "CANCELLED")
    await worker.gets(2, within_s=1)
    await asyncio.sleep(15)
    assert [each.id for each in await rig.list_all()] == ["next"]


@pytest.mark.parametrize("shards", [0, 2])
@on_cluster(nodes=1, partitions=1)
async def test_a_run_that_replaces_another_waits_for_it_to_stop(rig, shards):
    worker, width = Worker(rig), shards or 1
    await put_schedule(rig, "OVERLAP_REPLACE", shards)
    first = list(await worker.gets(width))
    await rig.until(lambda: worker.revocations)
    for task in first:
        assert await gets_no_more(worker)
        worker.report(task, "CANCELLED")
    await worker.gets(2 * width, within_s=1)
    # The runs that came meanwhile replaced each other.
    assert rig.now_us() - worker.tasks[-1].tick.ToMicroseconds() < 2e6


@on_cluster(nodes=1, partitions=1)
async def test_a_run_that_was_cancelled_by_hand_still_makes_the_next_tick_skip(rig):
    worker = Worker(rig)
    await put_schedule(rig, "OVERLAP_SKIP")
    [task] = await worker.gets(1)
    await rig.call("CancelTask", id=task.id)
    assert await gets_no_more(worker, 5)
    worker.report(task, "CANCELLED")
    await worker.gets(2, within_s=3)


@pytest.mark.parametrize("release", ["report", "purge"])
@on_cluster(nodes=1, partitions=1)
async def test_a_run_that_failed_by_a_cancelled_shard_still_makes_the_next_tick_skip(rig, release):
    worker = Worker(rig)
    await put_schedule(rig, "OVERLAP_SKIP", shards=2)
    done, task = await worker.gets(2)
    worker.report(done)
    await rig.call("CancelTask", id=task.id)
    assert await gets_no_more(worker, 5)
    run_id = task.id.rpartition("~")[0]
    assert await rig.state(run_id) == "FAILED"
    if release == "report":
        worker.report(task, "CANCELLED")
    else:
        await rig.call("PurgeDeadLetters", ids=[run_id])
    await worker.gets(4, within_s=3)
    assert list(audit(dict(rig.running[0].node.replicas.running(1).store.freeze()))) == []


@pytest.mark.parametrize("rule", ["STEP_RULE_ANY_FAILED", "STEP_RULE_ALL_DONE"])
@on_cluster(nodes=1, partitions=1)
async def test_a_step_does_not_clean_up_beside_a_cancelled_one_that_still_runs(rig, rule):
    worker = Worker(rig)
    charge = {"name": "charge", "type": "job", "options": {"cancel_grace": seconds(600)}}
    refund = {"name": "refund", "type": "job", "depends_on": ["charge"], "rule": rule}
    await rig.call("StartWorkflowRun", run={"id": "r", "type": "w"}, steps=[charge, refund])
    [task] = await worker.gets(1)
    await rig.call("CancelTask", id=task.id)
    assert await gets_no_more(worker)
    assert list(audit(dict(rig.running[0].node.replicas.running(1).store.freeze()))) == []
    worker.report(task, "CANCELLED")
    await worker.gets(2, within_s=1)
    assert worker.ids == ["r~charge", "r~refund"]


@on_cluster(nodes=1, partitions=1)
async def test_a_cancel_keeps_the_log(rig):
    async def logs():
        return [each.text for each in (await rig.call("ListLogs", id="t")).logs]

    worker = Worker(rig)
    await rig.submit("t")
    [task] = await worker.gets(1)
    worker.say(updates=[{**lease_of(task), "log": "one\n"}])
    await rig.until(logs)
    await rig.call("CancelTask", id="t")
    assert await logs() == ["one\n"]
    assert await rig.complete(task, "CANCELLED", log="one\ntwo\n") == "STALE_TOKEN"
    assert await rig.complete(task, "CANCELLED", log="again\n") == "STALE_TOKEN"
    assert await logs() == ["one\ntwo\n"]


@pytest.mark.parametrize("seed", [0, 2])
@on_cluster(nodes=1, partitions=1)
async def test_random_cancels_break_no_limit_and_leave_the_state_whole(rig, seed):
    rng, worker, reported = random.Random(seed), Worker(rig), set()
    await set_queue(rig, max_running=4, key_limits=Limits(1))
    await put_schedule(rig, "OVERLAP_REPLACE", shards=seed)
    store = rig.running[0].node.replicas.running(1).store
    for _ in range(200):
        held = [task for task in worker.tasks if task.fencing_token not in reported]
        runs = {task.id.split("~")[1] for task in held if task.HasField("tick")}
        assert len(held) == len({task.id for task in held}) <= 4
        assert sum(task.id.startswith("k~") for task in held) <= 1
        assert len(runs) <= 1
        assert list(audit(dict(store.freeze()))) == []
        if held and rng.random() < 0.3:
            worker.report(task := rng.choice(held), rng.choice(["SUCCEEDED", "FAILED"]), log="x")
            reported.add(task.fencing_token)
        options = {"cancel_grace": seconds(600), "retention": seconds(1), "max_attempts": 1}
        shape = rng.choice([{"key": "k"}, {}, {"options": options | {"shards": 2}}])
        ids = [task.id for task in await rig.list_all() if not task.id.startswith("s~")]
        with suppress(FailedPrecondition, NotFound, AlreadyExists, Unavailable):
            if not ids or rng.random() < 0.3:
                await rig.submit(rng.choice("ab"), replace=True, **{"options": options} | shape)
            else:
                verb = rng.choice(["Cancel", "Cancel", "Retry", "Retry", "Pause", "Resume"])
                await rig.call(f"{verb}Task", id=rng.choice(ids))
        await asyncio.sleep(0.1)
    assert len(worker.revocations) > 10
