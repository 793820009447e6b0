"""Nodes are given the formats of different releases, and a command that only format 2 has."""

import asyncio

import pytest
from msgspec import msgpack

from raftsched.core.machine import entry as machines
from raftsched.core.machine.requests import Mark
from raftsched.errors import FailedPrecondition
from raftsched.testing import virtual_cluster
from tests.gateway.rig import on_cluster
from tests.node.cluster.rig import join, settled, under_load

OLD, NEW, NEWER = range(1, 2), range(1, 3), range(2, 4)


@pytest.fixture(autouse=True)
def marks_need_format_2(monkeypatch):
    monkeypatch.setattr(machines, "FORMAT_VERSION", NEWER[-1])
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", OLD)
    monkeypatch.setattr(Mark, "since_format", 2, raising=False)


async def restart(rig, machine, formats):
    await machine.hand_over()
    machine.kill()
    machine.formats = formats
    machine.start()
    return (await settled(rig)).format_version


async def format_of_next_entry(rig):
    [task_id] = rig.ids_in(1, prefix=f"at{rig.now_us()}-")
    await rig.submit(task_id, options={"queue": "idle"})
    log = rig.leader_of(1).node.replicas.groups[1].replica._log
    return msgpack.decode(log.entry(log.last_index).data)[0]


@on_cluster()
async def test_a_new_command_is_used_only_once_every_node_knows_it(rig):
    gateway = join(rig, gateway_only=True)
    async with under_load(rig, gap_s=0.3):
        for machine in rig.machines[:3]:
            assert await restart(rig, machine, NEW) == 1
            with pytest.raises(FailedPrecondition, match="needs format 2") as refusal:
                await rig.call("VerifyCluster", machine)
            assert refusal.value.reason == "UPGRADE_PENDING"
        with pytest.raises(FailedPrecondition, match="needs format 2"):
            await rig.leader_of(1).node.replicas.groups[1].duties.proposals.commit(Mark())
        assert await format_of_next_entry(rig) == 1
        assert await restart(rig, gateway, NEW) == 2
    assert await format_of_next_entry(rig) == 2
    assert await rig.replicas_agree()


@on_cluster()
async def test_a_node_can_be_rolled_back_until_the_format_rises_and_not_after(rig):
    first = rig.machines[0]
    assert [await restart(rig, first, formats) for formats in (NEW, OLD)] == [1, 1]
    assert [await restart(rig, machine, NEW) for machine in rig.machines] == [1, 1, 2]
    with pytest.raises(FailedPrecondition, match=r"has format 2.*run a newer release"):
        await restart(rig, first, OLD)


@on_cluster()
async def test_a_member_that_is_down_holds_the_format_back(rig):
    await restart(rig, rig.machines[0], NEW)
    await restart(rig, rig.machines[1], NEW)
    rig.machines[2].kill()
    await asyncio.sleep(10)
    assert (await rig.status()).format_version == 1


@on_cluster(init=False)
async def test_a_release_that_does_not_know_the_cluster_s_format_cannot_join(rig):
    for machine in rig.machines:
        machine.formats = NEW
    await rig.start()
    assert (await rig.status()).format_version == 2
    for formats in (OLD, range(3, 4)):
        stray = join(rig, formats=formats)
        await asyncio.sleep(2)
        assert "the cluster uses format 2" in (await rig.status(stray)).alarms[0]
        assert len((await rig.status()).nodes) == 3 and not stray.node.identity.cluster_map
        stray.kill()


@on_cluster()
async def test_a_release_cannot_be_skipped_if_the_next_has_dropped_the_format_in_use(rig):
    with pytest.raises(FailedPrecondition, match="a release in between"):
        await restart(rig, rig.machines[0], NEWER)
