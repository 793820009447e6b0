"""The cluster as this node sees it, put together from heartbeats alone."""

from collections import Counter
from collections.abc import Iterator

from raftsched.core.api import CATALOG, NodeId, Placement
from raftsched.gateway.services.membership import views as membership_views
from raftsched.gateway.services.tasks.specs import duration
from raftsched.limits import MAX_CLOCK_SKEW_US
from raftsched.node.identity import node_name
from raftsched.node.network.router import group_name
from raftsched.node.node import Node
from raftsched.v1 import cluster_service_pb2 as pb


def cluster_status(node: Node) -> pb.ClusterStatus:
    cluster_map = node.identity.cluster_map
    placements = cluster_map.placements if cluster_map else ()
    members = cluster_map.nodes if cluster_map else ()
    groups = [_group(node, placement) for placement in placements]
    leaders = Counter(group.leader_node_id for group in groups if group.id != CATALOG)
    held = Counter(node_name(n) for each in placements[CATALOG + 1 :] for n in each.holders)
    found = (each for each in node.peers.known if node.peers.is_reachable(each))
    nodes = [_node(node, each) for each in dict.fromkeys([*members, node.identity.node, *found])]
    for status in nodes:
        status.leaders, status.replicas = leaders[status.id], held[status.id]
    return pb.ClusterStatus(
        cluster_id=node.identity.cluster_id,
        node_id=node_name(node.identity.node),
        available=bool(groups) and all(group.leader_node_id for group in groups),
        nodes=nodes,
        catalog=groups[CATALOG] if groups else None,
        partitions=groups[CATALOG + 1 :],
        alarms=_alarms(node, groups, nodes),
        moves=membership_views.moves(node.topology, placements),
        policy=membership_views.policy(cluster_map.policy) if cluster_map else None,
        map_version=cluster_map.version if cluster_map else 0,
        format_version=node.peers.formats.in_use,
    )


def _group(node: Node, placement: Placement) -> pb.GroupStatus:
    replicas = node.topology.replicas(placement.group)
    leader = node.topology.leader_of(placement.group)
    group = pb.GroupStatus(
        id=placement.group,
        leader_node_id="" if leader is None else node_name(leader),
        term=max((replica.term for replica in replicas.values()), default=0),
        first_slot=placement.first_slot,
        last_slot=max(placement.end_slot - 1, 0),
    )
    for holder in dict.fromkeys([*placement.nodes, *replicas]):
        replica = replicas.get(holder)
        group.replicas.add(
            node_id=node_name(holder),
            role=replica.role.value if replica else "unreachable",
            applied_index=replica.applied_index if replica else 0,
        )
    return group


def _node(node: Node, other: NodeId) -> pb.NodeStatus:
    peers, me = node.peers, node.identity.node
    members = node.identity.cluster_map.members if node.identity.cluster_map else ()
    view = pb.NodeStatus(id=node_name(other), reachable=peers.is_reachable(other))
    for member in members:
        if member.node == other and not (other == me and node.identity.is_removed):
            view.standing = member.standing.value
            view.member, view.zone, view.peer_address = True, member.zone, member.peer_address
    if other == me or other in peers.known:
        greeting = peers.greeting_of(other)
        view.address, view.peer_address = greeting.address, greeting.peer_address
        view.zone, view.gateway_only = greeting.zone, greeting.gateway_only
        view.format_version = greeting.format_version
    if view.reachable and (status := node.topology.statuses.get(other)):
        view.ready = status.is_ready
        if status.certificate_expires_us:
            view.certificate_expire_time.FromMicroseconds(status.certificate_expires_us)
        view.clock_alarm = status.clock_skewed or status.clock_jumped
        # Each side's bound is short by the delay, so the truth lies between them.
        at_least_us = peers.clocks.ahead_us(other) or 0
        at_most_us = -status.clocks_ahead_us.get(me, -at_least_us)
        view.clock_offset.CopyFrom(duration(0 if other == me else (at_least_us + at_most_us) // 2))
    return view


def _alarms(node: Node, groups: list[pb.GroupStatus], nodes: list[pb.NodeStatus]) -> Iterator[str]:
    if leaderless := [group_name(group.id) for group in groups if not group.leader_node_id]:
        yield f"no leader for {', '.join(leaderless)}"
    for view in nodes:
        if not view.reachable:
            yield f"node {view.id} ({view.peer_address}) cannot be reached"
    if node.identity.cluster_map is not None:
        yield from membership_views.alarms(node.identity.cluster_map)
    for other, status in node.topology.live():
        name = node_name(other)
        if status.clock_skewed:
            yield f"node {name}'s clock is over {MAX_CLOCK_SKEW_US // 1000} ms from most others"
        if status.clock_jumped:
            yield f"node {name}'s clock has jumped; it sweeps no history for an hour"
        for alarm in status.alarms:
            yield f"node {name}'s {alarm}"
        for failure in status.failures:
            yield f"node {name} stopped its replica of {failure}"
    for address, refusal in node.peers.refusals.items():
        yield f"no link to {address}: {refusal.message}"
