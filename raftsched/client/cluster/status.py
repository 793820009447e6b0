"""The records that describe a cluster, its nodes, its queues and its workers."""

from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Self

from raftsched import limits
from raftsched.client.values.times import instant_of, optional_instant
from raftsched.v1 import cluster_service_pb2, worker_service_pb2


@dataclass(frozen=True, slots=True)
class NodeStatus:
    """One node of the cluster. `leaders` and `replicas` count those that it holds."""

    id: str
    address: str
    peer_address: str
    zone: str
    reachable: bool
    member: bool
    leaders: int
    clock_offset: timedelta
    clock_alarm: bool
    standing: str | None
    gateway_only: bool
    ready: bool
    replicas: int
    format_version: int | None
    certificate_expire_time: datetime | None

    @classmethod
    def of(cls, node: cluster_service_pb2.NodeStatus) -> Self:
        return cls(
            id=node.id,
            address=node.address,
            peer_address=node.peer_address,
            zone=node.zone,
            reachable=node.reachable,
            member=node.member,
            leaders=node.leaders,
            clock_offset=node.clock_offset.ToTimedelta(),
            clock_alarm=node.clock_alarm,
            standing=node.standing or None,
            gateway_only=node.gateway_only,
            ready=node.ready,
            replicas=node.replicas,
            format_version=node.format_version or None,
            certificate_expire_time=optional_instant(node, "certificate_expire_time"),
        )


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    """One node's replica of a Raft group, and how far it has applied the log."""

    node_id: str
    role: str
    applied_index: int


@dataclass(frozen=True, slots=True)
class DominantKey:
    """A key that has most of a partition's writes or bytes. No split can part its tasks."""

    tenant: str
    key: str
    percent: int

    @classmethod
    def of(cls, found: cluster_service_pb2.DominantKey) -> Self | None:
        return cls(found.tenant, found.key, found.percent) if found.tenant else None


@dataclass(frozen=True, slots=True)
class GroupStatus:
    """One Raft group: a partition, or the catalog. Only a partition's leader knows its size."""

    id: int
    leader_node_id: str | None
    term: int
    replicas: list[ReplicaStatus]
    first_slot: int
    last_slot: int
    stored_bytes: int | None = None
    hot_key: DominantKey | None = None
    large_key: DominantKey | None = None

    @classmethod
    def of(cls, group: cluster_service_pb2.GroupStatus) -> Self:
        return cls(
            id=group.id,
            leader_node_id=group.leader_node_id or None,
            term=group.term,
            replicas=[ReplicaStatus(r.node_id, r.role, r.applied_index) for r in group.replicas],
            first_slot=group.first_slot,
            last_slot=group.last_slot,
            stored_bytes=group.stored_bytes if group.HasField("stored_bytes") else None,
            hot_key=DominantKey.of(group.hot_key),
            large_key=DominantKey.of(group.large_key),
        )


@dataclass(frozen=True, slots=True)
class ClusterPolicy:
    """How the cluster places its replicas, and when it splits partitions.

    If `replace_dead_after` is None, an unreachable node keeps its replicas until it is removed.
    """

    replicas: int
    auto_rebalance: bool
    replace_dead_after: timedelta | None
    move_bytes_per_s: int
    auto_split: bool
    split_above_bytes: int

    @classmethod
    def of(cls, policy: cluster_service_pb2.ClusterPolicy) -> Self:
        return cls(
            replicas=policy.replicas,
            auto_rebalance=policy.auto_rebalance,
            replace_dead_after=policy.replace_dead_after.ToTimedelta() or None,
            move_bytes_per_s=policy.move_bytes_per_second,
            auto_split=policy.auto_split,
            split_above_bytes=policy.split_above_bytes,
        )


@dataclass(frozen=True, slots=True)
class Move:
    """A Raft group whose replicas are moving between nodes.

    `group` is a partition, or 0 for the catalog. The byte counts are those of the checkpoint that
    is being copied.
    """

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
class Split:
    """A split that is planned or under way. The slots are those that `new_partition` gets."""

    partition: int
    new_partition: int
    first_slot: int
    last_slot: int
    stage: str
    copied_percent: int

    @classmethod
    def of(cls, split: cluster_service_pb2.Split) -> Self:
        return cls(*(getattr(split, each.name) for each in fields(cls)))


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    """The cluster as the node `node_id` sees it. `cluster_id` is None until it is initialised."""

    cluster_id: str | None
    node_id: str
    available: bool
    nodes: list[NodeStatus]
    catalog: GroupStatus | None
    partitions: list[GroupStatus]
    alarms: list[str]
    moves: list[Move]
    policy: ClusterPolicy | None
    map_version: int
    format_version: int
    splits: list[Split]

    @classmethod
    def of(cls, status: cluster_service_pb2.ClusterStatus) -> Self:
        return cls(
            cluster_id=status.cluster_id or None,
            node_id=status.node_id,
            available=status.available,
            nodes=[NodeStatus.of(node) for node in status.nodes],
            catalog=GroupStatus.of(status.catalog) if status.HasField("catalog") else None,
            partitions=[GroupStatus.of(group) for group in status.partitions],
            alarms=list(status.alarms),
            moves=[Move.of(move) for move in status.moves],
            policy=ClusterPolicy.of(status.policy) if status.HasField("policy") else None,
            map_version=status.map_version,
            format_version=status.format_version,
            splits=[Split.of(split) for split in status.splits],
        )


@dataclass(frozen=True, slots=True)
class GroupVerification:
    """The digest of each replica's state at log entry `index`, by node id; None if it gave none."""

    id: int
    consistent: bool
    index: int
    digests: dict[str, str | None]

    @classmethod
    def of(cls, group: cluster_service_pb2.GroupVerification) -> Self:
        digests = {node: digest or None for node, digest in sorted(group.digests.items())}
        return cls(group.id, group.consistent, group.index, digests)


@dataclass(frozen=True, slots=True)
class Verification:
    """The result of `verify_cluster`: `consistent` if all replicas answered and agreed."""

    consistent: bool
    groups: list[GroupVerification]

    @classmethod
    def of(cls, response: cluster_service_pb2.VerifyClusterResponse) -> Self:
        groups = [GroupVerification.of(group) for group in response.groups]
        return cls(all(group.consistent for group in groups), groups)


@dataclass(frozen=True, slots=True)
class QueueStatus:
    """How many tasks a queue holds. `queued` is the part of `pending` that is due."""

    name: str
    pending: int
    queued: int
    running: int
    paused: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    skipped: int
    is_paused: bool  # the queue itself

    @classmethod
    def of(cls, counts: cluster_service_pb2.QueueCounts) -> Self:
        return cls(*(getattr(counts, each.name) for each in fields(cls)))


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker that is connected to the cluster. Empty `types` means that it serves every type."""

    name: str
    session_id: str
    queues: list[str]
    types: list[str]
    lease: timedelta
    slots: int
    prefetch: int
    leased: int
    node: str
    connect_time: datetime
    host: str
    cpu_cores: float | None
    memory_bytes: int | None
    slots_taken: int = 0
    """`leased`, with each batch counted as one. Prefetching can make it more than `slots`."""
    batch_sizes: dict[str, int] = field(default_factory=dict)
    """The `max_size` of each type that it runs in batches."""

    @classmethod
    def of(cls, connected: worker_service_pb2.ConnectedWorker) -> Self:
        worker, has_told = connected.worker, connected.HasField("resources")
        return cls(
            name=worker.name,
            session_id=worker.session_id,
            queues=list(worker.queues) or [limits.DEFAULT_QUEUE],
            types=list(worker.types),
            lease=worker.lease_duration.ToTimedelta(),
            slots=connected.capacity.slots,
            prefetch=connected.capacity.prefetch,
            leased=connected.leased,
            node=connected.node,
            connect_time=instant_of(connected.connect_time),
            host=worker.host,
            cpu_cores=connected.resources.cpu_cores if has_told else None,
            memory_bytes=connected.resources.memory_bytes if has_told else None,
            slots_taken=connected.slots_taken
            if connected.HasField("slots_taken")
            else connected.leased,
            batch_sizes={each.type: each.max_size for each in connected.capacity.batch_types},
        )

    def serves(self, queue: str, task_type: str) -> bool:
        return queue in self.queues and (not self.types or task_type in self.types)
