"""The values that a replica exchanges with its host: entries, memberships and log writes."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct, msgpack

ReplicaId = int


class BrokenInvariant(Exception):
    """The replica cannot go on safely, and must be stopped."""


class Membership(Struct, frozen=True, array_like=True):
    """Who votes, and who only receives the log. Both are sorted."""

    voters: tuple[ReplicaId, ...] = ()
    learners: tuple[ReplicaId, ...] = ()
    # The version of the placement that this membership follows. A leader never acts on an older
    # placement, because the replicas that one names may have been deleted.
    version: int = 0

    @property
    def quorum(self) -> int:
        return len(self.voters) // 2 + 1

    def includes(self, replica: ReplicaId) -> bool:
        return replica in self.voters or replica in self.learners


class EntryKind(IntEnum):
    """The values are type bytes that pysyncobj skips, so it never unpickles an entry."""

    NOOP = 0x01
    DATA = 0x10
    MEMBERSHIP = 0x11


class Entry(Struct, frozen=True, array_like=True):
    """One log entry. `command` is its kind's byte, then its data."""

    index: int
    term: int
    command: bytes

    @property
    def kind(self) -> int:
        return self.command[0]

    @property
    def data(self) -> memoryview:
        return memoryview(self.command)[1:]


def membership_of(entry: Entry) -> Membership:
    """Decode the data of a MEMBERSHIP entry."""
    return msgpack.decode(entry.data, type=Membership)


class Position(Struct, frozen=True, array_like=True):
    """The last entry that a state holds, and the membership as of that entry.

    A founding replica starts at `Position(1, 0, founders)`. One that joins later starts at
    `Position()`, holds nothing, and must be sent a checkpoint.
    """

    index: int = 0
    term: int = 0
    membership: Membership = Membership()


class Ballot(Struct, frozen=True, array_like=True):
    """The current term, and the vote cast in it."""

    term: int = 0
    vote: ReplicaId | None = None


class Watermark(NamedTuple):
    """A replica's progress, used to detect a replica that has forgotten votes or entries.

    Compared as a tuple, it never falls. The term only rises. Within a term, a vote is never taken
    back, and the entries of that term all come from its one leader, so none is replaced. The length
    of the log would not do, because a new leader may cut off entries of earlier terms.
    """

    term: int = 0
    last_index: int = 0  # of the entries of that term; zero if the log has none
    has_voted: bool = False


@dataclass(frozen=True, slots=True)
class Timeouts:
    heartbeat_s: float = 0.1
    # A follower waits between one and two election timeouts before it campaigns.
    election_s: float = 1.0


@dataclass(slots=True)
class LogWrite:
    """Changes to store atomically: first delete the ranges, then put the entries and ballot."""

    number: int
    deleted: list[range] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    ballot: Ballot | None = None
