"""What is stored of a durable function. Fields are stored by position: add new ones last."""

from enum import IntEnum

from msgspec import Struct, field, msgpack

from raftsched.core.durable.positions import Positions
from raftsched.core.workflows.links import Ending

# A task is told of its children's ends as it is of its dependencies'. The places from this one on
# stand for children, each by the low bits of its entry's position.
FIRST_CHILD_PLACE = 2**31


class EntryKind(IntEnum):
    """The numbers are those of the public API."""

    STEP = 1
    SLEEP = 2
    RECEIVE = 3
    CHILD = 4
    JOIN = 5


class EntryStatus(IntEnum):
    """The numbers are those of the public API."""

    PENDING = 1
    SUCCEEDED = 2
    FAILED = 3
    TIMED_OUT = 4
    CANCELLED = 5
    STARTED = 6
    REFUSED = 7


class Child(Struct, array_like=True, gc=False):
    """The task that an entry has started."""

    id: str
    origin: str  # Names this start, so that it happens once and controls no task but its own.
    version: int = 0  # of the child's ending, as in `Links`
    ending: Ending = Ending.NONE
    refusal_reason: str = ""  # if it was not made


class Entry(Struct, array_like=True, gc=False):
    """One row of a journal. Its kind, name and count identify it, and its position orders it."""

    position: int
    kind: EntryKind
    name: str
    count: int
    token: int
    started_us: int
    status: EntryStatus = EntryStatus.PENDING
    ended_us: int = 0
    result: bytes = b""
    error: str = ""
    error_details: bytes = b""
    failed_tries: int = 0
    wake_us: int = 0
    child: Child | None = None
    joined: Positions | None = None

    @property
    def is_failure(self) -> bool:
        """Whether a retry of the task may have to forget it. A failed child is retried instead."""
        if self.status is EntryStatus.PENDING:
            return self.failed_tries > 0
        if self.status is EntryStatus.FAILED:
            return self.kind is not EntryKind.CHILD
        return self.status in (EntryStatus.REFUSED, EntryStatus.CANCELLED)


class AwaitedEntry(Struct, array_like=True, gc=False):
    """An entry that a suspended task waits for."""

    position: int
    kind: EntryKind
    name: str
    wake_us: int  # zero if the wait has no limit


class Durable(Struct, array_like=True, gc=False):
    """The part of a task's record that describes its journal and mailbox. A plain task has none."""

    # The journal's entries lie between these. No position is used twice, not even by a later
    # generation, so an entry can be forgotten at once and its row deleted later.
    first: int = 1
    end: int = 1
    dropped: list[tuple[int, int]] = field(default_factory=list)  # spans that await deletion
    entries: int = 0  # This and the next count the rows from `first` on.
    entry_bytes: int = 0
    stored_bytes: int = 0  # of all its rows, as its tenant's holdings count them
    signals: int = 0
    unfinished_children: int = 0
    waits: tuple[AwaitedEntry, ...] = ()  # Not empty while it is suspended.
    is_cancelling: bool = False
    cancelled_at: int = 0  # the position of the first entry that told the function so
    rewinds: int = 0  # how often it has been retried from an earlier point
    submitted_digest: bytes = b""  # of its first payload, once it has started afresh with another
    has_begun: bool = False  # Its first step may have run, even if there is no entry.
    # The failures and the cancel after which the function has begun nothing more. Each position
    # has whether its failure is final, or its step is to be tried again.
    last_failures: dict[int, bool] = field(default_factory=dict)

    @property
    def is_under_way(self) -> bool:
        """Whether the function may have had effects that a cancel must let it compensate for."""
        return self.has_begun or self.entries > 0

    @property
    def is_cancel_pending(self) -> bool:
        return self.is_cancelling and not self.cancelled_at

    @property
    def wake_us(self) -> int:
        """When its first wait ends by itself, or zero if none does."""
        return min((wait.wake_us for wait in self.waits if wait.wake_us), default=0)

    def has_position(self, position: int) -> bool:
        is_dropped = any(start <= position < end for start, end in self.dropped)
        return self.first <= position < self.end and not is_dropped


class Started(Struct, array_like=True, gc=False):
    """The positions of a journal's children, by what has become of them."""

    made: Positions = Positions()
    unfinished: Positions = Positions()
    failed: Positions = Positions()
    # These have yet to be sent the cancel or the retry of their parent.
    to_cancel: Positions = Positions()
    to_retry: Positions = Positions()
    is_forced: bool = False  # The cancel lets them run no compensating steps.


class WaitingSignal(Struct, array_like=True, gc=False):
    """A signal in a mailbox. Its payload has a row of its own."""

    number: int
    name: str
    arrived_us: int
    size: int


decode_entry = msgpack.Decoder(Entry).decode
decode_started = msgpack.Decoder(Started).decode
decode_mailbox = msgpack.Decoder(list[WaitingSignal]).decode
# For each child whose failure a join has shown to the function, that join's position.
decode_shown_failures = msgpack.Decoder(dict[int, int]).decode
