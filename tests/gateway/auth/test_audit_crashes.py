"""No crash leaves a change off the audit log."""

import asyncio
from contextlib import suppress

import pytest

from raftsched import limits
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.errors import NotFound, RaftschedError, Unavailable
from raftsched.gateway.auth import auditing
from raftsched.storage.interface import StorageError
from tests.gateway.rig import HOUR_S, on_cluster

DAILY = {"name": "s", "cron": "@daily", "type": "job"}


async def puts(rig, **page):
    entries = (await rig.call("ListAuditEntries", **page)).entries
    return [(each.number, each.outcome_unknown) for each in entries if "PutSchedule" in each.call]


async def put_and_crash(rig, machine):
    """The node loses power as soon as the change has been made."""

    async def crash(*_, **__):
        machine.kill()
        machine.disk.lose_power()

    with pytest.MonkeyPatch.context() as patch, suppress(RaftschedError):
        patch.setattr(auditing.Auditor, "confirm", crash)
        await rig.call("PutSchedule", machine, definition=DAILY)
    await asyncio.sleep(3)
    assert machine.node is None
    await rig.call("GetSchedule", name="s")


def cut_off_from_the_catalog(machine):
    ask = machine.node.router.ask

    async def ask_partitions(group, request, deadline):
        if group == CATALOG:
            raise Unavailable("the catalog has no leader")
        return await ask(group, request, deadline)

    machine.node.router.ask = ask_partitions


@on_cluster()
async def test_a_change_is_listed_though_its_node_never_comes_back(rig):
    await put_and_crash(rig, rig.machines[0])
    assert await puts(rig) == await puts(rig, last=1) == [(0, True)]
    await rig.skip(HOUR_S)
    await rig.call("UpdateQueueSettings", name="q", settings={"weight": 2})
    assert await puts(rig) == [(2, True)]


@on_cluster()
async def test_without_the_catalog_it_is_entered_once_when_its_node_is_back(rig):
    cut_off_from_the_catalog(machine := rig.machines[0])
    await put_and_crash(rig, machine)
    for _ in range(2):
        machine.start()
        await rig.skip(HOUR_S)
        await asyncio.sleep(3)
        assert await puts(rig) == [(2, True)]
        machine.kill()


@on_cluster()
async def test_a_change_that_cannot_be_recorded_is_not_made(rig):
    async def fail(content):
        raise StorageError("the disk is full")

    cut_off_from_the_catalog(machine := rig.machines[0])
    machine.disk.write_audit = fail
    with pytest.raises(Unavailable, match="audit entry"):
        await rig.call("PutSchedule", machine, definition=DAILY)
    with pytest.raises(NotFound):
        await rig.call("GetSchedule", name="s")


@on_cluster()
async def test_a_call_that_changes_nothing_leaves_nothing(rig):
    for _ in range(3):
        await rig.call("PutSchedules", definitions=[DAILY])
    assert await puts(rig) == [(2, False)]


@on_cluster(init=False)
async def test_calls_that_are_refused_before_the_cluster_is_formed_do_not_pile_up(rig):
    (machine := rig.machines[0]).start()
    for _ in range(limits.MAX_UNSENT_AUDIT_ENTRIES + 1):
        with pytest.raises(RaftschedError) as refusal:
            await rig.call("PutSchedule", machine, definition=DAILY)
    assert "audit" not in refusal.value.message
