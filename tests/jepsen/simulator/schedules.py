"""Directed schedules: each steers a cluster to where one guard is all that saves it."""

import asyncio
from contextlib import ExitStack
from itertools import product

from jepsen.history import Start
from jepsen.simulator import Shape
from jepsen.simulator.faults import both_ways
from jepsen.simulator.snapshots import Snapshot
from raftsched.core.tasks.records import State, decode_record
from raftsched.limits import DAY_US
from raftsched.storage.memory import LOG

PARTITION = 1
THREE = Shape()
FIVE = Shape(nodes=5, replicas=5)


def leader(sim):
    return sim.world.cluster.leader_of(PARTITION)


def replica_on(machine):
    return machine.node.replicas.groups[PARTITION].replica


def starts(sim):
    return [event for event in sim.world.events if isinstance(event, Start)]


async def submit(sim, due_in_s=0.0, at=None):
    task = sim.clients.new_task(due_in_s)
    task.ClearField("options")
    await sim.clients.submit([task], at, tries=1)
    return task.id


async def hand_to(sim, machine):
    await sim.world.until(lambda: leader(sim), "a leader")
    await asyncio.sleep(0.3)
    with sim.faults.transfer(PARTITION, machine):
        await sim.world.until(lambda: leader(sim) is machine, "the transfer")


async def power_fails_everywhere_after_an_answer(sim):
    await submit(sim)
    with sim.faults.lose_power(sim.world.machines):
        await asyncio.sleep(0.1)


async def cut_off_leader_takes_a_task(sim):
    old = leader(sim)
    with sim.faults.isolate([old]):
        await submit(sim, at=old)
        await sim.world.until(lambda: leader(sim) not in (None, old), "a new leader")


async def leader_dies_between_a_lease_on_credit_and_its_worker(sim):
    world, worker = sim.world, sim.pool.add_worker()
    await asyncio.sleep(0.5)
    [gateway] = [each for each in world.machines if each._gateway.workers._streams]
    old = sim.faults.others([gateway])[0]
    if leader(sim) is not old:
        await hand_to(sim, old)
    await asyncio.sleep(1.2)
    before = replica_on(old).commit_index
    with sim.faults.cut("one-way", [(old, gateway)]):
        await submit(sim, at=old)
        [(_, stored)] = old.node.replicas.groups[PARTITION].store.scan(b"t", b"u")
        assert decode_record(stored).state is State.RUNNING
        assert replica_on(old).commit_index == before + 1
        assert not worker.held
        with sim.faults.reset_links(old), sim.faults.kill([old]):
            await world.until(lambda: leader(sim), "a new leader")
            await asyncio.sleep(0.5)


async def deposed_leader_is_asked_for_a_cancelled_task(sim):
    old, task_id = leader(sim), await submit(sim, due_in_s=5)
    with sim.faults.isolate([old]), sim.faults.reset_links(old):
        await sim.world.until(lambda: leader(sim) not in (None, old), "a new leader")
        await sim.clients.cancel(task_id, at=leader(sim))
        await asyncio.sleep(0.01)
        assert replica_on(old).is_leader
        await sim.clients.get(task_id, at=old)


async def leaders_clock_leaps_a_month(sim):
    sim.pool.add_worker()
    await submit(sim, due_in_s=3)
    await asyncio.sleep(0.3)
    with sim.faults.step_clock(leader(sim), 30 * DAY_US):
        await submit(sim, due_in_s=2)
        await asyncio.sleep(3)


async def frozen_worker_reports_while_its_successor_runs(sim):
    for _ in range(4):
        await submit(sim)
    first = sim.pool.add_worker()
    await sim.world.until(lambda: starts(sim), "a start", poll_s=0.0002)
    with sim.faults.freeze(first):
        await asyncio.sleep(2 * sim.world.shape.lease_s)
        second = sim.pool.add_worker()
        await sim.world.until(lambda: second.held, "a second lease", poll_s=0.0002)
    with sim.faults.freeze(second):
        await asyncio.sleep(0.8)


async def replies_arrive_two_terms_late(sim):
    """B's replies to A stall. C overwrites A, A leads again and reaches only C, and they arrive."""
    world, faults = sim.world, sim.faults
    a, b, *rest = [*faults.others([leader(sim)]), leader(sim)]
    await hand_to(sim, a)  # A young leadership has numbered few appends.
    with faults.cut("halves", both_ways([b], rest)):
        stalled = faults.cut("one-way", [(b, a)])
        stalled.__enter__()
        with faults.cut("halves", both_ways([a], rest)), faults.reset_links(rest[0]):
            for _ in range(2):
                world.tasks.spawn(submit(sim, at=a))
                await asyncio.sleep(0.03)
            replied_index = replica_on(b).last_index
            world.network.block(a.name, b.name)
            await world.until(lambda: leader(sim) in rest, "a new leader")
            await asyncio.sleep(1)  # The two calls give up, and so are not sent again.
        await asyncio.sleep(0.5)
        with faults.transfer(PARTITION, a):
            await world.until(lambda: replica_on(a).is_leader, "A to win", poll_s=0.00001)
        with faults.cut("one-way", [*product([a], rest[1:])]):
            assert replica_on(a).commit_index < replica_on(a).last_index <= replied_index
            await asyncio.sleep(0.9)
            stalled.__exit__(None, None, None)
            await asyncio.sleep(0.1)
    world.network.unblock(a.name, b.name)


async def old_copy_meets_the_replica_that_missed_a_task(sim):
    world, faults = sim.world, sim.faults
    old, holder, ignorant = world.machines
    snapshot = Snapshot(old)
    await submit(sim, due_in_s=9)
    await world.until(
        lambda: snapshot.is_known_as_old_to(ignorant), "a peer that has seen it further along"
    )
    with ExitStack() as holder_down:
        with faults.kill([ignorant]):
            await asyncio.sleep(1)
            await submit(sim, due_in_s=9, at=holder)
            holder_down.enter_context(faults.kill([holder]))
            with faults.restore(snapshot):
                pass
        await asyncio.sleep(4)


async def leaders_fsync_fails(sim):
    with sim.faults.fail_sync(leader(sim), LOG):
        await submit(sim)


async def leader_loses_its_state(sim):
    await submit(sim, due_in_s=1)
    with sim.faults.lose_store(leader(sim), PARTITION):
        await submit(sim)


async def each_node_is_wiped_in_turn(sim):
    for machine in sim.world.machines:
        await submit(sim, due_in_s=1)
        with sim.faults.wipe(machine):
            await asyncio.sleep(0.2)
        await sim.world.until(sim.world.is_whole, "the new node to be a voter")
