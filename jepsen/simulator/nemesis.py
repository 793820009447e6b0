"""Chooses faults at random, and aims some at rare moments. They overlap as the promises allow."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, suppress
from itertools import product
from typing import Any

from jepsen.simulator.faults import Faults, Lasting, both_ways
from jepsen.simulator.moments import Moment
from jepsen.simulator.snapshots import Snapshot
from jepsen.simulator.worker_pool import WorkerPool
from jepsen.simulator.workers import StreamWorker, Worker
from jepsen.simulator.world import World
from raftsched.limits import DAY_US, MILLISECOND_US
from raftsched.storage.memory import LOG
from raftsched.testing.virtual_cluster import Machine

SMALLEST_STEP_US = 50 * MILLISECOND_US
LARGEST_STEP_US = 30 * DAY_US
MAX_FAULTS_AT_ONCE = 3
SLOW_S = 4.5  # How long a slowdown lasts. A node takes a few seconds to find that it is slow.

# Makes a fault at a machine and heals it, or does nothing if that kind cannot be made now.
Inflict = Callable[[Machine], Coroutine[Any, Any, None]]


class Nemesis:
    def __init__(self, world: World, faults: Faults, pool: WorkerPool) -> None:
        self._world = world
        self._faults = faults
        self._pool = pool
        self._random = random = world.random
        self.lasting: list[asyncio.Task[None]] = []
        # Only this minority ever gets wrong clocks, since a wrong reading outlasts the fault.
        self._bad_clocks = self._with(self._victim(), world.shape.fewest_replicas // 2)
        self._snapshots: list[Snapshot] = []
        if world.shape.fewest_replicas > 1 and not world.shape.elastic_down_to:
            self._snapshots = [Snapshot(machine) for machine in world.machines]
        # Each run skews the weights too, so that it goes deeper into some of its kinds.
        self._weights = {
            inflict: weight * random.choice([0.3, 1, 3])
            for name, inflict, weight in self._possible_kinds()
            if name in world.mix
        } or {self._held(self._crash): 1}

    def strike(self) -> None:
        self.lasting = [task for task in self.lasting if not task.done()]
        if len(self.lasting) < MAX_FAULTS_AT_ONCE:
            self.lasting.append(self._world.tasks.spawn(self._strike_soon()))

    async def aim_at(self, moment: Moment, until_us: int) -> None:
        """Strike the machines that reach this moment, at once or within the commit that follows."""
        world, shape = self._world, self._world.shape
        while machine := await world.machine_at(moment, until_us):
            if world.chance(0.6):
                world.totals[f"struck: {moment}"] += 1
                if world.chance(0.5):
                    await world.idle(0, 2 * (shape.network_delay_s + shape.sync_delay_s))
                await self._any_kind()(machine)

    def _possible_kinds(self) -> Iterator[tuple[str, Inflict, float]]:
        """Each kind of fault that this cluster allows, with its name in a mix and its weight."""
        shape, held = self._world.shape, self._held
        yield "crashes", held(self._crash), 4
        yield "pauses", held(self._faults.pause), 2
        yield "workers", held(self._disrupt_worker), 2
        yield "workers", self._freeze_past_a_lease, 1.5
        if shape.nodes > 1 or shape.elastic_down_to:
            yield "partitions", held(self._partition), 4
            yield "partitions", held(self._faults.unplug), 3
            yield "resets", held(self._faults.reset_links), 2
            yield "transfers", held(self._transfer), 1.5
            yield "transfers", self._bounce_leadership, 1.5
        if shape.fewest_replicas > 1:
            yield "clocks", held(self._step_clock), 4
            yield "damage", held(self._damage), 4
            yield "slowness", self._slow_down, 1

    def _any_kind(self) -> Inflict:
        return self._random.choices([*self._weights], [*self._weights.values()])[0]

    async def _strike_soon(self) -> None:
        # Mostly strike during a sync, since an idle cluster has little to lose.
        if self._world.chance(0.7):
            await self._world.syncing.wait(0.3)
            await self._world.idle(0, self._world.shape.network_delay_s * 2)
        await self._any_kind()(self._victim())

    def _held(self, choose: Callable[[Machine], Lasting | None]) -> Inflict:
        """Have the fault that a function picks last for a random time."""

        async def inflict(victim: Machine) -> None:
            duration_s = self._random.choices([0.1, 1, 2.2, 4.5], [3, 5, 4, 0.5])[0]
            if (fault := choose(victim)) is not None:
                with fault:
                    await self._world.idle(duration_s / 3, duration_s)

        return inflict

    async def _wait_briefly(self, condition: Callable[[], object], most_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(most_s):
                await self._world.until(condition, "a fault's next step", poll_s=0.01)

    def _victim(self) -> Machine:
        """Pick a machine, more often than not a partition's leader."""
        world = self._world
        leader = world.cluster.leader_of(self._random.choice(world.map.partitions))
        return leader if leader and world.chance(0.6) else world.any_machine()

    def _with(self, victim: Machine, count: int) -> list[Machine]:
        others = self._faults.others([victim])
        return [victim, *self._random.sample(others, len(others))][:count]

    def _crash(self, victim: Machine) -> Lasting:
        nodes = len(self._world.machines)
        machines = self._with(
            victim, self._random.choices([1, nodes // 2 + 1, nodes], [4, 1, 1])[0]
        )
        return (self._faults.kill if self._world.chance(0.4) else self._faults.lose_power)(machines)

    async def _slow_down(self, victim: Machine) -> None:
        faults = self._faults
        slow = self._random.choice([faults.slow_disk, faults.slow_links, faults.slow_loop])
        with slow(victim, self._random.choice([0.3, 1])):
            await asyncio.sleep(SLOW_S)

    def _partition(self, victim: Machine) -> Lasting:
        faults, machines = self._faults, self._with(victim, len(self._world.machines))
        half = len(machines) // 2
        match self._random.randrange(5):
            case 0:
                return faults.isolate(machines[:1])
            case 1:
                return faults.isolate(machines[: half + self._random.randrange(2)], "halves")
            case 2:
                return faults.cut("one-way", [*product(machines[:1], machines[1:])])
            case 3:
                return faults.cut("one-way", [*product(machines[half:], machines[:half])])
        return faults.cut("bridge", both_ways(machines[:half], machines[half + 1 :]))

    def _transfer(self, _: Machine) -> Lasting:
        partition = self._random.choice(self._world.map.partitions)
        return self._faults.transfer(partition, self._random.choice(self._world.holders(partition)))

    async def _bounce_leadership(self, _: Machine) -> None:
        """Make a node leader twice, while its links to one follower stall with what they carry."""
        world, faults = self._world, self._faults
        partition = self._random.choice(world.map.partitions)
        if len(holders := world.holders(partition)) < 3:
            return
        twice, between, stalled = self._random.sample(holders, 3)

        async def hand_to(machine: Machine) -> None:
            with faults.transfer(partition, machine):
                await self._wait_briefly(lambda: world.cluster.leader_of(partition) is machine, 0.5)

        with ExitStack() as appends:
            with faults.cut("one-way", [(stalled, twice)]):
                await hand_to(twice)
                appends.enter_context(faults.cut("one-way", [(twice, stalled)]))
                appends.enter_context(faults.cut("one-way", [(between, stalled)]))
                await hand_to(between)
                await hand_to(twice)
                await world.idle(0, 0.5)
            await world.idle(0, 0.5)

    def _step_clock(self, _: Machine) -> Lasting:
        random = self._random
        # The square favours the small steps, which are the hard ones to notice.
        size_us = SMALLEST_STEP_US * (LARGEST_STEP_US / SMALLEST_STEP_US) ** random.random() ** 2
        # Most steps go forward, since only a clock that is ahead can start a task early.
        step_us = random.choice([-1, 1, 1, 1]) * int(
            LARGEST_STEP_US if random.random() < 0.1 else size_us
        )
        return self._faults.step_clock(random.choice(self._bad_clocks), step_us)

    def _damage(self, machine: Machine) -> Lasting | None:
        """Damage a disk, but only if the cluster has fully recovered from the last damage."""
        world = self._world
        if not world.is_undamaged():
            return None
        if (snapshot := self._old_snapshot_of(machine)) and world.chance(0.5):
            return self._faults.restore(snapshot)
        states = [key for key in sorted(machine.disk.stores) if key != LOG]
        if not states or world.chance(0.25):
            return self._faults.wipe(machine)
        if world.chance(0.25):
            return self._faults.flip_bit(machine, self._random.choice(states))
        damage = self._faults.fail_sync if world.chance(0.6) else self._faults.lose_store
        return damage(machine, self._random.choice(sorted(machine.disk.stores)))

    def _old_snapshot_of(self, machine: Machine) -> Snapshot | None:
        """A snapshot of the machine that every node sharing a group with it can tell is old."""
        for snapshot in self._snapshots:
            peers = {each for group in snapshot.held for each in self._world.holders(group)}
            if (
                snapshot.machine is machine
                and machine in peers
                and snapshot.is_of_present_node
                and all(map(snapshot.is_known_as_old_to, peers - {machine}))
            ):
                return snapshot
        return None

    def _disrupt_worker(self, _: Machine) -> Lasting | None:
        workers = self._pool.workers
        if not workers:
            return None
        worker = self._random.choice([each for each in workers if each.held] or workers)
        if isinstance(worker, StreamWorker) and self._world.chance(0.35):
            return self._faults.reset_stream(worker)
        return (self._faults.freeze if self._world.chance(0.65) else self._pool.kill)(worker)

    async def _freeze_past_a_lease(self, _: Machine) -> None:
        """Freeze a worker until another has one of its tasks, so that both report on it."""
        pool, faults = self._pool, self._faults
        await self._wait_briefly(lambda: any(each.held for each in pool.workers), 1)
        if not (busy := [each for each in pool.workers if each.held]):
            return
        frozen = self._random.choice(busy)
        if len(pool.workers) == 1:
            pool.add_worker()

        def successors() -> list[Worker]:
            tasks = {task for task, _ in frozen.held}
            others = (each for each in pool.workers if each is not frozen)
            return [each for each in others if any(task in tasks for task, _ in each.held)]

        with faults.freeze(frozen):
            await self._wait_briefly(successors, 2 * self._world.shape.lease_s)
        for successor in successors()[:1]:
            with faults.freeze(successor):
                await self._world.idle(0, 1)
