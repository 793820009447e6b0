"""The messages that nodes send to each other, and the requests that a gateway makes of a leader.

They are encoded by position and tag, and nodes of two releases exchange them during an upgrade, so
add new fields last and with defaults. Log commands are defined in `core`, and reach the unions here
through its registry. The messages about leases are in `leader/leasing/messages.py`.
"""

from enum import Enum
from typing import NamedTuple

from msgspec import Raw, Struct

from raftsched import consensus
from raftsched.consensus import ReplicaId, Watermark
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.core.catalog.machine import CatalogWrite, Preview
from raftsched.core.limits.permits.messages import PermitRequest
from raftsched.core.machine.registry import AnyCatalogQuery, AnyInspection, AnyPartitionWrite
from raftsched.core.machine.requests import Mark, Refusal, Request
from raftsched.core.schedules.commands import ScheduleWrite
from raftsched.core.schedules.queries import ScheduleQuery
from raftsched.core.tasks import queries
from raftsched.core.tasks.commands import TaskSnapshot
from raftsched.core.workflows.commands import WorkflowWrite
from raftsched.core.workflows.queries import WorkflowQuery
from raftsched.node.leader.leasing.messages import Heartbeats, Introduce, Pushed, Room, WorkRequest
from raftsched.node.leader.limits.quota_messages import Admit, GetQuotaAccount
from raftsched.node.monitoring import live_attempts
from raftsched.node.monitoring.meters import NodeActivity
from raftsched.node.recovery.messages import RecoveryRequest
from raftsched.storage.interface import Chunk

# Calls to a leader


class Wait(Request[TaskSnapshot | None], tag="wait"):
    """Waits up to `wait_us` for a task to finish, and answers with the task."""

    tenant: str
    id: str
    wait_us: int


class PreferLeader(Request[bool], tag="prefer"):
    """Asks that this node lead the group for a while. Answers whether it leads now."""

    node: NodeId


# Calls to any node


class ReadStale(Request[Raw], tag="stale"):
    """Has any replica answer a query from its own store, which may be behind the leader's."""

    query: queries.Query
    last_child: int = 0  # as in `AsOfSplit`


class Digest(Struct, array_like=True):
    index: int
    hex: str


class GetDigest(Request[Digest], tag="digest"):
    mark: int


class GetMap(Request[ClusterMap | None], tag="map"):
    pass


class FoundCluster(Request[ClusterMap], tag="found"):
    """Asks a node that is in no cluster to start this one.

    Answers with the cluster that it is in.
    """

    proposed: ClusterMap


class PutChunk(Request[None], tag="chunk"):
    """Carries one piece of a checkpoint to a replica that is catching up."""

    recipient: ReplicaId
    transfer: int
    number: int
    chunk: Chunk | None  # None after the last
    total_bytes: int
    is_urgent: bool = False  # It is not held to the policy's rate.


class GetWorkers(Request[list[bytes]], tag="workers"):
    """Answers with ConnectedWorker messages of the public API."""

    tenant: str
    after: str
    limit: int


class GetActivity(Request[NodeActivity], tag="doings"):
    tenant: str


class GetLive(Request[dict[int, live_attempts.LiveAttempt]], tag="live"):
    leases: list[live_attempts.Lease]


WorkflowRequest = WorkflowWrite | WorkflowQuery
ScheduleRequest = ScheduleWrite | ScheduleQuery
QuotaRequest = Admit | GetQuotaAccount
LeaderRequest = (
    AnyPartitionWrite
    | queries.Query
    | ScheduleQuery
    | WorkflowQuery
    | AnyInspection
    | QuotaRequest
    | PermitRequest
    | WorkRequest
    | Wait
)
CatalogRequest = CatalogWrite | Preview | AnyCatalogQuery
GroupRequest = Mark | PreferLeader | GetDigest | ReadStale | PutChunk
NodeRequest = GetMap | FoundCluster | GetWorkers | GetActivity | GetLive | Introduce


class AsOfSplit(Request[Raw], tag="as-of-split"):
    """Wraps a request about all of a partition's slots, to say which the caller thinks they are."""

    last_child: int
    request: LeaderRequest | RecoveryRequest


# Frames


class ReplicaRole(Enum):
    LEADER = "leader"
    FOLLOWER = "follower"
    LEARNER = "learner"
    STOPPED = "stopped"


class ReplicaStatus(Struct, array_like=True, gc=False):
    replica: ReplicaId
    role: ReplicaRole
    term: int
    applied_index: int
    fulfilled_version: int = 0  # of the placement, if the group has committed a move to it
    received_bytes: int = 0  # of a checkpoint that is arriving
    expected_bytes: int = 0
    is_damaged: bool = False  # It still votes, but should not lead.
    # The child of the split that it is preparing, and how far it is. At 100 it is ready.
    split_child: int = 0
    split_percent: int = 0
    is_idle: bool = False  # It needs no heartbeats of its own. See `replication/quiet.py`.


Watermarks = dict[int, tuple[ReplicaId, Watermark]]  # of one node's replicas, by group


class Delays(NamedTuple):
    loop_us: int
    disk_us: int
    links_us: int


class OneKey(Struct, array_like=True, gc=False):
    tenant: str
    key: str
    percent: int  # of the partition's writes or bytes


class Load(Struct, array_like=True, gc=False):
    """What a partition's leader has found. See `splits/load.py`."""

    last_child: int  # It tells which slots the partition had.
    stored_bytes: int
    hot_key: OneKey | None = None
    large_key: OneKey | None = None  # It is past the size for a split, which would not help.
    split_above_bytes: int = 0  # It is past this size, and a split would help.


class PeerStatus(Struct, array_like=True, tag="status"):
    """Sent to the peers at each heartbeat, and at once when a leadership changes."""

    map_version: int
    replicas: dict[int, ReplicaStatus]  # by group
    peer_addresses: list[str]
    clocks_ahead_us: dict[NodeId, int]  # how far ahead, at least; a peer gets only its own
    clock_skewed: bool
    clock_jumped: bool
    is_leaving: bool
    failures: list[str]
    settings_version: tuple[int, int]  # of its copy
    is_ready: bool
    alarms: list[str] = []  # Each completes a sentence that begins "the node's".
    certificate_expires_us: int = 0
    disk_nearly_full: bool = False
    # Release 0.1.0 ignores the fields from here on, and does not send them. The next two differ by
    # recipient; see `replication/old_copy_check.py`.
    watermarks: Watermarks | None = {}  # None until it has the recipient's `your_watermarks`
    # The recipient's, as the sender remembers them. None once the recipient has heard them.
    your_watermarks: Watermarks | None = {}
    # See `monitoring/slowness.py` for the rest.
    slowness: str = ""  # Why the node is slow, worded like an alarm. Empty if it is not.
    delays: Delays | None = None
    is_disk_in_doubt: bool = False
    sent_us: int | None = None  # by its monotonic clock
    echo_us: int | None = None  # `sent_us` of the last status from the recipient
    partitions: int = 0  # in its map. A higher number than one's own tells of a split.
    loads: dict[int, Load] = {}  # of the partitions that it leads
    room: dict[int, Room] = {}  # of its workers, by `Subscription.checksum`
    heard: list[bytes] = []  # as in `Heartbeats`, for the sessions that can wait for a status
    # If set, the status has only the rows that differ from the one with this `sent_us`, and no
    # addresses. See `cluster/statuses.py`.
    base_us: int | None = None


class RaftMessage(Struct, array_like=True, tag="raft"):
    group: int
    sender: ReplicaId
    recipient: ReplicaId
    message: consensus.Message


class PeerCall(Struct, array_like=True, tag="call"):
    number: int
    group: int
    request: (
        LeaderRequest | CatalogRequest | GroupRequest | NodeRequest | RecoveryRequest | AsOfSplit
    )


class PeerReply(Struct, array_like=True, tag="reply"):
    number: int
    refusal: Refusal | None
    answer: Raw


PeerMessage = PeerStatus | RaftMessage | PeerCall | PeerReply | Pushed | Heartbeats


class Frame(Struct, array_like=True):
    """The unit that is sent over a link between two nodes."""

    cluster_id: str
    wall_us: int
    messages: list[PeerMessage]
