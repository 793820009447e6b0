"""What a Raft leader does: replicate, confirm reads, hand over, and notice a lost quorum."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from raftsched.consensus.deadline import Deadline
from raftsched.consensus.library import Engine
from raftsched.consensus.log import Log
from raftsched.consensus.messages import Accepted, Append, Rejected, TimeoutNow
from raftsched.consensus.model import Entry, ReplicaId, Timeouts
from raftsched.consensus.outbox import Outbox
from raftsched.consensus.progress import Progress
from raftsched.consensus.spares import Spares

# A leader steps down after this many election timeouts without a quorum. That is the longest that a
# follower waits, and is needed because answers wait for the followers' disks.
_QUORUM_ELECTION_TIMEOUTS = 2
# A leader steps down when its own disk has held up commits for this many heartbeats. Beats are
# counted, and not seconds, so that a stall of the whole process is not blamed on the disk.
_HUNG_DISK_BEATS = 30


class _ReadRound(NamedTuple):
    """Reads up to `ticket` wait for a quorum to answer past `serial`, and for `log_index`."""

    ticket: int
    serial: int
    log_index: int


class Leadership:
    """The state of one term as leader. It is discarded when the replica stops leading."""

    def __init__(
        self,
        me: ReplicaId,
        log: Log,
        engine: Engine,
        outbox: Outbox,
        clock: Callable[[], float],
        timeouts: Timeouts,
        *,
        has_spares: bool,
    ) -> None:
        self._has_spares = has_spares
        self._me = me
        self._log = log
        self._engine = engine
        self._outbox = outbox
        self._clock = clock
        self._timeouts = timeouts

        # The library has just appended the term's first entry.
        self.first_index = log.last_index
        self.peers: dict[ReplicaId, Progress] = {}
        self._voters: list[Progress] = []
        self._serial = 0
        self._reads: deque[_ReadRound] = deque()
        self.successor: ReplicaId | None = None
        self._transfer_ends_at = 0.0
        self._is_transfer_urgent = False
        self._is_successor_told = False
        self._durable_at_beat = log.durable_index
        self._beats_held_up = 0
        self._quorum_timeout_s = _QUORUM_ELECTION_TIMEOUTS * timeouts.election_s
        self.deadline = Deadline(clock() + self._quorum_timeout_s)
        self.adopt_membership()

    @property
    def next_deadline(self) -> float:
        if self.successor is None:
            return min(self.deadline.at, self._spares.hurry_at)
        return min(self.deadline.at, self._spares.hurry_at, self._transfer_ends_at)

    @property
    def is_disk_hung(self) -> bool:
        """Whether an entry that a quorum of the others holds has long waited for this disk."""
        return self._beats_held_up >= _HUNG_DISK_BEATS

    @property
    def is_idle(self) -> bool:
        """Whether every peer is a voter that holds the whole log, and nothing is under way."""
        last_index = self._log.last_index
        return (
            not (self._reads or self._log.membership.learners)
            and self.successor is None
            and all(voter.match_index == last_index for voter in self._voters)
        )

    def note_contact(self, peer: ReplicaId, at: float) -> None:
        if (progress := self.peers.get(peer)) is not None:
            progress.answered_at = max(progress.answered_at, at)

    def adopt_membership(self) -> None:
        """Starts to replicate to, and count, the members that the log's newest membership names."""
        membership, now = self._log.membership, self._clock()
        self.peers = {
            peer: self.peers.get(peer) or Progress(self._log, now)
            for peer in membership.voters + membership.learners
            if peer != self._me
        }
        self._engine.set_voters(membership.voters)
        self._voters = []
        for peer, progress in self.peers.items():
            if peer in membership.voters:
                self._voters.append(progress)
                self._engine.count_match(peer, progress.match_index)
        self._spares = Spares(self._log, self._voters)

    def is_responsive(self, peer: ReplicaId) -> bool:
        progress = self.peers.get(peer)
        if progress is None:
            return False
        return self._clock() - progress.answered_at < self._timeouts.election_s

    def on_answer(self, peer: ReplicaId, answer: Accepted | Rejected) -> None:
        progress = self.peers[peer]
        if answer.serial > self._serial:
            return
        if isinstance(answer, Rejected):
            progress.on_rejected(answer, self._serial)
        elif answer.match_index <= self._log.last_index:
            is_news = answer.match_index > progress.match_index and progress in self._voters
            progress.on_accepted(answer)
            if is_news:
                self._engine.count_match(peer, answer.match_index)
                self._spares.rank()
        progress.answered_at = self._clock()
        progress.answered_serial = max(progress.answered_serial, answer.serial)

    def beat(self) -> None:
        self._is_successor_told = False
        self._spares.beat()
        for progress in self.peers.values():
            progress.is_owed_beat |= progress.is_waiting or not progress.was_sent_since_beat
            progress.was_sent_since_beat = False
        durable_index = self._log.durable_index
        ahead = sum(voter.match_index > durable_index for voter in self._voters)
        is_held_up = durable_index == self._durable_at_beat and ahead >= self._log.membership.quorum
        self._beats_held_up = self._beats_held_up + 1 if is_held_up else 0
        self._durable_at_beat = durable_index

    def begin_read(self, ticket: int) -> None:
        """Starts to confirm a read.

        A read is served only after a quorum has answered an append that was sent after the read
        began. Otherwise a leader that had been deposed without knowing it could return stale data.
        """
        if self._reads and self._reads[-1].serial == self._serial:
            self._reads.pop()
        # A read also waits for the first entry of this term to be applied. Until that entry
        # commits, the leader does not know how much of its log is committed, and could miss a write
        # that an earlier leader acknowledged.
        log_index = max(self._log.commit_index, self.first_index)
        self._reads.append(_ReadRound(ticket, self._serial, log_index))
        for progress in self._voters:
            progress.is_owed_ping = True

    def take_confirmed_read(self, applied_index: int) -> int:
        """The highest ticket confirmed since the last call, or 0."""
        ticket = 0
        while self._reads and self._reads[0].log_index <= applied_index:
            serial = self._reads[0].serial
            if not self._is_quorum(sum(voter.answered_serial > serial for voter in self._voters)):
                break
            ticket = self._reads.popleft().ticket
        return ticket

    def transfer_to(self, peer: ReplicaId, *, at_once: bool) -> None:
        if peer != self.successor and self.peers.get(peer) in self._voters:
            self.successor, self._is_transfer_urgent = peer, at_once
            self._transfer_ends_at = self._clock() + self._timeouts.election_s
            self._is_successor_told = False
            self.peers[peer].is_owed_ping |= self.peers[peer].is_waiting

    def has_lost_quorum(self, now: float) -> bool:
        if now < self.deadline.at:
            return False
        contacts = [now, *(max(voter.answered_at, voter.known_since) for voter in self._voters)]
        contacts.sort(reverse=True)
        self.deadline.set(contacts[self._log.membership.quorum - 1] + self._quorum_timeout_s)
        return now >= self.deadline.at

    def step(self, now: float) -> None:
        if self.may_commit():
            self._engine.advance_commit()
        # A leader sends nothing until its term is on disk. A sole voter wins before that, and if it
        # sent entries and then crashed, it could lead the same term again and put different entries
        # at the same indexes.
        if self._log.is_ballot_durable:
            self._spares.hurry_if_late(now)
            has_sent_entries = False
            for peer, progress in self.peers.items():
                has_sent_entries |= self._replicate(peer, progress)
            self._spares.note_sending(now, has_sent_entries=has_sent_entries)
        if self.successor is not None:
            self._hand_over(self.successor, now)

    def may_commit(self) -> bool:
        """Whether a new entry can be committed, which saves a costly tick of the library if not.

        Only an entry of this term is committed by counting replicas, because a later leader may
        still replace an older entry that a majority holds.
        """
        index = max(self._log.commit_index + 1, self.first_index)
        return index <= self._log.durable_index and self._is_quorum(
            sum(voter.match_index >= index for voter in self._voters)
        )

    def _is_quorum(self, other_voters: int) -> bool:
        return other_voters + 1 >= self._log.membership.quorum

    def _replicate(self, peer: ReplicaId, progress: Progress) -> bool:
        """Sends the peer what it is owed, and returns whether that included entries."""
        log, serial, can_wait = self._log, self._serial, False
        if progress.sent_index < log.last_index:
            last_index = log.last_index
            # A learner is sent a membership entry only once it is committed. A voter that heard of
            # its demotion earlier could no longer campaign, and with its longer log it would refuse
            # to vote for the others, so the group might be unable to elect anyone.
            if log.membership_index > log.commit_index and progress not in self._voters:
                last_index = log.membership_index - 1
            if self._has_spares and self.successor is None:
                can_wait = self._spares.may_wait(progress)
            while batch := progress.take_batch(last_index):
                self._send(peer, batch[0].index - 1, batch, can_wait=can_wait)
        has_sent_entries = serial != self._serial
        if not has_sent_entries:
            if not (progress.is_owed_ping or progress.is_owed_beat):
                return False
            self._send(peer, max(progress.sent_index, log.first_index), [], can_wait=False)
        progress.is_waiting = can_wait
        progress.was_sent_since_beat = not progress.is_owed_beat
        progress.is_owed_ping = progress.is_owed_beat = False
        return has_sent_entries

    def _send(
        self, peer: ReplicaId, previous_index: int, entries: list[Entry], *, can_wait: bool
    ) -> None:
        log = self._log
        self._serial += 1
        previous_term = log.entry(previous_index).term
        term, serial = log.ballot.term, self._serial
        append = Append(
            term, serial, previous_index, previous_term, log.commit_index, entries, can_wait
        )
        self._outbox.send_now(peer, append)

    def _hand_over(self, successor: ReplicaId, now: float) -> None:
        log, progress = self._log, self.peers[successor]
        if self._is_transfer_urgent:
            # An urgent transfer waits only until the entries are sent. Links keep their order, so
            # the successor has the entries by the time it is told to campaign. If they were lost it
            # may lose the election, but the usual rule for votes still keeps every committed entry.
            is_ready = progress.sent_index == log.last_index
        else:
            # An ordinary transfer waits until the whole log is committed, so that the host can
            # answer every proposal before it stops leading.
            is_ready = progress.match_index == log.commit_index == log.last_index
        if now >= self._transfer_ends_at:
            self.successor = None
        elif is_ready and not self._is_successor_told:
            self._is_successor_told = True
            self._outbox.send_now(successor, TimeoutNow(log.ballot.term))
