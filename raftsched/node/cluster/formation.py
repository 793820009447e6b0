"""Creates a cluster (`raftctl cluster init`), joins one, and keeps the node's map current."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from raftsched import limits
from raftsched.core.catalog.cluster_map import (
    CATALOG,
    ClusterMap,
    Member,
    NodeId,
    found_cluster,
    with_first_slots,
)
from raftsched.core.catalog.members import read_map
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.log import log
from raftsched.node.cluster.placement import place
from raftsched.node.identity import DUPLICATE, REMOVED, Identity, node_name, removal_of
from raftsched.node.messages import FoundCluster, GetMap
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas

POLL_S = 0.05
# How long `init` waits for nodes beyond the number that it needs, and for leaders to even out.
STRAGGLER_WAIT_S = 5


class Formation:
    def __init__(self, host: Host, identity: Identity, replicas: Replicas) -> None:
        self._host = host
        self._identity = identity
        self._replicas = replicas
        self._adopting = asyncio.Lock()

    async def initialize(
        self, partitions: int, replicas: int, deadline: float, first_slots: Sequence[int] = ()
    ) -> bool:
        """Returns whether this call created the cluster. A count of zero means the default."""
        proposed = None
        if self._identity.cluster_map is None:
            proposed = await self._found(partitions, replicas, deadline, first_slots)
        cluster_map = self._host.topology.map
        shape = len(cluster_map.partitions), cluster_map.policy.replicas
        if (partitions or shape[0], replicas or shape[1]) != shape:
            raise FailedPrecondition(
                f"the cluster already exists, with {shape[0]} partitions of {shape[1]} replicas"
            )
        await self._await_leaders(cluster_map, deadline, is_new=proposed is not None)
        return proposed is not None and proposed.cluster_id == cluster_map.cluster_id

    async def refuse_if_unwelcome(self) -> None:
        """Before starting: fail if it was removed, or if --join leads to nodes that refuse it."""
        env, identity, greeting = self._host.env, self._identity, self._host.peers.greeting()
        if identity.is_removed:
            raise removal_of(identity.node)
        if (
            env.gateway_only
            and identity.cluster_map
            and identity.node in identity.cluster_map.nodes
        ):
            raise FailedPrecondition(
                "--gateway-only: the data directory is a member's; give the gateway an empty one"
            )

        async def welcomes(address: str) -> bool | FailedPrecondition:
            try:
                (await env.network.connect(address, greeting)).close()
            except FailedPrecondition as refusal:
                # A refusal as a duplicate is ignored, since this node may just have restarted. If
                # the earlier process still runs, it will stop this one.
                return False if refusal.reason == DUPLICATE else refusal
            except Unavailable:
                return False
            return True

        others = [
            address for address in env.join if address not in (env.peer_address, *env.service)
        ]
        answers = await asyncio.gather(*map(welcomes, others))
        refusals = [answer for answer in answers if isinstance(answer, FailedPrecondition)]
        if any(refusal.reason == REMOVED for refusal in refusals):
            raise removal_of(identity.node)
        # One stray node must not keep a member from starting while the rest are down.
        if 2 * len(refusals) > len(others) and True not in answers:
            raise refusals[0]

    async def adopt(self, cluster_map: ClusterMap) -> ClusterMap:
        """Take a first map, or a newer one of the same cluster. Returns the map in force."""
        identity = self._identity
        async with self._adopting:
            ours = identity.cluster_map
            if ours is None and cluster_map.version == 1:
                await self._replicas.found(cluster_map)
            elif ours is None or (
                cluster_map.cluster_id == ours.cluster_id and cluster_map.version > ours.version
            ):
                self._host.topology.take(cluster_map)
                identity.save(self._host.env.disk)
            if ours is None:
                log.info("joined", cluster=cluster_map.cluster_id)
        return self._host.topology.map

    async def refresh(self) -> None:
        """Fetch a newer map from whoever has one. This also completes an interrupted `init`."""
        host, version = self._host, self.map_version
        for node, status in list(host.topology.statuses.items()):
            if status.map_version > version and node != self._identity.node:
                with suppress(Unavailable):
                    if cluster_map := await host.calls.ask(node, CATALOG, GetMap()):
                        await self.adopt(cluster_map)
                        return
        if (group := self._replicas.groups.get(CATALOG)) is None:
            return
        if (cluster_map := group.cached(read_map)) and cluster_map.version > version:
            await self.adopt(cluster_map)

    @property
    def map_version(self) -> int:
        return self._identity.cluster_map.version if self._identity.cluster_map else 0

    def _propose(self, nodes: frozenset[NodeId], partitions: int, replicas: int) -> ClusterMap:
        env, greeting_of = self._host.env, self._host.peers.greeting_of
        members = [
            Member(n, greeting_of(n).zone, greeting_of(n).peer_address) for n in sorted(nodes)
        ]
        cluster_id = f"{env.random.getrandbits(64):016x}"
        dealt = found_cluster(cluster_id, env.clock.wall_us(), members, partitions, replicas)
        evened = place(dealt, nodes, even=True).placements
        return structs.replace(
            dealt,
            placements=tuple(structs.replace(each, former=(), version=0) for each in evened),
            format_version=min(
                greeting_of(node).format_version for node in (*nodes, self._identity.node)
            ),
        )

    async def _found(
        self, partitions: int, replicas: int, deadline: float, first_slots: Sequence[int]
    ) -> ClusterMap | None:
        me, peers, loop = self._identity.node, self._host.peers, asyncio.get_running_loop()
        wait_until = min(loop.time() + STRAGGLER_WAIT_S, deadline - 1)
        while self._identity.cluster_map is None:
            for refusal in peers.refusals.values():
                raise refusal
            found = [node for node in (me, *peers.known) if peers.is_reachable(node)]
            members = frozenset(n for n in found if not peers.greeting_of(n).gateway_only)
            is_complete = peers.reaches_all_it_knows_of()
            addresses = {peers.greeting_of(node).peer_address for node in members}
            is_one_service = bool(members) and addresses <= set(self._host.env.service)
            # Copies in one data directory would triple the work, and be lost together.
            is_alone = is_complete and (len(members) == 1 or is_one_service)
            needed = replicas or (1 if is_alone else limits.DEFAULT_REPLICAS)
            if any(peers.known[node].cluster_id for node in found if node != me):
                if loop.time() > deadline:
                    raise Unavailable("this node has yet to join the cluster that its peers are in")
            elif len(members) >= needed and (
                # One service may have nodes enough, but the hosts that it names are worth a wait.
                is_complete or loop.time() > (deadline - 1 if is_one_service else wait_until)
            ):
                proposed = self._propose(members, partitions or limits.DEFAULT_PARTITIONS, needed)
                if first_slots:
                    proposed = with_first_slots(proposed, first_slots)
                # Of two `init` calls at once, the one that reaches the lowest node first wins.
                arbiter = min(proposed.nodes)
                await self.adopt(
                    await self._host.calls.ask(arbiter, CATALOG, FoundCluster(proposed))
                )
                return proposed
            elif loop.time() > deadline:
                raise FailedPrecondition(
                    f"{needed} replicas need {needed} nodes, and only {len(members)} have found"
                    " each other; start the rest with --join, or ask for fewer replicas"
                )
            await asyncio.sleep(POLL_S)
        return None

    async def _await_leaders(self, cluster_map: ClusterMap, deadline: float, is_new: bool) -> None:
        topology, peers, loop = self._host.topology, self._host.peers, asyncio.get_running_loop()
        wait_until = min(loop.time() + STRAGGLER_WAIT_S, deadline - 1) if is_new else 0
        while True:
            for refusal in peers.refusals.values() if is_new else ():
                raise refusal
            absent = [n for n in cluster_map.nodes if is_new and not peers.in_our_cluster(n)]
            leaders = [topology.leader_of(each.group) for each in cluster_map.placements]
            is_even = leaders == [each.nodes[0] for each in cluster_map.placements]
            is_loaded = self._host.settings.is_loaded
            if (
                not absent
                and None not in leaders
                and is_loaded
                and (is_even or loop.time() > wait_until)
            ):
                return
            if loop.time() > deadline:
                cause = f"node {node_name(absent[0])} has not joined" if absent else "no leader yet"
                raise Unavailable(f"the cluster is not ready: {cause}; run init again to resume")
            await asyncio.sleep(POLL_S)
