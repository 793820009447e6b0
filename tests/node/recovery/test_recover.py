import asyncio

import pytest

from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.node.identity import node_name
from raftsched.storage.memory import LOG
from tests.gateway.rig import Worker, on_cluster
from tests.node.recovery.rig import assert_sound, consent_to, lose, recover


def name_of(machine):
    return node_name(machine.node.identity.node)


async def ids(rig, via=None):
    return {task.id for task in await rig.list_all(via)}


async def is_whole(rig):
    status = await rig.status()
    return not status.alarms and all(
        sorted(replica.role for replica in group.replicas) == ["follower", "follower", "leader"]
        for group in (status.catalog, *status.partitions)
    )


@pytest.mark.parametrize("are_replaced_first", [False, True])
@on_cluster()
async def test_two_of_three_directories_are_deleted(rig, are_replaced_first):
    survivor, *lost = rig.machines
    await rig.submit_all(kept := {f"t{n}" for n in range(30)})
    await asyncio.sleep(0.5)
    lost_names = sorted(map(name_of, lost))
    await lose(rig, *lost)
    for machine in lost:
        machine.disk.wipe()
        if are_replaced_first:
            machine.start()
    await asyncio.sleep(2)
    with pytest.raises(Unavailable):
        await rig.submit("refused", timeout_s=2)
    plan = await recover(rig)
    assert [node.id for node in plan.lost_nodes] == lost_names
    assert [(g.id, g.running_voters, g.voters, g.source_node_id) for g in plan.lost_groups] == [
        (group, 1, 3, name_of(survivor)) for group in range(4)
    ]
    await rig.submit("new")
    assert await ids(rig) == kept | {"new"}
    for machine in () if are_replaced_first else lost:
        machine.start()
    await rig.until(lambda: is_whole(rig), within_s=60)
    await assert_sound(rig)
    survivor.kill()
    await Worker(rig, slots=31).gets(31)


@on_cluster(partitions=1)
async def test_the_plan_tells_what_may_be_lost_and_tokens_grow_past_what_was(rig):
    survivor, *lost = rig.machines
    began_us = rig.now_us()
    await rig.submit("a~~kept")
    await asyncio.sleep(0.5)
    cut_us = rig.now_us()
    rig.isolate(survivor)
    await asyncio.sleep(3)
    await rig.submit("a~~lost", lost[0])
    tokens = [task.fencing_token for task in await rig.lease(2, via=lost[0])]
    await lose(rig, *lost)
    plan = await recover(rig)
    assert began_us <= plan.lost_groups[1].complete_time.ToMicroseconds() < cut_us
    assert await ids(rig) == {"a~~kept"}
    [again] = await rig.lease()
    assert again.fencing_token > max(tokens)


@pytest.mark.parametrize("were", ["down", "cut off"])
@on_cluster()
async def test_old_members_that_come_back_form_no_rival_and_harm_nothing(rig, were):
    survivor, *old = rig.machines
    await rig.submit("before")
    await asyncio.sleep(0.5)
    rig.isolate(survivor)
    await asyncio.sleep(3)
    await rig.submit_all((f"theirs{n}" for n in range(9)), via=old[0])
    await lose(rig, *(old if were == "down" else ()))
    await recover(rig)
    await rig.submit("after")
    terms = [group.term for group in (await rig.status()).partitions]
    rig.network.heal()
    for machine in old if were == "down" else ():
        machine.start()
    await asyncio.sleep(5)
    for machine in old:
        with pytest.raises(RaftschedError):
            await rig.submit("rival", machine, timeout_s=2)
    rig.crashes.clear()
    assert await ids(rig, survivor) == {"before", "after"}
    assert [group.term for group in (await rig.status(survivor)).partitions] == terms
    # They stay fenced where the survivor cannot remind them, and keep their data.
    await lose(rig, *rig.machines)
    for machine in old:
        assert LOG in machine.disk.stores
        machine.start()
        with pytest.raises(FailedPrecondition, match="removed"):
            await machine.node.formation.refuse_if_unwelcome()
        assert not machine.node.replicas.groups


@on_cluster(nodes=5, replicas=5, partitions=1)
async def test_the_most_complete_survivor_is_the_source_whichever_node_is_asked(rig):
    behind, ahead, *lost = rig.machines
    rig.isolate(behind)
    await asyncio.sleep(3)
    await rig.submit_all((f"t{n}" for n in range(5)), via=ahead)
    await asyncio.sleep(0.5)
    await lose(rig, *lost, ahead)
    rig.network.heal()
    ahead.start()
    await asyncio.sleep(1)
    plan = await recover(rig, behind)
    assert plan.lost_groups[1].source_node_id == name_of(ahead)
    assert len(await ids(rig)) == 5
    await assert_sound(rig)


@on_cluster(partitions=1)
async def test_a_write_that_the_survivor_stored_and_never_heard_was_committed_is_kept(rig):
    leader = rig.leader_of(1)
    survivor = rig.other_than(leader)
    await rig.submit("t", leader)
    log = survivor.node.replicas.groups[1]
    await rig.call("CancelTask", leader, id="t")
    await lose(rig, *(machine for machine in rig.machines if machine is not survivor))
    assert log.position.index < log.replica.last_index
    await recover(rig)
    assert await rig.state("t") == "CANCELLED"


@on_cluster(nodes=6, replicas=3, partitions=6)
async def test_groups_that_keep_their_majority_lose_nothing_and_one_with_no_copy_begins_empty(rig):
    await rig.submit_all(every := {f"t{n}" for n in range(60)})
    await asyncio.sleep(0.5)
    cluster_map = rig.machines[0].node.topology.map
    doomed = cluster_map.placements[0].nodes  # The catalog has them in common with a partition.
    await lose(rig, *(m for m in rig.machines if m.node.identity.node in doomed))
    plan = await recover(rig)
    emptied = {group.id for group in plan.lost_groups if not group.source_node_id}
    assert 0 in emptied and 1 < len(emptied) < len(plan.lost_groups) < 7
    partition_of = rig.running[0].node.router.partition_of
    assert await ids(rig) == {
        each for each in every if partition_of("default", each) not in emptied
    }
    await rig.submit_all(every)
    await rig.until(lambda: is_whole(rig), within_s=60)
    await assert_sound(rig)


@on_cluster(partitions=2)
async def test_damaged_replicas_are_given_up_without_fencing_their_nodes(rig):
    await rig.submit_all(every := {f"t{n}" for n in range(20)})
    await asyncio.sleep(0.5)
    await lose(rig, *rig.machines)
    for machine in rig.machines[1:]:
        del machine.disk.stores[1]
    for machine in rig.machines:
        machine.start()
    await asyncio.sleep(3)
    plan = await recover(rig)
    [group] = plan.lost_groups
    assert (group.id, len(group.stopped_node_ids), list(plan.lost_nodes)) == (1, 2, [])
    await rig.until(lambda: is_whole(rig), within_s=60)
    assert await ids(rig) == every
    await assert_sound(rig)


@on_cluster()
async def test_nothing_is_given_up_that_was_not_agreed_to_or_need_not_be(rig):
    await lose(rig, rig.machines[2])
    plan = await rig.call("RecoverCluster", dry_run=True)
    assert plan.ListFields() == []
    await lose(rig, rig.machines[1])
    with pytest.raises(FailedPrecondition, match="more is lost than was agreed to"):
        await rig.call("RecoverCluster", **consent_to(plan))
    plan = await rig.call("RecoverCluster", dry_run=True)
    rig.machines[1].start()  # It comes back while the question stands.
    assert (await rig.call("RecoverCluster", **consent_to(plan))).ListFields() == []
    rig.machines[2].start()
    await rig.until(lambda: is_whole(rig))


@on_cluster(nodes=5, replicas=5)
async def test_a_node_that_another_survivor_reaches_is_not_lost(rig):
    asked, _, hidden, *lost = rig.machines
    rig.network.block(hidden.name, asked.name)
    await lose(rig, *lost)
    with pytest.raises(Unavailable, match="mend the network"):
        await rig.call("RecoverCluster", asked, dry_run=True)


@pytest.mark.parametrize("after_ms", range(0, 100, 9))
@on_cluster(nodes=5, replicas=5, partitions=2, sync_delay_s=lambda: 0.01)
async def test_a_recovery_that_a_power_failure_cut_short_is_finished_by_another(rig, after_ms):
    await rig.submit_all(every := {f"t{n}" for n in range(10)})
    await asyncio.sleep(0.5)
    await lose(rig, *rig.machines[2:])
    plan = await rig.call("RecoverCluster", dry_run=True)
    first = asyncio.create_task(rig.call("RecoverCluster", **consent_to(plan)))
    while not rig.machines[0].node.topology.map.removed:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    await asyncio.sleep(after_ms / 3000)
    for machine in rig.machines[:2]:
        machine.kill()
        machine.disk.lose_power()
        machine.start()
    await asyncio.gather(first, asyncio.sleep(1), return_exceptions=True)
    await rig.call("RecoverCluster", rig.machines[1], **consent_to(plan))
    assert await ids(rig) == every
    await assert_sound(rig)
