"""One Raft replica, built on pysyncobj, that leaves all I/O to the node that hosts it.

Start at replica.py, which is the interface. election.py, leader.py and follower.py hold the rules
of each role, log.py and outbox.py keep a replica from promising what is not on its disk, and
library.py is the only module that touches pysyncobj. See docs/consensus.md.
"""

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
