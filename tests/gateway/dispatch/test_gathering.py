"""A busy worker's reports share commits, however many partitions they go to."""

import asyncio

import pytest

from tests.gateway.rig import Worker, on_cluster


async def commits_for_a_second_of_reports(rig, partitions):
    """The entries of partition 1, while each partition gets a report every 20 ms."""
    worker, group = Worker(rig, slots=2000), rig.leader_of(1).node.replicas.groups[1]
    ids = [rig.ids_in(partition, 51) for partition in range(1, partitions + 1)]
    await rig.submit_all([each for own in ids for each in own])
    tasks = {task.id: task for task in await worker.gets(51 * partitions)}
    before = group.position.index
    for turn in range(50):
        for own in ids:
            worker.report(tasks[own[turn]])
        await asyncio.sleep(0.02)
    await rig.until(lambda: len(worker.receipts) == 50 * partitions, within_s=0.25)
    return group.position.index - before


@pytest.mark.parametrize(("partitions", "commits"), [(6, range(20, 28)), (18, range(7, 12))])
@on_cluster(partitions=18)
async def test_reports_for_more_partitions_are_gathered_for_longer(rig, partitions, commits):
    assert await commits_for_a_second_of_reports(rig, partitions) in commits
