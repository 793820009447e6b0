import asyncio

import pytest

from raftsched.errors import FailedPrecondition, NotFound, Unavailable
from raftsched.testing.virtual_cluster import VirtualCluster
from tests.gateway.rig import on_cluster


def start_all(rig):
    for machine in rig.machines:
        machine.start()


@pytest.mark.parametrize(("nodes", "replicas"), [(1, 0), (3, 0), (5, 0), (5, 5)])
@on_cluster(init=False)
async def test_init_spreads_slots_replicas_and_leaders_evenly(rig, nodes, replicas):
    start_all(rig)
    answer = await rig.call("InitCluster", replicas=replicas)
    status = answer.status
    assert answer.created and status.available and not status.alarms
    leaders = [node.leaders for node in status.nodes]
    assert (len(leaders), sum(leaders)) == (nodes, 6)
    assert max(leaders) - min(leaders) <= 1
    assert {len(group.replicas) for group in status.partitions} == {replicas or min(nodes, 3)}
    slots = [slot for p in status.partitions for slot in range(p.first_slot, p.last_slot + 1)]
    assert slots == list(range(4096))


@on_cluster()
async def test_init_again_confirms_the_cluster_and_refuses_another_shape(rig):
    assert not (await rig.call("InitCluster", rig.machines[2])).created
    with pytest.raises(FailedPrecondition, match="already exists, with 3 partitions of 3"):
        await rig.call("InitCluster", partitions=4)


@on_cluster(init=False)
async def test_before_init_a_node_says_what_is_missing(rig):
    for machine in rig.machines[:2]:
        machine.start()
    with pytest.raises(Unavailable, match="cluster init"):
        await rig.submit("t")
    with pytest.raises(FailedPrecondition, match="need 3 nodes, and only 2"):
        await rig.call("InitCluster", timeout_s=2)
    status = await rig.status()
    assert (status.cluster_id, status.available, len(status.nodes)) == ("", False, 2)


@on_cluster(init=False)
async def test_inits_that_race_make_one_cluster(rig):
    start_all(rig)
    answers = await asyncio.gather(*(rig.call("InitCluster", via) for via in rig.machines))
    assert len({answer.status.cluster_id for answer in answers}) == 1
    assert sum(answer.created for answer in answers) == 1


@pytest.mark.parametrize("after_ms", [0.5, 1.5, 3, 150, 300])
@on_cluster(init=False)
async def test_an_init_that_a_power_failure_cut_short_resumes(rig, after_ms):
    start_all(rig)
    await asyncio.sleep(1)
    first = asyncio.create_task(rig.call("InitCluster", partitions=2))
    await asyncio.sleep(after_ms / 1000)
    first.cancel()
    for machine in rig.machines:
        machine.kill()
        machine.disk.lose_power()
    start_all(rig)
    await rig.call("InitCluster", rig.machines[1], partitions=2)
    await rig.until(rig.is_available)
    await rig.submit("t")
    assert await rig.replicas_agree()


@on_cluster()
async def test_a_node_of_another_cluster_is_refused(rig):
    other = VirtualCluster(1, seed=1)
    await other.start()
    other.stop()
    stray = rig.machines[2]
    stray.kill()
    stray.disk = other.machines[0].disk
    stray.start()
    with pytest.raises(FailedPrecondition, match="another cluster"):
        await stray.node.formation.refuse_if_unwelcome()
    await rig.submit_all(f"t{number}" for number in range(10))
    await asyncio.sleep(2)
    assert any("another cluster" in alarm for alarm in (await rig.status()).alarms)
    assert await rig.list_all(stray) == []


@on_cluster()
async def test_status_without_a_quorum_names_what_is_down(rig):
    for machine in rig.machines[1:]:
        machine.kill()
    await asyncio.sleep(3)
    status = await rig.status()
    assert not status.available
    assert sorted(node.reachable for node in status.nodes) == [False, False, True]
    assert status.alarms[0].startswith("no leader for the catalog, partition 1")
    assert sum("cannot be reached" in alarm for alarm in status.alarms) == 2


@on_cluster()
async def test_leadership_moves_on_request(rig):
    status = await rig.status()
    target = next(n for n in status.nodes if n.id != status.partitions[0].leader_node_id)
    await rig.call("TransferLeadership", partition=1, node_id=target.id)
    await asyncio.sleep(5)
    assert rig.leader_of(1).name == target.address
    with pytest.raises(NotFound):
        await rig.call("TransferLeadership", partition=1, node_id="none")


@on_cluster()
async def test_a_cluster_restarts_on_new_addresses_with_its_data(rig):
    await rig.submit("t")
    rig.stop()
    for machine in rig.machines:
        machine.name += "-moved"
    start_all(rig)
    await rig.until(rig.is_available)
    assert await rig.state("t") == "QUEUED"
