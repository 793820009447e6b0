"""What a partition's log holds, and what applying each command answers.

Tags and the order of fields are part of the storage format.
"""

from enum import IntEnum

from msgspec import Struct

from raftsched.core.machine.requests import Answer as Answer
from raftsched.core.machine.requests import Inspection as Inspection
from raftsched.core.machine.requests import Mark as Mark
from raftsched.core.machine.requests import PartitionCommand, PartitionWrite
from raftsched.core.machine.requests import Refusal as Refusal
from raftsched.core.machine.requests import Request as Request
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.records import WorkflowVersion
from raftsched.errors import NotFound
from raftsched.storage import keys

Queues = tuple[str, ...]  # If there are any, the caller may touch no stored task of another queue.


class NewLinks(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a new task has if it depends on others, or is a workflow's run."""

    depends_on: tuple[str, ...] = ()
    edition: WorkflowVersion | None = None
    digest: bytes = b""  # of an ad hoc graph
    refusal: Refusal | None = None  # for it, unless it turns out to be a repeat

    @staticmethod
    def missing(task_id: str) -> Refusal:
        message = f"depends_on names {task_id!r}, which is no task or has been swept"
        return Refusal.of(NotFound(message, "UNKNOWN_DEPENDENCY"))


class Submission(Struct, array_like=True, omit_defaults=True, gc=False):
    id: str
    spec: int  # Its place in Submit.specs.
    payload: bytes
    due_us: int  # An instant if positive; otherwise a delay, negated.
    expires_us: int = 0
    replace: bool = False
    copy: int = 0  # How many like it came earlier in the call, which may span several commands.
    jitter_us: int = 0  # From its queue, and so no part of what a repeat must match.
    linking: NewLinks | None = None
    own_jitter_us: int = 0  # which `due_us` includes
    trace: bytes = b""


class Stored(Struct, array_like=True, tag="ok", gc=False):
    created: bool
    state: State
    due_us: int


class Submit(PartitionWrite[list[Stored | Refusal]], tag="submit"):
    tenant: str
    submitter: str
    request_id: str
    specs: list[bytes]
    tasks: list[Submission]
    queues: Queues = ()


class Operation(IntEnum):
    CANCEL = 1
    PAUSE = 2
    RESUME = 3
    RESCHEDULE = 4
    RETRY = 5
    REPLAY = 6
    PURGE = 7


class TaskSnapshot(Struct, array_like=True, tag="task", gc=False):
    """A task at one moment."""

    id: str
    state: State
    record: TaskRecord
    parent_payload: bytes = b""  # of a shard or a copy, which stores none of its own

    @property
    def idempotency_key(self) -> str:
        return self.record.idempotency_key(keys.task(decode_spec(self.record.spec).tenant, self.id))


class ChangeTasks(PartitionWrite[list[TaskSnapshot | Refusal | None]], tag="change"):
    """Answers None for a task that is gone, and for all that were done unless `show` is set."""

    tenant: str
    request_id: str
    operation: Operation
    ids: list[str]
    expected_version: int = 0
    due_us: int = 0  # As in Submission.
    show: bool = True
    queues: Queues = ()
    force: bool = False  # Retry even though a step has run to compensate.


class Report(Struct, array_like=True, omit_defaults=True, gc=False):
    id: str
    token: int
    outcome: Outcome
    result: bytes = b""
    error: str = ""
    snooze_us: int = 0
    retry_after_us: int = 0
    log: str = ""


class Complete(PartitionWrite[list[int]], tag="complete"):
    """Answers with the tokens that it refused as stale, by their places in `reports`."""

    tenant: str
    reports: list[Report]
    queues: Queues = ()


# The leader's duties propose the rest. Each names the first segments of an index, as the leader
# saw them; applying it takes whatever they hold by then.


class Fire(PartitionCommand[None], tag="fire"):
    timers: list[bytes]


class KeyRound(Struct, array_like=True):
    """Takes tasks of the keys whose turn it is."""

    turns: list[bytes]  # the first segments of a line
    count: int
    max_bytes: int
    through_ms: int


class GrantOrder(Struct, array_like=True, omit_defaults=True):
    session: bytes
    worker: str
    lease_us: int
    picks: list[tuple[bytes, int]]  # a ready segment, and how many to take from it
    rounds: list[KeyRound] = []


Leased = tuple[bytes, TaskRecord]


class Grant(PartitionCommand[list[list[Leased]]], tag="grant"):
    orders: list[GrantOrder]


class Reclaim(PartitionCommand[None], tag="reclaim"):
    leases: list[bytes]
    outcome: Outcome


class Expire(PartitionCommand[None], tag="expire"):
    deadlines: list[bytes]


class Sweep(PartitionCommand[None], tag="sweep"):
    history: list[bytes]


def resolve_due_us(sent_due_us: int, now_us: int) -> int:
    return sent_due_us if sent_due_us > 0 else now_us - sent_due_us
