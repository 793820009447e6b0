"""Splitting a virtual cluster's partitions, and checking the halves."""

import asyncio

from raftsched.core.splits.rows import slot_of_row
from raftsched.storage import keys
from tests.node.recovery.rig import assert_sound, contents


def map_of(rig):
    return rig.running[0].node.topology.map


async def grown(rig, partitions, within_s=30):
    def is_grown():
        maps = [machine.node.topology.map for machine in rig.running]
        return all(len(each.partitions) == partitions for each in maps) and all(
            rig.leader_of(partition) for partition in maps[0].partitions
        )

    await rig.until(is_grown, within_s)


async def split(rig, partition, via=None):
    plan = (await rig.call("SplitPartition", via, partition=partition)).plan
    await grown(rig, plan.splits[-1].new_partition)


async def split_to(rig, partitions, via=None):
    await rig.call("ConfigureCluster", via, partitions=partitions)
    await grown(rig, partitions)


async def assert_divided(rig):
    """Each partition's replicas agree, its counts are exact, and it has only its own tasks."""
    await asyncio.sleep(4)  # for the leaderships to even out
    await assert_sound(rig)
    for placement in map_of(rig).placements[1:]:
        for key in contents(rig, placement.group):
            if key.startswith((keys.TASKS, keys.SCHEDULES)):
                assert placement.first_slot <= slot_of_row(key) < placement.end_slot
