"""Client calls that bring a cluster back after it has lost a majority of some group's replicas."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.steps import Steps
from raftsched.client.values.times import instant_of
from raftsched.v1 import recovery_service_pb2 as api

# How long a node may take to answer a recovery call.
RECOVER_HOLD_S = 10.0

_RECOVER = "/raftsched.v1.RecoveryService/RecoverCluster"


@dataclass(frozen=True, slots=True)
class LostNode:
    """A node that a recovery would shut out of the cluster for good."""

    id: str
    peer_address: str | None


@dataclass(frozen=True, slots=True)
class LostGroup:
    """A group whose running replicas are not a majority."""

    id: int
    voters: int
    running_voters: int
    source_node_id: str | None
    """The node whose replica it continues from. None if no copy is left, so it starts empty."""
    complete_time: datetime | None
    """Writes that the partition acknowledged after this time may be lost."""
    stopped_node_ids: list[str]
    """The nodes whose stopped replicas of this group are deleted."""

    @classmethod
    def of(cls, group: api.LostGroup) -> Self:
        return cls(
            group.id,
            group.voters,
            group.running_voters,
            group.source_node_id or None,
            instant_of(group.complete_time) if group.HasField("complete_time") else None,
            list(group.stopped_node_ids),
        )


@dataclass(frozen=True, slots=True)
class RecoveryPlan:
    """The nodes that a recovery fences, and the groups in which it may lose writes."""

    lost_nodes: list[LostNode]
    lost_groups: list[LostGroup]

    @classmethod
    def of(cls, response: api.RecoverClusterResponse) -> Self:
        return cls(
            [LostNode(node.id, node.peer_address or None) for node in response.lost_nodes],
            [LostGroup.of(group) for group in response.lost_groups],
        )


class RecoveryOperations:
    _nodes: Nodes

    def plan_recovery(self) -> Steps[RecoveryPlan]:
        """Return what `recover_cluster` would give up. This changes nothing and needs no quorum."""
        request = api.RecoverClusterRequest(dry_run=True)
        return RecoveryPlan.of((yield from self._nodes.read(_RECOVER, request, self._slow_tries())))

    def recover_cluster(self, plan: RecoveryPlan) -> Steps[None]:
        """Shut the plan's lost nodes out for good, and restart its groups from what is left.

        Acknowledged writes may be lost. The call is refused if more is lost by now than the plan
        says.
        """
        request = api.RecoverClusterRequest(
            lost_node_ids=[node.id for node in plan.lost_nodes],
            lost_groups=[group.id for group in plan.lost_groups],
        )
        yield from self._nodes.write(_RECOVER, request, self._slow_tries())

    def _slow_tries(self) -> Tries:
        return Tries(self._nodes, self._nodes.timeout_s + RECOVER_HOLD_S, RECOVER_HOLD_S)
