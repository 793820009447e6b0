"""RecoveryService: brings back groups that have lost a majority of their replicas for good.

This module only converts the request and the answer. The work is in `node/recovery`.
"""

import asyncio

from raftsched.errors import OutcomeUnknown
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.node.identity import node_name, node_of
from raftsched.node.node import Node
from raftsched.node.recovery.losses import LostGroup
from raftsched.v1 import recovery_service_pb2 as pb

RECOVER_TIMEOUT_S = 60


class RecoveryService:
    def __init__(self, node: Node) -> None:
        self._coordinator = node.recovery

    async def recover_cluster(
        self, request: pb.RecoverClusterRequest, call: Call
    ) -> pb.RecoverClusterResponse:
        fields.batch(request.lost_node_ids, "lost_node_ids")
        fields.batch(request.lost_groups, "lost_groups")
        try:
            async with asyncio.timeout_at(call.deadline(RECOVER_TIMEOUT_S)):
                if request.dry_run:
                    losses = await self._coordinator.assess()
                else:
                    agreed = set(request.lost_node_ids), set(request.lost_groups)
                    losses = await self._coordinator.recover(*agreed)
        except TimeoutError:
            raise OutcomeUnknown("the recovery did not end in time; run it again") from None
        addresses = {member.node: member.peer_address for member in losses.cluster_map.members}
        return pb.RecoverClusterResponse(
            lost_nodes=(
                pb.LostNode(id=node_name(node), peer_address=addresses.get(node, ""))
                for node in losses.nodes
            ),
            lost_groups=map(_lost_group, losses.groups),
        )


def _lost_group(group: LostGroup) -> pb.LostGroup:
    view = pb.LostGroup(
        id=group.id,
        running_voters=group.running_voters,
        stopped_node_ids=map(node_name, group.stopped_on),
    )
    if (best := group.best) is not None and best.voters:
        view.voters, view.source_node_id = len(best.voters), node_name(node_of(best.replica))
        if best.complete_until_us:
            view.complete_time.FromMicroseconds(best.complete_until_us)
    return view
