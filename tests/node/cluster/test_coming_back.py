"""Restarts, new addresses, wiped disks and gateways."""

import asyncio

import pytest

from raftsched.errors import FailedPrecondition, NotFound
from tests.gateway.rig import Worker, on_cluster, seconds
from tests.node.cluster.rig import id_of, join, settled, stored_groups, under_load


def is_ready(machine):
    return machine.node.topology.statuses[machine.node.identity.node].is_ready


@pytest.mark.parametrize("nodes", [3, 5])
@on_cluster(partitions=6, sync_delay_s=lambda: 0.005)
async def test_a_rolling_restart_delays_no_task_by_a_second_and_repeats_none(rig, nodes):
    busy = Worker(rig, "busy", queues=["slow"], lease_duration=seconds(2))
    await rig.submit_all([f"slow{number}" for number in range(10)], options={"queue": "slow"})
    await busy.gets(10)
    async with under_load(rig, gap_s=0.03):
        for machine in rig.machines:
            await asyncio.sleep(0.5)
            await machine.hand_over()
            machine.kill()
            await asyncio.sleep(1)
            machine.start()
            await rig.until(lambda: is_ready(machine))  # noqa: B023
    for task in busy.tasks:
        busy.report(task)
    await asyncio.sleep(1)
    assert len(busy.tasks) == 10 and not busy.revocations
    assert [queue.running for queue in (await rig.call("ListQueues")).queues] == [0, 0]


@on_cluster()
async def test_a_node_is_ready_only_when_it_has_caught_up_and_reaches_a_leader(rig):
    machine = rig.machines[2]
    machine.kill()
    for number in range(100):
        await rig.submit(f"t{number}")
    machine.start()
    assert not is_ready(machine)
    await rig.until(lambda: is_ready(machine))
    assert len(await rig.list_all(machine, stale=True)) == 100
    rig.isolate(machine)
    await rig.until(lambda: not is_ready(machine))
    assert is_ready(rig.machines[0])


@pytest.mark.parametrize("how", ["new", "swapped"])
@on_cluster()
async def test_all_nodes_come_back_on_other_addresses_as_the_same_members(rig, how):
    await rig.submit("t")
    ids = list(map(id_of, rig.machines))
    rig.stop()
    for number, machine in enumerate(rig.machines):
        machine.name = f"node{(number + 1) % 3}" if how == "swapped" else f"moved{number}"
    for machine in rig.machines:
        machine.start()
        await asyncio.sleep(5)  # Meanwhile, another is at the address of one that is down.
    status = await settled(rig)
    assert sorted(node.id for node in status.nodes) == sorted(ids)
    members = rig.machines[0].node.topology.map.members
    assert {each.peer_address for each in members} == {machine.name for machine in rig.machines}
    assert await rig.state("t") == "QUEUED"


@on_cluster()
async def test_a_wiped_node_comes_back_as_a_new_member_in_the_old_one_s_place(rig):
    await rig.submit("t", delay=seconds(86_400))
    for machine in rig.machines:
        old_id = id_of(machine)
        machine.kill()
        machine.disk.wipe()
        machine.start()
        assert not (await rig.call("InitCluster", machine)).created
        status = await settled(rig)
        assert len(status.nodes) == 3 and old_id not in [node.id for node in status.nodes]
    assert await rig.state("t") == "SCHEDULED" and await rig.replicas_agree()


@on_cluster(init=False)
async def test_a_gateway_serves_clients_and_workers_and_is_never_given_data(rig):
    gateways = [join(rig, gateway_only=True)]
    for machine in rig.machines[:3]:
        machine.start()
    await rig.call("InitCluster", gateways[0])
    gateways.append(join(rig, gateway_only=True))
    status = await settled(rig)
    assert sorted((n.member, n.gateway_only, n.ready) for n in status.nodes) == [
        *[(False, True, True)] * 2,
        *[(True, False, True)] * 3,
    ]
    Worker(rig, via=gateways[0], finishes=True)
    await rig.submit("t", gateways[1], delay=seconds(1))
    await rig.reaches("t", "SUCCEEDED")
    with pytest.raises(FailedPrecondition, match="add a node"):
        await rig.call("ConfigureCluster", replicas=5)
    with pytest.raises(NotFound):
        await rig.call("RemoveNode", node_id=id_of(gateways[0]))
    assert not stored_groups(gateways[0]) | stored_groups(gateways[1])
    gateways[1].kill()
    await asyncio.sleep(2)
    assert not (await rig.status()).alarms
    await rig.skip(3600)
    assert len(rig.machines[0].node.peers.known) == 3


@on_cluster()
async def test_a_member_s_directory_is_refused_to_a_gateway(rig):
    machine = rig.machines[0]
    machine.kill()
    machine.gateway_only = True
    machine.start()
    with pytest.raises(FailedPrecondition, match="a member's"):
        await machine.node.formation.refuse_if_unwelcome()
