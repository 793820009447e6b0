"""What gateways and leaders tell each other about offers, leases, credit and heartbeats.

As in `node/messages.py`, add new fields last and with defaults.
"""

import zlib
from typing import NamedTuple

from msgspec import Struct, msgpack

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.machine.requests import Request
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import payloads
from raftsched.core.tasks.commands import Complete
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.workflows.queries import context_for_worker
from raftsched.limits import DELIVERY_OVERHEAD_BYTES
from raftsched.storage import keys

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


WorkRequest = WatchOffers | Attach | Lease | Renew | SetCredit | CompleteSoon
