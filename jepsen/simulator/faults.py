"""The simulator's faults. Each lasts as long as its `with` block, and is put in the history."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import product

from jepsen.history import Fault
from jepsen.simulator.snapshots import Snapshot
from jepsen.simulator.workers import StreamWorker, Worker
from jepsen.simulator.world import World
from raftsched.errors import FailedPrecondition, NotFound, Unavailable
from raftsched.node.identity import node_name
from raftsched.storage.memory import LOG
from raftsched.testing.virtual_cluster import Machine
from raftsched.v1.cluster_service_pb2 import TransferLeadershipRequest

Machines = Sequence[Machine]
Route = tuple[Machine, Machine]
Lasting = AbstractContextManager[object]


def both_ways(one_side: Machines, other_side: Machines) -> list[Route]:
    return [*product(one_side, other_side), *product(other_side, one_side)]


class Faults:
    def __init__(self, world: World) -> None:
        self._world = world
        self._network = world.network

    def others(self, machines: Machines) -> list[Machine]:
        return [machine for machine in self._world.machines if machine not in machines]

    @contextmanager
    def noted(self, kind: str, whom: Iterable[Machine | Worker]) -> Iterator[list[str]]:
        """Record a fault. The caller adds evidence that it took effect to the yielded list."""
        world, began_us, evidence = self._world, self._world.now_us(), list[str]()
        yield evidence
        names = " ".join(each.name for each in whom)
        world.events.append(Fault(kind, began_us, world.now_us(), names, ", ".join(evidence)))
        world.totals[f"faults: {kind}"] += bool(evidence)

    @contextmanager
    def cut(self, kind: str, routes: Sequence[Route]) -> Iterator[None]:
        held_before = self._network.frames_held_back
        with self.noted(kind, dict.fromkeys(source for source, _ in routes)) as evidence:
            with self._blocked(routes):
                yield
            if held := self._network.frames_held_back - held_before:
                evidence.append(f"{held} frames held back")

    def isolate(self, machines: Machines, kind: str = "isolate") -> Lasting:
        return self.cut(kind, both_ways(machines, self.others(machines)))

    @contextmanager
    def unplug(self, machine: Machine) -> Iterator[None]:
        """Isolate a machine and break its links, so that the others elect a leader at once."""
        with self.isolate([machine], "unplugged"), self.reset_links(machine):
            yield

    @contextmanager
    def reset_links(self, machine: Machine) -> Iterator[None]:
        with self.noted("link reset", [machine]) as evidence:
            evidence += [
                str(link.route) for link in self._network.links if machine.name in link.route
            ]
            self._network.reset(machine.name)
            yield

    @contextmanager
    def kill(self, machines: Machines) -> Iterator[None]:
        with self.noted("kill", machines) as evidence, self._down(machines, evidence):
            yield

    @contextmanager
    def lose_power(self, machines: Machines) -> Iterator[None]:
        """Unlike a killed process, a dead machine does not close its connections."""
        world, silence = self._world, both_ways(machines, self._world.machines)
        noted = self.noted("power loss", machines)
        with noted as evidence, self._blocked(silence), self._down(machines, evidence):
            for machine in machines:
                lost = machine.disk.lose_power(lambda: world.random.choice([0, 0, 0.5]))
                world.totals["unsynced log writes lost"] += lost
            yield

    @contextmanager
    def pause(self, machine: Machine) -> Iterator[None]:
        with self.noted("pause", [machine]) as evidence:
            if machine.node:
                machine.freeze()
                evidence.append(f"{machine.name} was up")
            yield
            machine.thaw()

    @contextmanager
    def slow_disk(self, machine: Machine, delay_s: float) -> Iterator[None]:
        disk = machine.disk
        with self._slowed("slow disk", machine):
            disk.extra_sync_s = delay_s
            yield
            disk.extra_sync_s = 0

    @contextmanager
    def slow_links(self, machine: Machine, delay_s: float) -> Iterator[None]:
        address = machine.name  # Keep the address, since a restart may change it.
        with self._slowed("slow links", machine):
            self._network.extra_delay_s[address] = delay_s
            yield
            self._network.extra_delay_s.pop(address, None)

    @contextmanager
    def slow_loop(self, machine: Machine, stall_s: float) -> Iterator[None]:
        with self._slowed("slow event loop", machine):
            stuttering = self._world.tasks.spawn(machine.stutter(stall_s))
            yield
            stuttering.cancel()

    @contextmanager
    def step_clock(self, machine: Machine, step_us: int) -> Iterator[None]:
        with self.noted("clock ahead" if step_us > 0 else "clock behind", [machine]) as evidence:
            machine.clock_offset_us += step_us
            evidence += [f"{step_us} us"] if machine.node else []
            yield
            machine.clock_offset_us -= step_us

    @contextmanager
    def transfer(self, partition: int, machine: Machine) -> Iterator[None]:
        async def ask(node_id: str) -> None:
            request = TransferLeadershipRequest(partition=partition, node_id=node_id)
            with suppress(Unavailable, FailedPrecondition, NotFound):
                await self._world.call(machine, "ClusterService/TransferLeadership", request, 2)
                evidence.append("it took over")

        with self.noted("leadership transfer", [machine]) as evidence:
            # A node that has not heard of a split would rightly refuse its new partition's number.
            node, leader = machine.node, self._world.cluster.leader_of(partition)
            its_map = node.identity.cluster_map if node else None
            if node and its_map and partition in its_map.partitions and machine is not leader:
                self._world.tasks.spawn(ask(node_name(node.identity.node)))
            yield

    @contextmanager
    def fail_sync(self, machine: Machine, store_key: int) -> Iterator[None]:
        """Fails the next fsync of the Raft log or of a state, if one comes within the block."""
        world, store, node = self._world, machine.disk.stores[store_key], machine.node
        world.damaged = machine
        with self.noted("failed fsync", [machine]) as evidence:
            store.fails_next_sync = True
            yield
            if not store.fails_next_sync:
                evidence.append(f"of store {store_key}")
            store.fails_next_sync = False
            is_kept = store.has_failed and machine.disk.stores.get(store_key) is store
            if is_kept and node is not None and node is machine.node:
                running = node.replicas.groups
                if store_key in running or (store_key == LOG and running):
                    world.incident(f"{machine.name} carried on after a failed fsync")

    @contextmanager
    def lose_store(self, machine: Machine, store_key: int) -> Iterator[None]:
        self._world.damaged = machine
        with self.noted("lost store", [machine]) as evidence, self._down([machine], evidence):
            del machine.disk.stores[store_key]
            yield

    @contextmanager
    def flip_bit(self, machine: Machine, group: int) -> Iterator[None]:
        """Damage a block of stored state that no call reads, so only a file check can find it."""
        self._world.damaged = machine
        with self.noted("flipped bit", [machine]) as evidence:
            machine.disk.stores[group].damage = "a bit is flipped"
            evidence.append(f"in store {group}")
            yield

    @contextmanager
    def restore(self, snapshot: Snapshot) -> Iterator[None]:
        machine = self._world.damaged = snapshot.machine
        self._world.outdated_replicas.update(replica for replica, _ in snapshot.held.values())
        with self.noted("old copy", [machine]) as evidence, self._down([machine], evidence):
            machine.disk = snapshot.disk.copy()
            yield

    @contextmanager
    def wipe(self, machine: Machine) -> Iterator[None]:
        self._world.damaged = machine
        with self.noted("wiped node", [machine]) as evidence, self._down([machine], evidence):
            machine.disk.wipe()
            yield

    @contextmanager
    def freeze(self, worker: Worker) -> Iterator[None]:
        with self.noted("worker frozen", [worker]) as evidence:
            worker.freeze()
            evidence += [f"holding {task_id}" for task_id, _ in worker.held]
            yield
            worker.thaw()

    @contextmanager
    def reset_stream(self, worker: StreamWorker) -> Iterator[None]:
        with self.noted("worker stream reset", [worker]) as evidence:
            worker.reset_stream()
            evidence += [f"holding {task_id}" for task_id, _ in worker.held]
            yield

    @contextmanager
    def _slowed(self, kind: str, machine: Machine) -> Iterator[None]:
        with self.noted(kind, [machine]) as evidence:
            yield
            if (node := machine.node) is not None:
                evidence += filter(None, [node.topology.statuses[node.identity.node].slowness])

    @contextmanager
    def _blocked(self, routes: Sequence[Route]) -> Iterator[None]:
        # Keep the addresses, since a restart may change them.
        addresses = [(source.name, target.name) for source, target in routes]
        for route in addresses:
            self._network.block(*route)
        yield
        for route in addresses:
            self._network.unblock(*route)

    @contextmanager
    def _down(self, machines: Machines, evidence: list[str]) -> Iterator[None]:
        self._world.on_sync()  # Check the invariants once more, before the nodes' memory is gone.
        victims = [machine for machine in machines if machine.node]
        for machine in victims:
            machine.kill()
            evidence.append(f"{machine.name} was up")
        yield
        for machine in victims:
            machine.start()
