"""Shards and broadcasts among workers that come and go, on three nodes."""

import asyncio
import json

import pytest

from raftsched import PermissionDenied, limits
from raftsched.core.workflows.work_budget import ENTRY_BUDGET
from tests.gateway.rig import Worker, on_cluster, seconds, state_name

BROADCAST = {"broadcast": True}
SHORT_LEASE = {"lease_duration": seconds(2)}


async def children(rig, parent):
    return {task.id: state_name(task) for task in await rig.list_all(parent=parent)}


@on_cluster()
async def test_only_the_unfinished_shards_of_a_dead_worker_run_again(rig):
    a, b, c = workers = [Worker(rig, name, slots=4, **SHORT_LEASE) for name in "abc"]
    await asyncio.sleep(1)
    await rig.submit("p", payload=b"7", options={"shards": 10})
    await rig.until(lambda: sum(len(each.tasks) for each in workers) == 10)
    first = [task for each in workers for task in each.tasks]
    assert sorted((t.shard_index, t.shard_count, t.payload) for t in first) == [
        (index, 10, b"7") for index in range(10)
    ]
    unfinished = a.ids[1:]
    for worker, tasks in (a, a.tasks[:1]), (b, b.tasks), (c, c.tasks):
        for task in tasks:
            worker.report(task, result=b"%d" % task.shard_index)
    await asyncio.sleep(0.5)
    parent = await rig.get("p")
    assert (state_name(parent), parent.children.unfinished) == ("RUNNING", len(unfinished))
    for worker in workers:
        worker.kill()
    restarted = Worker(rig, "b2")
    for task in await restarted.gets(len(unfinished)):
        restarted.report(task, result=b"%d" % task.shard_index)
    await rig.reaches("p", "SUCCEEDED")
    assert sorted(restarted.ids) == sorted(unfinished) != []
    assert json.loads((await rig.get("p")).result) == list(range(10))


@on_cluster()
async def test_a_broadcast_runs_once_on_each_worker_that_serves_it_when_it_fires(rig):
    served = [Worker(rig, f"w{n}", via=via) for n, via in enumerate(rig.running)]
    others = [Worker(rig, "queue", queues=["other"]), Worker(rig, "type", types=["other"])]
    await asyncio.sleep(1)
    await rig.submit("flush", options=BROADCAST)
    await rig.until(lambda: all(each.tasks for each in served))
    others.append(Worker(rig, "late"))
    await asyncio.sleep(1)
    for worker in served:
        worker.report(*worker.tasks)
    await rig.reaches("flush", "SUCCEEDED")
    assert [len(each.tasks) for each in (*served, *others)] == [1, 1, 1, 0, 0, 0]


@on_cluster()
async def test_a_broadcast_waits_for_a_worker_and_for_another_if_that_one_leaves(rig):
    await rig.submit("flush", options=BROADCAST)
    await asyncio.sleep(5)
    assert (await rig.lease(), await rig.state("flush")) == ([], "QUEUED")
    first = Worker(rig, "first", **SHORT_LEASE)
    await first.gets(1)
    first.kill()
    await rig.reaches("flush", "QUEUED", within_s=20)
    Worker(rig, "second", finishes=True)
    await rig.reaches("flush", "SUCCEEDED")
    assert await children(rig, "flush") == {"flush~0000": "SKIPPED", "flush~0001": "SUCCEEDED"}


@on_cluster()
async def test_a_failed_copy_is_retried_on_its_own_worker(rig):
    fine, flaky = Worker(rig, "fine", finishes=True), Worker(rig, "flaky")
    await asyncio.sleep(1)
    await rig.submit("flush", options=BROADCAST)
    flaky.report(*await flaky.gets(1), "FAILED")
    flaky.report((await flaky.gets(2))[1])
    await rig.reaches("flush", "SUCCEEDED")
    assert len(fine.tasks) == 1


@on_cluster()
async def test_a_new_leader_lets_the_workers_find_it_before_it_broadcasts(rig):
    [task_id], leader = rig.ids_in(1), rig.leader_of(1)
    workers = [Worker(rig, f"w{n}", via=via, finishes=True) for n, via in enumerate(rig.running)]
    await asyncio.sleep(5)
    await rig.submit(task_id, delay=seconds(1), options=BROADCAST)
    await asyncio.sleep(0.95)
    leader.kill()
    await rig.reaches(task_id, "SUCCEEDED")
    assert [len(each.tasks) for each in workers] == [1, 1, 1]


@on_cluster()
async def test_a_wide_run_is_made_whole_and_joined_once_through_failovers(rig):
    [run], width = rig.ids_in(1), 4 * ENTRY_BUDGET
    wide = [{"name": f"s{n}", "type": "job"} for n in range(width)]
    join = {"name": "join", "type": "job", "depends_on": [each["name"] for each in wide]}
    await rig.call("StartWorkflowRun", run={"id": run, "type": "w"}, steps=[*wide, join])
    worker = Worker(rig, slots=100, finishes=True)
    for started in 0, width // 2, width:
        await worker.gets(started, within_s=30)
        await rig.until(lambda: rig.leader_of(1))
        (leader := rig.leader_of(1)).kill()
        await asyncio.sleep(0.5)
        leader.start()
    await rig.reaches(run, "SUCCEEDED", within_s=30)
    assert len(await children(rig, run)) == width + 1
    assert len((await rig.get(f"{run}~join")).attempts) == 1
    assert worker.ids[-1] == f"{run}~join"
    await rig.until(rig.replicas_agree)


@on_cluster()
async def test_news_reaches_another_partition_though_it_was_down(rig):
    [first], [second] = rig.ids_in(1), rig.ids_in(2)
    await rig.submit(first)
    await rig.submit(second, depends_on=[first])
    await rig.complete(*await rig.lease(), result=b"\xff")
    for machine in rig.machines:
        machine.kill()
    for machine in rig.machines:
        machine.start()
    [task] = await Worker(rig).gets(1)
    assert json.loads(task.inputs) == {first: "/w=="}


@on_cluster(1, 1)
async def test_results_too_large_together_leave_the_parent_without_one(rig):
    await rig.submit("p", options={"shards": 2})
    for task in await rig.lease(2, wait_s=1):
        await rig.complete(task, result=b"1" * (limits.MAX_RESULT_BYTES // 2))
    parent = await rig.get("p")
    assert (state_name(parent), parent.result_too_large) == ("SUCCEEDED", True)


@on_cluster(1, 1)
async def test_a_token_for_some_queues_reaches_neither_results_nor_runs_of_others(rig):
    scope = {"name": "t", "roles": ["ROLE_PRODUCER"], "queues": ["default"]}
    token = (await rig.call("CreateToken", **scope)).secret
    await rig.submit("secret", options={"queue": "other"})
    await rig.call("StartWorkflowRun", run={"id": "r", "type": "w"}, steps=[{"name": "a"}])
    with pytest.raises(PermissionDenied):
        await rig.call("SubmitTask", token=token, task={"type": "job", "depends_on": ["secret"]})
    assert (await rig.call("GetTasks", token=token, ids=["r"])).missing_ids == ["r"]
