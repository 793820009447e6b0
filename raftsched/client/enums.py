"""The API's enumerations. Each member is also the string that a user types or reads."""

import reprlib
from enum import StrEnum, auto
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


def member_of(kind: type[E], value: str, field: str) -> E:
    """The member with this name, in any letter case."""
    member = kind.__members__.get(str(value).upper())
    if member is None:
        raise InvalidArgument(
            f"{field} must be one of {', '.join(kind)}; got {reprlib.repr(value)}"
        )
    return member


def wire_name(member: StrEnum) -> str:
    return f"{type(member).__name__.upper()}_{member.name}"
