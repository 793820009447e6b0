"""Durable functions together with the scheduler's other features."""

import asyncio

import pytest

from tests.gateway.rig import DAY_S, HOUR_S, Worker, on_cluster, seconds
from tests.gateway.services.journal.rig import begin, lease_one, status_of, suspend, write
from tests.node.recovery.rig import assert_sound


async def fall_asleep(rig, task):
    await suspend(rig, task, await write(rig, task, sleep={"duration": seconds(DAY_S)}))


async def compensate(rig, task):
    assert task.cancel_pending
    assert status_of(await write(rig, task, sleep={"duration": seconds(DAY_S)})) == "CANCELLED"
    await write(rig, task, "refund", step={})
    await rig.complete(task, "CANCELLED")
    assert await rig.state(task.id) == "CANCELLED"


@on_cluster(nodes=1, partitions=1)
async def test_a_signal_and_the_lease_that_it_leads_to_are_one_commit(rig):
    task = await begin(rig)
    await suspend(rig, task, await write(rig, task, "a", receive={}))
    worker = Worker(rig)
    await asyncio.sleep(1)
    replica = rig.leader_of(1).node.replicas.groups[1].replica
    before = replica.last_index
    await rig.call("SignalTask", id="t", name="a")
    await worker.gets(1)
    assert replica.last_index == before + 1


@on_cluster(nodes=1, partitions=1)
async def test_a_suspended_task_does_not_count_as_running(rig):
    await rig.call("UpdateQueueSettings", name="default", settings={"max_running": 1})
    await fall_asleep(rig, await begin(rig))
    await begin(rig, "next")


@on_cluster(nodes=1, partitions=1)
async def test_a_suspended_task_keeps_its_place_in_an_ordered_queue(rig):
    await rig.call("UpdateQueueSettings", name="default", settings={"ordered": True})
    await rig.submit_all("ab", key="k")
    task = await lease_one(rig, "k~~a")
    await fall_asleep(rig, task)
    assert await rig.lease(wait_s=1) == []
    await rig.skip(DAY_S)
    task = await lease_one(rig, "k~~a")
    await suspend(rig, task, await write(rig, task, "go", receive={}))
    assert await rig.lease(wait_s=1) == []
    await rig.call("SignalTask", id="k~~a", name="go")
    await rig.complete(await lease_one(rig, "k~~a"))
    await lease_one(rig, "k~~b")
    await assert_sound(rig)


@on_cluster(nodes=1, partitions=1)
async def test_a_bulk_cancel_counts_a_function_once_and_lets_it_compensate(rig):
    await fall_asleep(rig, await begin(rig))
    counts = []
    for _ in range(2):
        step = await rig.call("ChangeTasks", operation="BULK_OPERATION_CANCEL", all=True)
        counts.append(step.changed_count)
    assert counts == [1, 0]
    await compensate(rig, await lease_one(rig))


@on_cluster(nodes=1, partitions=1)
async def test_the_cancel_of_a_parent_lets_its_shard_compensate(rig):
    await rig.submit("t", options={"shards": 1})
    [shard] = await rig.lease(wait_s=5)
    await fall_asleep(rig, shard)
    await rig.call("CancelTask", id="t")
    await compensate(rig, await lease_one(rig, shard.id))
    await assert_sound(rig)


@pytest.mark.parametrize("forces", [[True], [False, True]])
@on_cluster(nodes=1, partitions=1)
async def test_a_forced_cancel_of_a_run_ends_the_shards_of_its_steps_at_once(rig, forces):
    step = {"name": "a", "type": "job", "options": {"shards": 2}}
    await rig.call("StartWorkflowRun", run={"id": "run", "type": "w"}, steps=[step])
    shards = [(await rig.lease(wait_s=5))[0] for _ in range(2)]
    for shard in shards:
        await fall_asleep(rig, shard)
    for force in forces:
        await rig.call("CancelTask", id="run", force=force)
        await asyncio.sleep(1)
        assert {await rig.state(each.id) for each in shards} == {"CANCELLED" if force else "QUEUED"}
    await assert_sound(rig)


@on_cluster(nodes=1, partitions=1)
async def test_a_cancelled_run_is_kept_until_the_shards_of_its_steps_have_compensated(rig):
    run = {"id": "run", "type": "w", "options": {"retention": seconds(1)}}
    step = {"name": "a", "type": "job", "options": {"shards": 1}}
    await rig.call("StartWorkflowRun", run=run, steps=[step])
    [shard] = await rig.lease(wait_s=5)
    await fall_asleep(rig, shard)
    await rig.call("CancelTask", id="run")
    await rig.skip(HOUR_S)
    await asyncio.sleep(30)
    await assert_sound(rig)
    await compensate(rig, await lease_one(rig, shard.id))
    await asyncio.sleep(30)
    assert await rig.list_all() == []


@on_cluster(nodes=1, partitions=1)
async def test_a_run_that_its_schedule_replaces_compensates(rig):
    schedule = {"name": "s", "type": "job", "every": seconds(HOUR_S), "overlap": "OVERLAP_REPLACE"}
    await rig.call("PutSchedule", definition=schedule | {"jitter": seconds(0)})
    await rig.skip(HOUR_S)
    [first] = await rig.lease(wait_s=5)
    await fall_asleep(rig, first)
    await rig.skip(HOUR_S)
    leased = {each.id: each for each in await rig.lease(2, wait_s=5)}
    await compensate(rig, leased[first.id])
    await assert_sound(rig)


@on_cluster(nodes=1, partitions=1)
async def test_explain_names_a_step_that_waits_to_be_tried_again(rig):
    task = await begin(rig)
    failure = {"failed_tries": 1, "error": "no", "retry_after": seconds(HOUR_S)}
    await suspend(rig, task, await write(rig, task, "ship", step=failure))
    assert (await rig.call("ExplainTask", id="t")).message.endswith("to try step 'ship' again")
