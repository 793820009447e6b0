"""A durable function through the public API, on real nodes."""

from tests.gateway.rig import DAY_S, on_cluster, seconds
from tests.gateway.services.journal.rig import (
    begin,
    entries,
    journal,
    lease_one,
    start,
    status_of,
    suspend,
    write,
)


@on_cluster()
async def test_a_function_steps_sleeps_receives_and_joins_across_partitions(rig):
    [id], [far] = rig.ids_in(1), rig.ids_in(2, prefix="far")
    task = await begin(rig, id)
    assert task.journal_entries == 0
    await write(rig, task, "charge", step={"result": b"7"})
    await suspend(rig, task, await write(rig, task, "nap", sleep={"duration": seconds(DAY_S)}))
    assert (await rig.call("ExplainTask", id=id)).message.startswith("it sleeps until 20")
    await rig.skip(DAY_S)

    task = await lease_one(rig, id)
    assert (task.journal_entries, task.attempt) == (2, 1)
    await suspend(rig, task, await write(rig, task, "approval", receive={}))
    assert (await rig.call("ExplainTask", id=id)).message == "it waits for the signal 'approval'"
    await rig.call("SignalTask", id=id, name="approval", payload=b"true")

    task = await lease_one(rig, id)
    children = [await write(rig, task, name, start=start(name)) for name in ("", far)]
    assert [*map(status_of, children)] == ["STARTED"] * 2
    join = {"children": [each.position for each in children]}
    await suspend(rig, task, await write(rig, task, "join", join=join))
    explanation = await rig.call("ExplainTask", id=id)
    assert explanation.message == f"it waits for 2 of its children: {children[0].child_id}, {far}"
    for _ in children:
        [child] = await rig.lease(wait_s=5, queues=["children"])
        await rig.complete(child, result=child.id.encode())

    task = await lease_one(rig, id)
    results = [each.result for each in await entries(rig, id, fencing_token=task.fencing_token)]
    assert results == [b"7", b"", b"true", children[0].child_id.encode(), far.encode(), b""]
    assert (await journal(rig, id))[-1] == "join SUCCEEDED"
    assert await rig.replicas_agree()
