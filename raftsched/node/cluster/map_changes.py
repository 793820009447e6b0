"""The changes that an operator can make to the cluster map: drain, remove, rebalance, set policy.

Each function gives the map with the change made and the replicas placed anew. Making a change twice
is the same as making it once. These refusals go by one node's view, and spare the operator a move
that cannot finish. What keeps a group's quorum whatever happens is in
node/replication/voter_changes.py.
"""

from collections.abc import Collection

from msgspec import UNSET, structs

from raftsched.core.catalog.cluster_map import (
    ClusterMap,
    ClusterPolicy,
    Member,
    MemberState,
    NodeId,
)
from raftsched.errors import FailedPrecondition, NotFound
from raftsched.node.cluster.placement import place
from raftsched.node.identity import node_name
from raftsched.node.network.router import group_name

Reachable = Collection[NodeId]


def rebalance(cluster_map: ClusterMap, reachable: Reachable) -> ClusterMap:
    if silent := [node for node in cluster_map.active_nodes if node not in reachable]:
        raise FailedPrecondition(
            f"replicas are not evened out while {_named(silent)} cannot be reached; bring it back"
            " or remove it",
            "NODE_UNREACHABLE",
        )
    return place(cluster_map, reachable, even=True)


def set_policy(cluster_map: ClusterMap, reachable: Reachable, policy: ClusterPolicy) -> ClusterMap:
    if cluster_map.format_version < 2 and {policy.auto_split, policy.split_above_bytes} != {UNSET}:
        raise FailedPrecondition(
            "splits can be configured once every node runs a release that knows format 2",
            "UPGRADE_PENDING",
        )
    changed = structs.replace(cluster_map, policy=policy)
    if policy.replicas == cluster_map.policy.replicas:
        return replan(changed, reachable)
    return _replan_safely(changed, reachable, policy.replicas)


def drain(
    cluster_map: ClusterMap,
    reachable: Reachable,
    node: NodeId,
    why: MemberState = MemberState.DRAINING,
) -> ClusterMap:
    if _member(cluster_map, node).standing in (why, MemberState.REMOVING):
        return cluster_map
    changed = with_member_state(cluster_map, node, why)
    return _replan_safely(changed, reachable, cluster_map.policy.replicas)


def cancel_drain(cluster_map: ClusterMap, reachable: Reachable, node: NodeId) -> ClusterMap:
    if _member(cluster_map, node).standing is MemberState.DEAD:
        return cluster_map
    return replan(with_member_state(cluster_map, node, MemberState.ACTIVE), reachable)


def remove(cluster_map: ClusterMap, reachable: Reachable, node: NodeId) -> ClusterMap:
    if node in cluster_map.removed or _member(cluster_map, node).standing is MemberState.REMOVING:
        return cluster_map
    changed = with_member_state(cluster_map, node, MemberState.REMOVING)
    if node not in cluster_map.active_nodes:
        return changed
    replicas = cluster_map.policy.replicas
    # A dead node's replicas are of no use, so it may go before there is a node to take its place,
    # unless that would let a live replica on a draining node go too.
    is_live_copy_at_stake = node in reachable or any(
        holder in reachable and holder not in cluster_map.active_nodes
        for placement in cluster_map.placements
        for holder in placement.former
    )
    return _replan_safely(
        changed, reachable, replicas if is_live_copy_at_stake else replicas // 2 + 1
    )


def replan(cluster_map: ClusterMap, reachable: Reachable) -> ClusterMap:
    return place(cluster_map, reachable, even=cluster_map.policy.auto_rebalance)


def with_member_state(cluster_map: ClusterMap, node: NodeId, standing: MemberState) -> ClusterMap:
    members = tuple(
        structs.replace(each, standing=standing) if each.node == node else each
        for each in cluster_map.members
    )
    return structs.replace(cluster_map, members=members)


def _replan_safely(cluster_map: ClusterMap, reachable: Reachable, fewest: int) -> ClusterMap:
    """Places replicas anew, unless a group would have no quorum or fewer than `fewest` replicas."""
    planned, active = replan(cluster_map, reachable), cluster_map.active_nodes
    for before, after in zip(cluster_map.placements, planned.placements, strict=True):
        nodes = [node for node in after.nodes if node in active]
        if set(nodes) == set(before.nodes) and len(nodes) >= fewest:
            continue
        silent = [node for node in before.holders if node not in reachable]
        if not before.may_have_quorum(reachable.__contains__):
            raise FailedPrecondition(
                f"{group_name(before.group)} has no quorum to move its replicas with, since"
                f" {_named(silent)} cannot be reached; if that is for good, see `raftctl cluster"
                " recover`",
                "NO_QUORUM",
            )
        if len(nodes) < fewest:
            usable = sum(node in reachable for node in active)
            raise FailedPrecondition(
                f"{group_name(before.group)} would have {len(nodes)} of its"
                f" {cluster_map.policy.replicas} replicas, since only {usable} active nodes would"
                " be in reach; add a node first, or ask for fewer replicas",
                "TOO_FEW_NODES",
            )
        if 2 * sum(node in reachable for node in nodes) <= len(nodes):
            raise FailedPrecondition(
                f"{group_name(before.group)} would lose its quorum, since {_named(silent)} cannot"
                " be reached",
                "NO_QUORUM",
            )
    return planned


def _member(cluster_map: ClusterMap, node: NodeId) -> Member:
    for member in cluster_map.members:
        if member.node == node:
            return member
    raise NotFound(f"node {node_name(node)} is not a member")


def _named(nodes: list[NodeId]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(node_name, nodes))}"
