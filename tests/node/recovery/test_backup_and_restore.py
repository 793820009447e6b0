import asyncio
import zlib

import pytest
from msgspec import msgpack

from jepsen.simulator.backups import Backup
from raftsched import limits
from raftsched.core.backup import blocks
from raftsched.errors import FailedPrecondition, InvalidArgument, Unavailable
from raftsched.storage import keys
from tests.gateway.rig import DAY_S, Worker, on_cluster, seconds
from tests.node.recovery.rig import assert_sound, contents, new_cluster


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_KEYS", 7)


async def fill(rig, prefix="t"):
    await rig.submit_all((f"{prefix}{n}" for n in range(30)), options={"labels": {"a": "b"}})
    await rig.submit(f"{prefix}-later", delay=seconds(DAY_S))
    for task in await rig.lease(5):
        await rig.complete(task, result=b"done")


@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (3, 3), (5, 3), (5, 5)])
@on_cluster()
async def test_a_cluster_of_any_size_goes_on_from_a_backup(rig, size, replicas):
    await fill(rig)
    await rig.call("PutSchedule", definition={"name": "s", "type": "tick", "every": seconds(60)})
    tasks = await rig.list_all(with_payloads=True)
    backup = await Backup.take(rig.send)
    async with new_cluster(size, replicas=replicas) as new:
        worker = Worker(new, types=["nothing"])  # One that is there too soon does no harm.
        await backup.restore(new.send)
        assert await new.list_all(with_payloads=True) == tasks
        worker = Worker(new, "another", finishes=True)
        await worker.gets(25)
        await new.skip(60)
        await worker.gets(26)
        assert worker.tasks[-1].type == "tick"
        await assert_sound(new)


@on_cluster(partitions=1)
async def test_records_of_kinds_that_a_backup_does_not_know_are_kept(rig):
    for group in (0, 1):
        rig.leader_of(group).node.replicas.groups[group].store.write({b"\x01new kind": b"value"})
    backup = await Backup.take(rig.send)
    async with new_cluster(partitions=1) as new:
        await backup.restore(new.send)
        assert [contents(new, group)[b"\x01new kind"] for group in (0, 1)] == [b"value"] * 2


@on_cluster()
async def test_a_backup_is_of_its_beginning_whatever_happens_while_it_is_read(rig):
    await fill(rig)
    tasks, turns = await rig.list_all(), iter(range(1000))

    async def disturb_then_send(method, request):
        turn = next(turns)
        if turn:
            await rig.submit(f"a{turn}")
        if turn == 3:
            await rig.call("ChangeTasks", operation="BULK_OPERATION_CANCEL", all=True)
            other = next(
                n.id for n in (await rig.status()).nodes if n.address != rig.leader_of(1).name
            )
            await rig.call("TransferLeadership", partition=1, node_id=other)
        answer = await rig.send(method, request, rig.machines[turn % 3])
        if turn:  # as if the answer had been lost
            assert await rig.send(method, request) == answer
        return answer

    backup = await Backup.take(disturb_then_send)
    async with new_cluster() as new:
        await backup.restore(new.send)
        assert await new.list_all() == tasks


@pytest.mark.parametrize("ending", ["idle", "restart", "crowded out"])
@on_cluster(partitions=1)
async def test_a_snapshot_that_has_ended_is_never_taken_for_a_whole_one(rig, ending):
    await fill(rig)
    snapshot = (await rig.call("BeginBackup")).snapshots[1].id
    await rig.call("ReadBlock", snapshot_id=snapshot)
    if ending == "idle":
        await rig.skip(limits.SNAPSHOT_IDLE_US / limits.SECOND_US)
    elif ending == "restart":
        (leader := rig.leader_of(1)).kill()
        leader.start()
        await asyncio.sleep(2)
    for _ in range(limits.MAX_BACKUPS_AT_ONCE if ending == "crowded out" else 0):
        await rig.call("BeginBackup")
    with pytest.raises(FailedPrecondition) as refusal:
        await rig.call("ReadBlock", snapshot_id=snapshot, number=1)
    assert refusal.value.reason == "SNAPSHOT_LOST"


@pytest.mark.parametrize("founded_ahead_s", [0, 30 * DAY_S])
@on_cluster(init=False)
async def test_tokens_go_on_above_those_given_out_after_the_backup(rig, founded_ahead_s):
    for machine in rig.machines:
        machine.clock_offset_us = founded_ahead_s * limits.SECOND_US
    await rig.start(partitions=1)
    for machine in rig.machines:
        machine.clock_offset_us = 0
    await asyncio.sleep(1)
    await rig.submit_all(f"t{n}" for n in range(20))
    backup = await Backup.take(rig.send)
    tokens = [task.fencing_token for task in await rig.lease(20)]
    for _ in range(2):  # The same backup twice: the second restore is above the first too.
        async with new_cluster(partitions=1) as new:
            await backup.restore(new.send)
            later = [task.fencing_token for task in await new.lease(20, wait_s=1)]
        assert min(later) > max(tokens)
        tokens = later


@on_cluster(partitions=1)
async def test_a_lease_from_the_backup_is_honoured_if_still_held_and_never_sent_again(rig):
    await rig.submit_all(["held", "finished-since"])
    await rig.submit("once", options={"at_most_once": True})
    worker = Worker(rig)
    old = {task.id: task for task in await worker.gets(3)}
    backup = await Backup.take(rig.send)
    worker.kill()
    async with new_cluster(partitions=1) as new:
        await backup.restore(new.send)
        worker = Worker(new)
        worker._held["held", old["held"].fencing_token] = {
            "task_id": "held",
            "fencing_token": old["held"].fencing_token,
        }
        [again] = await worker.gets(1)
        assert again.id == "finished-since"
        assert again.fencing_token > max(task.fencing_token for task in old.values())
        assert await new.complete(old["held"]) == ""
        assert await new.state("once") == "FAILED"
        await assert_sound(new)


@on_cluster()
async def test_a_half_restored_cluster_runs_nothing_survives_a_power_failure_and_resumes(rig):
    await fill(rig)
    backup = await Backup.take(rig.send)
    async with new_cluster() as new:
        loads = []

        async def send_some(method, request):
            if len(loads) == 5:
                raise TimeoutError
            loads.extend([request] if method == "LoadBlock" else [])
            return await new.send(method, request)

        with pytest.raises(TimeoutError):
            await backup.restore(send_some)
        with pytest.raises(FailedPrecondition, match="has not loaded"):
            await backup.finish(new.send)
        for machine in new.machines:
            machine.kill()
            machine.disk.lose_power()
            machine.start()
        await new.until(new.is_available)
        assert any("restore" in alarm for alarm in (await new.status()).alarms)
        for call in (new.submit("x", timeout_s=1), new.call("BeginBackup", timeout_s=1)):
            with pytest.raises(Unavailable):
                await call
        with pytest.raises(Unavailable):
            await new.lease(wait_s=1)
        await new.send("LoadBlock", loads[-1])  # A late copy changes nothing.
        await backup.restore(new.send)
        assert await new.list_all() == await rig.list_all()
        await new.call("CancelTask", id="t-later")
        await backup.restore(new.send)  # Nor does all of it, once more.
        assert await new.state("t-later") == "CANCELLED"
        assert (await new.status()).alarms == []
        await assert_sound(new)


@on_cluster()
async def test_another_backup_takes_over_an_unfinished_restore_and_leaves_nothing_of_it(rig):
    await fill(rig)
    first = await Backup.take(rig.send)
    await fill(rig, "u")
    second = await Backup.take(rig.send)
    async with new_cluster() as new:
        await second.load(new.send)
        await first.restore(new.send)
        assert {task.id[0] for task in await new.list_all()} == {"t"}
        with pytest.raises(FailedPrecondition):
            await second.finish(new.send)
        await assert_sound(new)


@on_cluster()
async def test_a_cluster_that_is_in_use_or_of_another_shape_is_refused_untouched(rig):
    backup = await Backup.take(rig.send)
    await rig.submit("only")
    with pytest.raises(FailedPrecondition, match="holds tasks, schedules"):
        await backup.restore(rig.send)
    await rig.submit_all(f"t{n}" for n in range(9))
    async with new_cluster(partitions=2) as new:
        with pytest.raises(FailedPrecondition, match="has 3 partitions, and the cluster has 2"):
            await backup.restore(new.send)
        backup.begun.state_format += 1
        with pytest.raises(FailedPrecondition, match="run a newer release"):
            await backup.restore(new.send)


@pytest.mark.parametrize("after_ms", range(0, 60, 6))
@on_cluster(nodes=1, partitions=1)
async def test_a_task_that_races_a_restore_is_refused_or_kept(rig, after_ms):
    backup = await Backup.take(rig.send)
    async with new_cluster(partitions=1, sync_delay_s=lambda: 0.01) as new:

        async def restore_later():
            await asyncio.sleep(0.02)
            await backup.restore(new.send)

        restoring = asyncio.create_task(restore_later())
        await asyncio.sleep(after_ms / 1000)
        await new.submit("t")
        [outcome] = await asyncio.gather(restoring, return_exceptions=True)
        assert outcome is None or outcome.reason == "NOT_EMPTY"
        assert await new.state("t") == "QUEUED"


@on_cluster(nodes=1, partitions=1)
async def test_a_block_that_is_damaged_or_out_of_turn_is_refused(rig):
    await rig.call("BeginRestore", backup_id="b", state_format=1, partitions=1)

    def load(data, number=0, checksum=None):
        block = {"data": data, "checksum": checksum or zlib.crc32(data)}
        return rig.call("LoadBlock", backup_id="b", group=1, number=number, block=block)

    for bad in (b"\xc1", msgpack.encode([[keys.POSITION, b""]])):
        with pytest.raises(InvalidArgument):
            await load(bad)
    with pytest.raises(InvalidArgument, match="damaged"):
        await load(blocks.encode([]), checksum=1)
    with pytest.raises(FailedPrecondition, match="another step"):
        await load(blocks.encode([]), number=1)
