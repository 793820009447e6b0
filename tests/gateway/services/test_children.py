"""Shards and broadcasts' copies, as workers and readers see them."""

import asyncio

import pytest

from tests.gateway.rig import Worker, on_cluster, seconds

LONG_LEASE = {"lease_duration": seconds(300)}


@pytest.mark.parametrize("payload", [b'{"month": 3}', b""])
@on_cluster(nodes=1, partitions=1)
async def test_a_shard_shows_the_payload_that_it_runs_with(rig, payload):
    await rig.submit("t", payload=payload, options={"shards": 2})
    listed = await rig.list_all(parent="t", with_payloads=True)
    shard = listed[0].id
    shown = [
        *listed,
        await rig.get(shard),
        (await rig.call("ExplainTask", id=shard)).task,
        (await rig.call("CancelTask", id=shard)).task,
        (await rig.call("WaitTask", id=shard)).task,
    ]
    assert [task.payload for task in shown] == [payload] * 6
    [leased] = await rig.lease()
    assert (leased.payload, leased.idempotency_key) == (payload, listed[1].idempotency_key)


async def leave(rig, worker):
    """As the SDK does: drain, wait for the answer to a heartbeat, and go."""
    worker.resize(0)
    worker.say(heartbeat=10**6)
    worker.is_frozen = True
    await rig.until(lambda: any(each.heartbeat == 10**6 for each in worker.renewals))
    worker.kill()


@on_cluster()
async def test_a_worker_that_has_left_gets_no_copy_of_a_broadcast(rig):
    Worker(rig, "stays", finishes=True)
    leaves = Worker(rig, "leaves", **LONG_LEASE)
    await asyncio.sleep(4)
    await leave(rig, leaves)
    await rig.submit("t", options={"broadcast": True})
    await rig.reaches("t", "SUCCEEDED", within_s=1)
    assert (await rig.get("t")).children.total == 1


@on_cluster()
async def test_the_copy_that_waits_for_a_worker_is_skipped_when_it_leaves(rig):
    busy = Worker(rig, "busy", slots=1, **LONG_LEASE)
    await rig.submit("long")
    await busy.gets(1)
    Worker(rig, "stays", finishes=True)
    await asyncio.sleep(4)
    await rig.submit("t", options={"broadcast": True})
    await asyncio.sleep(1)
    assert (await rig.get("t")).children.unfinished == 1
    await leave(rig, busy)
    await rig.reaches("t", "SUCCEEDED", within_s=1)
    assert (await rig.get("t")).children.skipped == 1
