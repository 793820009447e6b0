"""The API's enumerations. Each member is also the string that a user types or reads."""

import re
import reprlib
from enum import StrEnum, auto
from functools import cache
from typing import TypeVar

from raftsched.errors import InvalidArgument

E = TypeVar("E", bound=StrEnum)


class State(StrEnum):
    """Where a task is in its life."""

    WAITING = "WAITING"
    SCHEDULED = "SCHEDULED"
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    RETRYING = "RETRYING"
    PAUSED = "PAUSED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    EXPIRED = "EXPIRED"
    SKIPPED = "SKIPPED"

    @property
    def finished(self) -> bool:
        return self in _FINISHED


_FINISHED = {State.SUCCEEDED, State.FAILED, State.CANCELLED, State.EXPIRED, State.SKIPPED}


class Outcome(StrEnum):
    """How an attempt ended."""

    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    FAILED_PERMANENTLY = "FAILED_PERMANENTLY"
    TIMED_OUT = "TIMED_OUT"
    SNOOZED = "SNOOZED"
    RELEASED = "RELEASED"
    LEASE_LOST = "LEASE_LOST"
    CANCELLED = "CANCELLED"
    SUSPENDED = "SUSPENDED"
    RESTARTED = "RESTARTED"


class Priority(StrEnum):
    """Which of a queue's due tasks go first."""

    CRITICAL = auto()
    HIGH = auto()
    NORMAL = auto()
    LOW = auto()


class Backoff(StrEnum):
    """How the wait between attempts changes. NONE means that there is only one attempt."""

    NONE = auto()
    FIXED = auto()
    EXPONENTIAL = auto()


class Sort(StrEnum):
    """The order of a list of tasks."""

    ID = auto()
    NEWEST = auto()
    OLDEST = auto()


# In the enums below, the members must stay in the order of their numbers in the proto files.


class OnDeadLetter(StrEnum):
    """Whether a dead letter in an ordered queue holds up the later tasks of its key."""

    HOLD = auto()
    CONTINUE = auto()


class ScheduleState(StrEnum):
    """Whether a schedule is making runs."""

    ACTIVE = "ACTIVE"
    PAUSED = "PAUSED"
    FINISHED = "FINISHED"


class Misfire(StrEnum):
    """What becomes of ticks that were missed."""

    SKIP = auto()
    ONCE = auto()
    ALL = auto()


class Overlap(StrEnum):
    """What a schedule does at a tick while an earlier run is unfinished."""

    SKIP = auto()
    QUEUE = auto()
    REPLACE = auto()
    ALLOW = auto()


class SkipReason(StrEnum):
    """Why ticks did not run."""

    MISFIRE = auto()
    TOO_OLD = auto()
    OVERLAP = auto()
    BACKLOG = auto()
    PAUSED = auto()
    UPDATED = auto()
    DELETED = auto()


class RunCause(StrEnum):
    """What started a schedule's run."""

    TICK = auto()
    TRIGGER = auto()
    BACKFILL = auto()


class PutEffect(StrEnum):
    """What putting a schedule or a workflow did."""

    CREATED = auto()
    UPDATED = auto()
    UNCHANGED = auto()


class StepRule(StrEnum):
    """How a step's dependencies must have ended for it to run."""

    ALL_SUCCEEDED = auto()
    ALL_DONE = auto()
    ANY_FAILED = auto()


class StepFailure(StrEnum):
    """What it means for a run when a step fails for good."""

    FATAL = auto()
    HANDLED = auto()
    ALLOWED = auto()


class WaitReason(StrEnum):
    """Why a task is not running."""

    NOT_DUE = auto()
    JITTER = auto()
    BACKOFF = auto()
    DEPENDENCY = auto()
    EARLIER_RUN = auto()
    CHILDREN = auto()
    PAUSED = auto()
    QUEUE_PAUSED = auto()
    RUNNING_LIMIT = auto()
    RATE_LIMIT = auto()
    NO_WORKER = auto()
    WORKERS_BUSY = auto()
    ITS_TURN = auto()
    STILL_RUNNING = auto()
    DEADLOCK = auto()
    SUSPENDED = auto()
    EARLIER_TASK = auto()
    KEY_HELD = auto()
    BATCH = auto()


class EntryKind(StrEnum):
    """What an entry of a durable function's journal records."""

    STEP = auto()
    SLEEP = auto()
    RECEIVE = auto()
    CHILD = auto()
    JOIN = auto()


class EntryStatus(StrEnum):
    """How far a journal entry has come. STARTED and REFUSED are only for children."""

    PENDING = "PENDING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"
    STARTED = "STARTED"
    REFUSED = "REFUSED"


class WebhookFormat(StrEnum):
    """What a webhook's calls look like."""

    RAFTSCHED = auto()
    SLACK = auto()
    PAGERDUTY = auto()
    ALERTMANAGER = auto()


def member_at(kind: type[E], number: int) -> E | None:
    """The member with this proto number, or None if it is unset or from a later release."""
    return dict(enumerate(kind, 1)).get(number)


def member_of(kind: type[E], value: str, field: str) -> E:
    """The member with this name, in any letter case."""
    member = kind.__members__.get(str(value).upper())
    if member is None:
        raise InvalidArgument(
            f"{field} must be one of {', '.join(kind)}; got {reprlib.repr(value)}"
        )
    return member


def wire_name(member: StrEnum) -> str:
    return f"{_upper_snake_case(type(member).__name__)}_{member.name}"


@cache
def _upper_snake_case(name: str) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", name).upper()
