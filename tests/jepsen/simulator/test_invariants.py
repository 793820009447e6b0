"""The checks that look inside the nodes can fail."""

import asyncio
import itertools

import pytest

from jepsen.simulator import simulate
from jepsen.simulator.audit import audit
from jepsen.simulator.faults import both_ways
from raftsched.consensus.library import Engine
from raftsched.consensus.messages import TimeoutNow
from raftsched.storage.interface import StorageError
from raftsched.storage.memory import MemoryStore
from tests.jepsen.simulator import schedules
from tests.jepsen.simulator.schedules import PARTITION, THREE, leader, replica_on


def problems_of(schedule):
    return "\n".join(simulate(0, schedule, THREE).problems)


@pytest.fixture(scope="module")
def state():
    """A partition's store in the middle of a busy run."""
    items = {}

    async def keep_busy(sim):
        for _ in range(8):
            sim.pool.add_worker()
        load = sim.world.tasks.spawn(sim.clients.keep_busy(0.03))
        await asyncio.sleep(1)
        load.cancel()
        expiring = sim.clients.new_task(due_in_s=1)
        expiring.expire_time.FromSeconds(expiring.scheduled_time.seconds + 60)
        await sim.clients.submit([expiring])
        items.update(leader(sim).node.replicas.groups[PARTITION].store.freeze())

    assert problems_of(keep_busy) == ""
    return items


@pytest.mark.parametrize("prefix", [b"t", b"l", b"x", b"c", b"q", b"h", b"T", b"S", b"D", b"E"])
def test_the_audit_misses_no_kind_of_key(state, prefix):
    assert list(audit(state)) == []
    gone = next(key for key in state if key.startswith(prefix))
    assert list(audit({key: value for key, value in state.items() if key != gone}))


def test_two_leaders_in_a_term_are_noticed(monkeypatch):
    async def split(sim):
        await asyncio.sleep(0.3)
        old, rivals = replica_on(leader(sim)), sim.faults.others([leader(sim)])
        with sim.faults.cut("bridge", both_ways(rivals[:1], rivals[1:])):
            for machine in rivals:
                replica_on(machine).receive(old.me, TimeoutNow(old.term))
                machine.node.replicas.groups[PARTITION].wake()
            await asyncio.sleep(0.1)

    assert problems_of(split) == ""
    monkeypatch.setattr(Engine, "cast_vote", lambda *_: True)
    assert "two leaders in term" in problems_of(split)


def test_a_replica_that_stops_without_cause_is_noticed():
    async def stop(sim):
        leader(sim).node.replicas.groups[PARTITION].fail(StorageError("on a whim"))

    assert "stopped its replica of group 1" in problems_of(stop)


def test_carrying_on_after_a_failed_fsync_is_noticed(monkeypatch):
    sync = MemoryStore.sync

    async def retry(self):
        try:
            await sync(self)
        except StorageError:
            await sync(self)

    monkeypatch.setattr(MemoryStore, "sync", retry)
    assert "carried on after a failed fsync" in problems_of(schedules.leaders_fsync_fails)


def test_a_crash_in_a_node_is_noticed():
    async def crash(sim):
        async def divide():
            return 1 / 0

        leader(sim).node.tasks.spawn(divide())

    assert "ZeroDivisionError" in problems_of(crash)


def test_a_run_that_spins_is_stopped():
    async def spin(sim):
        for _ in itertools.count():
            await asyncio.sleep(0)

    assert "no time passes" in problems_of(spin)
