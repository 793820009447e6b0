"""A split through the public API: what is planned, and what comes through it."""

import asyncio

import pytest

from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.splits import division
from raftsched.errors import FailedPrecondition, NotFound
from tests.gateway.rig import HOUR_S, Worker, on_cluster, seconds, state_name
from tests.node.cluster.rig import join, settled, under_load
from tests.node.splits.rig import assert_divided, grown, map_of, split, split_to

IDS = [f"t{number:03}" for number in range(120)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(division, "STEP_ROWS", 3)


@pytest.mark.parametrize("nodes", [1, 3])
@on_cluster(partitions=1)
async def test_tasks_run_once_and_on_time_through_splits(rig, nodes):
    await rig.submit_all(IDS, delay=seconds(HOUR_S), options={"labels": {"a": "b"}})
    async with under_load(rig, gap_s=0.01, late_s=0.3) as worker:
        await asyncio.sleep(1)
        await split_to(rig, 5)
        await asyncio.sleep(1)
    assert worker.endings == []
    assert [task.id for task in await rig.list_all(labels={"a": "b"})] == IDS
    await assert_divided(rig)


@on_cluster(partitions=1)
async def test_running_leases_go_on_and_tokens_still_grow(rig):
    await rig.submit_all(IDS)
    worker = Worker(rig, slots=200, lease_duration=seconds(2))
    first = {task.id: task for task in await worker.gets(len(IDS))}
    await split_to(rig, 4)
    await asyncio.sleep(5)
    assert (len(worker.tasks), worker.revocations, worker.endings) == (len(IDS), [], [])
    for task in first.values():
        worker.report(task, "FAILED")
    again = (await worker.gets(2 * len(IDS), within_s=30))[len(IDS) :]
    assert not any(receipt.HasField("error") for receipt in worker.receipts)
    assert min(t.fencing_token for t in again) > max(t.fencing_token for t in first.values())
    await assert_divided(rig)


@on_cluster(partitions=1)
async def test_reads_and_counts_are_exact_at_every_moment(rig):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    usage = (await rig.call("ListUsage")).usage
    splitting = asyncio.create_task(split_to(rig, 6))

    async def read(via):
        while not splitting.done():
            assert [task.id for task in await rig.list_all(via, page_size=50)] == IDS
            assert [task.id for task in await rig.list_all(via, stale=True)] == IDS
            assert [q.pending for q in (await rig.call("ListQueues", via)).queues] == [len(IDS)]
            for stale in False, True:
                found = await rig.call("GetTasks", via, ids=IDS, stale=stale)
                assert [task.id for task in found.tasks] == IDS
            await asyncio.sleep(0.003)

    await asyncio.gather(splitting, *map(read, rig.machines))
    assert (await rig.call("ListUsage")).usage == usage


@on_cluster(partitions=1)
async def test_a_gateway_with_the_old_map_follows_the_refusal(rig, monkeypatch):
    late = join(rig, gateway_only=True)
    await settled(rig)
    await rig.submit_all(IDS[:60], late, delay=seconds(HOUR_S))
    with monkeypatch.context() as patch:
        patch.setattr(late.node.topology, "grow_to", lambda _: None)
        patch.setattr(late.node.formation, "adopt", _ignoring_growth(late.node.formation.adopt))
        await rig.call("SplitPartition", partition=1)
        await rig.until(lambda: rig.leader_of(1) and rig.leader_of(2))
        calls = asyncio.gather(
            rig.submit_all(IDS[60:], late, delay=seconds(HOUR_S)),
            rig.call("GetTasks", late, ids=IDS[:60]),
            rig.list_all(late, id_prefix="t00"),
        )
        await asyncio.sleep(0.5)
        assert not calls.done()
    _, found, listed = await calls
    assert [task.id for task in found.tasks] == IDS[:60]
    assert [task.id for task in listed] == IDS[:10]
    assert [task.id for task in await rig.list_all()] == IDS
    await assert_divided(rig)


def _ignoring_growth(adopt):
    async def adopt_plans(cluster_map):
        return await adopt(cluster_map) if cluster_map.planned_splits else cluster_map

    return adopt_plans


@on_cluster(partitions=2)
async def test_a_bulk_change_goes_on_from_its_token(rig):
    ids = [f"t{number:04}" for number in range(3000)]
    await rig.submit_all(ids, delay=seconds(HOUR_S))
    asked = {"operation": "BULK_OPERATION_CANCEL", "all": True}
    steps = [await rig.call("ChangeTasks", **asked)]
    for partition in 1, 3, 1:
        await split(rig, partition)
        steps.append(await rig.call("ChangeTasks", page_token=steps[-1].next_page_token, **asked))
    while token := steps[-1].next_page_token:
        steps.append(await rig.call("ChangeTasks", page_token=token, **asked))
    assert sum(step.changed_count for step in steps) == len(ids)
    assert sum(step.skipped_count for step in steps) == 0


@on_cluster(partitions=1)
async def test_a_repeated_request_is_still_recognised(rig):
    await rig.submit_all(IDS[:20], delay=seconds(HOUR_S))
    for each in IDS[:20]:
        await rig.call("PauseTask", id=each, request_id="once")
        await rig.call("ResumeTask", id=each)
    await split(rig, 1)
    for each in IDS[:20]:
        repeat = await rig.call("PauseTask", id=each, request_id="once")
        assert state_name(repeat.task) == "SCHEDULED"


@on_cluster(partitions=1)
async def test_dependencies_that_a_split_parts_are_released(rig):
    await rig.submit_all(IDS[:30])
    for each in IDS[:30]:
        await rig.submit(f"after-{each}", depends_on=[each])
    await split_to(rig, 3)
    worker = Worker(rig, finishes=True)
    await worker.gets(60)
    assert all(worker.ids.index(each) < worker.ids.index(f"after-{each}") for each in IDS[:30])
    await assert_divided(rig)


@on_cluster(partitions=2)
async def test_plans(rig):
    dry = (await rig.call("ConfigureCluster", partitions=5, dry_run=True)).plan
    assert [(s.partition, s.new_partition, s.first_slot, s.last_slot) for s in dry.splits] == [
        (1, 3, 1024, 2047),
        (2, 4, 3072, 4095),
        (1, 5, 512, 1023),
    ]
    assert not (await rig.status()).splits
    with pytest.raises(FailedPrecondition, match="cannot be merged"):
        await rig.call("ConfigureCluster", partitions=1)
    with pytest.raises(NotFound):
        await rig.call("SplitPartition", partition=3)
    await asyncio.gather(*(rig.call("SplitPartition", via, partition=2) for via in rig.machines))
    await grown(rig, 3)
    await rig.call("SplitPartition", partition=2, last_slot=4095)
    await asyncio.sleep(3)
    assert len(map_of(rig).partitions) == 3


@on_cluster(nodes=5, partitions=5)
async def test_a_planned_split_needs_no_catalog(rig):
    catalog, *placements = map_of(rig).placements
    chosen = min(placements, key=lambda each: len({*each.nodes} & {*catalog.nodes}))
    ids = rig.ids_in(chosen.group, 300)
    await rig.submit_all(ids, delay=seconds(HOUR_S))
    await rig.call("SplitPartition", partition=chosen.group)
    await rig.until(lambda: all(m.node.topology.map.planned_splits for m in rig.machines))
    for machine in rig.machines:
        if CATALOG in machine.node.replicas.groups:
            machine.node.replicas._stop(CATALOG)
    assert len(map_of(rig).partitions) == 5
    await grown(rig, 6)
    assert len((await rig.call("GetTasks", ids=ids)).tasks) == len(ids)
