"""Recovering from the loss of a majority."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.steps import Steps
from raftsched.client.values.times import instant_of
from raftsched.v1 import recovery_service_pb2 as api

# How long a node may take over it.
RECOVER_HOLD_S = 10.0

_RECOVER = "/raftsched.v1.RecoveryService/RecoverCluster"


@dataclass(frozen=True, slots=True)
class LostNode:
    id: str
    peer_address: str | None


@dataclass(frozen=True, slots=True)
class LostGroup:
    """A group whose running replicas are not a majority."""

    id: int
    voters: int
    running_voters: int
    source_node_id: str | None
    """Whose replica it goes on from. None if no copy is left, so that it begins empty."""
    complete_time: datetime | None
    """What a partition acknowledged after this may be lost."""
    stopped_node_ids: list[str]
    """Whose stopped replicas are deleted."""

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
        """What `recover_cluster` would give up. It changes nothing, and needs no quorum."""
        request = api.RecoverClusterRequest(dry_run=True)
        return RecoveryPlan.of((yield from self._nodes.read(_RECOVER, request, self._patiently())))

    def recover_cluster(self, plan: RecoveryPlan) -> Steps[None]:
        """Fence the plan's nodes for good, and have its groups go on without their majority.

        It is refused if more is lost by now than the plan says.
        """
        request = api.RecoverClusterRequest(
            lost_node_ids=[node.id for node in plan.lost_nodes],
            lost_groups=[group.id for group in plan.lost_groups],
        )
        yield from self._nodes.write(_RECOVER, request, self._patiently())

    def _patiently(self) -> Tries:
        return Tries(self._nodes, self._nodes.timeout_s + RECOVER_HOLD_S, RECOVER_HOLD_S)
