import asyncio

import pytest

from raftsched import limits
from raftsched.errors import ResourceExhausted
from raftsched.node.environment import Tuning
from tests.gateway.rig import Worker, on_cluster, seconds

LEAST = limits.DEFAULT_MIN_FREE_BYTES
TICKING = {"name": "s", "type": "tick", "every": seconds(1)}


async def leave_free(machine, free_bytes):
    machine.disk.free_bytes = free_bytes
    await asyncio.sleep(1)


async def is_refused(rig, id):
    try:
        await rig.submit(id)
    except ResourceExhausted as refusal:
        assert (refusal.reason, refusal.retryable) == ("DISK_FULL", True)
        return True
    return False


@on_cluster(partitions=1)
async def test_a_nearly_full_disk_refuses_new_work_and_lets_the_rest_finish_and_be_swept(rig):
    await rig.submit_all(["runs", "cancelled"], options={"retention": seconds(5)})
    await rig.call("PutSchedule", definition=TICKING)
    full = rig.other_than(rig.leader_of(1))
    await leave_free(full, LEAST - 1)
    assert await is_refused(rig, "new")
    with pytest.raises(ResourceExhausted, match="nearly full"):
        await rig.call("PutSchedule", definition=TICKING | {"name": "new"})
    with pytest.raises(ResourceExhausted, match="nearly full"):
        await rig.call("TriggerSchedule", name="s")
    [alarm] = (await rig.status()).alarms
    assert "nearly full" in alarm
    await rig.call("CancelTask", id="cancelled")
    worker = Worker(rig, finishes=True)
    await worker.gets(3)
    await rig.call("DeleteSchedule", name="s")
    await asyncio.sleep(6)
    assert {task.type for task in await rig.list_all()} == {"tick"}
    await leave_free(full, LEAST)
    assert await is_refused(rig, "new"), "the alarm must not flap at the threshold"
    await leave_free(full, 2 * LEAST)
    assert not await is_refused(rig, "new")
    assert (await rig.status()).alarms == []


@on_cluster(partitions=1)
async def test_stopping_the_full_node_lets_submissions_in_again(rig):
    await leave_free(rig.machines[2], 0)
    rig.machines[2].kill()
    await asyncio.sleep(2)
    assert not await is_refused(rig, "t")


@on_cluster(nodes=1, partitions=1, init=False)
async def test_the_threshold_can_be_set(rig):
    rig.machines[0].min_free_bytes = limits.MIB
    await rig.start(partitions=1)
    await leave_free(rig.machines[0], limits.MIB)
    assert not await is_refused(rig, "a")
    await leave_free(rig.machines[0], limits.MIB - 1)
    assert await is_refused(rig, "b")


@on_cluster(partitions=1, tuning=Tuning(log_bytes=limits.MIB))
async def test_with_large_results_and_errors_what_is_stored_levels_off_with_retention(rig):
    def stored_bytes():
        stores = [store for machine in rig.machines for store in machine.disk.stores.values()]
        return sum(len(key) + len(value) for s in stores for key, value in s.items.items())

    options, sizes = {"retention": seconds(2), "max_attempts": 2, "retry_delay": seconds(0)}, []
    for number in range(60):
        await rig.submit(f"t{number}", options=options)
        await rig.complete(*await rig.lease(wait_s=1), "FAILED", error="e" * limits.MIB)
        await rig.complete(*await rig.lease(wait_s=1), result=bytes(limits.MAX_RESULT_BYTES))
        await asyncio.sleep(0.5)
        sizes.append(stored_bytes())
    assert max(sizes[40:]) <= 1.1 * max(sizes[20:40]) < 3 * 15 * limits.MAX_RESULT_BYTES
