"""Journals, mailboxes and joins outlive a leader, a split and a restore."""

from jepsen.simulator.backups import Backup
from tests.gateway.rig import on_cluster
from tests.gateway.services.journal.rig import (
    begin,
    entries,
    journal,
    start,
    suspend,
    write,
)
from tests.node.recovery.rig import assert_sound, new_cluster
from tests.node.splits.rig import assert_divided, split

IDS = "apples", "bread", "cheese", "dates", "eggs"


async def begin_functions(rig):
    """Each has a step, a signal that it has not received, and two children that it waits for."""
    for id in IDS:
        task = await begin(rig, id)
        await write(rig, task, "charge", step={"result": id.encode()})
        await rig.call("SignalTask", id=id, name="approval", payload=b"true", signal_id="once")
        children = [await write(rig, task, name, start=start(name)) for name in ("", f"box-{id}")]
        join = await write(rig, task, join={"children": [each.position for each in children]})
        await suspend(rig, task, join)


async def finish_functions(rig):
    children = []
    while leased := await rig.lease(100, wait_s=1, queues=["children"]):
        children += leased
        for child in leased:
            await rig.complete(child, result=b"7")
    assert len(children) == 2 * len(IDS)
    for _ in IDS:
        [task] = await rig.lease(wait_s=10)
        await rig.call("SignalTask", id=task.id, name="approval", signal_id="once")
        await write(rig, task, "approval", receive={})
        results = [each.result for each in await entries(rig, task.id)]
        assert results == [task.id.encode(), b"7", b"7", b"", b"true"]
        assert (await rig.get(task.id)).journal.signals == 0
        await rig.complete(task)


@on_cluster(partitions=1)
async def test_a_new_leader_takes_the_same_attempts_writes(rig):
    task = await begin(rig)
    await write(rig, task, "one", step={})
    await rig.call("SignalTask", id="t", name="a", payload=b"1", request_id="r")
    rig.leader_of(1).kill()
    await rig.until(lambda: rig.leader_of(1))
    await rig.call("SignalTask", id="t", name="a", payload=b"1", request_id="r")
    assert (await write(rig, task, "a", receive={})).result == b"1"
    await write(rig, task, "a", count=1, receive={})
    assert await journal(rig) == ["one SUCCEEDED", "a SUCCEEDED", "a PENDING"]


@on_cluster(nodes=1, partitions=1)
async def test_functions_go_on_after_a_split(rig):
    await begin_functions(rig)
    await split(rig, 1)
    await assert_divided(rig)
    router = rig.running[0].node.router
    assert len({router.partition_of("default", id) for id in IDS}) == 2
    await finish_functions(rig)
    await assert_sound(rig)


@on_cluster(nodes=1, partitions=2)
async def test_functions_go_on_after_a_restore(rig):
    await begin_functions(rig)
    backup = await Backup.take(rig.send)
    async with new_cluster(nodes=1, partitions=2) as restored:
        await backup.restore(restored.send)
        await finish_functions(restored)
        await assert_sound(restored)
