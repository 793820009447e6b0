"""The splits that a cluster plans by itself, and the keys that make it hold back."""

import asyncio

import pytest

from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.limits import KIB, MIB
from raftsched.node.splits import load
from tests.gateway.rig import HOUR_S, on_cluster, seconds
from tests.node.cluster.rig import join, settled, under_load
from tests.node.monitoring.test_metrics import Scrape

LONG_S = 6 * load.CHECK_S


async def store(rig, ids):
    for task_id in ids:
        await rig.submit(task_id, delay=seconds(HOUR_S), payload=bytes(32 * KIB))


async def partitions(rig, after_s=LONG_S):
    await asyncio.sleep(after_s)
    status = await rig.status()
    assert not status.splits
    return status.partitions


@on_cluster(partitions=3)
async def test_nodes_that_join_each_get_a_partition_to_lead(rig):
    async with under_load(rig):
        await asyncio.sleep(5)
        join(rig), join(rig)
        assert len(await partitions(rig)) == 5
    assert [node.leaders for node in (await settled(rig)).nodes] == [1] * 5


@pytest.mark.parametrize("newcomer", ["founder", "gateway", "replacement", "unwanted"])
@on_cluster(partitions=1)
async def test_only_growth_splits_a_cluster_that_was_formed_small(rig, newcomer):
    await asyncio.sleep(0 if newcomer == "founder" else 5)
    if newcomer == "replacement":
        rig.machines[2].kill()
        await asyncio.sleep(5)
    if newcomer == "unwanted":
        await rig.call("ConfigureCluster", auto_split=False)
    join(rig, gateway_only=newcomer == "gateway")
    assert len(await partitions(rig)) == 1
    assert len((await rig.status()).nodes) == 4


@on_cluster(partitions=1)
async def test_partitions_split_until_each_is_within_the_size(rig):
    await store(rig, ids := [f"task{number * 7919}" for number in range(100)])
    await rig.call("ConfigureCluster", split_above_bytes=MIB, auto_split=False)
    [whole] = await partitions(rig)
    assert whole.stored_bytes > 3 * MIB

    await rig.call("ConfigureCluster", auto_split=True)
    sizes = [each.stored_bytes for each in await partitions(rig)]
    assert max(sizes) <= MIB and sum(sizes) == whole.stored_bytes and len(sizes) == 4
    assert [task.id for task in await rig.list_all()] == sorted(ids)
    assert (await Scrape.of(rig)).sum("partition_stored_bytes") == whole.stored_bytes


@on_cluster(partitions=1)
async def test_a_large_key_is_named_and_only_other_keys_cause_a_split(rig):
    await rig.call("ConfigureCluster", split_above_bytes=MIB)
    await store(rig, [*(f"whale~~{number}" for number in range(60)), "a", "b", "c", "d"])
    [whole] = await partitions(rig)
    key = whole.large_key
    assert (key.tenant, key.key, key.percent) == ("default", "whale", 93)
    assert (await Scrape.of(rig)).sum("dominant_key_ratio", of="bytes") == 0.93

    await store(rig, [f"task{number * 7919}" for number in range(16)])
    assert sorted(each.large_key.key for each in await partitions(rig)) == ["", "whale"]


@pytest.mark.parametrize(("roots", "hot_key"), [(["hot"] * 3 + ["b"], "hot"), ("abcd", "")])
@on_cluster(1, partitions=1)
async def test_a_hot_key_is_named_while_it_is_hot(rig, roots, hot_key):
    for second in range(load.CHECK_S + 1):
        ids = [f"{root}~~{second}.{n}.{i}" for n in range(250) for i, root in enumerate(roots)]
        await rig.submit_all(ids, delay=seconds(HOUR_S))
        await asyncio.sleep(0.9)
    [busy] = (await rig.status()).partitions
    assert busy.hot_key.key == hot_key
    assert not hot_key or 70 <= busy.hot_key.percent <= 80
    [quiet] = await partitions(rig)
    assert not quiet.HasField("hot_key")


@on_cluster(init=False)
async def test_format_1_neither_splits_nor_stores_the_settings(rig):
    for machine in rig.machines:
        machine.formats = range(1, 2)
    await rig.start(partitions=1)
    await asyncio.sleep(5)
    with pytest.raises(FailedPrecondition) as refusal:
        await rig.call("ConfigureCluster", auto_split=False)
    assert refusal.value.reason == "UPGRADE_PENDING"
    with pytest.raises(InvalidArgument, match="split_above_bytes"):
        await rig.call("ConfigureCluster", split_above_bytes=MIB - 1)
    join(rig)
    assert len(await partitions(rig)) == 1
