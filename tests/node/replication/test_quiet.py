"""An idle group sends nothing of its own, and fails over and keeps time as a busy one does."""

import asyncio
from collections import Counter

import pytest

from raftsched.node.messages import PeerCall, RaftMessage
from raftsched.node.network.peers import Peers
from tests.gateway.rig import HOUR_S, Worker, on_cluster, seconds

# Faults come at different points between two heartbeats.
PHASES_S = [0, 0.13, 0.26, 0.39]


@pytest.fixture
def sent(monkeypatch):
    """Counts the messages between nodes by type, and calls by their request's."""
    counts, send = Counter(), Peers.send

    def counted(peers, node, message):
        counts[type(message.request if isinstance(message, PeerCall) else message)] += 1
        send(peers, node, message)

    monkeypatch.setattr(Peers, "send", counted)
    return counts


def replicas_of(rig, group):
    return [machine.node.replicas.groups[group] for machine in rig.running]


async def quiet_leader(rig, phase_s=0):
    await asyncio.sleep(4 + phase_s)
    assert all(group.replica.is_quiet for group in replicas_of(rig, 1))
    return rig.leader_of(1)


@on_cluster(partitions=12)
async def test_idle_groups_and_workers_cost_no_raft_message_and_no_election(rig, sent):
    workers = [Worker(rig, f"w{n}", via=machine) for n, machine in enumerate(rig.machines)]
    await asyncio.sleep(8)  # The alert rules read each partition once.
    terms = [group.replica.term for each in range(13) for group in replicas_of(rig, each)]
    sent.clear()
    await asyncio.sleep(20)
    assert sent[RaftMessage] == 0
    assert "Renew" not in {kind.__name__ for kind in sent}
    assert [group.replica.term for each in range(13) for group in replicas_of(rig, each)] == terms
    assert all(len(worker.renewals) > 80 and not worker.endings for worker in workers)


@on_cluster(partitions=3)
async def test_an_idle_workers_session_outlasts_its_lease_period_everywhere(rig, sent):
    worker = Worker(rig, lease_duration=seconds(3))
    await asyncio.sleep(2)
    sent.clear()
    await asyncio.sleep(15)
    assert "Attach" not in {kind.__name__ for kind in sent}
    await rig.submit_all([rig.ids_in(partition)[0] for partition in (1, 2, 3)])
    await worker.gets(3, within_s=0.1)


@pytest.mark.parametrize("phase_s", PHASES_S)
@pytest.mark.parametrize(("fault", "within_s"), [("kill", 0.15), ("freeze", 2.05)])
@on_cluster(partitions=1)
async def test_a_quiet_group_fails_over_in_the_usual_time(rig, fault, within_s, phase_s):
    leader = await quiet_leader(rig, phase_s)
    getattr(leader, fault)()
    await rig.until(lambda: rig.leader_of(1) not in (leader, None), within_s)


@pytest.mark.parametrize("phase_s", PHASES_S)
@pytest.mark.parametrize("is_heard", [True, False])
@on_cluster(partitions=1)
async def test_a_quiet_leader_steps_down_if_a_link_fails_one_way(rig, is_heard, phase_s):
    leader = await quiet_leader(rig, phase_s)
    for other in rig.machines:
        route = (other.name, leader.name) if is_heard else (leader.name, other.name)
        rig.network.block(*route)
    await rig.until(lambda: leader.node.replicas.groups[1].duties is None, within_s=2.15)


@on_cluster(partitions=1)
async def test_statuses_confirm_no_read(rig):
    leader = await quiet_leader(rig)
    for follower in [machine for machine in rig.machines if machine is not leader]:
        follower.node.replicas.groups[1].receive = lambda _: None
    reading = asyncio.create_task(leader.node.replicas.groups[1].duties.proposals.confirm())
    await asyncio.sleep(1)
    assert not reading.done()
    reading.cancel()


@on_cluster(partitions=1)
async def test_a_follower_that_restarts_finds_its_quiet_leader(rig):
    leader = await quiet_leader(rig)
    follower = rig.other_than(leader)
    follower.kill()
    follower.start()
    await rig.until(lambda: follower.node.replicas.groups[1].replica.leader, within_s=2)
    assert await quiet_leader(rig) is leader


@pytest.mark.parametrize("delay_s", [3, 45, 700])
@on_cluster(partitions=1)
async def test_a_quiet_partitions_timer_is_punctual(rig, delay_s):
    worker = Worker(rig)
    await rig.submit("a", delay=seconds(delay_s))
    if delay_s > 100:
        await rig.skip(delay_s - 10)
    await worker.gets(1, within_s=50)
    assert 0 <= worker.lateness_us()[0] < 5000


@on_cluster(partitions=1)
async def test_a_quiet_partition_follows_clocks_that_are_set_forward(rig):
    worker = Worker(rig)
    await rig.submit("a", delay=seconds(HOUR_S))
    await quiet_leader(rig)
    for machine in rig.machines:
        machine.clock_offset_us += HOUR_S * 1_000_000
    await worker.gets(1, within_s=0.65)


@on_cluster(partitions=1)
async def test_a_quiet_partition_expires_a_task_on_time(rig):
    await quiet_leader(rig)
    await rig.submit("a", expire_time=rig.after(8))
    await asyncio.sleep(7.9)
    assert await rig.state("a") == "QUEUED"
    await rig.reaches("a", "EXPIRED", within_s=0.65)
