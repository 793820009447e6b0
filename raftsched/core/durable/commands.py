"""The log commands about durable functions. All of them need format 2."""

from msgspec import Struct

from raftsched.core.durable.positions import Positions
from raftsched.core.durable.records import Entry
from raftsched.core.machine.requests import PartitionWrite, Refusal
from raftsched.core.tasks.commands import Queues, Submission, Submit

# A child that was given no id gets one that ends in this many hexadecimal digits.
ORIGIN_DIGITS = 24


def submitter_for(parent_id: str) -> str:
    return f"task {parent_id}"


class Begin(Struct, array_like=True, tag="begin", gc=False):
    """Comes before a first step, which may need compensating before it has an entry."""


class StepTry(Struct, array_like=True, tag="step", gc=False):
    run_us: int
    result: bytes = b""
    failed_tries: int = 0
    error: str = ""
    error_details: bytes = b""
    retry_after_us: int | None = None  # None if the failure is final


class Sleep(Struct, array_like=True, tag="sleep", gc=False):
    due_us: int  # As in Submission.


class Receive(Struct, array_like=True, tag="receive", gc=False):
    timeout_us: int | None


class StartChild(Struct, array_like=True, tag="start", gc=False):
    """Makes a child whose id has its parent's root, or else reserves its entry."""

    spec: bytes
    task: Submission
    has_own_id: bool  # Otherwise its origin replaces the end of its id.

    def as_submit(self, tenant: str, parent_id: str, origin: str, queues: Queues) -> Submit:
        return Submit(tenant, submitter_for(parent_id), origin, [self.spec], [self.task], queues)


class ConfirmChild(Struct, array_like=True, tag="confirm", gc=False):
    """Completes a reserved entry with the answer of the child's partition."""

    refusal: Refusal | None


class JoinChildren(Struct, array_like=True, tag="join", gc=False):
    children: Positions


Action = Begin | StepTry | Sleep | Receive | StartChild | ConfirmChild | JoinChildren


class JournalWrite(Struct, array_like=True, gc=False):
    id: str
    token: int
    name: str
    count: int
    action: Action
    is_cancelled: bool = False  # The function is told of its cancel here, and the action is void.
    known_failures: list[int] | None = None  # as of the call, by position; None means all


class Written(Struct, array_like=True, tag="ok", gc=False):
    entry: Entry  # For a `Begin`, a blank one at position zero.
    is_result_as_written: bool = False  # It is then left out of the entry.


class WriteJournal(PartitionWrite[list[Written | Refusal]], tag="journal.write"):
    """Records entries of any of a tenant's tasks. It answers for each write separately."""

    tenant: str
    writes: list[JournalWrite]
    queues: Queues = ()

    @property
    def since_format(self) -> int:
        return 2


class ReservedChild(Struct, array_like=True, gc=False):
    parent_id: str
    position: int
    start: StartChild  # with its final id, and its origin as its outbox row


class MakeChildren(PartitionWrite[list[Refusal | None]], tag="journal.children"):
    """Makes children whose ids have other roots than their parents', each at most once."""

    tenant: str
    children: list[ReservedChild]
    queues: Queues = ()

    @property
    def since_format(self) -> int:
        return 2


class SendSignal(PartitionWrite[Refusal | None], tag="journal.signal"):
    tenant: str
    id: str
    name: str
    payload: bytes
    request_id: str
    signal_id: str = ""
    queues: Queues = ()

    @property
    def since_format(self) -> int:
        return 2
