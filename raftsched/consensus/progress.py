"""A leader's flow control for one peer: what the peer holds, and what may be sent next."""

import math

from raftsched.consensus.log import Log
from raftsched.consensus.messages import Accepted, Rejected
from raftsched.consensus.model import Entry
from raftsched.limits import KIB, MIB

MAX_APPEND_BYTES = MIB
WINDOW_BYTES = 4 * MIB
WINDOW_ENTRIES = 1024
# A spare is asked for an answer once it has this much to acknowledge.
MAX_WAITING_ENTRIES = 16
MAX_WAITING_BYTES = 64 * KIB


class Progress:
    def __init__(self, log: Log, now: float) -> None:
        """Assumes that the peer has all but the newest entry. A rejection corrects that."""
        self._log = log
        self.match_index = 0
        self.sent_index = log.last_index - 1
        # The entries after this one, up to `sent_index`, are in flight.
        self._window_start = self.sent_index
        # After a rejection, only one append is in flight until one is accepted, because the point
        # where the two logs agree is not known yet.
        self._is_probing = False
        # Appends up to this serial went out before the last rejection was acted on.
        self._abandoned_serial = 0
        # This is set when the peer has rejected the oldest entry that the leader still has.
        self.needs_checkpoint = False

        self.known_since = now
        self.answered_at = -math.inf
        self.answered_serial = 0
        self.is_owed_ping = True
        self.is_owed_beat = False
        self.was_sent_since_beat = False
        # The last append said that it could wait, so the peer may not have looked at it yet.
        self.is_waiting = False

    @property
    def may_wait(self) -> bool:
        """Whether the peer is keeping up, and nothing else calls for its answer."""
        log, match_index = self._log, self.match_index
        return (
            not (self.is_owed_ping or self.is_owed_beat or self._is_probing)
            and match_index >= max(log.first_index, log.last_index - MAX_WAITING_ENTRIES)
            and log.bytes_between(match_index, log.last_index) <= MAX_WAITING_BYTES
        )

    def take_batch(self, last_index: int) -> list[Entry]:
        """The next entries to send, up to `last_index`. Empty if the window is full."""
        log, sent = self._log, self.sent_index
        last_index = min(last_index, self._window_start + WINDOW_ENTRIES)
        if not log.first_index <= sent < last_index:
            return []
        in_flight_bytes = log.bytes_between(max(self._window_start, log.first_index), sent)
        if in_flight_bytes >= WINDOW_BYTES or (self._is_probing and sent > self._window_start):
            return []
        batch = log.batch(sent, last_index, MAX_APPEND_BYTES)
        self.sent_index += len(batch)
        return batch

    def on_accepted(self, answer: Accepted) -> None:
        self.match_index = max(self.match_index, answer.match_index)
        self.sent_index = max(self.sent_index, self.match_index)
        if self.match_index >= self._window_start:
            self._window_start = self.match_index
            self._is_probing = False
        if self.match_index >= self._log.first_index:
            self.needs_checkpoint = False

    def on_rejected(self, answer: Rejected, newest_serial: int) -> None:
        # Only the first rejection of a series is acted on. One gap makes a peer reject every later
        # append, and going back for each would send the same entries many times.
        if answer.serial <= self._abandoned_serial:
            return
        log = self._log
        resume_after = max(self.match_index, min(answer.next_index - 1, log.last_index))
        if resume_after == answer.previous_index:
            return
        self._abandoned_serial = newest_serial
        self.sent_index = self._window_start = resume_after
        self._is_probing = True
        is_out_of_reach = resume_after < log.first_index
        self.needs_checkpoint = is_out_of_reach and answer.previous_index <= log.first_index
        self.is_owed_ping = not self.needs_checkpoint
