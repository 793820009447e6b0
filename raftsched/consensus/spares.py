"""Chooses the followers that a leader's commits wait for, and lets the others work in batches.

A commit needs only a quorum. The voters beyond it are *spares*: they are sent each entry at once,
but are told that it can wait, and so store many entries with one fsync and one answer. This changes
only when a follower answers, which Raft never relies on.
"""

import math

from raftsched.consensus.log import Log
from raftsched.consensus.progress import Progress

# The spares are asked to answer once the other followers have taken this long.
PATIENCE_S = 0.003
# This often, all voters are asked to answer one entry, to find out which are the quickest now.
RACE_BEATS = 10


class Spares:
    def __init__(self, log: Log, voters: list[Progress]) -> None:
        self._log = log
        self._needed = log.membership.quorum - 1
        self._ranked = list(voters)  # by how much they have acknowledged, and then by who was first
        self._beats_to_race = RACE_BEATS
        self._awaited_index = 0
        self.hurry_at = math.inf
        self.rank()

    def may_wait(self, peer: Progress) -> bool:
        return peer in self._spares and self._beats_to_race > 0 and peer.may_wait

    def rank(self) -> None:
        """A spare that has overtaken one of the others takes its place."""
        self._ranked.sort(key=lambda voter: -voter.match_index)
        self._spares = self._ranked[self._needed :]

    def beat(self) -> None:
        self._beats_to_race -= 1

    def hurry_if_late(self, now: float) -> None:
        if self._awaited_index and (now >= self.hurry_at or self._is_held(self._awaited_index)):
            if not self._is_held(self._awaited_index):
                for voter in self._ranked:
                    voter.is_owed_ping |= voter.is_waiting
            self._awaited_index, self.hurry_at = 0, math.inf

    def note_sending(self, now: float, *, has_sent_entries: bool) -> None:
        if has_sent_entries and self._beats_to_race <= 0:
            self._beats_to_race = RACE_BEATS
        if (
            not self._awaited_index
            and self._spares
            and not self._is_held(self._log.last_index)
            and any(voter.is_waiting for voter in self._ranked)
        ):
            self._awaited_index, self.hurry_at = self._log.last_index, now + PATIENCE_S

    def _is_held(self, index: int) -> bool:
        """Whether enough followers hold the entry to make a quorum with the leader."""
        return self._ranked[self._needed - 1].match_index >= index
