"""A node that is started from an old copy of its directory, or from a copy beside the original."""

import asyncio

import pytest

from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.node.identity import DUPLICATE, node_name
from tests.gateway.rig import DAY_S, on_cluster, seconds
from tests.node.cluster.rig import settled


async def write(rig, id, via=None):
    await rig.submit(id, via, delay=seconds(DAY_S))
    await asyncio.sleep(0.3)


def replica_ids(machine):
    return set(machine.node.identity.replicas.values())


def power_off(machine):
    machine.kill()
    machine.disk.lose_power()


async def rebuilt(rig, machine):
    await rig.until(lambda: machine.node.identity.outdated_serial >= 0)
    await rig.until(lambda: not machine.node.replicas.failures, within_s=30)
    await settled(rig)
    await rig.until(rig.replicas_agree)


@pytest.mark.parametrize("restarts", [True, False], ids=["restarted since", "copied as it ran"])
@pytest.mark.parametrize("turn", range(3))
@on_cluster(partitions=1)
async def test_an_old_copy_does_not_vote_an_acknowledged_task_away(rig, turn, restarts):
    zero, one, two = rig.machines[turn:] + rig.machines[:turn]
    old_ids, copy = replica_ids(zero), zero.disk.copy()
    if restarts:
        zero.kill()
        zero.start()
    await write(rig, "first", one)
    await asyncio.sleep(1)
    power_off(two)
    await write(rig, "acknowledged", one)
    zero.kill()
    one.kill()

    zero.disk = copy
    zero.start()
    two.start()
    await asyncio.sleep(5)
    status = await rig.status(two)
    assert not status.available and any("an old copy" in alarm for alarm in status.alarms)

    one.start()
    await rebuilt(rig, zero)
    assert await rig.state("acknowledged") == "SCHEDULED"
    assert not replica_ids(zero) & old_ids and not (await rig.status()).alarms


@on_cluster(partitions=1)
async def test_an_old_copy_waits_for_the_one_peer_that_knows_better(rig):
    zero, one, two = rig.machines
    two.kill()
    await asyncio.sleep(3)
    copy = zero.disk.copy()
    await write(rig, "acknowledged")
    rig.stop()
    zero.disk = copy
    zero.start()
    two.start()
    await asyncio.sleep(0.6)
    one.start()
    await rebuilt(rig, zero)
    assert await rig.state("acknowledged") == "SCHEDULED"


@on_cluster(partitions=1)
async def test_an_old_copy_that_no_running_peer_could_tell_raises_an_alarm_when_one_returns(rig):
    zero, one, two = rig.machines
    two.kill()
    await asyncio.sleep(3)
    copy = zero.disk.copy()
    await write(rig, "lost")
    rig.stop()
    zero.disk = copy
    zero.start()
    two.start()
    await asyncio.sleep(4)
    await write(rig, "new")
    one.start()
    await rebuilt(rig, zero)
    [alarm] = (await rig.status()).alarms
    assert alarm.endswith("acknowledged writes may be missing")


@on_cluster(partitions=1)
async def test_an_old_copy_stays_stopped_after_a_restart_without_the_peer_that_knew(rig):
    zero, one, two = rig.machines
    two.kill()
    await asyncio.sleep(3)
    copy = zero.disk.copy()
    await write(rig, "acknowledged")
    zero.kill()
    zero.disk = copy
    zero.start()
    await rig.until(lambda: zero.node.replicas.failures)
    rig.stop()
    zero.start()
    two.start()
    await asyncio.sleep(5)
    assert not zero.node.replicas.groups and rig.leader_of(1) is None
    one.start()
    await rebuilt(rig, zero)
    assert await rig.state("acknowledged") == "SCHEDULED"


@on_cluster(partitions=1, init=False)
async def test_a_copy_from_before_the_cluster_was_formed_reuses_no_replica_id(rig):
    machine = rig.machines[2]
    machine.start()
    copy = machine.disk.copy()
    machine.kill()
    await rig.start(partitions=1)
    used = replica_ids(machine)
    for round in range(2):  # The second time, the ids of the first rebuilding are taken too.
        await write(rig, f"t{round}")
        machine.kill()
        machine.disk = copy.copy()
        machine.start()
        await rebuilt(rig, machine)
        assert not replica_ids(machine) & used
        used |= replica_ids(machine)


@on_cluster(partitions=1)
async def test_snapshots_of_all_disks_from_different_moments_are_recovered_from_the_newest(rig):
    copies = []
    for number, machine in enumerate(rig.machines):
        await write(rig, f"t{number}")
        await asyncio.sleep(1)
        copies.append(machine.disk.copy())
    rig.stop()
    for machine, copy in zip(rig.machines, copies, strict=True):
        machine.disk = copy
        machine.start()
    await asyncio.sleep(3)
    assert [bool(machine.node.replicas.groups) for machine in rig.machines] == [False, False, True]
    await rig.call("RecoverCluster", rig.machines[2], lost_groups=[0, 1])
    await rebuilt(rig, rig.machines[0])
    assert len(await rig.list_all()) == 3


@on_cluster(nodes=5, partitions=4)
async def test_a_group_of_which_only_old_copies_are_left_is_recovered_from_the_best(rig):
    await rig.submit_all([f"t{number}" for number in range(40)], delay=seconds(DAY_S))
    holders = [each for each in rig.machines if 1 in each.node.replicas.groups]
    in_order, copies = holders + [each for each in rig.machines if each not in holders], []
    for turn, machine in enumerate(in_order):
        await rig.submit_all([f"u{turn}-{number}" for number in range(20)], delay=seconds(DAY_S))
        await asyncio.sleep(1)
        copies.append(machine.disk.copy())
    rig.stop()
    for machine, copy in zip(in_order, copies, strict=True):
        machine.disk = copy
        machine.start()
    await asyncio.sleep(3)
    assert not any(machine.node.replicas.groups for machine in holders)

    plan = await rig.call("RecoverCluster", in_order[-1], dry_run=True)
    sources = {group.id: group.source_node_id for group in plan.lost_groups}
    assert sources[1] == node_name(holders[-1].node.identity.node)
    await rig.call("RecoverCluster", in_order[-1], lost_groups=list(sources))
    await rebuilt(rig, holders[0])
    kept = {task.id for task in await rig.list_all()}
    assert kept >= {f"t{number}" for number in range(40)} | {f"u2-{number}" for number in range(20)}


@on_cluster(partitions=1, sync_delay_s=lambda: 0.03)
async def test_no_restart_or_power_loss_is_taken_for_an_old_copy(rig):
    async def keep_writing():
        for number in range(10**6):
            try:
                await rig.submit(f"t{number}", rig.random.choice(rig.machines), timeout_s=0.5)
            except Unavailable:
                await asyncio.sleep(0.02)

    writing, ids = asyncio.create_task(keep_writing()), list(map(replica_ids, rig.machines))
    for _ in range(12):
        await asyncio.sleep(rig.random.uniform(0, 1.5))
        for machine in rig.random.sample(rig.machines, rig.random.randint(1, 3)):
            machine.kill()
            if rig.random.random() < 0.7:
                machine.disk.lose_power()
            machine.start()
    writing.cancel()
    await settled(rig)
    assert list(map(replica_ids, rig.machines)) == ids


def start_copy_of(rig, original):
    twin = rig.add_machine()
    twin.disk = original.disk.copy()
    twin.start()
    return twin


def terms(status):
    return [group.term for group in (status.catalog, *status.partitions)]


@pytest.mark.parametrize("reaches_original", [True, False])
@on_cluster()
async def test_a_copy_beside_its_original_stops_and_disturbs_nothing(rig, reaches_original):
    original, other, _ = rig.machines
    await write(rig, "t")
    before, links = await rig.status(), set(rig.network.links)
    if not reaches_original:  # Then a peer tells the original where to find it.
        rig.network.block("node3", original.name)
    twin = start_copy_of(rig, original)
    await rig.until(lambda: rig.crashes, within_s=1)
    [cause] = {str(error) for error in rig.crashes}
    assert isinstance(rig.crashes[0], FailedPrecondition) and rig.crashes[0].reason == DUPLICATE
    assert f"{node_name(original.node.identity.node)} is already running at node0" in cause
    assert not twin.node.replicas.groups and original.node.replicas.groups
    twin.kill()
    rig.crashes.clear()

    await asyncio.sleep(2)
    after = await rig.status(other)
    assert terms(after) == terms(before) and links <= set(rig.network.links)
    assert after.alarms and all("node3, which was started on a copy" in a for a in after.alarms)
    assert await rig.replicas_agree()
    await rig.skip(60)
    assert not (await rig.status(other)).alarms


@on_cluster()
async def test_a_copy_that_cannot_meet_its_original_is_kept_out(rig):
    original = rig.machines[0]
    before = await rig.status()
    rig.network.block("node3", original.name)
    rig.network.block(original.name, "node3")
    twin = start_copy_of(rig, original)
    await asyncio.sleep(5)
    await write(rig, "t")
    assert terms(await rig.status()) == terms(before) and await rig.replicas_agree()
    assert any("may be a copy" in alarm for alarm in (await rig.status(twin)).alarms)


@on_cluster(partitions=1)
async def test_an_original_that_was_frozen_while_its_copy_ran_is_the_old_copy(rig):
    original, other, _ = rig.machines
    await asyncio.sleep(1)
    original.freeze()
    await asyncio.sleep(2)
    twin = start_copy_of(rig, original)
    await asyncio.sleep(3)
    await write(rig, "t", other)
    twin.kill()
    rig.machines.remove(twin)
    original.thaw()
    await rebuilt(rig, original)


@on_cluster()
async def test_a_node_that_moves_before_its_old_links_have_closed_is_no_copy(rig):
    machine = rig.machines[0]
    ids = replica_ids(machine)
    rig.isolate(machine)
    power_off(machine)
    machine.name = "moved"
    machine.start()
    status = await settled(rig, within_s=3)
    assert not status.alarms and replica_ids(machine) == ids
