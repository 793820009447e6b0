"""Background placement: adds new nodes, replaces dead ones, rebalances replicas and plans splits.

It runs on the catalog's leader, and also raises the cluster's format after an upgrade. It only
edits the cluster map. Each group's leader then moves its replicas to where the map says.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from msgspec import structs

from raftsched.core.catalog.cluster_map import (
    ClusterMap,
    Member,
    MemberState,
    NodeId,
    grown_to,
    without,
)
from raftsched.core.catalog.members import ReplaceMap, read_map
from raftsched.errors import FailedPrecondition
from raftsched.log import log
from raftsched.node.cluster import map_changes
from raftsched.node.identity import node_name
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.node.splits import automatic

CHECK_S = 0.25


class PlacementController:
    """Every move under way is recorded in the map, so a new leader can carry on from there."""

    def __init__(self, group: Group, proposals: Proposals) -> None:
        self._group = group
        self._proposals = proposals
        self._peers = group.host.peers
        self._topology = group.host.topology
        self._clock = group.host.env.clock
        self._silent_since_us: dict[NodeId, int] = {}
        self._planned_for: object = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            stored, ours = self._group.cached(read_map), self._topology.map
            assert stored is not None, "a leader has a whole state"
            if ours.version > stored.version:  # A recovery gave the nodes a newer map.
                await self._proposals.commit(ReplaceMap(stored.version, ours))
                continue
            draft = structs.replace(stored, version=stored.version + 1)
            if (revised := self._revise(draft)) != draft:
                await self._proposals.commit(ReplaceMap(stored.version, revised))

    def _revise(self, draft: ClusterMap) -> ClusterMap:
        reachable = self._topology.able_to_hold().difference(draft.removed)
        # Splits come first, so that a child inherits any move that its parent finished after it.
        heard_of = max(status.partitions for _, status in self._topology.live())
        revised = self._finish_moves(grown_to(draft, heard_of))
        for node in sorted(reachable):
            revised = self._admit_or_update(revised, node, reachable)
        revised = self._replace_dead_members(revised, reachable)
        revised = self._raise_format(self._remove_empty_members(revised, reachable), reachable)
        revised = automatic.for_new_nodes(draft, revised, reachable, self._clock.wall_us())
        revised = automatic.for_size(revised, self._topology)
        if revised != draft or self._planned_for != (draft.version, reachable):
            self._planned_for = draft.version, reachable
            return map_changes.replan(revised, reachable)
        return revised

    def _finish_moves(self, cluster_map: ClusterMap) -> ClusterMap:
        placements = list(cluster_map.placements)
        for each in cluster_map.placements:
            replicas = self._topology.replicas(each.group).values() if each.former else ()
            if any(replica.fulfilled_version == each.version for replica in replicas):
                log.info("moved", group=each.group, to=list(map(node_name, each.nodes)))
                placements[each.group] = structs.replace(each, former=())
        return structs.replace(cluster_map, placements=tuple(placements))

    def _admit_or_update(
        self, cluster_map: ClusterMap, node: NodeId, reachable: Collection[NodeId]
    ) -> ClusterMap:
        greeting = self._peers.greeting_of(node)
        members = {member.node: member for member in cluster_map.members}
        standing = members[node].standing if node in members else MemberState.ACTIVE
        standing = MemberState.ACTIVE if standing is MemberState.DEAD else standing
        met = Member(node, greeting.zone, greeting.peer_address, standing)
        if members.get(node) == met:
            return cluster_map
        cluster_map = structs.replace(cluster_map, members=tuple((members | {node: met}).values()))
        if node not in members:
            log.info("admitting", node=node_name(node), peer=met.peer_address)
            for old in members.values():
                if old.peer_address == met.peer_address and old.node not in reachable:
                    cluster_map = _replace_member(cluster_map, old.node, node)
        return cluster_map

    def _replace_dead_members(
        self, cluster_map: ClusterMap, reachable: Collection[NodeId]
    ) -> ClusterMap:
        now_us, timeout_us = self._clock.monotonic_us(), cluster_map.policy.replace_dead_after_us
        self._silent_since_us = {
            node: self._silent_since_us.get(node, now_us)
            for node in cluster_map.active_nodes
            if node not in reachable
        }
        for node, since_us in self._silent_since_us.items():
            if timeout_us and now_us - since_us >= timeout_us:
                with suppress(FailedPrecondition):  # There is no node to take its place yet.
                    cluster_map = map_changes.drain(cluster_map, reachable, node, MemberState.DEAD)
                    log.warning("replacing a dead node", node=node_name(node))
        return cluster_map

    def _remove_empty_members(
        self, cluster_map: ClusterMap, reachable: Collection[NodeId]
    ) -> ClusterMap:
        """Drops the members being removed that no longer hold replicas.

        A live node must delete its replicas first, because it gets no more maps once it is removed.
        """
        empty = [
            member.node
            for member in cluster_map.members
            if member.standing is MemberState.REMOVING
            and not any(member.node in each.holders for each in cluster_map.placements)
            and not (member.node in reachable and self._topology.statuses[member.node].replicas)
        ]
        for node in empty:
            log.info("removing", node=node_name(node))
        return without(cluster_map, empty) if empty else cluster_map

    def _raise_format(self, cluster_map: ClusterMap, reachable: Collection[NodeId]) -> ClusterMap:
        """Raises the format once every member knows a newer one.

        Every member must be reachable, because one that is down may come back with any release.
        """
        known = min(
            self._peers.greeting_of(node).format_version for node, _ in self._topology.live()
        )
        if known <= cluster_map.format_version or any(
            n not in reachable for n in cluster_map.nodes
        ):
            return cluster_map
        log.info("every node knows a newer format", format=known)
        return structs.replace(cluster_map, format_version=known)


def _replace_member(cluster_map: ClusterMap, old: NodeId, new: NodeId) -> ClusterMap:
    """Gives a lost node's replicas to the new node at its address, as after a wiped disk."""
    placements = tuple(
        each.moved_to([new if node == old else node for node in each.nodes], cluster_map.version)
        if new not in each.nodes
        else each
        for each in cluster_map.placements
    )
    cluster_map = structs.replace(cluster_map, placements=placements)
    return map_changes.with_member_state(cluster_map, old, MemberState.REMOVING)
