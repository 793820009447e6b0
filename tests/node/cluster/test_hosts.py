"""Nodes that share a host, as the processes of `raftctl serve --processes` do."""

import asyncio
from collections import Counter
from random import Random

import pytest
from msgspec import structs

from raftsched.core.catalog.cluster_map import Member, found_cluster
from raftsched.gateway.transport.health import Health
from raftsched.node.cluster.placement import place
from tests.gateway.rig import on_cluster
from tests.node.cluster.rig import id_of, settled, voters


def add_service(rig, host, processes, zone="zone"):
    machines = [rig.add_machine(f"{host}:{7401 + 10 * n}") for n in range(processes)]
    for machine in machines:
        machine.zone, machine.service = zone, tuple(each.name for each in machines)
    return machines


def start(machines):
    for machine in machines:
        machine.start()


def hosts_of_groups(rig):
    groups = range(len(rig.running[0].node.topology.map.placements))
    return {"".join(name[0] for name in voters(rig, group)) for group in groups}


@pytest.mark.parametrize("seed", range(40))
def test_a_group_is_on_as_many_hosts_and_zones_as_it_can_be(seed):
    random = Random(seed)
    replicas = random.choice([3, 5])
    zones = {host: random.choice("xyz"[: 1 + seed % 3]) for host in "abcdef"[: 2 + seed % 5]}
    places = [(host, n) for host in zones for n in range(random.randint(3, 5))]
    members = [Member(node, zones[h], f"{h}:{n}") for node, (h, n) in enumerate(places)]
    # It is founded on the first few, so that the others join a cluster that is badly spread.
    founded = found_cluster("c", 0, members[:replicas], 12, replicas)
    grown = structs.replace(founded, members=tuple(members))
    placed = place(grown, grown.nodes, even=True)
    for each in placed.placements:
        hosts = {places[node][0] for node in each.nodes}
        assert len(hosts) == min(replicas, len(zones))
        assert len({zones[host] for host in hosts}) == min(replicas, len(set(zones.values())))
    assert place(placed, placed.nodes, even=True) == placed


@on_cluster(nodes=0, init=False)
async def test_three_hosts_in_one_zone_each_hold_one_replica_of_every_group(rig):
    services = [add_service(rig, host, n) for host, n in (("a", 4), ("b", 2), ("c", 2))]
    start(rig.machines)
    await rig.call("InitCluster", partitions=8)
    assert hosts_of_groups(rig) == {"abc"}

    await rig.call("DrainNode", node_id=id_of(services[1][0]))
    await asyncio.sleep(2)
    await settled(rig)
    assert hosts_of_groups(rig) == {"abc"}


@on_cluster(nodes=0, init=False)
async def test_one_service_keeps_one_copy_and_spreads_three_when_hosts_join(rig):
    start(add_service(rig, "a", 4))
    status = (await rig.call("InitCluster", partitions=8)).status
    assert status.policy.replicas == 1
    assert Counter(node.leaders for node in status.nodes) == {2: 4}

    await rig.call("ConfigureCluster", replicas=3)
    await settled(rig)
    assert hosts_of_groups(rig) == {"aaa"}
    start([*add_service(rig, "b", 2), *add_service(rig, "c", 1)])
    await asyncio.sleep(2)
    await settled(rig)
    assert hosts_of_groups(rig) == {"abc"}


@on_cluster(nodes=0, init=False)
async def test_init_on_one_service_waits_for_the_hosts_that_it_was_told_of(rig):
    first, *others = (add_service(rig, host, 3) for host in "abc")
    start(first)
    forming = asyncio.ensure_future(rig.call("InitCluster", first[0]))
    await asyncio.sleep(8)
    assert not forming.done()
    start(machine for service in others for machine in service)
    await forming
    assert hosts_of_groups(rig) == {"abc"}


@on_cluster(nodes=0, init=False)
async def test_a_service_is_ready_once_all_its_processes_have_been(rig):
    (one, other), *_ = (add_service(rig, host, 2) for host in "abc")
    start(rig.machines)
    await rig.call("InitCluster")
    one.kill()
    other.kill()
    await asyncio.sleep(5)

    one.start()
    health = Health(one.node)
    await asyncio.sleep(5)
    assert one.node.topology.statuses[one.node.identity.node].is_ready and not health.is_ready()
    other.start()
    await asyncio.sleep(5)
    assert health.is_ready()
    other.kill()
    await asyncio.sleep(5)
    assert health.is_ready()
