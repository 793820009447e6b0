"""The write cache of a replica is drained every few seconds, unless it holds a live backlog."""

import asyncio

import pytest

from raftsched.node.replication import compaction
from raftsched.storage import keys
from tests.gateway.rig import HOUR_S, on_cluster, seconds


def is_written(rig, task_id):
    """For each replica, whether the task has reached the store beneath its cache."""
    stores = [machine.node.replicas.groups[1].store._store for machine in rig.running]
    return {store.get(keys.task("default", task_id)) is not None for store in stores}


async def submit_steadily(rig, **fields):
    for number in range(12):
        await rig.submit(f"t{number}", **fields)
        await asyncio.sleep(0.5)


@on_cluster(partitions=1)
async def test_a_backlog_stays_in_the_cache_until_the_partition_is_idle(rig):
    await submit_steadily(rig)
    assert is_written(rig, "t0") == {False}
    await asyncio.sleep(15)
    assert is_written(rig, "t11") == {True}


@pytest.mark.parametrize(("delay_s", "budget"), [(HOUR_S, 1000), (0, 10)])
@on_cluster(partitions=1)
async def test_later_tasks_and_a_backlog_over_the_budget_are_written(
    rig, monkeypatch, delay_s, budget
):
    monkeypatch.setattr(compaction, "BACKLOG_RECORDS", budget)
    await submit_steadily(rig, delay=seconds(delay_s))
    assert is_written(rig, "t0") == {True}
