"""MembershipService: drains and removes nodes, rebalances replicas and sets the cluster's policy.

Each call only changes the partition map, which records where each replica should be. The groups'
leaders then move the replicas in the background.
"""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec import structs

from raftsched import limits
from raftsched.core.api import ClusterMap, ClusterPolicy, NodeId, Placement
from raftsched.errors import InvalidArgument, NotFound
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.services.tasks.specs import duration
from raftsched.node.cluster import map_changes
from raftsched.node.cluster.map_changes import Reachable
from raftsched.node.cluster.map_requests import Change, change_map
from raftsched.node.cluster.topology import Topology
from raftsched.node.identity import node_name
from raftsched.node.messages import ReplicaRole, ReplicaStatus
from raftsched.node.node import Node
from raftsched.node.splits import plans
from raftsched.v1 import cluster_service_pb2 as cluster_pb
from raftsched.v1 import membership_service_pb2 as pb

_NODE_NAME = re.compile("[0-9a-f]{10}")
_CATCH_UP_S = 0.75


class MembershipService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def rebalance(self, request: pb.RebalanceRequest, call: Call) -> pb.RebalanceResponse:
        return pb.RebalanceResponse(
            plan=await self._plan(map_changes.rebalance, request.dry_run, call)
        )

    async def drain_node(self, request: pb.DrainNodeRequest, call: Call) -> pb.DrainNodeResponse:
        return pb.DrainNodeResponse(
            plan=await self._plan_for_node(map_changes.drain, request, call)
        )

    async def cancel_drain(
        self, request: pb.CancelDrainRequest, call: Call
    ) -> pb.CancelDrainResponse:
        plan = await self._plan_for_node(map_changes.cancel_drain, request, call)
        return pb.CancelDrainResponse(plan=plan)

    async def remove_node(self, request: pb.RemoveNodeRequest, call: Call) -> pb.RemoveNodeResponse:
        return pb.RemoveNodeResponse(
            plan=await self._plan_for_node(map_changes.remove, request, call)
        )

    async def configure_cluster(
        self, request: pb.ConfigureClusterRequest, call: Call
    ) -> pb.ConfigureClusterResponse:
        asked, partitions = _parse_policy(request), 0
        if request.HasField("partitions"):
            partitions = fields.number(request.partitions, "partitions", 1, limits.SLOTS)

        def change(cluster_map: ClusterMap, reachable: Reachable) -> ClusterMap:
            changed = structs.replace(cluster_map.policy, **asked)
            cluster_map = map_changes.set_policy(cluster_map, reachable, changed)
            return plans.split_to(cluster_map, partitions) if partitions else cluster_map

        return pb.ConfigureClusterResponse(plan=await self._plan(change, request.dry_run, call))

    async def split_partition(
        self, request: pb.SplitPartitionRequest, call: Call
    ) -> pb.SplitPartitionResponse:
        partition = fields.number(request.partition, "partition", 1, limits.SLOTS)
        # `change` may run again after a lost answer, when the split has already happened.
        end_slots = [request.last_slot + 1] if request.HasField("last_slot") else []

        def change(cluster_map: ClusterMap, _: Reachable) -> ClusterMap:
            if partition in cluster_map.partitions:
                end_slots.append(cluster_map.placements[partition].end_slot)
                if end_slots[-1] < end_slots[0]:
                    return cluster_map
            return plans.split_partition(cluster_map, partition)

        return pb.SplitPartitionResponse(plan=await self._plan(change, request.dry_run, call))

    async def _plan_for_node(
        self,
        change: Callable[[ClusterMap, Reachable, NodeId], ClusterMap],
        request: pb.DrainNodeRequest | pb.CancelDrainRequest | pb.RemoveNodeRequest,
        call: Call,
    ) -> pb.MovePlan:
        if not _NODE_NAME.fullmatch(request.node_id):
            raise NotFound(f"there is no node {request.node_id[:40]!r}")
        node = int(request.node_id, 16)
        return await self._plan(
            lambda cluster_map, reachable: change(cluster_map, reachable, node),
            request.dry_run,
            call,
            node,
        )

    async def _plan(
        self, change: Change, dry_run: bool, call: Call, about: NodeId | None = None
    ) -> pb.MovePlan:
        """Changes the map, and returns the moves under way: all, or those that involve `about`."""
        changed = await change_map(self._node, change, call.deadline(), dry_run=dry_run)
        if changed.planned_splits and not dry_run:
            await self._until_known(changed.version)
        concerned = [each for each in changed.placements if about in (None, *each.holders)]
        return pb.MovePlan(
            moves=move_views(self._node.topology, concerned),
            splits=split_views(self._node.topology, changed) if about is None else (),
            map_version=changed.version,
            policy=policy_view(changed.policy),
        )

    async def _until_known(self, version: int) -> None:
        """Lets this node's status show the plan, or a caller might take it as done already."""
        topology = self._node.topology
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_S):
                while topology.map.version < version:
                    await topology.changed.wait(_CATCH_UP_S)


def _parse_policy(request: pb.ConfigureClusterRequest) -> dict[str, int]:
    asked: dict[str, int] = {}
    if request.HasField("replicas"):
        if request.replicas not in limits.REPLICA_COUNTS:
            raise InvalidArgument(f"replicas must be 1, 3 or 5; got {request.replicas}")
        asked["replicas"] = request.replicas
    if request.HasField("auto_rebalance"):
        asked["auto_rebalance"] = request.auto_rebalance
    if request.HasField("replace_dead_after"):
        dead_after = request.replace_dead_after
        least_us = limits.MIN_REPLACE_DEAD_AFTER_US if dead_after.seconds or dead_after.nanos else 0
        asked["replace_dead_after_us"] = fields.duration_us(
            dead_after, "replace_dead_after", least_us
        )
    if request.HasField("move_bytes_per_second"):
        asked["move_bytes_per_s"] = fields.number(
            request.move_bytes_per_second,
            "move_bytes_per_second",
            limits.MIN_MOVE_BYTES_PER_S,
            limits.MAX_MOVE_BYTES_PER_S,
        )
    if request.HasField("auto_split"):
        asked["auto_split"] = request.auto_split
    if request.HasField("split_above_bytes"):
        asked["split_above_bytes"] = fields.number(
            request.split_above_bytes,
            "split_above_bytes",
            limits.MIN_SPLIT_ABOVE_BYTES,
            limits.MAX_SPLIT_ABOVE_BYTES,
        )
    return asked


def policy_view(policy: ClusterPolicy) -> cluster_pb.ClusterPolicy:
    return cluster_pb.ClusterPolicy(
        replicas=policy.replicas,
        auto_rebalance=policy.auto_rebalance,
        replace_dead_after=duration(policy.replace_dead_after_us),
        move_bytes_per_second=policy.move_bytes_per_s,
        auto_split=policy.splits_automatically,
        split_above_bytes=policy.size_limit,
    )


def move_views(topology: Topology, placements: Iterable[Placement]) -> Iterator[cluster_pb.Move]:
    for placement in (each for each in placements if each.former):
        replicas = topology.replicas(placement.group)
        newcomers = [node for node in placement.nodes if node not in placement.former]
        arriving = [replicas[node] for node in placement.nodes if node in replicas]
        yield cluster_pb.Move(
            group=placement.group,
            from_node_ids=[node_name(n) for n in placement.former if n not in placement.nodes],
            to_node_ids=map(node_name, newcomers),
            stage=_stage(arriving, is_begun=all(node in replicas for node in newcomers)),
            copied_bytes=sum(replica.received_bytes for replica in arriving),
            total_bytes=sum(replica.expected_bytes for replica in arriving),
        )


def split_views(topology: Topology, cluster_map: ClusterMap) -> Iterator[cluster_pb.Split]:
    for split in cluster_map.planned_splits:
        replicas = topology.replicas(split.parent).values()
        percents = [each.split_percent for each in replicas if each.split_child == split.child]
        yield cluster_pb.Split(
            partition=split.parent,
            new_partition=split.child,
            first_slot=split.middle_slot,
            last_slot=split.end_slot - 1,
            stage="waiting" if not percents else "copying" if min(percents) < 100 else "switching",
            copied_percent=min(percents, default=0),
        )


def replica_alarms(cluster_map: ClusterMap) -> Iterator[str]:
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
