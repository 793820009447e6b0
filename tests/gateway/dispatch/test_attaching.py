"""A session attaches only where it has leases, and still misses none of them."""

import asyncio

import pytest

from benchmarks.large import counting
from raftsched.gateway.dispatch import leaser
from tests.gateway.rig import Worker, on_cluster, seconds

PARTITIONS = 12
SLOTS = 4  # too few to give each partition credit
BROADCAST = {"broadcast": True}


def records_of(machine):
    return [set(stream.leaser.by_partition) for stream in machine._gateway.workers._streams]


@on_cluster(partitions=PARTITIONS)
async def test_a_worker_connects_and_drains_with_one_call_to_each_node(rig):
    Worker(rig, "first", slots=SLOTS)
    await asyncio.sleep(8)  # The alert rules read each partition once.
    with counting() as sent:
        worker = Worker(rig, slots=SLOTS)
        await asyncio.sleep(1)
        worker.resize(0)
        renewals = len(worker.renewals)
        await asyncio.sleep(1)
    assert len(worker.renewals) > renewals
    assert sent["Introduce"] == 2 * 2
    assert not sent.keys() & {"Attach", "Renew", "RaftMessage"}


@on_cluster(partitions=PARTITIONS)
async def test_a_first_task_from_a_partition_needs_no_call_to_attach(rig):
    worker = Worker(rig, slots=SLOTS, finishes=True)
    await asyncio.sleep(1)
    with counting() as sent:
        await rig.submit_all([rig.ids_in(each)[0] for each in range(1, PARTITIONS + 1)])
        await worker.gets(PARTITIONS, within_s=0.1)
    assert sent["Lease"]
    assert not sent["Attach"]


@on_cluster(partitions=PARTITIONS)
async def test_after_a_failover_only_sessions_with_leases_there_attach(rig):
    leader = rig.leader_of(1)
    via = rig.other_than(leader)
    holder = Worker(rig, "holder", slots=SLOTS, via=via)
    await rig.submit(*rig.ids_in(1))
    [task] = await holder.gets(1)
    idle = [Worker(rig, f"idle{n}", slots=SLOTS, via=via) for n in range(5)]
    await asyncio.sleep(1)
    leader.kill()
    await asyncio.sleep(15)
    assert records_of(via) == [{1}, *[set()] * len(idle)]
    holder.report(task)
    await rig.reaches(task.id, "SUCCEEDED")
    assert [len(each.tasks) for each in (holder, *idle)] == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("fails_over", [False, True])
@on_cluster(partitions=PARTITIONS)
async def test_a_new_stream_gets_a_task_that_the_old_one_lost(rig, fails_over):
    leader = rig.leader_of(1)
    worker = Worker(rig, slots=SLOTS, via=rig.other_than(leader))
    await rig.submit(*rig.ids_in(1))
    [task] = await worker.gets(1)
    worker.forget(task)
    if fails_over:
        leader.kill()
    worker.hang_up()
    again = (await worker.gets(2, within_s=1))[1]
    assert (again.id, again.fencing_token) == (task.id, task.fencing_token)


@on_cluster(partitions=PARTITIONS)
async def test_a_stream_that_attached_nowhere_is_still_superseded(rig):
    old = Worker(rig, slots=SLOTS, via=rig.machines[0])
    await asyncio.sleep(0.5)
    newer = Worker(rig, slots=SLOTS, via=rig.machines[1])
    await asyncio.sleep(0.01)
    newer.hang_up()  # Its second stream outranks the other's first.
    await rig.until(old._jobs[0].done, within_s=1)
    assert old._jobs[0].exception().reason == "SUPERSEDED"


@on_cluster(partitions=PARTITIONS)
async def test_a_broadcast_reaches_workers_that_never_attached_after_its_leader_restarted(rig):
    leader = rig.leader_of(1)
    via = rig.other_than(leader)
    options = {"slots": SLOTS, "via": via, "finishes": True}
    served = [Worker(rig, f"w{n}", **options) for n in range(3)]
    draining, dead = Worker(rig, "draining", **options), Worker(rig, "dead", **options)
    await asyncio.sleep(1)
    draining.resize(0)
    dead.kill()
    leader.kill()
    leader.start()
    await asyncio.sleep(12)
    await rig.until(lambda: rig.leader_of(1) is leader)
    [task_id] = rig.ids_in(1)
    await rig.submit(task_id, options=BROADCAST)
    await rig.reaches(task_id, "SUCCEEDED", within_s=5)
    assert [len(each.tasks) for each in (*served, draining)] == [1, 1, 1, 0]
    assert len(await rig.list_all(parent=task_id)) == len(served)


@on_cluster(partitions=1)
async def test_a_broadcast_finds_a_worker_whose_heartbeats_were_held_up(rig):
    leader = rig.leader_of(1)
    via = rig.other_than(leader)
    worker = Worker(rig, slots=1, via=via, finishes=True, lease_duration=seconds(1))
    await asyncio.sleep(4)
    rig.network.block(via.name, leader.name)
    await asyncio.sleep(1.6)
    await rig.submit("flush", via=leader, options=BROADCAST)
    rig.network.heal()
    await worker.gets(1, within_s=2)


@on_cluster(partitions=PARTITIONS)
async def test_a_session_keeps_few_records_however_many_partitions_it_has_leased_from(
    rig, monkeypatch
):
    monkeypatch.setattr(leaser, "FEW_PARTITIONS", 3)
    worker = Worker(rig, slots=1, finishes=True)
    with counting() as sent:
        for number, partition in enumerate([*range(1, PARTITIONS + 1)] * 2):
            await rig.submit(*rig.ids_in(partition, prefix=f"{number}-"))
            await worker.gets(number + 1, within_s=0.1)
    assert len(*records_of(worker.via)) <= 4
    assert not sent["Attach"]
