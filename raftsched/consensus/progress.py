"""What a leader knows of one peer's log, and what it may send there next."""

import math

from raftsched.consensus.log import Log
from raftsched.consensus.messages import Accepted, Rejected
from raftsched.consensus.model import Entry
from raftsched.limits import MIB

MAX_APPEND_BYTES = MIB
WINDOW_BYTES = 4 * MIB
WINDOW_ENTRIES = 1024


class Progress:
    def __init__(self, log: Log, now: float) -> None:
        """Made just after the leader appended an entry, in the hope that the peer has the rest."""
        self._log = log
        self.match_index = 0
        self.sent_index = log.last_index - 1
        # The entries after this one, up to `sent_index`, are in flight.
        self._window_start = self.sent_index
        # After a rejection one append at a time goes out, until one is accepted.
        self._is_probing = False
        # Appends up to this serial went out before the last rejection was acted on.
        self._abandoned_serial = 0
        # The peer rejected the oldest entry that the leader has.
        self.needs_checkpoint = False

        self.known_since = now
        self.answered_at = -math.inf
        self.answered_serial = 0
        self.is_owed_ping = True
        self.is_owed_beat = False
        self.was_sent_since_beat = False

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
        # One gap makes a peer reject every append behind it. Only the first says anything new.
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
