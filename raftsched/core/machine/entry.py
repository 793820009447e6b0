"""The encoding of a log entry, and the result of applying one. Both state machines use these.

An entry is a batch of commands with a storage format and the leader's timestamp. That timestamp is
the only time that a state machine sees.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Raw, Struct, msgpack

from raftsched.core.machine.requests import Mark
from raftsched.core.machine.segments import Head
from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.tasks.records import TaskRecord
from raftsched.errors import FailedPrecondition
from raftsched.storage.interface import FORMAT_VERSION


class _Batch(Struct, array_like=True):
    format_version: int
    now_us: int
    commands: list[Raw]


_decode_batch = msgpack.Decoder(_Batch).decode


def encode_batch(
    now_us: int, commands: Sequence[bytes], format_version: int = FORMAT_VERSION
) -> bytes:
    return msgpack.encode(_Batch(format_version, now_us, [Raw(each) for each in commands]))


def decode_batch(data: bytes | memoryview) -> tuple[int, int, list[Raw]]:
    """Returns the entry's format, its timestamp and its commands."""
    batch = _decode_batch(data)
    if batch.format_version > FORMAT_VERSION:
        raise FailedPrecondition(
            f"the log holds an entry in format {batch.format_version}, and this release knows"
            f" formats up to {FORMAT_VERSION}; upgrade this node"
        )
    return batch.format_version, batch.now_us, batch.commands


@dataclass(slots=True)
class Applied:
    """The writes and answers that result from one log entry."""

    changes: Rows  # to write together with `tasks`
    answers: list[object]  # one for each command
    mark: int = 0
    # The rest says what changed, so that the leader's background tasks need not scan for it.
    heads: dict[bytes, Head] = field(default_factory=dict)
    new_segments: list[bytes] = field(default_factory=list)
    tasks: dict[bytes, TaskRecord | None] = field(default_factory=dict)
    revoked_from: list[bytes] = field(default_factory=list)
    running: list[bytes] = field(default_factory=list)
    activity: dict[QueueName, Activity] = field(default_factory=dict)


def mark_among(commands: Iterable[object]) -> int:
    """The highest number of any `Mark` among the commands, or zero."""
    return max((each.number for each in commands if isinstance(each, Mark)), default=0)


Machine = Callable[[WriteBack, bytes | memoryview], Applied]
