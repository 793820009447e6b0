"""ClusterService."""

import asyncio

from raftsched import limits
from raftsched.core.api import QUEUES, CountQueues, Mark, NodeId, Placement, State
from raftsched.errors import InvalidArgument, NotFound, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.routing.scatter import each
from raftsched.gateway.services.cluster.status import cluster_status
from raftsched.node.identity import node_name
from raftsched.node.messages import Digest, GetDigest, PreferLeader
from raftsched.node.node import Node
from raftsched.v1 import cluster_service_pb2 as pb

INIT_PATIENCE_S = 30
_HAND_OVER_POLL_S = 0.05


class ClusterService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def init_cluster(
        self, request: pb.InitClusterRequest, call: Call
    ) -> pb.InitClusterResponse:
        if request.partitions:
            fields.number(request.partitions, "partitions", 1, limits.MAX_PARTITIONS)
        if request.replicas not in (0, *limits.REPLICA_COUNTS):
            raise InvalidArgument(f"replicas must be 1, 3 or 5; got {request.replicas}")
        # Shielded, since a caller that hangs up must not stop a node halfway through founding.
        created = await asyncio.shield(
            self._node.formation.initialize(
                request.partitions, request.replicas, call.deadline(INIT_PATIENCE_S)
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
        router, partitions = self._node.router, self._node.topology.map.partitions
        answers = await each([router.ask(partition, query, deadline) for partition in partitions])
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
        node, mark = self._node, self._node.env.random.getrandbits(62) + 1
        await node.router.ask(placement.group, Mark(mark), call.deadline())

        async def digest_at(holder: NodeId) -> Digest:
            try:
                return await node.calls.ask(holder, placement.group, GetDigest(mark))
            except Unavailable:
                return Digest(0, "")

        digests = await each([digest_at(holder) for holder in placement.nodes])
        return pb.GroupVerification(
            id=placement.group,
            consistent=all(digest.hex and digest == digests[0] for digest in digests),
            index=max(digest.index for digest in digests),
            digests={node_name(n): d.hex for n, d in zip(placement.nodes, digests, strict=True)},
        )
