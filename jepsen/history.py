"""The events that a run records. They are all that the checkers are given.

Times are true time in microseconds, never a node's own clock. The order of events means nothing.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Self

from msgspec import DecodeError, Struct, json

from jepsen.random_functions import ORIGIN_LABEL, Operation
from jepsen.random_graphs import Vertex
from raftsched.client.enums import (
    EntryKind,
    EntryStatus,
    Outcome,
    RunCause,
    State,
    StepFailure,
    StepRule,
)
from raftsched.client.schedules.records import ScheduleRun
from raftsched.client.tasks.journals import JournalEntry
from raftsched.client.tasks.records import Task
from raftsched.errors import (
    AlreadyExists,
    FailedPrecondition,
    NotFound,
    OutcomeUnknown,
    VersionConflict,
)
from raftsched.limits import MILLISECOND_US, SECOND_US


class _Event(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="event", tag=str.lower):
    pass


class Setup(_Event, frozen=True):
    """The settings by which a run is judged. A history without this event has the defaults."""

    title: str = ""
    checkers: tuple[str, ...] = ()  # The checkers to run. If empty, all that apply are run.
    lateness_us: int = SECOND_US
    recovery_us: int = 5 * SECOND_US  # For this long after a fault, it still excuses delays.
    lead_us: int = 50 * MILLISECOND_US  # A lease may be committed this long before it is due.
    optional: tuple[str, ...] = ()  # Checkers that are left out if they have nothing to judge.


class Verb(StrEnum):
    SUBMIT = auto()
    CANCEL = auto()
    RESCHEDULE = auto()
    GET = auto()


class Answer(StrEnum):
    OK = auto()
    NOT_FOUND = auto()
    REFUSED = auto()  # The task's state forbids it, or the id is taken.
    NOT_DONE = auto()  # The client was told that nothing was changed.
    UNKNOWN = auto()  # It may take effect at any later time, or never.

    @classmethod
    def of(cls, error: Exception) -> "Answer":
        if isinstance(error, NotFound):
            return cls.NOT_FOUND
        if isinstance(error, AlreadyExists | FailedPrecondition | VersionConflict):
            return cls.REFUSED
        is_certain = getattr(error, "retryable", False) and not isinstance(error, OutcomeUnknown)
        return cls.NOT_DONE if is_certain else cls.UNKNOWN


class Seen(Struct, frozen=True, gc=False, array_like=True):
    """A task as an answer showed it."""

    state: State
    due_us: int
    version: int
    token: int = 0  # The fencing token of its latest lease.

    @classmethod
    def of(cls, task: Task) -> Self:
        attempts = task.attempts
        due_us = round(task.scheduled_time.timestamp() * SECOND_US)
        token = attempts[-1].fencing_token if attempts else 0
        return cls(task.state, due_us, task.version or 0, token)


class Call(_Event, frozen=True):
    """One call by a client, with all of its tries."""

    verb: Verb
    task: str
    began_us: int
    ended_us: int
    answer: Answer
    seen: Seen | None = None  # A submission's answer shows too little to have one.
    due_us: int = 0  # What a submit or reschedule asked for.
    # The remaining fields are set only for a submission.
    created: bool = True
    at_most_once: bool = False
    neglected: bool = False  # Its worker is late and silent on purpose.
    amount: int = 0  # What its handler posts to the ledger.


class Start(_Event, frozen=True):
    """A handler began."""

    task: str
    token: int
    at_us: int
    due_us: int  # The due time that the worker was told.
    worker: str = ""


class Receipt(_Event, frozen=True):
    """The cluster's answer to a worker's report."""

    task: str
    token: int
    outcome: Outcome
    accepted: bool
    sent_us: int  # The report's first send was no earlier.
    result: str = ""
    is_mismatch: bool = False  # A failure that the cluster may record as a release.


class Attempt(Struct, frozen=True, gc=False, array_like=True):
    token: int
    outcome: Outcome | None


class Final(_Event, frozen=True):
    """A task as it was read after healing. `seen` is None if there is no such task."""

    task: str
    at_us: int  # When the read ended.
    seen: Seen | None
    attempts: tuple[Attempt, ...] = ()
    result: str = ""
    failure_tolerated: bool = False

    @classmethod
    def of(cls, task: Task, at_us: int) -> Self:
        attempts = tuple(Attempt(each.fencing_token, each.outcome) for each in task.attempts)
        result = task.raw_result.decode(errors="replace") if task.state is State.SUCCEEDED else ""
        return cls(task.id, at_us, Seen.of(task), attempts, result, task.failure_tolerated)


class Fault(_Event, frozen=True):
    """From a fault's start until it was healed. With no evidence, it is taken to have missed."""

    kind: str
    began_us: int
    ended_us: int
    detail: str = ""
    evidence: str = ""


class Incident(_Event, frozen=True):
    """Something that no fault accounts for, such as a process that died unexpectedly."""

    at_us: int
    what: str


class Posting(_Event, frozen=True):
    """A row of the ledger at the end."""

    idempotency_key: str
    task: str
    token: int
    amount: int


class Balance(_Event, frozen=True):
    """The ledger's total at the end. Handlers update it separately from the rows."""

    amount: int


class Digests(_Event, frozen=True):
    """A group's replicas at one log index, by node. One that did not answer has an empty digest."""

    group: int
    index: int
    digests: dict[str, str]


class Owners(_Event, frozen=True):
    """One view of the partitions at rest: each with its first and end slot, and all their tasks."""

    source: str
    slots: tuple[tuple[int, int, int], ...]
    tasks: tuple[str, ...] = ()


class Declared(_Event, frozen=True):
    """The call that created a schedule with evenly spaced ticks.

    Later updates change neither its ticks nor its overlap rule.
    """

    schedule: str
    ended_us: int
    answer: Answer
    first_us: int
    last_us: int
    every_us: int
    may_overlap: bool


class Requested(_Event, frozen=True):
    """A call that asked a schedule for extra runs: a trigger, or a backfill of these ticks."""

    schedule: str
    answer: Answer
    cause: RunCause
    first_us: int = 0
    last_us: int = 0


class Occurrence(Struct, frozen=True, gc=False, array_like=True):
    task: str
    tick_us: int
    cause: RunCause = RunCause.TICK


class Skipped(Struct, frozen=True, gc=False, array_like=True):
    first_us: int
    last_us: int
    count: int


class Listed(_Event, frozen=True):
    """A schedule's runs and skips, as they were read after its last tick."""

    schedule: str
    runs: tuple[Occurrence, ...] = ()
    skips: tuple[Skipped, ...] = ()
    exists: bool = True
    created_us: int = 0  # The creation time that the cluster reports, if it was read.

    @classmethod
    def of(cls, schedule: str, listed: Sequence[ScheduleRun], created_us: int = 0) -> Self:
        runs, skips = [], []
        for run in listed:
            first_us = round(run.tick_time.timestamp() * SECOND_US)
            last_us = round(run.last_tick_time.timestamp() * SECOND_US)
            if run.task is None:
                skips.append(Skipped(first_us, last_us, run.count))
            else:
                runs.append(Occurrence(run.task.id, first_us, run.cause))
        return cls(schedule, tuple(runs), tuple(skips), created_us=created_us)


class Limit(_Event, frozen=True):
    """A call that set the limits on a scope (a queue, a type or a key). Zero is no limit."""

    scope: str
    began_us: int
    ended_us: int
    answer: Answer
    max_running: int = 0
    per_s: float = 0
    burst: int = 0


class Under(_Event, frozen=True):
    """The scopes whose limits a task is under."""

    task: str
    scopes: tuple[str, ...]


class Leased(_Event, frozen=True):
    """A lease of a limited task, with the time that the cluster recorded for it."""

    task: str
    token: int
    at_us: int

    @classmethod
    def all_of(cls, task: Task) -> list[Self]:
        return [
            cls(task.id, each.fencing_token, round(each.start_time.timestamp() * SECOND_US))
            for each in task.attempts
            if each.start_time
        ]


class Probe(_Event, frozen=True):
    """As many long tasks as a scope allows, submitted together after healing."""

    scope: str
    tasks: tuple[str, ...]


class Ordered(_Event, frozen=True):
    """A task of an ordered queue. One client sends a key's tasks, in the order of `position`."""

    task: str
    key: str
    position: int


class Repeated(_Event, frozen=True):
    """One of a client's submissions of a debounced task or a singleton, which returns `value`."""

    task: str
    value: str
    began_us: int
    answer: Answer
    joined: bool = False  # The singleton was unfinished, so this changed nothing.


class Launched(_Event, frozen=True):
    """A call that submitted a durable function."""

    task: str
    answer: Answer


class Place(Struct, frozen=True, gc=False, array_like=True, order=True):
    """Names an entry of a journal. `round` is how often the function had started afresh."""

    round: int
    kind: EntryKind
    name: str
    count: int

    @classmethod
    def of(cls, entry: Operation | JournalEntry, round: int) -> Self:
        return cls(round, entry.kind, entry.name, entry.count)

    def of_joined(self, child: str) -> "Place":
        """The part of a join that concerns one of its children."""
        return Place(self.round, self.kind, child, self.count)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}#{self.count + 1} of round {self.round}"


class Tried(_Event, frozen=True):
    """A step's code ran to its end, or an attempt reached a sleep or a receive."""

    task: str
    token: int
    place: Place
    at_us: int
    value: str = ""  # What this run of the step returned or raised. No other run has the same.
    until_us: int = 0  # The end that this attempt would give the wait.


class Decided(_Event, frozen=True):
    """How a durable call ended, as an attempt was told. For a client's read, `token` is zero."""

    task: str
    token: int
    place: Place
    at_us: int
    status: EntryStatus
    value: str = ""  # A step's value, a signal's, a started child's id or a joined one's result.

    @staticmethod
    def outcome_of(entry: JournalEntry) -> tuple[EntryStatus, str]:
        if entry.status in (EntryStatus.CANCELLED, EntryStatus.REFUSED):
            return entry.status, ""
        if entry.kind is EntryKind.CHILD:
            return EntryStatus.STARTED, entry.child_id or ""
        if entry.status is EntryStatus.FAILED:  # The value ends the step's traceback.
            return entry.status, (entry.error or "").strip().rpartition(" ")[2]
        return entry.status, entry.raw_result.decode()


class Signalled(_Event, frozen=True):
    """A call that sent a signal. Calls with the same `value` are repeats of one signal."""

    task: str
    name: str
    value: str
    began_us: int
    ended_us: int
    answer: Answer


class Journal(_Event, frozen=True):
    """A function's decided entries, but for joins, and the names of the signals in its mailbox."""

    task: str
    round: int
    entries: tuple[Decided, ...] = ()
    waiting: tuple[str, ...] = ()
    origin: str = ""  # For a child, the start that made it.

    @classmethod
    def of(cls, task: Task, entries: Iterable[JournalEntry], waiting: Iterable[str]) -> Self:
        round = (task.generation or 1) - 1
        decided = tuple(
            Decided(task.id, 0, Place.of(entry, round), 0, *Decided.outcome_of(entry))
            for entry in entries
            if entry.status is not EntryStatus.PENDING and entry.kind is not EntryKind.JOIN
        )
        return cls(task.id, round, decided, tuple(waiting), task.labels.get(ORIGIN_LABEL, ""))


class Restored(_Event, frozen=True):
    """What a second cluster held after a backup of this one was restored into it."""

    backup_began_us: int
    restore_began_us: int
    finished: tuple[str, ...]
    unfinished: tuple[str, ...]
    lowest_token: int  # The lowest fencing token that the second cluster gave out.
    leased: tuple[str, ...] = ()  # The restored tasks that it gave to a worker.
    journals: tuple[Journal, ...] = ()


class Planned(_Event, frozen=True):
    """A run, a step or a task of a graph, and the answer to the call that was to make it."""

    task: str
    answer: Answer
    depends_on: tuple[str, ...] = ()
    rule: StepRule = StepRule.ALL_SUCCEEDED
    children: int = 0
    broadcast: bool = False
    may_retry: bool = False  # A client retries this run.
    failure: StepFailure = StepFailure.FATAL

    @classmethod
    def of(cls, vertex: Vertex, prefix: str, answer: Answer) -> Self:
        depends_on = tuple(prefix + each for each in vertex.depends_on)
        shape = vertex.rule, vertex.shards, vertex.broadcast
        return cls(prefix + vertex.name, answer, depends_on, *shape, failure=vertex.failure)

    @classmethod
    def of_run(cls, run: str, graph: list[Vertex], answer: Answer, may_retry: bool) -> list[Self]:
        steps = [cls.of(vertex, f"{run}~", answer) for vertex in graph]
        return [cls(run, answer, children=len(graph), may_retry=may_retry), *steps]


_OfTasks = Call | Start | Receipt | Final | Posting | Planned | Ordered | Repeated
_OfFunctions = Launched | Tried | Decided | Signalled | Journal
_OfLimits = Limit | Under | Leased | Probe
_OfSchedules = Declared | Requested | Listed
_OfCluster = Fault | Incident | Digests | Owners | Restored
Event = Setup | _OfTasks | _OfFunctions | _OfSchedules | _OfLimits | _OfCluster | Balance

_decode = json.Decoder(Event).decode


def line_of(event: Event) -> bytes:
    return json.encode(event) + b"\n"


def write(path: Path, events: Iterable[Event]) -> None:
    with path.open("wb") as file:
        file.writelines(map(line_of, events))


def read(path: Path) -> list[Event]:
    events: list[Event] = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    events.append(_decode(line))
            except (DecodeError, UnicodeDecodeError) as error:
                raise ValueError(f"{path}, line {number}: not an event: {error}") from None
    return events
