"""Moves and the policy, as the API shows them."""

from collections.abc import Iterable, Iterator

from raftsched.core.api import ClusterMap, ClusterPolicy, Placement
from raftsched.gateway.services.tasks.specs import duration
from raftsched.node.cluster.topology import Topology
from raftsched.node.identity import node_name
from raftsched.node.messages import ReplicaRole, ReplicaStatus
from raftsched.v1 import cluster_service_pb2 as pb


def policy(policy: ClusterPolicy) -> pb.ClusterPolicy:
    return pb.ClusterPolicy(
        replicas=policy.replicas,
        auto_rebalance=policy.auto_rebalance,
        replace_dead_after=duration(policy.replace_dead_after_us),
        move_bytes_per_second=policy.move_bytes_per_s,
    )


def moves(topology: Topology, placements: Iterable[Placement]) -> Iterator[pb.Move]:
    for placement in (each for each in placements if each.former):
        replicas = topology.replicas(placement.group)
        newcomers = [node for node in placement.nodes if node not in placement.former]
        arriving = [replicas[node] for node in placement.nodes if node in replicas]
        yield pb.Move(
            group=placement.group,
            from_node_ids=[node_name(n) for n in placement.former if n not in placement.nodes],
            to_node_ids=map(node_name, newcomers),
            stage=_stage(arriving, is_begun=all(node in replicas for node in newcomers)),
            copied_bytes=sum(replica.received_bytes for replica in arriving),
            total_bytes=sum(replica.expected_bytes for replica in arriving),
        )


def alarms(cluster_map: ClusterMap) -> Iterator[str]:
    wanted = cluster_map.policy.replicas
    if short := [len(each.nodes) for each in cluster_map.placements if len(each.nodes) < wanted]:
        yield f"{len(short)} groups have only {min(short)} of {wanted} replicas; add a node"


def _stage(replicas: list[ReplicaStatus], *, is_begun: bool) -> str:
    if any(replica.expected_bytes for replica in replicas):
        return "copying"
    if not is_begun or any(not replica.applied_index for replica in replicas):
        return "waiting"
    return (
        "catching up" if any(each.role is ReplicaRole.LEARNER for each in replicas) else "switching"
    )
