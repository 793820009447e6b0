"""Client calls that drain and remove nodes, rebalance replicas, split partitions, and wait."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raftsched import limits
from raftsched.client.cluster.operations import ClusterOperations
from raftsched.client.cluster.status import ClusterPolicy, ClusterStatus, Move, Split
from raftsched.client.tasks.options import text_of
from raftsched.client.transport.steps import Steps
from raftsched.client.values.times import Seconds, seconds_of, set_duration
from raftsched.errors import InvalidArgument, NotFound
from raftsched.v1 import membership_service_pb2 as pb

_MEMBERSHIP = "/raftsched.v1.MembershipService/"

POLL_S = 0.2

Watcher = Callable[[ClusterStatus], object]


@dataclass(frozen=True, slots=True)
class MovePlan:
    """The replica moves and the splits that a change needs. Pass it to `wait_for_plan`.

    `removes` is the node that leaves the cluster once the moves are done.
    """

    moves: list[Move]
    policy: ClusterPolicy
    map_version: int
    removes: str | None = None
    splits: list[Split] = field(default_factory=list)

    @classmethod
    def of(cls, plan: pb.MovePlan, removes: str | None = None) -> Self:
        moves, splits = list(map(Move.of, plan.moves)), list(map(Split.of, plan.splits))
        return cls(moves, ClusterPolicy.of(plan.policy), plan.map_version, removes, splits)


class MembershipOperations(ClusterOperations):
    def rebalance(self, *, dry_run: bool = False) -> Steps[MovePlan]:
        """Start moving replicas so that they are spread evenly over zones and nodes."""
        return self._plan("Rebalance", pb.RebalanceRequest(dry_run=dry_run))

    def drain_node(self, node_id: str, *, dry_run: bool = False) -> Steps[MovePlan]:
        """Start moving every replica off a node."""
        request = pb.DrainNodeRequest(node_id=text_of(node_id, "node_id"), dry_run=dry_run)
        return self._plan("DrainNode", request)

    def cancel_drain(self, node_id: str, *, dry_run: bool = False) -> Steps[MovePlan]:
        """Undo `drain_node`, so that the node may hold replicas again."""
        request = pb.CancelDrainRequest(node_id=text_of(node_id, "node_id"), dry_run=dry_run)
        return self._plan("CancelDrain", request)

    def remove_node(self, node_id: str, *, dry_run: bool = False) -> Steps[MovePlan]:
        """Start removing a node, live or dead. Once it is drained, it can never rejoin."""
        request = pb.RemoveNodeRequest(node_id=text_of(node_id, "node_id"), dry_run=dry_run)
        return self._plan("RemoveNode", request, removes=node_id)

    def split_partition(self, partition: int, *, dry_run: bool = False) -> Steps[MovePlan]:
        """Start giving half of a partition's slots to a new partition.

        The plan's last split is this one. Any others were planned earlier, and happen first.
        """
        _require_whole(partition, "partition", 1, limits.SLOTS)
        partitions = (yield from self.cluster_status()).partitions
        if partitions and partition > len(partitions):
            raise NotFound(f"there is no partition {partition}; the last is {len(partitions)}")
        # With the slot, a call that is repeated after a lost answer does not split it again.
        last_slot = partitions[partition - 1].last_slot if partitions else None
        request = pb.SplitPartitionRequest(
            partition=partition, dry_run=dry_run, last_slot=last_slot
        )
        plan = yield from self._plan("SplitPartition", request)
        own = next((each.new_partition for each in plan.splits if each.partition == partition), 0)
        return replace(plan, moves=[], splits=[s for s in plan.splits if s.new_partition <= own])

    def configure_cluster(
        self,
        *,
        replicas: int | None = None,
        auto_rebalance: bool | None = None,
        replace_dead_after: Seconds | None = None,
        move_bytes_per_s: int | None = None,
        partitions: int | None = None,
        auto_split: bool | None = None,
        split_above_bytes: int | None = None,
        dry_run: bool = False,
    ) -> Steps[MovePlan]:
        """Change the given fields of the `ClusterPolicy`. `replace_dead_after=0` means never.

        `partitions` starts splitting the widest partitions, until there are that many.
        """
        if partitions is not None:
            _require_whole(partitions, "partitions", 1, limits.SLOTS)
        if split_above_bytes is not None:
            sizes = limits.MIN_SPLIT_ABOVE_BYTES, limits.MAX_SPLIT_ABOVE_BYTES
            _require_whole(split_above_bytes, "the size for a split, in bytes,", *sizes)
        if replicas not in (None, *limits.REPLICA_COUNTS):
            raise InvalidArgument(f"replicas must be 1, 3 or 5; got {replicas!r}")
        least, most = limits.MIN_MOVE_BYTES_PER_S, limits.MAX_MOVE_BYTES_PER_S
        if move_bytes_per_s is not None and not least <= move_bytes_per_s <= most:
            raise InvalidArgument(
                f"the move rate must be from 1 MiB to 1 TiB a second; got {move_bytes_per_s} bytes"
            )
        request = pb.ConfigureClusterRequest(
            replicas=replicas,
            auto_rebalance=auto_rebalance,
            move_bytes_per_second=move_bytes_per_s,
            partitions=partitions,
            auto_split=auto_split,
            split_above_bytes=split_above_bytes,
            dry_run=dry_run,
        )
        if replace_dead_after is not None:
            set_duration(request.replace_dead_after, replace_dead_after, "replace_dead_after")
        return self._plan("ConfigureCluster", request)

    def wait_for_plan(
        self, plan: MovePlan, timeout: Seconds | None = None, watcher: Watcher | None = None
    ) -> Steps[ClusterStatus]:
        """Wait until the plan's moves and splits are done, or raise TimeoutError.

        `watcher` is called with each status that is polled meanwhile.
        """
        groups = {move.group for move in plan.moves}
        partitions = max((split.new_partition for split in plan.splits), default=0)

        def obstacle(status: ClusterStatus) -> str:
            if plan.removes and not any(n.member and n.id == plan.removes for n in status.nodes):
                return "" if status.cluster_id else "the answering node is in no cluster"
            if status.map_version < plan.map_version:
                return "the answering node has yet to hear of the change"
            if left := sum(move.group in groups for move in status.moves):
                return f"{left} groups are still moving"
            if (left := partitions - len(status.partitions)) > 0:
                return f"{left} splits are still to finish"
            if plan.splits and not status.available:
                return "not every group has a leader"
            return f"node {plan.removes} is still a member" if plan.removes else ""

        return self._wait_until_clear(obstacle, timeout, watcher)

    def wait_until_settled(
        self, timeout: Seconds | None = None, *, nodes: int = 0, watcher: Watcher | None = None
    ) -> Steps[ClusterStatus]:
        """Wait until it is safe to stop any one node, or raise TimeoutError.

        That is when nothing is moving or splitting, every node is ready, and there are at least
        `nodes` nodes. `watcher` is called with each status that is polled meanwhile.
        """
        return self._wait_until_clear(lambda status: _unsettled(status, nodes), timeout, watcher)

    def _plan(self, name: str, request: Any, removes: str | None = None) -> Steps[MovePlan]:
        call = self._nodes.read if request.dry_run else self._nodes.write
        return MovePlan.of((yield from call(_MEMBERSHIP + name, request)).plan, removes)

    def _wait_until_clear(
        self,
        obstacle: Callable[[ClusterStatus], str],
        timeout: Seconds | None,
        watcher: Watcher | None,
    ) -> Steps[ClusterStatus]:
        timeout_s = float("inf") if timeout is None else seconds_of(timeout, "timeout")
        deadline_s = time.monotonic() + timeout_s
        while True:
            status = yield from self.cluster_status()
            if watcher is not None:
                watcher(status)
            if not (cause := obstacle(status)):
                return status
            if time.monotonic() >= deadline_s:
                raise TimeoutError(f"after {timeout_s:g} s, {cause}")
            yield POLL_S


def _require_whole(value: object, name: str, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InvalidArgument(
            f"{name} must be a whole number from {least:,} to {most:,}; got {value!r}"
        )


def _unsettled(status: ClusterStatus, fewest_nodes: int) -> str:
    if not status.available:
        return "not every group has a leader"
    expected = [node for node in status.nodes if node.reachable or node.standing == "active"]
    for node in expected:
        if not (node.ready and (node.member or node.gateway_only)):
            return f"node {node.id} {'is not ready' if node.reachable else 'cannot be reached'}"
    if status.moves:
        return f"{len(status.moves)} groups are still moving"
    if status.splits:
        return f"{len(status.splits)} splits are still to finish"
    if removing := [node.id for node in status.nodes if node.standing == "removing"]:
        return f"node {removing[0]} is still being removed"
    return f"there are only {len(expected)} nodes" if len(expected) < fewest_nodes else ""
