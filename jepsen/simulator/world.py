"""`World` holds what all parts of a simulation share: the cluster, randomness and the history."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Event, Incident
from jepsen.simulator.mix import Mix
from jepsen.simulator.moments import Moment, Moments
from jepsen.simulator.shape import Shape
from raftsched.concurrency import Tasks, Wakeup
from raftsched.consensus import Membership, ReplicaId
from raftsched.core.catalog.cluster_map import ClusterMap, MemberState, NodeId, grown_to
from raftsched.limits import SECOND_US
from raftsched.node.cluster.map_changes import replan
from raftsched.node.replication.group import Group
from raftsched.testing.virtual_cluster import Machine, VirtualCluster
from raftsched.testing.virtual_network import VirtualNetwork

PATIENCE_S = 30
_LONGEST_DELAY_MEANS = 4


class World:
    def __init__(self, shape: Shape, random: Random, mix: Mix) -> None:
        self.shape = shape
        self.mix = mix
        self.random = random
        self.events: list[Event] = []
        self.totals: Counter[str] = Counter()
        self.moments = Moments(self.totals)
        self.tasks = Tasks(self.crashed)
        # The last machine whose disk was made to lose data that it had synced.
        self.damaged: Machine | None = None
        # Replicas that were restored from an old copy, which the cluster must replace.
        self.outdated_replicas: set[ReplicaId] = set()
        self.changes_asked = 0  # Membership changes that have not been answered yet.
        self.machine_of: dict[NodeId, Machine] = {}  # Includes nodes that no longer exist.
        self.map: ClusterMap  # The newest map that any node has had.
        self.founding_map: ClusterMap
        # Hooks for checking invariants. A sync follows every election or trim, and a frame every
        # commit.
        self.on_sync: Callable[[], None] = lambda: None
        self.on_frame: Callable[[], None] = lambda: None
        self.syncing = Wakeup()
        self.network = VirtualNetwork(self._frame_delay_s)
        self.cluster = VirtualCluster(
            shape.nodes,
            seed=random.getrandbits(64),
            tuning=shape.tuning,
            network=self.network,
            sync_delay_s=self._sync_delay_s,
        )
        self.machines = self.cluster.machines
        self.now_us = self.cluster.now_us

    async def form(self) -> None:
        await self.cluster.start(self.shape.partitions, self.shape.replicas)
        node = self.machines[0].node
        assert node is not None
        self.map = self.founding_map = node.topology.map
        self.refresh_map()

    def refresh_map(self) -> None:
        for machine in self.machines:
            if machine.node is not None:
                identity = machine.node.identity
                self.machine_of[identity.node] = machine
                if (theirs := identity.cluster_map) and theirs is not self.map:
                    # A map grows by a split without a new version.
                    newest = theirs if theirs.version > self.map.version else self.map
                    partitions = max(len(theirs.partitions), len(self.map.partitions))
                    self.map = grown_to(newest, partitions) if newest.splits else newest

    def holders(self, group: int) -> list[Machine]:
        self.refresh_map()
        return [self.machine_of[node] for node in self.map.placements[group].nodes]

    def groups(self) -> Iterator[tuple[Machine, Group]]:
        """Every replica that runs."""
        for machine in self.machines:
            if machine.node is not None:
                for group in machine.node.replicas.groups.values():
                    yield machine, group

    def is_whole(self) -> bool:
        """Whether every group's replicas run where the map wants them, and are its only members."""
        self.refresh_map()
        cluster_map, nodes = self.map, [machine.node for machine in self.machines]
        if not all(node and node.identity.cluster_map == cluster_map for node in nodes):
            return False
        staying = (
            each for each in cluster_map.members if each.standing is not MemberState.REMOVING
        )
        if {(each.node, each.peer_address) for each in staying} != {
            (node.identity.node, node.env.peer_address) for node in nodes if node
        }:
            return False
        for placement in cluster_map.placements:
            groups = [group for _, group in self.groups() if group.id == placement.group]
            voters = tuple(sorted(group.replica.me for group in groups))
            wanted = Membership(voters, (), placement.version)
            if placement.former or len(groups) != len(placement.nodes):
                return False
            if any(group.position.membership != wanted for group in groups):
                return False
            if self.outdated_replicas.intersection(voters):
                return False
        if any(store.damage for each in self.machines for store in each.disk.stores.values()):
            return False
        return replan(cluster_map, cluster_map.nodes) == cluster_map

    def is_undamaged(self) -> bool:
        """Whether the cluster could survive the loss of any one disk now."""
        stores = [store for each in self.machines for store in each.disk.stores.values()]
        return (
            self.is_whole()
            and not self.changes_asked
            and not any(each.fails_next_sync for each in stores)
            and all(len(each.nodes) == self.map.policy.replicas for each in self.map.placements)
        )

    def is_at_rest(self) -> bool:
        """Whether all nodes hear each other, and no replica is behind another."""
        nodes = [machine.node for machine in self.machines if machine.node]
        positions = {(group.id, group.position.index) for _, group in self.groups()}
        return len(positions) == len(self.map.placements) and all(
            node.peers.is_reachable(other.identity.node) for node in nodes for other in nodes
        )

    def keeps_old_copy(self) -> bool:
        members = (group.position.membership.voters for _, group in self.groups())
        return any(map(self.outdated_replicas.intersection, members))

    async def machine_at(self, moment: Moment, until_us: int) -> Machine | None:
        """The next machine to reach the moment, or None if none does in time."""
        node = await self.moments.next(moment, (until_us - self.now_us()) / SECOND_US)
        self.refresh_map()
        return None if node is None else self.machine_of[node]

    def any_machine(self) -> Machine:
        return self.random.choice(self.machines)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def delay_s(self, mean_s: float) -> float:
        return min(self.random.expovariate(1), _LONGEST_DELAY_MEANS) * mean_s

    async def idle(self, least_s: float, most_s: float) -> None:
        await asyncio.sleep(self.random.uniform(least_s, most_s))

    async def call(self, machine: Machine, method: str, request: Message, timeout_s: float) -> Any:
        """Make one try of a call, as a client that network partitions do not affect."""
        try:
            return await machine.call(f"/raftsched.v1.{method}", request, timeout_s)
        finally:
            await asyncio.sleep(self.delay_s(self.shape.network_delay_s))

    async def until(
        self, condition: Callable[[], object], what: str, poll_s: float = 0.05, extra_s: float = 0
    ) -> None:
        deadline_us = self.now_us() + (PATIENCE_S + extra_s) * SECOND_US
        while not condition():
            if self.now_us() > deadline_us:
                raise TimeoutError(f"waited {PATIENCE_S + extra_s} s for {what}")
            await asyncio.sleep(poll_s)

    def incident(self, what: str) -> None:
        if not any(isinstance(each, Incident) and each.what == what for each in self.events):
            self.events.append(Incident(self.now_us(), what))

    def crashed(self, error: Exception) -> None:
        self.cluster.crashes.append(error)

    def _frame_delay_s(self) -> float:
        self.on_frame()
        return self.delay_s(self.shape.network_delay_s)

    def _sync_delay_s(self) -> float:
        self.on_sync()
        self.syncing.notify()
        return self.delay_s(self.shape.sync_delay_s)
