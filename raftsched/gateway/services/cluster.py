"""ClusterService: forms, inspects and verifies the cluster, moves leaders and counts queues."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from raftsched import limits
from raftsched.core.api import CATALOG, QUEUES, CountQueues, Mark, NodeId, Placement, State
from raftsched.errors import InvalidArgument, NotFound, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.routing.scatter import gather_or_cancel
from raftsched.gateway.routing.whole import ask_all
from raftsched.gateway.services import membership
from raftsched.gateway.services.tasks.specs import duration
from raftsched.limits import MAX_CLOCK_SKEW_US
from raftsched.node.identity import node_name
from raftsched.node.messages import Digest, GetDigest, PreferLeader
from raftsched.node.network.router import group_name
from raftsched.node.node import Node
from raftsched.v1 import cluster_service_pb2 as pb

INIT_TIMEOUT_S = 30
_HAND_OVER_POLL_S = 0.05


class ClusterService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def init_cluster(
        self, request: pb.InitClusterRequest, call: Call
    ) -> pb.InitClusterResponse:
        if first_slots := list(request.first_slots):
            _check_first_slots(first_slots, request.partitions)
        elif request.partitions:
            fields.number(request.partitions, "partitions", 1, limits.MAX_PARTITIONS)
        if request.replicas not in (0, *limits.REPLICA_COUNTS):
            raise InvalidArgument(f"replicas must be 1, 3 or 5; got {request.replicas}")
        # Shielded, since a caller that hangs up must not stop a node halfway through founding.
        created = await asyncio.shield(
            self._node.formation.initialize(
                request.partitions, request.replicas, call.deadline(INIT_TIMEOUT_S), first_slots
            )
        )
        return pb.InitClusterResponse(status=cluster_status(self._node), created=created)

    async def get_cluster_status(
        self, request: pb.GetClusterStatusRequest, call: Call
    ) -> pb.GetClusterStatusResponse:
        return pb.GetClusterStatusResponse(status=cluster_status(self._node))

    async def transfer_leadership(
        self, request: pb.TransferLeadershipRequest, call: Call
    ) -> pb.TransferLeadershipResponse:
        cluster_map, deadline = self._node.topology.map, call.deadline()
        partition = fields.number(request.partition, "partition", 1, len(cluster_map.partitions))
        named = {node_name(node): node for node in cluster_map.nodes}
        if request.node_id not in named:
            raise NotFound(f"there is no node {request.node_id[:40]!r}")
        while not await self._node.router.ask(
            partition, PreferLeader(named[request.node_id]), deadline
        ):
            await asyncio.sleep(_HAND_OVER_POLL_S)
            if asyncio.get_running_loop().time() > deadline:
                raise Unavailable(f"node {request.node_id} did not take over in time")
        return pb.TransferLeadershipResponse()

    async def verify_cluster(
        self, request: pb.VerifyClusterRequest, call: Call
    ) -> pb.VerifyClusterResponse:
        placements = self._node.topology.map.placements
        return pb.VerifyClusterResponse(groups=[await self._verify(p, call) for p in placements])

    async def list_queues(self, request: pb.ListQueuesRequest, call: Call) -> pb.ListQueuesResponse:
        size, deadline = fields.page_size(request.page_size), call.deadline()
        query = CountQueues(
            fields.tenant(request.tenant), fields.page_start(request.page_token), size
        )
        answers = await ask_all(self._node, query, deadline)
        response = pb.ListQueuesResponse()
        await self._node.settings.loaded(deadline)
        settings = {
            name: each
            for (tenant, name), each in self._node.settings.of(QUEUES).items()
            if tenant == query.tenant and name > query.after
        }
        names = sorted(set(settings).union(*answers))[:size]
        for name in filter(call.access.has_queue, names):
            parts = [answer[name] for answer in answers if name in answer]
            total = {state: sum(part.by_state[state] for part in parts) for state in State}
            response.queues.add(
                name=name,
                pending=total[State.WAITING] + total[State.SCHEDULED] + total[State.RETRYING],
                queued=sum(part.queued for part in parts),
                running=total[State.RUNNING],
                paused=total[State.PAUSED],
                succeeded=total[State.SUCCEEDED],
                failed=total[State.FAILED],
                cancelled=total[State.CANCELLED],
                expired=total[State.EXPIRED],
                skipped=total[State.SKIPPED],
                is_paused=name in settings and settings[name].paused,
                settings_version=self._node.settings.version_of(QUEUES, (query.tenant, name)),
            )
        if len(names) == size:
            response.next_page_token = fields.page_token(names[-1])
        return response

    async def _verify(self, placement: Placement, call: Call) -> pb.GroupVerification:
        """Commits a mark in the group's log, and compares the replicas' digests at that entry."""
        node, mark = self._node, self._node.env.random.getrandbits(62) + 1
        await node.router.ask(placement.group, Mark(mark), call.deadline())

        async def digest_at(holder: NodeId) -> Digest:
            try:
                return await node.calls.ask(holder, placement.group, GetDigest(mark))
            except Unavailable:
                return Digest(0, "")

        digests = await gather_or_cancel([digest_at(holder) for holder in placement.nodes])
        return pb.GroupVerification(
            id=placement.group,
            consistent=all(digest.hex and digest == digests[0] for digest in digests),
            index=max(digest.index for digest in digests),
            digests={node_name(n): d.hex for n, d in zip(placement.nodes, digests, strict=True)},
        )


def _check_first_slots(first_slots: list[int], partitions: int) -> None:
    is_each_once = len(set(first_slots)) == len(first_slots) == partitions
    if not is_each_once or min(first_slots) != 0 or max(first_slots) >= limits.SLOTS:
        raise InvalidArgument(
            f"first_slots must have a different slot below {limits.SLOTS} for each of the"
            " partitions, and one of them must be 0"
        )


def cluster_status(node: Node) -> pb.ClusterStatus:
    """The cluster as this node sees it. It is built from heartbeats, so it needs no quorum."""
    cluster_map = node.identity.cluster_map
    placements = cluster_map.placements if cluster_map else ()
    members = cluster_map.nodes if cluster_map else ()
    groups = [_group_status(node, placement) for placement in placements]
    leaders = Counter(group.leader_node_id for group in groups if group.id != CATALOG)
    held = Counter(node_name(n) for each in placements[CATALOG + 1 :] for n in each.holders)
    found = (each for each in node.peers.known if node.peers.is_reachable(each))
    nodes = [
        _node_status(node, each) for each in dict.fromkeys([*members, node.identity.node, *found])
    ]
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
        moves=membership.move_views(node.topology, placements),
        splits=membership.split_views(node.topology, cluster_map) if cluster_map else (),
        policy=membership.policy_view(cluster_map.policy) if cluster_map else None,
        map_version=cluster_map.version if cluster_map else 0,
        format_version=node.peers.formats.in_use,
    )


def _group_status(node: Node, placement: Placement) -> pb.GroupStatus:
    replicas = node.topology.replicas(placement.group)
    leader = node.topology.leader_of(placement.group)
    group = pb.GroupStatus(
        id=placement.group,
        leader_node_id="" if leader is None else node_name(leader),
        term=max((replica.term for replica in replicas.values()), default=0),
        first_slot=placement.first_slot,
        last_slot=max(placement.end_slot - 1, 0),
    )
    if leader is not None and (load := node.topology.statuses[leader].loads.get(placement.group)):
        group.stored_bytes = load.stored_bytes
        for view, found in (group.hot_key, load.hot_key), (group.large_key, load.large_key):
            if found is not None:
                view.tenant, view.key, view.percent = found.tenant, found.key, found.percent
    for holder in dict.fromkeys([*placement.nodes, *replicas]):
        replica = replicas.get(holder)
        group.replicas.add(
            node_id=node_name(holder),
            role=replica.role.value if replica else "unreachable",
            applied_index=replica.applied_index if replica else 0,
        )
    return group


def _node_status(node: Node, other: NodeId) -> pb.NodeStatus:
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
        # Each node's estimate is off by the network delay, in opposite directions, so take the
        # middle.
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
        yield from membership.replica_alarms(node.identity.cluster_map)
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
