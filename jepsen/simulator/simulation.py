"""One simulated run: form a cluster, break it under load, heal it, let it converge, and judge."""

import asyncio
import hashlib
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from random import Random
from typing import Any
from unittest.mock import patch

from jepsen.history import Digests, Event, Final, line_of
from jepsen.simulator.audit import audit
from jepsen.simulator.clients import PLAIN, SHORT_LIVED, Clients
from jepsen.simulator.faults import Faults
from jepsen.simulator.functions import Functions
from jepsen.simulator.graphs import Graphs
from jepsen.simulator.invariants import Invariants
from jepsen.simulator.judging import RECOVERY_US, judge
from jepsen.simulator.limited import Limited
from jepsen.simulator.mix import Mix
from jepsen.simulator.nemesis import Nemesis
from jepsen.simulator.operator import Operator
from jepsen.simulator.ordered import OrderedKeys
from jepsen.simulator.recurring import Recurring
from jepsen.simulator.restores import Restores
from jepsen.simulator.shape import Shape
from jepsen.simulator.splits import keep_splitting
from jepsen.simulator.worker_pool import WorkerPool
from jepsen.simulator.workers import UnaryWorker
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.client.tasks.records import StoredTask
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.splits import division
from raftsched.core.tasks.records import FINISHED
from raftsched.errors import Unavailable
from raftsched.limits import SECOND_US, SNAPSHOT_IDLE_US
from raftsched.node.replication.old_copy_check import SERIAL_LEAP
from raftsched.testing.virtual_cluster import Machine
from raftsched.testing.virtual_loop import VirtualLoop
from raftsched.v1.cluster_service_pb2 import VerifyClusterRequest
from raftsched.v1.task_service_pb2 import GetTasksRequest

FAULTS_S = 3
LONG_FAULTS_S = 12
SPLITTING_FAULTS_S = 7
LONG_SHARE = 0.04
FAULT_GAP_S = 0.4
ELASTIC_FAULT_GAP_S = 1.2  # A move needs a few seconds of quorum.
SCENARIO_GAPS_S = 0.25, 0.45, 0.9
CALM_SHARE = 0.15  # The share of runs that go on until lateness can be judged.
BACKLOG_SLOTS = 50
LONGEST_RUN_S = 300
MAX_TURNS_AT_ONCE = 20_000
NO_MIX = Mix((), ())


@dataclass(frozen=True)
class Result:
    seed: int
    shape: Shape
    mix: Mix
    problems: list[str]
    totals: Counter[str]
    events: list[Event]
    # A hash of the history and of the random state, to check that a seed replays exactly.
    fingerprint: str


class Simulation:
    """The cluster, clients, workers and faults of one run, for a `Schedule` to drive."""

    def __init__(self, shape: Shape, random: Random, mix: Mix = NO_MIX) -> None:
        self.world = world = World(shape, random, mix)
        self.invariants = Invariants(world)
        self.clients = Clients(world, self.invariants)
        self.recurring = Recurring(world, self.clients)
        self.limited = Limited(world, self.clients)
        self.ordered = OrderedKeys(world, self.clients)
        self.functions = Functions(world, self.clients)
        self.restores = Restores(world, self.clients, self.functions)
        self.graphs = Graphs(world, self.clients)
        self.faults = Faults(world)
        self.pool = WorkerPool(world, self.faults)

    async def run(self, schedule: "Schedule") -> None:
        world = self.world
        try:
            async with asyncio.timeout(LONGEST_RUN_S):
                await world.form()
                world.on_sync, world.on_frame = self.invariants.check, self.invariants.check_leaders
                self.invariants.check()  # A fault may stop a replica before its next sync.
                await schedule(self)
                await self._converge()
        except Exception as error:
            world.crashed(error)
        self.invariants.check()
        for crash in world.cluster.crashes:
            world.incident("".join(traceback.format_exception(crash)))
        self._add_totals()
        self.pool.stop()
        world.tasks.cancel()
        world.cluster.stop()

    def audit(self, machine: Machine) -> None:
        for group, store in machine.disk.stores.items():
            if group > CATALOG:
                self.world.totals["states audited"] += 1
                where = f"partition {group} on {machine.name}"
                for problem in audit(store.items):
                    self.world.incident(f"{where}: {problem}")
                self.invariants.ownership.check_rows(group, store, where)

    async def _converge(self) -> None:
        world, clients = self.world, self.clients
        if not self.pool.workers:
            self.pool.add_worker()
        await asyncio.sleep(0)  # Let workers that were just added open their streams.
        # Tasks are on time only where a slot is free, and the faults have left a backlog.
        for worker in self.pool.workers:
            worker.add_slots(BACKLOG_SLOTS)
        calm_in_s = RECOVERY_US / SECOND_US if world.chance(CALM_SHARE) else 0
        await clients.submit([clients.new_task(calm_in_s + n / 10) for n in range(2)], tries=20)
        await asyncio.sleep(calm_in_s + 0.2)
        # A flipped bit is found only when its replica's turn for a check comes.
        extra_s = world.shape.tuning.scrub_rest_s * len(world.map.placements)
        if any(map(_is_being_backed_up, world.machines)):
            # A split waits for a backup, even one that a fault has cut off, until that expires.
            extra_s += SNAPSHOT_IDLE_US / SECOND_US
        await world.until(
            lambda: not world.keeps_old_copy(), "every old copy to be replaced", extra_s=extra_s
        )
        await world.until(
            lambda: world.is_whole() and not world.map.planned_splits,
            "every split to finish, and every replica to be a voter and undamaged",
            extra_s=extra_s,
        )
        await world.until(lambda: all(s.done() for s in clients.scenarios), "clients")
        await self.recurring.read_back()
        await self.limited.read_back()
        await self.ordered.read_back()
        await self.graphs.read_back()
        await self.functions.read_back()
        await self._read_finished_tasks()
        await world.until(world.is_at_rest, "every link and replica to catch up")
        await self._verify()
        world.events += [*self.pool.ledger.rows.values(), self.pool.ledger.balance(PLAIN)]
        world.events.append(self.invariants.ownership.at_rest())
        for machine in dict.fromkeys(world.holders(each)[0] for each in world.map.partitions):
            self.audit(machine)
        await self.restores.restore()

    async def _read_finished_tasks(self) -> None:
        world, request = self.world, GetTasksRequest(ids=self.clients.task_ids, state_only=True)
        deadline_us = world.now_us() + PATIENCE_S * SECOND_US
        while world.now_us() < deadline_us:
            found = await self.clients.call_until_answered("GetTasks", request)
            if all(task.state in FINISHED for task in found.tasks):
                break
            await asyncio.sleep(0.3)
        request.state_only = False
        found = await self.clients.call_until_answered("GetTasks", request)
        world.events += [Final.of(StoredTask(task), world.now_us()) for task in found.tasks]
        world.events += [Final(task_id, world.now_us(), None) for task_id in found.missing_ids]
        for task in found.tasks:
            world.totals[f"tasks: {StoredTask(task).state.lower()}"] += 1
            if task.id.startswith(SHORT_LIVED) and task.state not in FINISHED:
                world.incident(f"{task.id} neither ran nor expired")

    async def _verify(self) -> None:
        world, method = self.world, "ClusterService/VerifyCluster"
        while True:
            try:
                verified = await world.call(world.any_machine(), method, VerifyClusterRequest(), 10)
                break
            except Unavailable:
                await asyncio.sleep(0.5)
        for group in verified.groups:
            world.events.append(Digests(group.id, group.index, dict(sorted(group.digests.items()))))
            if not group.consistent:
                world.incident(f"VerifyCluster finds group {group.id} inconsistent")

    def _add_totals(self) -> None:
        world, totals = self.world, self.world.totals
        totals[f"clusters: {world.shape.nodes} nodes, {world.shape.replicas} replicas"] += 1
        totals["virtual seconds"] += round(world.cluster.loop.time())
        totals["splits"] += self.invariants.ownership.partitions_added
        for machine in world.machines:
            totals["checkpoints installed"] += machine.disk.checkpoints_installed
            if machine.node is not None:
                totals["replicas rebuilt"] += machine.node.identity.last_serial % SERIAL_LEAP


# Drives a simulation's load and faults. It must heal all of its faults before it returns.
Schedule = Callable[[Simulation], Awaitable[None]]


async def random_faults(simulation: Simulation) -> None:
    """The schedule of a random seed: the load and the faults that its mix names."""
    world, faults = simulation.world, simulation.faults
    await _begin_features(simulation)
    load = world.tasks.spawn(simulation.clients.keep_busy(world.random.choice(SCENARIO_GAPS_S)))
    faults_s, fault_gap_s = LONG_FAULTS_S if world.chance(LONG_SHARE) else FAULTS_S, FAULT_GAP_S
    if world.shape.elastic_down_to:
        faults_s, fault_gap_s = LONG_FAULTS_S, ELASTIC_FAULT_GAP_S
    if world.shape.splits_up_to:
        faults_s = max(faults_s, SPLITTING_FAULTS_S)
        # A split needs a moment of quorum, and should not have to wait for the healing.
        fault_gap_s = max(fault_gap_s, world.random.choice([FAULT_GAP_S, ELASTIC_FAULT_GAP_S]))
    until_us = world.now_us() + faults_s * SECOND_US
    nemesis = Nemesis(world, faults, simulation.pool)
    actors = [nemesis.aim_at(moment, until_us) for moment in world.mix.aims]
    if world.shape.elastic_down_to:
        actors.append(Operator(world, faults).work_until(until_us))
    if world.shape.splits_up_to:
        actors.append(keep_splitting(world, faults, until_us))
    if "readers" in world.mix:
        actors.append(simulation.clients.read_after_elections(until_us))
    acting = [world.tasks.spawn(actor) for actor in actors]
    world.moments.are_counted = True
    while world.now_us() < until_us:
        nemesis.strike()
        await asyncio.sleep(world.delay_s(fault_gap_s))
        if world.chance(0.25):
            simulation.audit(world.any_machine())
    world.moments.are_counted = False
    load.cancel()
    await asyncio.wait([*nemesis.lasting, *acting])


async def _begin_features(simulation: Simulation) -> None:
    world, pool, mix = simulation.world, simulation.pool, simulation.world.mix
    if "limits" in mix:
        await simulation.limited.begin()
    if "order" in mix:
        await simulation.ordered.begin()
    pool.add_worker()
    if world.chance(0.5):
        pool.add_worker()
    if world.chance(0.3):
        pool.add_worker(UnaryWorker)
    if "schedules" in mix:
        simulation.recurring.begin()
    if "restore" in mix:
        simulation.restores.begin()
    if "graphs" in mix:
        simulation.graphs.begin()
    if "functions" in mix:
        simulation.functions.begin()


def _is_being_backed_up(machine: Machine) -> bool:
    if machine.node is None:
        return False
    replicas = machine.node.replicas
    groups = replicas.groups.values()
    return any(is_reading(group) for is_reading in replicas.splitter.readers for group in groups)


def simulate(
    seed: int,
    schedule: Schedule = random_faults,
    shape: Shape | None = None,
    always: Collection[str] = (),
) -> Result:
    """Run a seed. `always` names features and faults to have, whatever the seed would choose."""
    mix = Mix.of(seed, always)
    random, loop = Random(seed), VirtualLoop(MAX_TURNS_AT_ONCE)
    shape = shape or Shape.draw(random, mix)

    async def prepare() -> Simulation:
        return Simulation(shape, random, mix)

    def note_unhandled(_: object, context: dict[str, Any]) -> None:
        world.crashed(context.get("exception") or RuntimeError(context["message"]))

    simulation = loop.run_until_complete(prepare())
    world = simulation.world
    loop.set_exception_handler(note_unhandled)
    try:
        with patch.object(division, "STEP_ROWS", shape.split_step_rows), world.moments.watching():
            loop.run_until_complete(simulation.run(schedule))
    except RuntimeError as error:
        world.incident(str(error))
    finally:
        loop.dispose()
    digest = hashlib.blake2b(b"".join(map(line_of, world.events)), digest_size=8)
    digest.update(random.randbytes(8))
    problems = judge(world.events, world.totals)
    return Result(seed, shape, mix, problems, +world.totals, world.events, digest.hexdigest())
