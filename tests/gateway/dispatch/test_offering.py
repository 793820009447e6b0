"""A ready task is offered to few gateways, and still reaches any worker that has room for it."""

import asyncio

import pytest

from benchmarks.large import counting
from raftsched.node.leader.leasing.messages import Room
from raftsched.node.leader.leasing.watchers import MAX_MISSES, SHORTEST_PATIENCE_S
from tests.gateway.rig import Worker, on_cluster

on_wide_cluster = on_cluster(nodes=7, partitions=4)
SLOTS = 2  # too few to give each partition credit


async def workers_away_from_the_leader(rig, **options):
    others = [each for each in rig.machines if each is not rig.leader_of(1)]
    workers = [Worker(rig, each.name, slots=SLOTS, via=each, **options) for each in others]
    await asyncio.sleep(1)
    return workers


def count_got(workers):
    return sum(len(each.tasks) for each in workers)


@on_wide_cluster
async def test_one_gateway_hears_of_a_task_and_asks_for_it(rig):
    workers = await workers_away_from_the_leader(rig, finishes=True)
    with counting() as sent:
        for each in rig.ids_in(1, 10):
            await rig.submit(each)
            await asyncio.sleep(0.3)
    assert count_got(workers) == sent["Lease"] == 10
    assert sent["WatchOffers"] <= 2 * 10


@on_wide_cluster
async def test_many_tasks_fill_every_worker_at_once(rig):
    workers = await workers_away_from_the_leader(rig)
    await rig.submit_all(rig.ids_in(1, SLOTS * len(workers)))
    await asyncio.sleep(SHORTEST_PATIENCE_S / 2)
    assert [len(each.tasks) for each in workers] == [SLOTS] * len(workers)


@pytest.mark.parametrize("fault", ["freeze", "kill"])
@on_wide_cluster
async def test_gateways_that_fall_silent_hardly_delay_a_task(rig, fault):
    workers = await workers_away_from_the_leader(rig, finishes=True)
    voters = rig.leader_of(1).node.replicas.groups[1].voter_nodes
    for worker in workers:
        if worker.via.node.identity.node not in voters:
            worker.kill()
            getattr(worker.via, fault)()
    for number, each in enumerate(rig.ids_in(1, 4), 1):
        await rig.submit(each, via=rig.leader_of(1))
        await asyncio.sleep((MAX_MISSES + 0.5) * SHORTEST_PATIENCE_S)
        assert count_got(workers) == number
    for machine in rig.machines:
        machine.thaw()


@on_wide_cluster
async def test_wrong_reports_of_room_strand_no_task(rig):
    *full, free = workers = await workers_away_from_the_leader(rig)
    [checksum] = free.via.node.host.rooms.own
    for worker in full:
        worker.resize(0)
    await asyncio.sleep(0.5)
    for worker in full:
        worker.via.node.host.rooms.own[checksum] = Room(100, 100)
    free.via.node.host.rooms.own.clear()
    await asyncio.sleep(0.5)
    await rig.submit(*rig.ids_in(1))
    await asyncio.sleep((MAX_MISSES + 0.5) * SHORTEST_PATIENCE_S)
    assert count_got(workers) == len(free.tasks) == 1


@on_wide_cluster
async def test_a_gateway_that_has_just_filled_up_declines_at_once(rig):
    workers = await workers_away_from_the_leader(rig)
    for number, each in enumerate(rig.ids_in(1, SLOTS * len(workers)), 1):
        await rig.submit(each)
        await asyncio.sleep(SHORTEST_PATIENCE_S / 2)
        assert count_got(workers) == number


@on_wide_cluster
async def test_a_task_that_had_to_wait_goes_to_the_first_worker_with_room(rig):
    workers = await workers_away_from_the_leader(rig)
    await rig.submit_all(rig.ids_in(1, SLOTS * len(workers) + len(workers)))
    await asyncio.sleep(1)
    for worker in workers:
        worker.report(worker.tasks[0])
        await asyncio.sleep(SHORTEST_PATIENCE_S / 2)
        assert len(worker.tasks) == SLOTS + 1


@on_wide_cluster
async def test_room_counts_only_for_the_queues_that_its_worker_serves(rig):
    await workers_away_from_the_leader(rig, queues=["other"])
    asking = asyncio.create_task(rig.lease(wait_s=5, via=rig.other_than(rig.leader_of(1))))
    await asyncio.sleep(1)
    await rig.submit(*rig.ids_in(1))
    assert len(await asyncio.wait_for(asking, SHORTEST_PATIENCE_S / 2)) == 1


@on_cluster()
async def test_a_worker_that_leaves_takes_its_room_with_it(rig):
    staying, leaving = Worker(rig, "staying", slots=3, prefetch=4), Worker(rig, "leaving", slots=5)
    await asyncio.sleep(1)
    rooms = staying.via.node.host.rooms
    assert list(rooms.own.values()) == [Room(8, 12)]
    leaving.kill()
    await asyncio.sleep(1)
    assert list(rooms.own.values()) == [Room(3, 7)]


@on_cluster(partitions=6)
async def test_in_a_herd_the_gateways_begin_at_different_leaders(rig):
    ids = [each for partition in range(1, 7) for each in rig.ids_in(partition, 5)]
    await rig.submit_all(ids, scheduled_time=rig.after(-1))
    await asyncio.sleep(5)
    for machine in rig.machines:
        [task] = await rig.lease(via=machine)
        assert rig.leader_of(machine.node.router.partition_of("default", task.id)) is machine
