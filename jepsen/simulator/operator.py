"""Adds, drains, removes and restarts nodes, and changes the number of replicas, amid the faults."""

import asyncio
from contextlib import suppress

from google.protobuf.message import Message

from jepsen.simulator.faults import Faults
from jepsen.simulator.world import World
from raftsched.errors import FailedPrecondition, NotFound, Unavailable
from raftsched.limits import REPLICA_COUNTS
from raftsched.node.identity import node_name
from raftsched.testing.virtual_cluster import Machine
from raftsched.v1 import membership_service_pb2 as pb

MOST_NODES = 6
GAP_S = 1.2


class Operator:
    """A simulated operator, who asks for the next change without waiting for the last to finish."""

    def __init__(self, world: World, faults: Faults) -> None:
        self._world = world
        self._faults = faults
        world.tasks.spawn(self._clear_away_the_removed())

    async def work_until(self, until_us: int) -> None:
        world = self._world
        acts = {self._add: 3, self._drain: 2, self._remove: 2, self._remove_dead: 3}
        acts |= {self._set_replicas: 3, self._restart_in_turn: 1}
        while world.now_us() < until_us:
            await world.random.choices([*acts], [*acts.values()])[0]()
            await asyncio.sleep(world.delay_s(GAP_S))

    async def _add(self) -> None:
        if len(self._world.machines) < MOST_NODES:
            machine = self._world.cluster.add_machine()
            with self._faults.noted("node added", [machine]) as evidence:
                machine.start()
                evidence.append("it runs")

    async def _drain(self) -> None:
        machine = self._world.any_machine()
        node_id = self._id_of(machine)
        await self._ask(
            "node drained", [machine], "DrainNode", pb.DrainNodeRequest(node_id=node_id)
        )
        if self._world.chance(0.5):
            await self._world.idle(0, 4)
            request = pb.CancelDrainRequest(node_id=node_id)
            await self._ask("drain cancelled", [machine], "CancelDrain", request)

    async def _remove(self) -> None:
        # Removing a node while another's disk is lost would lose two replicas at once.
        if self._world.is_undamaged():
            machine = self._world.any_machine()
            request = pb.RemoveNodeRequest(node_id=self._id_of(machine))
            await self._ask("live node removed", [machine], "RemoveNode", request)

    async def _remove_dead(self) -> None:
        """Kill a node and remove it. It then starts again, and the cluster must refuse it."""
        world = self._world
        if world.shape.fewest_replicas == 1 or not world.is_undamaged():
            return
        machine = world.damaged = world.any_machine()
        request = pb.RemoveNodeRequest(node_id=self._id_of(machine))
        with self._faults.kill([machine]):
            await world.idle(0, 2)
            if await self._ask("dead node removed", [machine], "RemoveNode", request):
                await world.idle(1, 6)

    async def _set_replicas(self) -> None:
        world = self._world
        counts = [count for count in REPLICA_COUNTS if count >= world.shape.fewest_replicas]
        replicas = world.random.choice(
            [each for each in counts if each != world.map.policy.replicas]
        )
        while len(world.machines) < replicas:
            await self._add()
            await world.idle(0.3, 1)
        request = pb.ConfigureClusterRequest(replicas=replicas)
        await self._ask(f"replicas set to {replicas}", [], "ConfigureCluster", request)

    async def _restart_in_turn(self) -> None:
        world = self._world
        with self._faults.noted("rolling restart", list(world.machines)) as evidence:
            for machine in list(world.machines):
                if (node := machine.node) is None:
                    continue
                await machine.hand_over()
                if machine.node is node:  # Otherwise another fault has stopped it.
                    # Change its address only if no disk is damaged. If it were wiped before the map
                    # had its new address, no node would recognise it.
                    may_move = world.is_undamaged() and world.chance(0.5)
                    with self._faults.kill([machine]):
                        machine.name += "'" * may_move
                        await world.idle(0.05, 0.3)
                    evidence.append(f"{machine.name} handed over")
                    await world.idle(0.2, 1)

    async def _ask(self, kind: str, whom: list[Machine], method: str, request: Message) -> bool:
        world = self._world
        world.changes_asked += 1
        with self._faults.noted(kind, whom) as evidence, suppress(FailedPrecondition, NotFound):
            for _ in range(3):
                with suppress(Unavailable):
                    await world.call(world.any_machine(), f"MembershipService/{method}", request, 1)
                    evidence.append("it was accepted")
                    break
        world.changes_asked -= 1
        return bool(evidence)

    async def _clear_away_the_removed(self) -> None:
        world = self._world
        while True:
            await asyncio.sleep(0.1)
            for machine in list(world.machines):
                if machine.node and machine.node.identity.is_removed:
                    machine.kill()
                    world.machines.remove(machine)
                    world.totals["nodes told of their removal"] += 1

    def _id_of(self, machine: Machine) -> str:
        known = [node for node, its in self._world.machine_of.items() if its is machine]
        return node_name(known[-1]) if known else ""
