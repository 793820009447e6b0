"""The table of the options that say how a task is run.

The SDK's checks, the gateway's conversion to and from the stored spec, `raftctl`'s flags and the
keys of task files and apply files are all built from this table. An option is also declared in
three places that cannot be: `TaskOptions` in the proto, `RunOptions` for type checkers, and the
stored `Spec`. tests/test_task_options.py fails when one of them disagrees with the table.
"""

from enum import StrEnum, auto
from typing import Any, NamedTuple

from raftsched import limits


class Kind(StrEnum):
    """The type of an option's value. Each layer has one way to read and to write each kind."""

    NAME = auto()  # Text that follows the rule for names.
    TEXT = auto()  # Any short text.
    CHOICE = auto()  # One of the option's `choices`.
    COUNT = auto()  # A whole number, at least 1.
    FRACTION = auto()  # A number from 0 to 1.
    DURATION = auto()
    FLAG = auto()
    LABELS = auto()
    HEADERS = auto()


class Option(NamedTuple):
    name: str
    """The SDK's keyword and the proto's field. With dashes, it is `raftctl`'s flag."""
    kind: Kind
    default: Any = None
    """In microseconds for a duration."""
    help: str = ""
    """For `raftctl --help`, which adds the default."""
    limit: int = 0
    """The highest value of a count, or the most bytes of a text."""
    choices: tuple[str, ...] = ()
    queue_default: bool = False
    """Whether a queue's settings can replace the default."""
    in_cli: bool = True
    """Whether `raftctl` takes it, as a flag and in files."""
    stored_as: str = ""
    """Its field in `Spec`, if that is not named after the option."""

    @property
    def spec_field(self) -> str:
        return self.stored_as or (f"{self.name}_us" if self.kind is Kind.DURATION else self.name)


# `raftctl task get` prints the options in this order. Add new ones at the end, because the order
# of those with a queue default is part of the storage format; see core/tasks/defaults.py.
_TABLE = (
    Option("queue", Kind.NAME, limits.DEFAULT_QUEUE),
    Option("priority", Kind.CHOICE, "normal", choices=("critical", "high", "normal", "low")),
    Option(
        "max_attempts",
        Kind.COUNT,
        limits.DEFAULT_MAX_ATTEMPTS,
        limit=limits.MAX_ATTEMPTS,
        queue_default=True,
    ),
    Option(
        "backoff",
        Kind.CHOICE,
        "exponential",
        choices=("none", "fixed", "exponential"),
        queue_default=True,
        stored_as="doubling_backoff",
    ),
    Option(
        "retry_delay",
        Kind.DURATION,
        limits.DEFAULT_RETRY_DELAY_US,
        help="The first wait to retry.",
        queue_default=True,
    ),
    Option(
        "max_retry_delay",
        Kind.DURATION,
        limits.DEFAULT_MAX_RETRY_DELAY_US,
        help="The longest one.",
        queue_default=True,
    ),
    Option(
        "retry_jitter",
        Kind.FRACTION,
        limits.DEFAULT_RETRY_JITTER,
        help="From 0 to 1.",
        queue_default=True,
    ),
    Option(
        "timeout",
        Kind.DURATION,
        limits.DEFAULT_TIMEOUT_US,
        help="For one attempt; 0 for none.",
        queue_default=True,
    ),
    Option(
        "cancel_grace",
        Kind.DURATION,
        limits.DEFAULT_CANCEL_GRACE_US,
        help="Time to stop when told.",
    ),
    Option(
        "max_lost_leases", Kind.COUNT, limits.DEFAULT_MAX_LOST_LEASES, limit=limits.MAX_ATTEMPTS
    ),
    Option(
        "retention",
        Kind.DURATION,
        limits.DEFAULT_RETENTION_US,
        help="Kept this long after its end.",
        queue_default=True,
    ),
    Option("at_most_once", Kind.FLAG, False, help="Never start it twice."),
    Option("exclusive", Kind.FLAG, False, help="Stop its handler before its lease can expire."),
    Option(
        "shards",
        Kind.COUNT,
        help="Run it as N children, each by itself.",
        limit=limits.MAX_CHILDREN,
        stored_as="mode",
    ),
    Option(
        "broadcast",
        Kind.FLAG,
        False,
        help="Run it once on every worker that serves its queue and type.",
        stored_as="mode",
    ),
    Option("labels", Kind.LABELS, help="A tag to list tasks by. Repeatable."),
    Option(
        "content_type",
        Kind.TEXT,
        limits.DEFAULT_CONTENT_TYPE,
        limit=limits.MAX_NAME_BYTES,
        in_cli=False,
    ),
    Option("headers", Kind.HEADERS, help="Context for the handler. Repeatable."),
)

OPTIONS = {option.name: option for option in _TABLE}
