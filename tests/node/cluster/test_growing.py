import asyncio

import pytest

from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.limits import KIB, MIB
from raftsched.node.environment import Tuning
from tests.gateway.rig import on_cluster, seconds
from tests.node.cluster.rig import id_of, join, settled, stored_groups, under_load, voters


async def fill(rig, mib):
    for batch in range(mib):
        ids = rig.ids_in(1, 16, f"big{batch}-")
        await rig.submit_all(ids, payload=bytes(64 * KIB), delay=seconds(86_400))


@on_cluster(partitions=4)
async def test_a_node_that_joins_gets_its_share_of_replicas_and_leaders(rig):
    async with under_load(rig):
        join(rig)
        await settled(rig)
        await asyncio.sleep(5)
    status = await rig.status()
    assert [(node.replicas, node.leaders) for node in status.nodes] == [(3, 1)] * 4
    assert not status.alarms and await rig.replicas_agree()


@on_cluster(partitions=4)
async def test_without_auto_rebalance_the_moves_can_be_previewed_first(rig):
    await rig.call("ConfigureCluster", auto_rebalance=False)
    newcomer = join(rig)
    version = (await settled(rig)).map_version
    preview = (await rig.call("Rebalance", dry_run=True)).plan
    assert [list(move.to_node_ids) for move in preview.moves] == [[id_of(newcomer)]] * 3
    assert (await settled(rig)).map_version == version and not stored_groups(newcomer)
    assert (await rig.call("Rebalance")).plan.moves == preview.moves
    await settled(rig)
    assert stored_groups(newcomer) == {move.group for move in preview.moves}
    assert not (await rig.call("Rebalance")).plan.moves


@on_cluster(nodes=1)
async def test_one_node_grows_to_five_replicas_and_shrinks_back(rig):
    await rig.submit("early", delay=seconds(86_400))
    async with under_load(rig, gap_s=0.3):
        for replicas in (3, 5, 3, 1):
            while len(rig.machines) < replicas:
                join(rig)
            await settled(rig)
            await rig.call("ConfigureCluster", replicas=replicas)
            await settled(rig)
            assert [len(voters(rig, group)) for group in range(4)] == [replicas] * 4
            assert await rig.replicas_agree()
    assert await rig.state("early") == "SCHEDULED"
    assert not (await rig.call("InitCluster", replicas=1)).created


@on_cluster()
async def test_more_replicas_than_nodes_are_refused(rig):
    with pytest.raises(FailedPrecondition, match=r"3 of its 5 replicas.*add a node") as refusal:
        await rig.call("ConfigureCluster", replicas=5)
    assert refusal.value.reason == "TOO_FEW_NODES"
    assert (await rig.status()).policy.replicas == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"replicas": 0},
        {"replicas": 2},
        {"move_bytes_per_second": 0},
        {"replace_dead_after": seconds(1)},
        {"replace_dead_after": seconds(-60)},
    ],
)
@on_cluster(nodes=1)
async def test_a_policy_out_of_bounds_is_refused_by_the_field_s_name(rig, fields):
    with pytest.raises(InvalidArgument, match=next(iter(fields))):
        await rig.call("ConfigureCluster", **fields)


@on_cluster(partitions=1)
async def test_a_checkpoint_goes_no_faster_than_the_policy_allows_and_shows_its_progress(rig):
    await fill(rig, mib=8)
    await rig.call("ConfigureCluster", move_bytes_per_second=MIB)
    join(rig)
    await settled(rig)
    await rig.call("DrainNode", node_id=id_of(rig.other_than(rig.leader_of(1))))
    began, seen = rig.loop.time(), []
    await asyncio.sleep(0.5)
    while moves := [move for move in (await rig.status()).moves if move.group == 1]:
        seen += moves
        await asyncio.sleep(0.1)
    assert rig.loop.time() - began > 8
    copied = [move.copied_bytes for move in seen if move.stage == "copying"]
    assert copied == sorted(copied) and len(set(copied)) > 4
    assert 8 * MIB < max(move.total_bytes for move in seen) < 9 * MIB
    assert (seen[0].stage, seen[-1].stage) == ("waiting", "switching")


@on_cluster(partitions=1, tuning=Tuning(log_entries=40))
async def test_the_log_that_is_written_during_a_transfer_is_kept_for_the_learner(rig):
    await fill(rig, mib=5)
    await rig.call("ConfigureCluster", move_bytes_per_second=MIB)
    newcomer = join(rig)
    await settled(rig)
    async with under_load(rig, gap_s=0.04):
        await rig.call("DrainNode", node_id=id_of(rig.other_than(rig.leader_of(1))))
        await settled(rig)
    assert newcomer.disk.checkpoints_installed == 2  # the catalog's and the partition's


@pytest.mark.parametrize("after_s", [0.3, 0.9, 1.4, 1.9, 2.4, 2.9])
@pytest.mark.parametrize("party", ["source", "target", "leader", "catalog", "all"])
@on_cluster(nodes=4, partitions=1, sync_delay_s=lambda: 0.01)
async def test_a_move_survives_a_power_failure_of_any_party(rig, party, after_s):
    await rig.submit_all([f"t{number}" for number in range(100)], delay=seconds(86_400))
    target = next(machine for machine in rig.machines if 1 not in stored_groups(machine))
    source = rig.other_than(target, rig.leader_of(1))
    await rig.call("DrainNode", node_id=id_of(source))
    await asyncio.sleep(after_s)
    parties = {"source": source, "target": target}
    parties |= {"leader": rig.leader_of(1) or source, "catalog": rig.leader_of(0) or source}
    victims = [parties[party]] if party in parties else rig.machines
    for machine in victims:
        machine.kill()
        machine.disk.lose_power()
    await asyncio.sleep(2)
    for machine in victims:
        machine.start()
    await settled(rig)
    assert not stored_groups(source) and target.name in voters(rig, 1)
    assert len(await rig.list_all()) == 100 and await rig.replicas_agree()


@on_cluster(nodes=1, partitions=1)
async def test_a_leader_with_an_old_map_does_not_undo_a_move(rig):
    stale = rig.machines[0].node.topology.map
    for _ in range(2):
        join(rig)
    await settled(rig)
    await rig.call("ConfigureCluster", replicas=3)
    await settled(rig)
    leader = rig.leader_of(1).node

    async def stay_behind():
        pass

    leader.formation.refresh = leader.replicas.repair = stay_behind
    leader.identity.cluster_map = stale
    await asyncio.sleep(5)
    assert len(voters(rig, 1)) == 3
