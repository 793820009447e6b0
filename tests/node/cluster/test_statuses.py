"""Statuses carry only what has changed, and every node still knows each peer's whole status."""

import asyncio
from collections import Counter

import pytest

from benchmarks.large import counting
from raftsched.gateway.dispatch.heartbeats import CHECK_EVERY_BEATS
from raftsched.node.cluster.statuses import shares_a_group
from raftsched.node.messages import PeerStatus
from raftsched.node.network.peers import Peers
from raftsched.node.replication.group import Group
from tests.gateway.rig import Worker, on_cluster, seconds


@pytest.fixture
def statuses(monkeypatch):
    """The statuses that are sent, each with its sender and its recipient."""
    found, send = [], Peers.send

    def recorded(peers, node, message):
        if isinstance(message, PeerStatus):
            found.append((peers.greeting().node_id, node, message))
        send(peers, node, message)

    monkeypatch.setattr(Peers, "send", recorded)
    return found


def own_status(machine):
    return machine.node.topology.statuses[machine.node.identity.node]


def assert_all_know_each_other(rig):
    for one in rig.running:
        for other in rig.running:
            known, own = one.node.topology.statuses[other.node.identity.node], own_status(other)
            assert (known.replicas, known.loads) == (own.replicas, own.loads)
            assert known.peer_addresses == own.peer_addresses


@on_cluster(partitions=12)
async def test_a_status_has_rows_only_for_the_groups_that_changed(rig, statuses):
    await asyncio.sleep(8)  # The alert rules read each partition once.
    statuses.clear()
    await rig.submit(*rig.ids_in(5))
    await asyncio.sleep(1)
    assert {group for *_, each in statuses for group in each.replicas} == {5}
    assert {group for *_, each in statuses for group in each.watermarks} == {5}
    assert_all_know_each_other(rig)


@pytest.mark.parametrize("fault", ["reset", "restart", "mismatch"])
@on_cluster()
async def test_nodes_agree_again_after_statuses_are_lost(rig, fault):
    await asyncio.sleep(1)
    machine, other, _ = rig.machines
    rig.isolate(machine)
    await asyncio.sleep(0.3)
    if fault == "reset":
        rig.network.reset(machine.name)
    elif fault == "restart":
        machine.kill()
        machine.start()
    else:
        known = machine.node.topology.statuses[other.node.identity.node]
        known.sent_us, known.loads = 1, {}
    rig.network.heal()
    await rig.submit_all([rig.ids_in(each)[0] for each in (1, 2, 3)], via=other)
    await asyncio.sleep(9.05)
    assert_all_know_each_other(rig)


@on_cluster(init=False)
async def test_a_node_of_the_first_release_is_sent_whole_statuses(rig, statuses):
    rig.machines[0].formats = range(1, 2)
    await rig.start(3)
    await asyncio.sleep(1)
    statuses.clear()
    await asyncio.sleep(1)
    old = rig.machines[0].node.identity.node
    assert {len(each.replicas) for _, node, each in statuses if node == old} == {4}


@on_cluster(nodes=7, partitions=7)
async def test_idle_nodes_that_share_no_group_send_fewer_statuses(rig, statuses):
    worker = Worker(rig, slots=1, lease_duration=seconds(1))
    await asyncio.sleep(8)
    statuses.clear()
    for _ in range(30):
        await asyncio.sleep(0.1)
        assert all(len(list(each.node.topology.live())) == 7 for each in rig.running)
        assert all(len(list(each.node.host.roster.streams())) == 1 for each in rig.running)
    own = {each.node.identity.node: own_status(each) for each in rig.running}
    counts = Counter((sender, node) for sender, node, _ in statuses)
    paces = {(shares_a_group(own[a], own[b]), count) for (a, b), count in counts.items()}
    assert paces == {(True, 30), (False, 10)}
    assert not worker.endings


@on_cluster(partitions=6)
async def test_quiet_groups_take_no_beats_and_still_hand_over(rig, monkeypatch):
    await asyncio.sleep(8)
    beaten, beat = [], Group.beat
    monkeypatch.setattr(Group, "beat", lambda group: (beaten.append(group.id), beat(group)))
    await asyncio.sleep(10)
    assert beaten == []
    terms = [rig.leader_of(each).node.replicas.groups[each].replica.term for each in (1, 2)]
    await rig.submit(*rig.ids_in(1))
    assert rig.leader_of(2).node.replicas.groups[2].duties.step_aside()
    await asyncio.sleep(1)
    now = [rig.leader_of(each).node.replicas.groups[each].replica.term for each in (1, 2)]
    assert now == [terms[0], terms[1] + 1]


def test_an_idle_partition_costs_the_same_number_of_coroutines_however_many_there_are():
    counts = {}
    for partitions in 4, 8, 12:

        @on_cluster(nodes=1, partitions=partitions)
        async def count(rig, partitions=partitions):
            await asyncio.sleep(1)
            counts[partitions] = len(asyncio.all_tasks())

        count()
    assert counts[12] - counts[8] == counts[8] - counts[4]


@on_cluster(partitions=3)
async def test_few_heartbeats_call_the_partition_of_an_ordinary_running_task(rig):
    worker = Worker(rig, via=rig.other_than(rig.leader_of(1)), lease_duration=seconds(1))
    await rig.submit(*rig.ids_in(1))
    [task] = await worker.gets(1)
    with counting() as sent:
        await asyncio.sleep(2 * CHECK_EVERY_BEATS * 0.25)
    assert sent["Renew"] == 2
    assert await rig.state(task.id) == "RUNNING"
    assert len(worker.tasks) == 1
