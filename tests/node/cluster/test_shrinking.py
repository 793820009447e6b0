import asyncio

import pytest

from raftsched.errors import FailedPrecondition, NotFound, Unavailable
from tests.gateway.rig import on_cluster, seconds
from tests.node.cluster.rig import id_of, join, settled, stored_groups, under_load, voters


async def kill(machine):
    """Returns its id, once the others have noticed."""
    node_id = id_of(machine)
    machine.kill()
    await asyncio.sleep(2)
    return node_id


def standings(status):
    return {node.id: node.standing for node in status.nodes}


@on_cluster(nodes=4)
async def test_a_drained_node_holds_nothing_and_still_serves_until_it_is_taken_back(rig):
    machine = rig.leader_of(0)
    async with under_load(rig):
        await rig.call("DrainNode", node_id=id_of(machine))
        assert standings(await settled(rig))[id_of(machine)] == "draining"
    assert not stored_groups(machine)
    await rig.submit("t", machine)
    await rig.call("CancelDrain", node_id=id_of(machine))
    await settled(rig)
    assert len(stored_groups(machine)) >= 2 and await rig.replicas_agree()


@pytest.mark.parametrize("after_s", [0.1, 0.8, 1.3, 1.8, 2.3, 2.6, 2.9, 3.2])
@on_cluster(nodes=2, partitions=2, replicas=1)
async def test_a_drain_may_be_cancelled_at_any_point_of_moving_the_only_copy(rig, after_s):
    await rig.submit_all([f"t{number}" for number in range(20)])
    await rig.call("DrainNode", node_id=id_of(rig.machines[0]))
    await asyncio.sleep(after_s)
    await rig.call("CancelDrain", node_id=id_of(rig.machines[0]))
    await settled(rig)
    assert len(await rig.list_all()) == 20


@on_cluster(nodes=4)
async def test_a_live_node_that_is_removed_deletes_its_data_and_stops_for_good(rig):
    machine = rig.leader_of(0)
    node_id = id_of(machine)
    async with under_load(rig):
        await rig.call("RemoveNode", machine, node_id=node_id)
        status = await settled(rig)
    assert node_id not in standings(status) and not status.alarms
    assert machine.node.identity.is_removed and not stored_groups(machine)
    assert not (await rig.call("RemoveNode", rig.other_than(machine), node_id=node_id)).plan.moves
    machine.kill()
    machine.start()
    with pytest.raises(FailedPrecondition, match="has been removed"):
        await machine.node.formation.refuse_if_unwelcome()


@on_cluster(nodes=4)
async def test_a_dead_node_is_removed_and_harms_nothing_when_it_comes_back(rig):
    machine = rig.machines[1]
    node_id, held = await kill(machine), stored_groups(machine)
    async with under_load(rig):
        await rig.call("RemoveNode", node_id=node_id)
        await settled(rig)
        await asyncio.sleep(5)
        before = await rig.status()
        machine.start()
        with pytest.raises(FailedPrecondition, match="has been removed"):
            await machine.node.formation.refuse_if_unwelcome()
        await asyncio.sleep(3)
    after = await rig.status()
    assert [p.term for p in after.partitions] == [p.term for p in before.partitions]
    assert (after.map_version, len(after.nodes), after.alarms) == (before.map_version, 3, [])
    assert stored_groups(machine) == held and not machine.node.replicas.groups
    with pytest.raises(Unavailable):
        await rig.submit("t", machine)


@on_cluster()
async def test_a_dead_node_may_go_before_there_is_another_and_the_next_takes_its_place(rig):
    await rig.call("RemoveNode", node_id=await kill(rig.machines[2]))
    assert (await settled(rig)).alarms == ["4 groups have only 2 of 3 replicas; add a node"]
    await rig.call("ConfigureCluster", auto_rebalance=False)
    join(rig)
    assert not (await settled(rig)).alarms
    assert voters(rig, 1) == ["node0", "node1", "node3"]


@pytest.mark.parametrize("call", ["DrainNode", "RemoveNode"])
@pytest.mark.parametrize(("nodes", "dead"), [(1, 0), (3, 0), (3, 1), (4, 1)])
@on_cluster()
async def test_a_live_node_stays_if_no_other_can_take_its_replicas(rig, call, nodes, dead):
    for machine in rig.machines[nodes - dead :]:
        await kill(machine)
    with pytest.raises(FailedPrecondition, match="add a node first"):
        await rig.call(call, node_id=id_of(rig.machines[0]))
    assert set(standings(await rig.status()).values()) == {"active"}


@on_cluster(nodes=3, replicas=1)
async def test_a_dead_node_with_the_only_copy_of_a_partition_is_not_removed(rig):
    node_id = await kill(rig.other_than(rig.leader_of(0)))
    with pytest.raises(
        FailedPrecondition, match=f"partition . has no quorum.*{node_id}"
    ) as refusal:
        await rig.call("RemoveNode", node_id=node_id)
    assert refusal.value.reason == "NO_QUORUM"


@on_cluster(partitions=1)
async def test_no_voter_is_removed_while_the_rest_would_lack_a_quorum(rig):
    plan = (await rig.call("ConfigureCluster", replicas=1)).plan
    leaving = next(move.from_node_ids for move in plan.moves if move.group == 1)
    survivor = next(machine for machine in rig.machines if id_of(machine) not in leaving)
    await kill(survivor)
    await asyncio.sleep(10)
    await rig.submit("t")
    assert len(voters(rig, 1)) == 3
    survivor.start()
    await settled(rig)
    assert voters(rig, 1) == [survivor.name] and await rig.state("t") == "QUEUED"


@on_cluster(nodes=5, partitions=2)
async def test_a_move_whose_target_dies_goes_elsewhere_when_that_is_removed(rig):
    plan = (await rig.call("DrainNode", node_id=id_of(rig.leader_of(1)))).plan
    [target_id] = next(move.to_node_ids for move in plan.moves if move.group == 1)
    await kill(next(machine for machine in rig.machines if id_of(machine) == target_id))
    await rig.call("RemoveNode", node_id=target_id)
    await settled(rig)
    assert await rig.replicas_agree()


@on_cluster(nodes=4, partitions=4)
async def test_a_node_is_replaced_once_it_has_been_dead_for_the_set_time_and_may_return(rig):
    machine = rig.machines[3]
    node_id = await kill(machine)
    await asyncio.sleep(30)
    assert standings(await rig.status())[node_id] == "active"
    machine.start()
    await rig.call("ConfigureCluster", replace_dead_after=seconds(20))
    await settled(rig)
    await kill(machine)
    await asyncio.sleep(15)
    assert standings(await rig.status())[node_id] == "active"
    await asyncio.sleep(10)
    assert standings(await settled(rig))[node_id] == "dead"
    assert all(voters(rig, group) == ["node0", "node1", "node2"] for group in range(5))
    machine.start()
    assert [node.replicas for node in (await settled(rig)).nodes] == [3] * 4
    assert await rig.replicas_agree()


@on_cluster()
async def test_a_dead_node_keeps_its_place_until_there_is_a_node_to_take_it(rig):
    await rig.call("ConfigureCluster", replace_dead_after=seconds(10))
    node_id = await kill(rig.machines[2])
    await asyncio.sleep(20)
    assert standings(await rig.status())[node_id] == "active"
    join(rig)
    await settled(rig)
    assert voters(rig, 1) == ["node0", "node1", "node3"]


@pytest.mark.parametrize("node_id", ["", "node1", "0123456789", "é" * 1000])
@on_cluster(nodes=1)
async def test_a_node_that_is_no_member_is_not_found(rig, node_id):
    for call in ("DrainNode", "CancelDrain", "RemoveNode"):
        with pytest.raises(NotFound):
            await rig.call(call, node_id=node_id)


@on_cluster(nodes=5)
async def test_changes_that_race_are_judged_one_after_the_other(rig):
    drains = [rig.call("DrainNode", each, node_id=id_of(each)) for each in rig.machines]
    answers = await asyncio.gather(*drains, return_exceptions=True)
    assert sum(isinstance(answer, FailedPrecondition) for answer in answers) == 3
    assert sorted(standings(await settled(rig)).values()) == ["active"] * 3 + ["draining"] * 2
