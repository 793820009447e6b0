"""`Task`, the snapshot of a task that the SDK returns, and the errors for one with no result."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from raftsched import limits
from raftsched.client.enums import EntryKind, Outcome, Priority, State, wire_name
from raftsched.client.tasks.options import RunOptions, options_in
from raftsched.client.values import codecs, payloads
from raftsched.client.values.times import instant_of, optional_instant
from raftsched.errors import FailedPrecondition, RaftschedError
from raftsched.v1 import task_pb2

STATES = {task_pb2.State.Value(wire_name(state)): state for state in State}
ENTRY_KINDS = {task_pb2.EntryKind.Value(wire_name(kind)): kind for kind in EntryKind}
_OUTCOMES = {task_pb2.Outcome.Value(wire_name(outcome)): outcome for outcome in Outcome}
_PRIORITIES = {task_pb2.Priority.Value(wire_name(priority)): priority for priority in Priority}


class TaskError(RaftschedError):
    """A task has no result, because it has not succeeded."""

    task: "Task"


class TaskNotFinished(TaskError):
    """The task had not finished when it was read."""

    default_reason = "TASK_NOT_FINISHED"


class TaskFailed(TaskError):
    """The task is in the dead-letter queue."""

    default_reason = "TASK_FAILED"


class TaskCancelled(TaskError):
    """The task was cancelled."""

    default_reason = "TASK_CANCELLED"


class TaskExpired(TaskError):
    """The task's start deadline passed."""

    default_reason = "TASK_EXPIRED"


class TaskSkipped(TaskError):
    """A rule decided that the task must not run."""

    default_reason = "TASK_SKIPPED"


_TASK_ERRORS: dict[State, type[TaskError]] = {
    State.FAILED: TaskFailed,
    State.CANCELLED: TaskCancelled,
    State.EXPIRED: TaskExpired,
    State.SKIPPED: TaskSkipped,
}


@dataclass(frozen=True, slots=True)
class Attempt:
    """One lease of a task to a worker. `end_time` and `outcome` are None while it runs."""

    number: int
    generation: int
    worker: str
    fencing_token: int
    start_time: datetime | None
    end_time: datetime | None
    outcome: Outcome | None
    error: str | None

    @classmethod
    def of(cls, attempt: task_pb2.Attempt) -> Self:
        return cls(
            number=attempt.number,
            generation=attempt.generation,
            worker=attempt.worker,
            fencing_token=attempt.fencing_token,
            start_time=optional_instant(attempt, "start_time"),
            end_time=optional_instant(attempt, "end_time"),
            outcome=_OUTCOMES.get(attempt.outcome),
            error=attempt.error or None,
        )


@dataclass(frozen=True, slots=True)
class Progress:
    """How many of a task's children, or of its dependencies, are in each state."""

    total: int
    unfinished: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    skipped: int
    tolerated: int = 0
    """How many of the skipped ones had a failure that their workflow handles or allows."""


@dataclass(frozen=True, slots=True)
class RunDetails:
    """The fields of a task that is a workflow's run."""

    version: int | None
    """None if it is ad hoc, or has not yet begun."""
    followers: list[str]
    """The runs that its end has started."""
    compensation: str | None
    """A step that has run because another failed."""


@dataclass(frozen=True, slots=True)
class AwaitedEntry:
    """A journal entry that a suspended task waits for, at most until `wake_time`."""

    position: int
    kind: EntryKind
    name: str
    wake_time: datetime | None


@dataclass(frozen=True, slots=True)
class JournalSummary:
    """The state of a durable function. `Client.journal` gives its entries."""

    entries: int
    signals: int
    """How many signals it has not received."""
    waits_for: list[AwaitedEntry]
    """Empty unless it is suspended. Any one of them wakes it."""
    cancelling: bool
    """It was cancelled, and ends once it has run its compensating steps."""
    unfinished_children: int

    @classmethod
    def of(cls, summary: task_pb2.JournalSummary) -> Self:
        waits = [
            AwaitedEntry(
                each.position,
                ENTRY_KINDS[each.kind],
                each.name,
                optional_instant(each, "wake_time"),
            )
            for each in summary.waits_for
        ]
        return cls(
            summary.entries, summary.signals, waits, summary.cancelling, summary.unfinished_children
        )


class Task:
    """A snapshot, which never changes and does no I/O. Fields are decoded when they are read."""

    __slots__ = ()

    @property
    def _message(self) -> task_pb2.Task:
        raise NotImplementedError

    @property
    def id(self) -> str:
        return self._message.id

    @property
    def state(self) -> State:
        return STATES[self._message.state]

    @property
    def created(self) -> bool:
        """True if the submission that returned this task made it."""
        return False

    @property
    def tenant(self) -> str:
        return self._message.tenant

    @property
    def type(self) -> str:
        return self._message.type

    @property
    def key(self) -> str | None:
        return self._message.key or None

    @property
    def queue(self) -> str:
        return self._message.options.queue or limits.DEFAULT_QUEUE

    @property
    def priority(self) -> Priority:
        return _PRIORITIES.get(self._message.options.priority, Priority.NORMAL)

    @property
    def labels(self) -> dict[str, str]:
        return dict(sorted(self._message.options.labels.items()))

    @property
    def headers(self) -> dict[str, str]:
        return dict(sorted(self._message.options.headers.items()))

    @property
    def content_type(self) -> str:
        return self._message.options.content_type or limits.DEFAULT_CONTENT_TYPE

    @property
    def options(self) -> RunOptions:
        """How it is run, as keyword arguments that `submit` takes."""
        return options_in(self._message.options)

    @property
    def scheduled_time(self) -> datetime:
        """When its current or next attempt is due."""
        return instant_of(self._message.scheduled_time)

    @property
    def expire_time(self) -> datetime | None:
        return optional_instant(self._message, "expire_time")

    @property
    def create_time(self) -> datetime | None:
        return optional_instant(self._message, "create_time")

    @property
    def finish_time(self) -> datetime | None:
        return optional_instant(self._message, "finish_time")

    @property
    def submitter(self) -> str | None:
        return self._message.submitter or None

    @property
    def version(self) -> int | None:
        return self._message.version or None

    @property
    def generation(self) -> int | None:
        return self._message.generation or None

    @property
    def idempotency_key(self) -> str | None:
        return self._message.idempotency_key or None

    @property
    def replacement_pending(self) -> bool:
        return self._message.replacement_pending

    @property
    def failure_tolerated(self) -> bool:
        """Whether it is SKIPPED because it failed, and its workflow handles or allows that."""
        return self._message.failure_tolerated

    @property
    def parent(self) -> str | None:
        """The id of the task whose shard, copy or step this is."""
        return self._message.parent or None

    @property
    def children(self) -> Progress | None:
        return _progress(self._message, "children")

    @property
    def depends_on(self) -> list[str]:
        """As it was submitted. A step's are in its run's graph."""
        return list(self._message.depends_on)

    @property
    def dependencies(self) -> Progress | None:
        return _progress(self._message, "dependencies")

    @property
    def run(self) -> RunDetails | None:
        if not self._message.HasField("run"):
            return None
        run = self._message.run
        return RunDetails(run.version or None, list(run.followers), run.compensation or None)

    @property
    def journal(self) -> JournalSummary | None:
        """None unless it has made a durable call or has been sent a signal."""
        message = self._message
        return JournalSummary.of(message.journal) if message.HasField("journal") else None

    @property
    def result_too_large(self) -> bool:
        """Its children's results are too large together, so it has none of its own."""
        return self._message.result_too_large

    @property
    def error(self) -> str | None:
        """Why it finished without succeeding, or why it is being retried."""
        return self._message.error or None

    @property
    def attempts(self) -> list[Attempt]:
        """Its latest attempts, oldest first."""
        return [Attempt.of(attempt) for attempt in self._message.attempts]

    @property
    def raw_payload(self) -> bytes:
        return self._message.payload

    @property
    def payload(self) -> Any:
        """The payload's value if it is JSON, and otherwise its bytes."""
        is_json = self.content_type.partition(";")[0].endswith(("/json", "+json"))
        data = _readable(self.raw_payload, "payload")
        return _decoded(data) if is_json else data

    @property
    def raw_result(self) -> bytes:
        self.raise_unless_succeeded()
        if self.result_too_large:
            raise left_out("result", "it is too large, so read those of its children")
        return self._message.result

    @property
    def result(self) -> Any:
        """What the handler returned. Raises a TaskError unless the task has succeeded."""
        return value_of(self.raw_result, "result")

    def raise_unless_succeeded(self) -> None:
        if self.state is not State.SUCCEEDED:
            cause = f": {self.error}" if self.error else ""
            kind = _TASK_ERRORS.get(self.state, TaskNotFinished)
            error = kind(f"task {self.id} is {self.state}{cause}")
            error.task = self
            raise error

    def __repr__(self) -> str:
        return f"Task(id={self.id!r}, type={self.type!r}, state={self.state})"


class StoredTask(Task):
    """A task that was read whole."""

    __slots__ = ("_message",)
    _message: task_pb2.Task

    def __init__(self, message: task_pb2.Task) -> None:
        self._message = message


class ListedTask(StoredTask):
    """A task that was listed without its payload and result."""

    __slots__ = ()

    @property
    def raw_payload(self) -> bytes:
        raise left_out("payload", "list with with_payloads=True")

    @property
    def raw_result(self) -> bytes:
        self.raise_unless_succeeded()
        raise left_out("result", "list with with_payloads=True")


def left_out(field: str, fix: str) -> FailedPrecondition:
    return FailedPrecondition(f"this answer left out the task's {field}; {fix}", "LEFT_OUT")


def value_of(data: bytes, field: str) -> Any:
    """The value of stored JSON, or else the bytes themselves."""
    return _decoded(_readable(data, field))


def _progress(message: Any, field: str) -> Progress | None:
    if not message.HasField(field):
        return None
    return Progress(*(getattr(getattr(message, field), name) for name in Progress.__slots__))


def _readable(data: bytes, field: str) -> bytes:
    if codecs.holds_encoded(data):
        raise FailedPrecondition(
            f"the task's {field} is encoded, and this client has no codec that can decode it",
            "ENCODED",
        )
    return data


def _decoded(data: bytes) -> Any:
    """Producers and workers in other languages may send any bytes."""
    try:
        return payloads.decode(data)
    except ValueError:
        return data
