"""The cluster's policy, and replicas on their way between nodes."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from raftsched.v1 import cluster_service_pb2, membership_service_pb2


@dataclass(frozen=True, slots=True)
class ClusterPolicy:
    """With no `replace_dead_after`, a silent node keeps its replicas until it is removed."""

    replicas: int
    auto_rebalance: bool
    replace_dead_after: timedelta | None
    move_bytes_per_s: int

    @classmethod
    def of(cls, policy: cluster_service_pb2.ClusterPolicy) -> Self:
        patience = policy.replace_dead_after.ToTimedelta() or None
        return cls(policy.replicas, policy.auto_rebalance, patience, policy.move_bytes_per_second)


@dataclass(frozen=True, slots=True)
class Move:
    """`group` is a partition, or 0 for the catalog. The bytes are of a checkpoint under way."""

    group: int
    from_node_ids: list[str]
    to_node_ids: list[str]
    stage: str
    copied_bytes: int
    total_bytes: int

    @classmethod
    def of(cls, move: cluster_service_pb2.Move) -> Self:
        nodes = list(move.from_node_ids), list(move.to_node_ids)
        return cls(move.group, *nodes, move.stage, move.copied_bytes, move.total_bytes)


@dataclass(frozen=True, slots=True)
class MovePlan:
    """What a change calls for. `removes` is the node that goes once the moves are done."""

    moves: list[Move]
    policy: ClusterPolicy
    map_version: int
    removes: str | None = None

    @classmethod
    def of(cls, plan: membership_service_pb2.MovePlan, removes: str | None = None) -> Self:
        return cls(
            list(map(Move.of, plan.moves)), ClusterPolicy.of(plan.policy), plan.map_version, removes
        )
