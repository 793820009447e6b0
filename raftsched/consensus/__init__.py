"""One Raft replica, on pysyncobj, with all I/O left to its host. See docs/consensus.md."""

from raftsched.consensus.messages import Message
from raftsched.consensus.model import (
    Ballot,
    BrokenInvariant,
    Entry,
    EntryKind,
    LogWrite,
    Membership,
    Position,
    ReplicaId,
    Timeouts,
    Watermark,
    membership_of,
)
from raftsched.consensus.replica import Effects, Replica

__all__ = [
    "Ballot",
    "BrokenInvariant",
    "Effects",
    "Entry",
    "EntryKind",
    "LogWrite",
    "Membership",
    "Message",
    "Position",
    "Replica",
    "ReplicaId",
    "Timeouts",
    "Watermark",
    "membership_of",
]
