"""A leader that meets a damaged file stops its replica, whatever it was reading for."""

import asyncio

import pytest

from raftsched.node.leader.leasing.messages import Delivery
from raftsched.storage.interface import StorageError
from tests.gateway.rig import Worker, on_cluster, seconds


def fail_once(monkeypatch, owner, name):
    def fail(*_):
        monkeypatch.undo()
        raise StorageError("a block's checksum is wrong")

    monkeypatch.setattr(owner, name, fail)


async def is_rebuilt(rig, machine):
    await rig.until(lambda: 1 in machine.node.replicas.failures, within_s=4)
    await rig.until(lambda: not machine.node.replicas.failures)


@pytest.mark.parametrize("is_beside_leader", [True, False])
@on_cluster(partitions=3)
async def test_while_a_worker_connects(rig, monkeypatch, is_beside_leader):
    leader = rig.leader_of(1)
    sessions = leader.node.replicas.groups[1].duties._sessions
    fail_once(monkeypatch, sessions, "may_hold_leases")
    worker = Worker(rig, slots=1, via=leader if is_beside_leader else rig.other_than(leader))
    await is_rebuilt(rig, leader)
    await rig.submit(*rig.ids_in(1))
    await worker.gets(1)
    assert not worker.endings


@on_cluster(partitions=1)
async def test_while_it_pushes_a_task(rig, monkeypatch):
    leader, worker = rig.leader_of(1), Worker(rig)
    await asyncio.sleep(2)
    fail_once(monkeypatch, Delivery, "all_of")
    await rig.submit("a")
    await worker.gets(1)
    await is_rebuilt(rig, leader)


@on_cluster(partitions=1)
async def test_while_it_looks_again_at_a_task_that_was_not_due(rig, monkeypatch):
    rig.network.delay_s = lambda: 0.04  # Only then is a lane read as soon as it is published.
    await asyncio.sleep(6)
    leader = rig.leader_of(1)
    board = leader.node.replicas.groups[1].duties._board
    await rig.submit("a", delay=seconds(1))
    async with asyncio.timeout(2):
        while not board._not_yet_due:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    fail_once(monkeypatch, board, "_read_head")
    await is_rebuilt(rig, leader)
