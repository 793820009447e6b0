"""The messages that nodes send to each other, and the requests that a gateway makes of a leader.

They are encoded by position and tag, and nodes of two releases exchange them during an upgrade, so
add new fields last and with defaults. Log commands are defined in `core`, and reach the unions here
through its registry.
"""

import zlib
from enum import Enum
from typing import NamedTuple

from msgspec import Raw, Struct, msgpack

from raftsched import consensus
from raftsched.consensus import ReplicaId, Watermark
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.core.catalog.machine import CatalogWrite, Preview
from raftsched.core.limits.permits.messages import PermitRequest
from raftsched.core.machine.registry import AnyCatalogQuery, AnyInspection, AnyPartitionWrite
from raftsched.core.machine.requests import Mark, Refusal, Request
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.schedules.commands import ScheduleWrite
from raftsched.core.schedules.queries import ScheduleQuery
from raftsched.core.tasks import payloads, queries
from raftsched.core.tasks.commands import Complete, TaskSnapshot
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.workflows.commands import WorkflowWrite
from raftsched.core.workflows.queries import WorkflowQuery, context_for_worker
from raftsched.limits import DELIVERY_OVERHEAD_BYTES
from raftsched.node.leader.limits.quota_messages import Admit, GetQuotaAccount
from raftsched.node.monitoring import live_attempts
from raftsched.node.monitoring.meters import NodeActivity
from raftsched.node.recovery.messages import RecoveryRequest
from raftsched.storage import keys
from raftsched.storage.interface import Chunk

# Work for workers

TaskName = tuple[str, str]  # tenant, id


session_name, addressee = keys.session, keys.addressee  # A gateway only passes these on.


class ReadyRange(Struct, array_like=True, gc=False):
    """A number of ready tasks that are due together.

    A lane's last range includes all later ones.
    """

    due_ms: int
    count: int


# The version of a leader's offers: its term, an era within that, and a count of changes.
Version = tuple[int, int, int]
NO_VERSION = 0, 0, 0


class Offers(Struct, array_like=True):
    """The ready tasks that a leader offers to gateways, for the lanes changed since a version."""

    since: Version
    version: Version
    lanes: dict[bytes, list[ReadyRange]]
    has_more: bool


class OfferUpdate(Struct, array_like=True):
    offers: Offers
    detached: list[bytes]  # sessions at the asking node that must attach again


class WatchOffers(Request[OfferUpdate], tag="watch"):
    """A long poll, which the leader answers once the gateway should hear of changed offers."""

    version: Version
    declined: tuple[bytes, ...] = ()  # lanes of the last answer with tasks that it has no room for


class Delivery(Struct, array_like=True, omit_defaults=True, gc=False):
    """A leased task, with all that a worker needs to run it."""

    id: str
    token: int
    spec: bytes
    payload: bytes
    attempt: int
    idempotency_key: str
    due_us: int
    expires_us: int = 0
    alone: bool = False
    trace: bytes = b""
    workflow_context: bytes = b""  # an encoded WorkflowContext, if the task is linked to others
    scheduled_us: int = 0  # zero if it is the same as `due_us`
    tick_us: int = 0  # of a schedule's run
    journal_entries: int = 0
    is_cancel_pending: bool = False
    failures: int = 0
    lost_leases: int = 0
    journal_rewinds: int = 0

    @property
    def size(self) -> int:
        return (
            len(self.payload)
            + len(self.spec)
            + len(self.trace)
            + len(self.workflow_context)
            + DELIVERY_OVERHEAD_BYTES
        )

    @staticmethod
    def all_of(store: WriteBack, leased: list[tuple[bytes, TaskRecord]]) -> list["Delivery"]:
        """The deliveries for a grant's answer, without those whose leases have ended since."""
        running = State.RUNNING
        return [
            Delivery.of(store, key, whole)
            for key, record in leased
            if record.state is running
            and (whole := payloads.whole_unless_replaced(store, key, record))
        ]

    @staticmethod
    def of(store: WriteBack, key: bytes, record: TaskRecord) -> "Delivery":
        if record.apart_bytes:
            record = payloads.whole(store, key, record)
        delivery = Delivery(
            keys.id_of(key),
            record.attempts[-1].token,
            record.spec,
            record.payload,
            record.attempt,
            record.idempotency_key(key),
            record.due_us,
            0 if record.deadline_waived else record.expires_us,
            record.lost_leases > 0 and record.is_kept_apart(),
            record.trace,
        )
        if record.attempt > 1:
            delivery.failures, delivery.lost_leases = record.failures, record.lost_leases
        if record.due_us != record.first_due_us or record.kept_due_us:
            delivery.scheduled_us = record.scheduled_us
        if record.incarnation:
            delivery.tick_us = record.sent_due_us
        if record.durable is not None:
            delivery.journal_entries = record.durable.entries
            delivery.journal_rewinds = record.durable.rewinds
            delivery.is_cancel_pending = record.durable.is_cancel_pending
        if record.links is not None:
            delivery.payload, delivery.workflow_context, delivery.scheduled_us = context_for_worker(
                store, key, record
            )
        return delivery


class Deliveries(Struct, array_like=True):
    """Leased tasks, some of which may not be due yet.

    The gateway holds each back until it is due, counting from `cluster_time_us` at their arrival.
    """

    cluster_time_us: int
    voters: list[NodeId]  # the nodes whose clocks that time is taken from
    tasks: list[Delivery]


class Attached(Struct, array_like=True):
    """How the leases that a worker says it holds compare with the leader's records."""

    ended: dict[int, Outcome]  # held tokens that are no longer live
    exclusive: list[int]  # held tokens that are live, of exclusive tasks
    alone: list[int]  # and of tasks that are kept apart
    critical: list[int]  # and of critical tasks
    missing: Deliveries
    more_missing: bool


class Subscription(Struct, array_like=True):
    """The tenants, queues and task types that a worker serves."""

    tenants: tuple[str, ...]
    queues: tuple[str, ...]
    types: tuple[str, ...]  # empty for all

    def has(self, tenant: str, queue: str, task_type: str) -> bool:
        is_known = not self.types or task_type in self.types
        return is_known and tenant in self.tenants and queue in self.queues

    @property
    def checksum(self) -> int:
        """A short name for it in statuses. A collision only misleads the choice of a gateway."""
        return zlib.crc32(msgpack.encode(self))


class Room(NamedTuple):
    """How many more tasks some workers can take."""

    slots: int
    tasks: int  # with those that they can prefetch


class OpenStream(Struct, array_like=True):
    """A worker's stream, as its gateway describes it to the other nodes."""

    session: bytes
    lease_us: int
    stream_number: int
    stream_id: int  # random
    subscription: Subscription  # It has no queue while the worker drains.


class Introduce(Request[list[tuple[int, bytes]]], tag="introduce"):
    """Tells all the leaders on a node of these streams, so that they need not attach to each.

    The answer lists the partitions that may have leases for a session, each with that session.
    """

    streams: list[OpenStream]

    @property
    def since_format(self) -> int:
        return 2


class Attach(Request[Attached], tag="attach"):
    """Reconciles a worker's tasks with its session's leases, and lets the gateway lease for it.

    Whenever the two may differ, the leader forgets the attachment, which forces another `Attach`.
    """

    session: bytes
    lease_us: int
    stream_number: int
    attachment: int  # random
    held: dict[int, TaskName]  # by token
    max_tasks: int
    max_bytes: int
    subscription: Subscription | None = None  # None if the session will not be heard of again
    stream_id: int = 0


class Leases(Struct, array_like=True):
    deliveries: Deliveries
    offers: Offers


class Lease(Request[Leases | None], tag="lease"):
    """Asks for tasks for one worker. Answers None if its session is not attached."""

    session: bytes
    attachment: int
    worker: str
    wants: dict[bytes, int]  # counts by lane, most urgent first
    max_bytes: int
    known_offers: Version
    # From format 2, a session that has no lease in the partition may attach in the same call.
    attach: Attach | None = None


class SetCredit(Request[int | None], tag="credit"):
    """Lets the leader push tasks to a worker, up to `limit` in all since the session attached.

    It answers with how many it has pushed, once no entry in flight can exceed the limit, or with
    None if the session is not attached.
    """

    session: bytes
    attachment: int
    worker: str
    limit: int

    @property
    def since_format(self) -> int:
        return 2


class Pushed(Struct, array_like=True, tag="pushed"):
    """Tasks that a leader has leased on credit. Only a gateway that gave credit is sent this."""

    partition: int
    session: bytes
    attachment: int
    total: int  # since the session attached, so that a lost push is noticed
    deliveries: Deliveries


class CompleteSoon(Request[list[int]], tag="complete.soon"):
    """A `Complete` that may wait a moment to share a log entry, since it blocks no caller."""

    command: Complete

    @property
    def since_format(self) -> int:
        return 2


class Renew(Request[list[int]], tag="renew"):
    """Extends the leases of these sessions. Answers with the attachments that are not current."""

    sessions: list[tuple[bytes, int]]  # each with its attachment
    stopping: tuple[bytes, ...] = ()  # sessions with a cancelled handler that still runs


class Heartbeats(Struct, array_like=True, tag="heartbeats"):
    """Tells all the leaders on a node that these sessions are alive. It needs format 2."""

    sessions: list[bytes]


# Other calls to a leader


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
WorkRequest = WatchOffers | Attach | Lease | Renew | SetCredit | CompleteSoon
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
