"""Chooses faults at random, and lets them overlap as far as the promises allow."""

import asyncio
from collections.abc import Callable
from itertools import product

from jepsen.simulator.faults import Faults, Lasting, both_ways
from jepsen.simulator.snapshots import Snapshot
from jepsen.simulator.worker_pool import WorkerPool
from jepsen.simulator.workers import StreamWorker
from jepsen.simulator.world import World
from raftsched.limits import DAY_US, MILLISECOND_US
from raftsched.storage.memory import LOG
from raftsched.testing.virtual_cluster import Machine

SMALLEST_STEP_US = 50 * MILLISECOND_US
LARGEST_STEP_US = 30 * DAY_US
MAX_FAULTS_AT_ONCE = 3
SLOW_S = 4.5  # How long a slowdown lasts. A node takes a few seconds to find that it is slow.

# Picks a fault, or returns None if that kind cannot be made now.
Choice = Callable[[], Lasting | None]


class Nemesis:
    def __init__(self, world: World, faults: Faults, pool: WorkerPool) -> None:
        self._world = world
        self._faults = faults
        self._pool = pool
        self._random = random = world.random
        self.lasting: list[asyncio.Task[None]] = []
        # Only this minority ever gets wrong clocks, since a wrong reading outlasts the fault.
        self._bad_clocks = random.sample(world.machines, world.shape.fewest_replicas // 2)
        weights: dict[Choice, float] = {self._crash: 4, self._pause: 2, self._disrupt_worker: 3}
        if world.shape.nodes > 1 or world.shape.elastic_down_to:
            weights |= {self._partition: 5, self._reset: 1.5, self._transfer: 1.5}
        if world.shape.fewest_replicas > 1:
            weights |= {self._step_clock: 2.5, self._damage: 2.5, self._slow_down: 0.4}
        self._snapshots: list[Snapshot] = []
        if world.shape.fewest_replicas > 1 and not world.shape.elastic_down_to:
            self._snapshots = [Snapshot(machine) for machine in world.machines]
        # Each run skews the weights: one that nearly leaves out some kinds goes deeper into the
        # others.
        self._weights = {kind: w * random.choice([0.1, 1, 1, 3]) for kind, w in weights.items()}

    def strike(self) -> None:
        self.lasting = [task for task in self.lasting if not task.done()]
        if len(self.lasting) < MAX_FAULTS_AT_ONCE:
            [choice] = self._random.choices([*self._weights], [*self._weights.values()])
            self.lasting.append(self._world.tasks.spawn(self._inflict(choice)))

    async def _inflict(self, choice: Choice) -> None:
        duration_s = self._random.choices([0.1, 1, 2.2, 4.5], [3, 5, 4, 0.5])[0]
        # Mostly strike during a sync, since an idle cluster has little to lose.
        if self._world.chance(0.7):
            await self._world.syncing.wait(0.3)
            await self._world.idle(0, self._world.shape.network_delay_s * 2)
        if (fault := choice()) is not None:
            with fault:
                if choice == self._slow_down:
                    await asyncio.sleep(SLOW_S)
                else:
                    await self._world.idle(duration_s / 3, duration_s)

    def _victim(self) -> Machine:
        """Pick a machine, more often than not a partition's leader."""
        world = self._world
        leader = world.cluster.leader_of(self._random.choice(world.map.partitions))
        return leader if leader and world.chance(0.6) else world.any_machine()

    def _with_victim(self, count: int) -> list[Machine]:
        victim = self._victim()
        return [victim, *self._random.sample(self._faults.others([victim]), count - 1)]

    def _crash(self) -> Lasting:
        nodes = len(self._world.machines)
        machines = self._with_victim(self._random.choices([1, nodes // 2 + 1, nodes], [4, 1, 1])[0])
        return (self._faults.kill if self._world.chance(0.4) else self._faults.lose_power)(machines)

    def _pause(self) -> Lasting:
        return self._faults.pause(self._victim())

    def _slow_down(self) -> Lasting:
        faults = self._faults
        slow = self._random.choice([faults.slow_disk, faults.slow_links, faults.slow_loop])
        return slow(self._victim(), self._random.choice([0.3, 1]))

    def _partition(self) -> Lasting:
        faults, machines = self._faults, self._with_victim(len(self._world.machines))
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

    def _reset(self) -> Lasting:
        return self._faults.reset_links(self._victim())

    def _transfer(self) -> Lasting:
        partition = self._random.choice(self._world.map.partitions)
        return self._faults.transfer(partition, self._random.choice(self._world.holders(partition)))

    def _step_clock(self) -> Lasting:
        random = self._random
        # The square favours the small steps, which are the hard ones to notice.
        size_us = SMALLEST_STEP_US * (LARGEST_STEP_US / SMALLEST_STEP_US) ** random.random() ** 2
        # Most steps go forward, since only a clock that is ahead can start a task early.
        step_us = random.choice([-1, 1, 1, 1]) * int(
            LARGEST_STEP_US if random.random() < 0.1 else size_us
        )
        return self._faults.step_clock(random.choice(self._bad_clocks), step_us)

    def _damage(self) -> Lasting | None:
        """Damage a disk, but only if the cluster has fully recovered from the last damage."""
        machine, world = self._victim(), self._world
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

    def _disrupt_worker(self) -> Lasting | None:
        workers = self._pool.workers
        if not workers:
            return None
        worker = self._random.choice([each for each in workers if each.held] or workers)
        if isinstance(worker, StreamWorker) and self._world.chance(0.35):
            return self._faults.reset_stream(worker)
        return (self._faults.freeze if self._world.chance(0.65) else self._pool.kill)(worker)
