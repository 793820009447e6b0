"""A split finishes by itself, whatever happens to the nodes meanwhile."""

import asyncio

import pytest
from msgspec.structs import replace

from raftsched.core.splits import division
from raftsched.errors import Unavailable
from raftsched.limits import DEFAULT_MIN_FREE_BYTES
from raftsched.node.environment import Tuning
from raftsched.node.splits import splitter
from raftsched.node.splits.children import Children
from raftsched.storage import memory
from raftsched.storage.interface import StorageError
from tests.gateway.rig import HOUR_S, on_cluster, seconds
from tests.node.cluster.rig import id_of, insist, join, settled, stored_groups, voters
from tests.node.recovery.rig import lose, recover
from tests.node.splits.rig import assert_divided, grown, map_of, split, split_to

IDS = [f"t{number:02}" for number in range(40)]
SHORT_LOG = Tuning(log_entries=8)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(division, "STEP_ROWS", 3)


async def assert_whole(rig, ids=IDS):
    await assert_divided(rig)
    assert [task.id for task in await rig.list_all()] == sorted(ids)


def group_of(machine, group=1):
    return machine.node.replicas.groups[group]


MOMENTS = {
    "copying": lambda m: m.node.replicas.splitter.progress(group_of(m))[0],
    "proposed": lambda m: not group_of(m).replica.accepts_proposals,
    "sealed": lambda m: group_of(m).sealed_by,
    "cut": lambda m: group_of(m).last_split,
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("whom", ["leader", "follower", "all"])
@on_cluster(partitions=1, sync_delay_s=lambda: 0.004)
async def test_a_power_loss_at_any_step(rig, moment, whom):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    leader = rig.leader_of(1)
    victims = {"leader": [leader], "follower": [rig.other_than(leader)], "all": rig.machines}[whom]
    planning = asyncio.create_task(rig.call("SplitPartition", partition=1))
    while not MOMENTS[moment](leader):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    planning.cancel()
    for machine in victims:
        machine.kill()
        machine.disk.lose_power()
    await asyncio.sleep(1)
    for machine in victims:
        machine.start()
    await grown(rig, 2)
    await assert_whole(rig)


@on_cluster(nodes=1, partitions=1)
async def test_a_crash_between_the_child_and_the_parent_keeps_what_the_child_did(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    [machine], install = rig.machines, memory._Incoming.install

    def install_only_the_child(incoming):
        if incoming._group == 1:
            raise StorageError("No space left on device")
        return install(incoming)

    with monkeypatch.context() as patch:
        patch.setattr(memory._Incoming, "install", install_only_the_child)
        await rig.call("SplitPartition", partition=1)
        await rig.until(lambda: rig.leader_of(2))
        later = rig.ids_in(2, 3, prefix="u")
        await rig.submit_all(later)
        machine.kill()
    machine.start()
    await grown(rig, 2)
    await assert_whole(rig, IDS + later)


@pytest.mark.parametrize("writes", [0, 60], ids=["by the log", "by checkpoints"])
@on_cluster(partitions=1, tuning=Tuning(log_entries=40))
async def test_a_paused_follower_gains_every_partition(rig, writes):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    paused = rig.machines[2]
    paused.kill()
    await asyncio.sleep(3)
    for partition in 1, 2:
        await split(rig, partition)
    later = [f"u{number}" for number in range(4 * writes)]
    for each in later:
        await insist(rig, each)
    assert [r.role for r in (await rig.status()).partitions[2].replicas].count("unreachable") == 1
    paused.start()
    await settled(rig)
    assert len({group_of(paused, each).replica.me for each in (1, 2, 3)}) == 1
    for machine in rig.machines:
        machine.kill()
        await asyncio.sleep(3)
        assert len(await rig.list_all()) == len(IDS + later)
        machine.start()
        await settled(rig)
    await assert_whole(rig, IDS + later)


@on_cluster(partitions=1, tuning=SHORT_LOG)
async def test_a_replica_that_missed_the_split_can_elect_the_childs_leader(rig):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    one, _, absent = rig.machines
    absent.kill()
    await asyncio.sleep(3)
    await split(rig, 1)
    later = rig.ids_in(1, 30, prefix="u")
    for each in later:
        await insist(rig, each)
    await asyncio.sleep(1)
    one.kill()
    absent.start()
    await asyncio.sleep(3)
    await rig.until(rig.is_available, within_s=30)
    assert len(await rig.list_all()) == len(IDS + later)


@pytest.mark.parametrize("lead_s", [-0.4, 0, 0.3, 0.8])
@on_cluster(partitions=1, sync_delay_s=lambda: 0.002)
async def test_a_move_and_splits_at_once_all_finish(rig, lead_s):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    leaving, newcomer = rig.machines[1], join(rig)
    await settled(rig)

    async def drain():
        await asyncio.sleep(max(-lead_s, 0))
        await rig.call("DrainNode", node_id=id_of(leaving))

    draining = asyncio.create_task(drain())
    await asyncio.sleep(max(lead_s, 0))
    await split_to(rig, 4)
    await draining
    await settled(rig)
    assert stored_groups(leaving) == set()
    assert all(newcomer.name in voters(rig, each) for each in map_of(rig).partitions)
    await assert_whole(rig)


@on_cluster(partitions=1)
async def test_a_recovery_from_a_replica_that_missed_the_split_splits_again(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    survivor = rig.other_than(rig.leader_of(1), rig.leader_of(0))
    with monkeypatch.context() as patch:
        patch.setattr(group_of(survivor), "receive", lambda _: None)
        await asyncio.sleep(2)
        await split(rig, 1)
        await lose(rig, *(each for each in rig.machines if each is not survivor))
    await recover(rig)
    await grown(rig, 2)
    await assert_whole(rig)


@on_cluster(partitions=1)
async def test_the_work_after_the_seal_does_not_grow_with_the_tasks(rig, monkeypatch):
    copy, copied_while_sealed = division.Division._copy, []

    def counting(self, key, *arguments, **options):
        copied_while_sealed.extend([key] * any(group_of(m).sealed_by is not None for m in machines))
        copy(self, key, *arguments, **options)

    machines = rig.machines
    monkeypatch.setattr(division.Division, "_copy", counting)
    await rig.submit_all([f"t{number}" for number in range(1000)], delay=seconds(HOUR_S))
    await split(rig, 1)
    assert 0 < len(copied_while_sealed) < 20


@on_cluster(nodes=1, partitions=1)
async def test_a_split_waits_for_room_and_refuses_no_work_meanwhile(rig):
    [machine] = rig.machines
    await rig.submit_all(IDS, payload=bytes(10_000))
    free_bytes, machine.disk.free_bytes = machine.disk.free_bytes, DEFAULT_MIN_FREE_BYTES + 100_000
    await rig.call("SplitPartition", partition=1)
    await asyncio.sleep(5)
    status = await rig.status()
    assert [each.stage for each in status.splits] == ["waiting"]
    assert ["no room to copy partition 1" in each for each in status.alarms] == [True]
    await rig.submit("more")
    machine.disk.free_bytes = free_bytes
    await grown(rig, 2)


@on_cluster(partitions=1)
async def test_a_disk_alarm_that_clears_during_a_flush_causes_no_cut(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    follower, flush, may_flush = rig.other_than(rig.leader_of(1)), splitter._flush, asyncio.Event()

    async def slow_flush(*arguments):
        await may_flush.wait()
        await flush(*arguments)

    monkeypatch.setattr(splitter, "_flush", slow_flush)
    await rig.call("SplitPartition", partition=1)
    await asyncio.sleep(2)
    free_bytes, follower.disk.free_bytes = follower.disk.free_bytes, 0
    await asyncio.sleep(2)
    follower.disk.free_bytes = free_bytes
    await asyncio.sleep(2)
    may_flush.set()
    await rig.until(lambda: group_of(follower).last_split, within_s=30)
    await asyncio.sleep(3)
    assert all(group_of(machine).last_split for machine in rig.machines)
    await grown(rig, 2)
    await assert_whole(rig)


@on_cluster(partitions=1, tuning=SHORT_LOG)
async def test_a_checkpoint_that_ends_a_copy_does_not_stop_the_replica(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    leader = rig.leader_of(1)
    follower = rig.other_than(leader)
    group, store = group_of(follower), follower.disk.stores[1]
    # The copy takes one step, and the checkpoint arrives during the rest that follows it.
    monkeypatch.setattr(division, "STEP_ROWS", 1000)
    monkeypatch.setattr(splitter, "SHORTEST_REST_S", 20)
    await rig.call("SplitPartition", partition=1)
    await asyncio.sleep(1)
    later = [f"u{number}" for number in range(60)]
    with monkeypatch.context() as patch:
        patch.setattr(group, "receive", lambda _: None)
        for each in later:
            await rig.submit(each, leader)
        await asyncio.sleep(3)
    await rig.until(lambda: follower.disk.stores[1] is not store, within_s=10)
    monkeypatch.setattr(splitter, "SHORTEST_REST_S", 0.001)
    await grown(rig, 2)
    await assert_whole(rig, IDS + later)
    assert group_of(follower) is group


@on_cluster(partitions=1)
async def test_halves_that_were_copied_for_one_split_are_not_used_for_another(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    follower = rig.other_than(rig.leader_of(1), rig.leader_of(0))
    group, own_splitter = group_of(follower), follower.node.replicas.splitter
    next_split = own_splitter._next_split

    def a_different_split(group):
        planned = next_split(group)
        return planned and replace(planned, middle_slot=planned.middle_slot // 2)

    with monkeypatch.context() as patch:
        patch.setattr(own_splitter, "_next_split", a_different_split)
        await split(rig, 1)
    await assert_whole(rig)
    assert group_of(follower) is group


@on_cluster(partitions=1, tuning=SHORT_LOG)
async def test_a_refused_checkpoint_is_not_checked_for_damage(rig, monkeypatch):
    absent, checked, refused = rig.other_than(rig.leader_of(1), rig.leader_of(0)), [], []

    async def find_damage(checkpoint):
        checked.append(checkpoint)

    def refuse(_, group):
        refused.append(group)
        raise Unavailable("its child must arrive first")

    absent.kill()
    await asyncio.sleep(3)
    for each in IDS:
        await insist(rig, each)
    monkeypatch.setattr(memory._Outgoing, "find_damage", find_damage)
    with monkeypatch.context() as patch:
        patch.setattr(Children, "before_checkpoint", refuse)
        absent.start()
        await rig.until(lambda: len(refused) >= 3, within_s=30)
        assert not checked
    await rig.until(lambda: absent.disk.checkpoints_installed, within_s=30)
    assert checked


@on_cluster(partitions=1)
async def test_a_replica_that_is_still_copying_does_not_keep_the_lead(rig, monkeypatch):
    await rig.submit_all(IDS, delay=seconds(HOUR_S))
    late = rig.other_than(rig.leader_of(1))
    late.kill()
    await asyncio.sleep(3)
    await split(rig, 1)
    monkeypatch.setattr(division.Division, "step", lambda _: None)
    late.start()
    await asyncio.sleep(3)
    group_of(late).replica.renew_term()
    await asyncio.sleep(1)
    assert group_of(late).sealed_by
    await rig.submit(rig.ids_in(1, prefix="u")[0], timeout_s=1)
