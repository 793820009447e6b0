"""Makes JournalService's calls as a worker in any language would."""

from raftsched.v1 import journal_service_pb2 as pb
from tests.gateway.rig import lease_of


def status_of(entry):
    return pb.EntryStatus.Name(entry.status).removeprefix("ENTRY_STATUS_")


async def begin(rig, id="t", **fields):
    await rig.submit(id, **fields)
    return await lease_one(rig, id)


async def lease_one(rig, id="t", **worker):
    [task] = await rig.lease(wait_s=5, **worker)
    assert task.id == id
    return task


async def write_all(rig, task, writes, **call):
    writes = [{**lease_of(task), **each} for each in writes]
    return (await rig.call("WriteJournal", writes=writes, **call)).results


async def write(rig, task, name="s", **fields):
    [result] = await write_all(rig, task, [{"name": name, **fields}])
    assert not result.HasField("error"), result.error
    return result.entry


async def refusal(rig, task, name="s", token=None, **fields):
    [result] = await write_all(rig, task, [{"name": name, **fields}], token=token)
    return result.error


async def suspend(rig, task, *entries):
    assert not await rig.complete(task, "SUSPENDED", waits_for=[each.position for each in entries])


async def entries(rig, id="t", **fields):
    return list((await rig.call("ReadJournal", id=id, **fields)).entries)


async def journal(rig, id="t"):
    return [f"{entry.name} {status_of(entry)}" for entry in await entries(rig, id)]


def start(id="", **task):
    return {"task": {"id": id, "type": "child", "options": {"queue": "children"}, **task}}
