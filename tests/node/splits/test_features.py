"""Limits, quotas, schedules and backups across a split."""

import asyncio
from collections import Counter

import pytest

from jepsen.simulator.backups import Backup
from raftsched.core.backup.restore import Restore, RestoreAction
from raftsched.core.splits import division
from raftsched.errors import FailedPrecondition
from tests.gateway.rig import HOUR_S, Rig, Worker, on_cluster, seconds
from tests.node.leader.limits import rig as limits
from tests.node.recovery.rig import new_cluster
from tests.node.splits.rig import assert_divided, grown, map_of, split, split_to

IDS = [f"t{number:02}" for number in range(40)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(division, "STEP_ROWS", 3)


@limits.on_cluster(partitions=2)
async def test_max_running_holds_while_the_running_tasks_are_parted(rig):
    await limits.set_queue(rig, max_running=8)
    await limits.submit(rig, limits.names(200))
    crew = limits.Crew(rig, 3, work_s=20, slots=50)
    await crew.starts(8)
    await split_to(rig, 8)
    await crew.starts(16, within_s=30)
    assert limits.peak(crew.runs) == 8


@limits.on_cluster(partitions=1)
async def test_limits_by_key_hold(rig):
    await limits.set_key_limits(rig, max_running=1)
    for key in IDS[:12]:
        await limits.submit(rig, limits.names(3), key=key)
    await limits.submit(rig, ["keyless"])
    await split(rig, 1)
    await assert_divided(rig)
    crew = limits.Crew(rig, work_s=1, slots=50)
    await split_to(rig, 4)
    await crew.starts(37)
    assert {limits.peak([r for r in crew.runs if r.key == key]) for key in IDS[:12]} == {1}
    await assert_divided(rig)


@limits.on_cluster(partitions=2)
async def test_a_quota_is_neither_passed_nor_reached_too_soon(rig):
    await rig.call("UpdateTenantSettings", settings={"max_pending": 40})
    await rig.submit_all(IDS)
    splitting, reasons = asyncio.create_task(split_to(rig, 8)), Counter()
    while not splitting.done():
        tasks = [{"id": f"more{reasons.total()}", "type": "job"}]
        reasons[(await rig.call("SubmitTasks", tasks=tasks)).results[0].error.reason] += 1
        await asyncio.sleep(0.002)
    assert set(reasons) == {"QUOTA_MAX_PENDING"}
    await rig.call("CancelTask", id=IDS[0])
    await rig.submit("fits")


@on_cluster(partitions=1)
async def test_schedules_tick_once_each_and_a_repeated_put_is_recognised(rig):
    definitions = [{"name": name, "type": "job", "every": seconds(1)} for name in IDS[:10]]
    put = await rig.call("PutSchedules", definitions=definitions, request_id="once")
    worker = Worker(rig, slots=50, finishes=True)
    await asyncio.sleep(2)
    await split_to(rig, 4)
    repeat = await rig.call("PutSchedules", definitions=definitions, request_id="once")
    assert [each.effect for each in repeat.results] == [each.effect for each in put.results]
    await asyncio.sleep(3)
    for name in IDS[:10]:
        ticks = [t.scheduled_time.seconds for t in worker.tasks if t.id.startswith(f"{name}~")]
        assert ticks == list(range(ticks[0], ticks[0] + max(len(ticks), 4)))
    assert [each.definition.name for each in (await rig.call("ListSchedules")).schedules] == IDS[
        :10
    ]
    await assert_divided(rig)


@pytest.mark.parametrize("when", ["before", "during", "after"])
@on_cluster(partitions=2)
async def test_a_backup_restores_with_the_slots_that_it_was_taken_with(rig, when):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))

    async def send(method, request):
        if method == "ReadBlock" and when == "during":
            await rig.call("SplitPartition", partition=1, last_slot=2047)
            await asyncio.sleep(0.5)
        return await rig.send(method, request)

    if when == "after":
        await split(rig, 1)
    backup = await Backup.take(send)
    await rig.call("SplitPartition", partition=1, last_slot=2047)
    await grown(rig, 3)
    first_slots = [each.first_slot for each in backup.begun.snapshots[1:]]
    assert first_slots == ([0, 2048, 1024] if when == "after" else [0, 2048])
    new = Rig(1, seed=1)
    new.machines[0].start()
    await new.call("InitCluster", partitions=len(first_slots), first_slots=first_slots)
    await backup.restore(new.send)
    await split(new, 2)
    assert [task.id for task in (await new.call("GetTasks", ids=IDS)).tasks] == IDS
    assert [each.first_slot for each in map_of(new).placements[1:]] == [*first_slots, 3072]
    await assert_divided(new)
    new.stop()


@on_cluster(partitions=2)
async def test_a_cluster_with_other_slots_refuses_the_backup(rig):
    await rig.submit_all(IDS)
    await split(rig, 1)
    backup = await Backup.take(rig.send)
    async with new_cluster(partitions=3) as new:

        async def send_as_0_1_0(method, request):
            if method == "BeginRestore":
                request.ClearField("first_slots")
            return await new.send(method, request)

        with pytest.raises(FailedPrecondition, match="do not have the slots"):
            await backup.restore(new.send)
        with pytest.raises(FailedPrecondition, match="other slots"):
            await backup.restore(send_as_0_1_0)


@on_cluster(partitions=1)
async def test_a_split_waits_for_a_restore_which_can_still_be_resumed(rig):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    backup = await Backup.take(rig.send)
    async with new_cluster(partitions=1) as new:
        claim = Restore(RestoreAction.CLAIM, backup.id)
        await new.running[0].node.router.ask(1, claim, new.loop.time() + 5)
        await new.call("SplitPartition", partition=1)
        await asyncio.sleep(3)
        await backup.restore(new.send)
        await grown(new, 2)
        assert [task.id for task in await new.list_all()] == IDS
        await assert_divided(new)
