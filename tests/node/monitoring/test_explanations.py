"""Why has my task not run?"""

import asyncio

from raftsched.core.catalog.settings import Rate
from raftsched.limits import HOUR_US
from raftsched.v1.monitor_service_pb2 import WaitReason
from tests.gateway.rig import HOUR_S, Worker, lease_of, on_cluster, seconds
from tests.node.leader.limits.rig import (
    names,
    set_key_limits,
    set_queue,
    set_tenant,
    set_type,
    submit,
)


async def why(rig, id):
    answer = await rig.call("ExplainTask", id=id, via=rig.running[-1])
    return WaitReason.Name(answer.reason).removeprefix("WAIT_REASON_"), answer.message


@on_cluster()
async def test_the_reason_follows_a_task_through_its_life(rig):
    await rig.submit("t", delay=seconds(HOUR_S), options={"retry_delay": seconds(600)})
    reason, message = await why(rig, "t")
    assert reason == "NOT_DUE" and message.endswith("in 1:00:00")
    await rig.call("PauseTask", id="t")
    assert await why(rig, "t") == ("PAUSED", "it is paused")
    await rig.call("ResumeTask", id="t")
    await rig.skip(HOUR_S)
    assert await why(rig, "t") == ("NO_WORKER", "no worker serves type job on queue default")
    [task] = await rig.lease(wait_s=1)
    assert await why(rig, "t") == ("UNSPECIFIED", "")
    await rig.complete(task, "FAILED")
    reason, message = await why(rig, "t")
    assert reason == "BACKOFF" and message.startswith("attempt 1 failed")


@on_cluster()
async def test_jitter_is_blamed_only_once_the_time_that_was_asked_for_has_come(rig):
    await rig.submit("t", delay=seconds(60), jitter=seconds(10 * HOUR_S))
    assert (await why(rig, "t"))[0] == "NOT_DUE"
    await rig.skip(60)
    assert (await why(rig, "t"))[0] == "JITTER"


@on_cluster()
async def test_only_the_dependencies_that_have_not_ended_are_named(rig):
    [done], [waiting] = rig.ids_in(1), rig.ids_in(2)
    await rig.submit(done)
    await rig.submit(waiting, delay=seconds(HOUR_S))
    await rig.submit("last", depends_on=[done, waiting])
    await rig.complete((await rig.lease(wait_s=1))[0])
    await asyncio.sleep(2)
    assert await why(rig, "last") == (
        "DEPENDENCY",
        f"1 of its dependencies has not ended: {waiting}",
    )


@on_cluster()
async def test_a_paused_queue_is_the_reason_though_a_worker_is_free(rig):
    await set_queue(rig, paused=True)
    await asyncio.sleep(1)
    Worker(rig)
    await rig.submit("t")
    await asyncio.sleep(1)
    assert await why(rig, "t") == ("QUEUE_PAUSED", "queue default is paused")


@on_cluster()
async def test_a_worker_of_another_type_or_queue_does_not_count(rig):
    Worker(rig, "a", types=["other"])
    Worker(rig, "b", queues=["other"])
    await rig.submit("t")
    await asyncio.sleep(1)
    assert (await why(rig, "t"))[0] == "NO_WORKER"


@on_cluster()
async def test_busy_workers_are_counted(rig):
    workers = [
        Worker(rig, name, slots=2, via=via) for name, via in zip("ab", rig.running[:2], strict=True)
    ]
    await rig.submit_all(names(5))
    await asyncio.sleep(2)
    [left] = set(names(5)) - {id for worker in workers for id in worker.ids}
    assert await why(rig, left) == (
        "WORKERS_BUSY",
        "its workers are busy: 2 connected, with 4 slots in all",
    )


@on_cluster()
async def test_each_kind_of_limit_is_named_with_the_task_that_holds_it(rig):
    setters = {
        "queue default": set_queue,
        "type job": set_type,
        "tenant default": set_tenant,
        "key k": set_key_limits,
    }
    worker = Worker(rig)
    for round, (whose, set_limit) in enumerate(setters.items()):
        await set_limit(rig, max_running=1)
        await asyncio.sleep(1)
        await submit(rig, names(2, f"r{round}-"), key="k")
        await asyncio.sleep(2)
        holder = worker.tasks[-1]
        [left] = {f"k~~{name}" for name in names(2, f"r{round}-")} - {holder.id}
        expected = f"{whose} is at its max_running of 1: {holder.id}"
        assert await why(rig, left) == ("RUNNING_LIMIT", expected)
        await rig.call("CancelTask", id=left)
        worker.report(holder)
        await set_limit(rig, max_running=0)


@on_cluster()
async def test_a_rate_limit_is_named(rig):
    await set_queue(rig, rate=Rate(1, HOUR_US, 1))
    await asyncio.sleep(1)
    worker = Worker(rig, finishes=True)
    await rig.submit_all(names(3))
    await asyncio.sleep(3)
    left = min(set(names(3)) - set(worker.ids))
    assert await why(rig, left) == ("RATE_LIMIT", "queue default has a rate of 1 in 3600 s")


@on_cluster()
async def test_a_parent_counts_its_children(rig):
    await rig.submit("t", options={"shards": 3})
    await rig.complete((await rig.lease(wait_s=2))[0])
    assert await why(rig, "t") == ("CHILDREN", "2 of its 3 children have not ended")


@on_cluster()
async def test_progress_shows_at_any_node_and_ends_with_its_attempt(rig):
    worker = Worker(rig)
    await rig.submit("t", options={"retry_delay": seconds(1)})
    [task] = await worker.gets(1)
    worker.say(updates=[{**lease_of(task), "progress": 0.25, "progress_message": "row 5"}])
    await asyncio.sleep(1)
    answer = await rig.call("ExplainTask", id="t", via=rig.running[2])
    assert (answer.progress, answer.progress_message) == (0.25, "row 5")
    worker.report(task, "FAILED")
    await worker.gets(2)
    assert not (await rig.call("ExplainTask", id="t")).HasField("progress")
