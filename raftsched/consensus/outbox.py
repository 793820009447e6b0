"""Outgoing Raft messages, each held back until what it promises is on disk.

A vote or an acknowledgement must survive a crash, because others count it toward a quorum. A
leader's appends promise nothing about its own disk, so they go out at once.
"""

from collections import deque

from raftsched.consensus.log import Log
from raftsched.consensus.messages import Accepted, Message
from raftsched.consensus.model import ReplicaId


class Outbox:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._ready: list[tuple[ReplicaId, Message]] = []
        # Each message with the number of the write that it waits for.
        self._held: deque[tuple[int, ReplicaId, Message]] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self._ready or self._held)

    def send_now(self, to: ReplicaId, message: Message) -> None:
        self._ready.append((to, message))

    def send_when_durable(self, to: ReplicaId, message: Message) -> None:
        """Send once every change made so far has been synced."""
        write = self._log.newest_write
        if self._held and self._held[-1][:2] == (write, to):
            earlier = self._held[-1][2]
            if _supersedes(message, earlier):
                self._held.pop()
        self._held.append((write, to, message))

    def take(self) -> list[tuple[ReplicaId, Message]]:
        held, log = self._held, self._log
        while held and held[0][0] <= log.synced_write:
            _, to, message = held.popleft()
            # A held message is dropped if the term has risen since. A newer leader may have
            # replaced the entries that it acknowledges, and the old leader would count them toward
            # a commit.
            if message.term >= log.ballot.term:
                self._ready.append((to, message))
        ready, self._ready = self._ready, []
        return ready


def _supersedes(later: Message, earlier: Message) -> bool:
    return (
        isinstance(later, Accepted)
        and isinstance(earlier, Accepted)
        and later.serial >= earlier.serial
        and later.match_index >= earlier.match_index
    )
