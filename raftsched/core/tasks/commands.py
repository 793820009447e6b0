"""The log commands about tasks, and their answers.

Tags and the order of fields are part of the storage format. To find the code that applies a
command, search for `@applies(Name)`.
"""

from enum import IntEnum

from msgspec import Struct

from raftsched.core.machine.requests import (
    PartitionCommand,
    PartitionWrite,
    Refusal,
)
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.records import WorkflowVersion
from raftsched.errors import NotFound
from raftsched.storage import keys

Queues = tuple[str, ...]  # If not empty, the caller may touch only tasks of these queues.


class NewLinks(Struct, array_like=True, omit_defaults=True, gc=False):
    """The extra data of a submitted task that has dependencies or is a workflow's run."""

    depends_on: tuple[str, ...] = ()
    workflow_version: WorkflowVersion | None = None
    digest: bytes = b""  # of an ad hoc graph
    refusal: Refusal | None = None  # the answer to give, unless the submission is a repeat

    @staticmethod
    def missing(task_id: str) -> Refusal:
        message = f"depends_on names {task_id!r}, which is no task or has been swept"
        return Refusal.of(NotFound(message, "UNKNOWN_DEPENDENCY"))


class OutboxRow(Struct, array_like=True, gc=False):
    """The row of an application's outbox that a submitted task comes from. Since format 2."""

    id: str
    after: str  # the id of a row that must be applied first, if any
    age_us: int


class Submission(Struct, array_like=True, omit_defaults=True, gc=False):
    """One task in a `Submit`."""

    id: str
    spec: int  # an index into Submit.specs
    payload: bytes
    due_us: int  # An instant if positive; otherwise a delay, negated.
    expires_us: int = 0
    replace: bool = False
    copy: int = 0  # How many identical tasks came earlier in the call, which may span commands.
    jitter_us: int = 0  # Comes from the queue's defaults, so a repeat need not match it.
    linking: NewLinks | None = None
    own_jitter_us: int = 0  # the jitter that the task asked for, already added to `due_us`
    trace: bytes = b""
    outbox_row: OutboxRow | None = None
    max_delay_us: int | None = None  # Since format 2, like the next.
    singleton: bool = False


class SubmitOutcome(Struct, array_like=True, tag="ok", gc=False):
    created: bool
    state: State
    due_us: int


class Submit(PartitionWrite[list[SubmitOutcome | Refusal]], tag="submit"):
    """Stores new tasks. It answers for each task separately."""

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
    """Applies one operation, such as cancel, to some tasks.

    For each task it answers with a refusal or the changed task. It answers None instead of the task
    if that is gone or `show` is false.
    """

    tenant: str
    request_id: str
    operation: Operation
    ids: list[str]
    expected_version: int = 0
    due_us: int = 0  # As in Submission.
    show: bool = True
    queues: Queues = ()
    # Retry even though a step has run to compensate, or cancel without letting any run.
    force: bool = False
    from_step: str = ""  # for a retry: the first entry of the journal to forget

    @property
    def since_format(self) -> int:
        return 2 if self.from_step else 1


class Report(Struct, array_like=True, omit_defaults=True, gc=False):
    """A worker's account of how one attempt ended."""

    id: str
    token: int
    outcome: Outcome
    result: bytes = b""  # or the next payload, if it starts afresh
    error: str = ""
    snooze_us: int = 0
    retry_after_us: int = 0
    log: str = ""
    # Set on a failure if the payload did not fit the handler. Format 1 ignores it.
    mismatch_wait_us: int = 0
    waits_for: tuple[int, ...] = ()  # positions in its journal, if it is suspended


class Complete(PartitionWrite[list[int]], tag="complete"):
    """Records workers' reports. Answers with the positions of those that it refused as stale."""

    tenant: str
    reports: list[Report]
    queues: Queues = ()


# Only the leader proposes the commands below. Each names the first segments of an index as the
# leader saw them, and acts on whatever those segments hold when it is applied.


class Fire(PartitionCommand[None], tag="fire"):
    """Moves tasks that are due from their timers to their lanes, where workers can lease them."""

    timers: list[bytes]


class KeyRound(Struct, array_like=True):
    """Part of a grant in a queue with key limits: takes tasks from the keys whose turn it is."""

    turns: list[bytes]  # the first segments of a line
    count: int
    max_bytes: int
    through_ms: int


class GrantOrder(Struct, array_like=True, omit_defaults=True):
    """The tasks to lease to one worker session."""

    session: bytes
    worker: str
    lease_us: int
    picks: list[tuple[bytes, int]]  # a ready segment, and how many to take from it
    rounds: list[KeyRound] = []


Leased = tuple[bytes, TaskRecord]


class Grant(PartitionCommand[list[list[Leased]]], tag="grant"):
    """Leases ready tasks to workers. Answers with the leased tasks of each order."""

    orders: list[GrantOrder]


class Reclaim(PartitionCommand[None], tag="reclaim"):
    """Takes back leases whose worker has gone silent, or whose task has run past its timeout."""

    leases: list[bytes]
    outcome: Outcome


class Expire(PartitionCommand[None], tag="expire"):
    """Ends the tasks whose start deadline has passed."""

    deadlines: list[bytes]


class Sweep(PartitionCommand[None], tag="sweep"):
    """Deletes finished tasks and other history whose retention is over."""

    history: list[bytes]


def resolve_due_us(sent_due_us: int, now_us: int) -> int:
    """The instant meant by a due time as sent: itself if positive, or else a negated delay."""
    return sent_due_us if sent_due_us > 0 else now_us - sent_due_us
