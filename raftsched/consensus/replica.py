"""One member of a Raft group. Inputs are method calls; `step` returns what the host must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from msgspec import msgpack

from raftsched.consensus import follower
from raftsched.consensus.election import Election
from raftsched.consensus.leader import Leadership
from raftsched.consensus.library import Engine
from raftsched.consensus.log import Log
from raftsched.consensus.messages import (
    Accepted,
    Append,
    Message,
    NewerTerm,
    PreVote,
    PreVoteRequest,
    Rejected,
    TimeoutNow,
    Vote,
    VoteRequest,
)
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
)
from raftsched.consensus.outbox import Outbox
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.limits import KIB, MAX_ENTRY_BYTES, MIB

MAX_STEP_BYTES = MIB
MAX_STEP_ENTRIES = 8  # The count is limited too, because a small entry may move a thousand tasks.
# A follower that works in batches applies at each heartbeat, or once it has a step's worth of
# entries or this many bytes.
BATCH_BYTES = 64 * KIB

# A gap of this many heartbeats between steps means that the host was stalled. Peers then get as
# long again to be heard, since their messages may be waiting unread.
_STALL_HEARTBEATS = 3

_DATA = bytes([EntryKind.DATA])
_MEMBERSHIP = bytes([EntryKind.MEMBERSHIP])


@dataclass(slots=True)
class Effects:
    """What the host must do after a step."""

    # These may be sent at once.
    messages: list[tuple[ReplicaId, Message]]
    # The host stores this after all earlier writes, and calls `Replica.synced` once it is durable.
    write: LogWrite | None
    # The host applies these now, in order. Each entry is handed out once.
    committed: list[Entry]
    # More entries are ready to apply: step again soon.
    more: bool


class Replica:
    """A Raft replica without I/O.

    The host calls `step` after any input, after each `beat`, and at `next_deadline`. `applied` is
    what the state store holds; `ballot` and `entries` are what the log store holds. After a
    `BrokenInvariant` the replica must not be used again.

    With `in_batches`, the work that no commit waits for is put off for up to a heartbeat, and then
    done for many entries at once: a follower's applying, and all the work of a spare (spares.py).
    """

    def __init__(
        self,
        me: ReplicaId,
        applied: Position,
        ballot: Ballot,
        entries: Sequence[Entry],
        *,
        clock: Callable[[], float],
        random: Random,
        timeouts: Timeouts,
        in_batches: bool = False,
    ) -> None:
        self.me = me
        # The highest ticket of `begin_read` that may be served from the applied state.
        self.confirmed_read = 0
        self._clock = clock
        self._timeouts = timeouts
        self._log = log = Log(applied, ballot, entries)
        self._engine = Engine(me, log)
        self._outbox = Outbox(log)
        self._election = Election(me, log, self._engine, self._outbox, clock, random, timeouts)
        self._leadership: Leadership | None = None
        self._applied_index = applied.index
        self.is_holding = False  # See `hold`.
        # The host is in touch with all the peers, and will call `note_contact` when that ends.
        self.is_quiet = False
        self._closed_term = -1  # See `propose_last`.
        self._in_batches = in_batches
        self._due_index = 0  # A follower puts off applying the entries after this one.
        # The leader's latest appends that can wait. To hold them is no different from a slow link.
        self._waiting: list[tuple[ReplicaId, Append]] = []
        self._has_waited_a_beat = False
        self._last_ticket = 0
        self._stall_s = _STALL_HEARTBEATS * timeouts.heartbeat_s
        self._stepped_at = clock()

    # Driving

    def receive(self, sender: ReplicaId, message: Message) -> None:
        if not self._is_admissible(sender, message):
            return
        if (
            isinstance(message, Append)
            and message.can_wait
            and (sender, message.term) == (self._election.leader, self.term)
        ):
            self._election.hear(sender)
            self._waiting.append((sender, message))
            return
        self._accept_waiting()
        if message.term < self.term:
            if isinstance(message, Append | PreVoteRequest | VoteRequest):
                self._outbox.send_when_durable(sender, NewerTerm(self.term))
            return
        # Any newer term is adopted, except that of a pre-vote request. Asking for a pre-vote must
        # not disturb a group that has a working leader.
        if message.term > self.term and not isinstance(message, PreVoteRequest):
            self._follow(message.term)
        if self._leadership is None:
            self._receive_as_follower(sender, message)
        elif isinstance(message, Accepted | Rejected):
            self._leadership.on_answer(sender, message)

    def synced(self, number: int) -> None:
        """All writes up to `number` are durable."""
        log = self._log
        log.synced(number)
        # A full batch falls due only here, so that the acknowledgement goes out before it.
        if self._leadership is None and (
            log.commit_index - self._applied_index >= MAX_STEP_ENTRIES
            or log.bytes_between(self._applied_index, log.commit_index) >= BATCH_BYTES
        ):
            self._due_index = log.commit_index

    def beat(self) -> None:
        """A leader pings each peer to which nothing went since the last beat."""
        if self._leadership is not None:
            self._leadership.beat()
        elif self._has_waited_a_beat:  # The leader's own heartbeat has failed to come.
            self._accept_waiting()
        self._has_waited_a_beat = bool(self._waiting)
        self._due_index = self._log.commit_index

    def step(self) -> Effects:
        now, log = self._clock(), self._log
        if now - self._stepped_at > self._stall_s:
            (self._leadership or self._election).deadline.extend_once(now + self._stall_s)
        self._stepped_at = now

        if self._leadership is None:
            self._election.step(now)
            self._lead_if_elected()
        elif self._leadership.has_lost_quorum(now) or self._leadership.is_disk_hung:
            self._follow(self.term)
        leadership = self._leadership
        if leadership is not None:
            leadership.step(now)

        # An entry is applied only once it is both committed and on this replica's disk, so that a
        # crash cannot leave the state ahead of the log.
        ready_index = 0 if self.is_holding else min(log.commit_index, log.durable_index)
        if self._in_batches and leadership is None and self._election.leader is not None:
            ready_index = min(ready_index, self._due_index)
        committed = []
        if ready_index > self._applied_index:
            last_index = min(ready_index, self._applied_index + MAX_STEP_ENTRIES)
            committed = log.batch(self._applied_index, last_index, MAX_STEP_BYTES)
            self._applied_index += len(committed)
        if leadership is not None and (
            ticket := leadership.take_confirmed_read(self._applied_index)
        ):
            self.confirmed_read = ticket
        more = ready_index > self._applied_index
        return Effects(self._outbox.take(), log.take_write(), committed, more)

    @property
    def awaits_followers(self) -> bool:
        """Whether this leader can do nothing until a follower answers, so a sync needs no step."""
        leadership = self._leadership
        return (
            leadership is not None
            and leadership.first_index <= self._applied_index == self._log.commit_index
            and self._outbox.is_empty
            and not leadership.may_commit()
        )

    def hold(self, applied_index: int) -> None:
        """Take back the entries after this one, and hand out none until `is_holding` is cleared."""
        self._applied_index, self.is_holding = applied_index, True

    @property
    def is_waiting(self) -> bool:
        """Whether the last message was put aside, so that it calls for no step."""
        return bool(self._waiting)

    @property
    def is_idle(self) -> bool:
        """Whether there is a leader, and this replica has nothing to store, send or apply."""
        log = self._log
        return (
            self._applied_index == log.last_index
            and log.synced_write == log.newest_write
            and not (self._waiting or self.is_holding)
            and self._outbox.is_empty
            and (self._leadership.is_idle if self._leadership else self.leader is not None)
        )

    def note_contact(self, peer: ReplicaId, at: float) -> None:
        """The host has other evidence that `peer` led or followed in this term at that time.

        It postpones timeouts as a heartbeat would, so an idle replica needs no `beat` or `step`.
        """
        if self._leadership is not None:
            self._leadership.note_contact(peer, at)
        elif peer == self._election.leader:
            self._election.note_contact(at)

    @property
    def next_deadline(self) -> float | None:
        return (self._leadership or self._election).next_deadline

    # Leading

    def propose(self, data: bytes) -> int:
        """Append `data` to the log, and return its index."""
        if not self.accepts_proposals:
            raise Unavailable("this replica does not accept proposals")
        if len(data) > MAX_ENTRY_BYTES:
            raise InvalidArgument(f"entry: {len(data)} bytes is more than {MAX_ENTRY_BYTES}")
        self._engine.append_as_leader(_DATA + data)
        return self._log.last_index

    def propose_last(self, data: bytes) -> None:
        """Like `propose`, but nothing follows it in this term."""
        self.propose(data)
        self._closed_term = self.term

    def change_membership(self, membership: Membership) -> bool:
        """Starts a change of at most one voter, or returns False if that is not safe now.

        With one voter changed, every old majority overlaps every new one, so the two cannot elect
        separate leaders. That holds only if changes do not overlap, so the previous change must be
        committed. So must an entry of this term, which rules out a change that an earlier leader
        began and that this one has never seen.
        """
        log, voters = self._log, set(membership.voters)
        if (
            self._leadership is None
            or not (self.accepts_proposals and self.is_settled)
            or log.membership_index > log.commit_index
            or len(voters ^ set(log.membership.voters)) > 1
            or self.me not in voters
        ):
            return False
        learners = set(membership.learners) - voters
        ordered = Membership(tuple(sorted(voters)), tuple(sorted(learners)), membership.version)
        self._engine.append_as_leader(_MEMBERSHIP + msgpack.encode(ordered))
        self._leadership.adopt_membership()
        return True

    def begin_read(self) -> int:
        """Return a ticket. The read is linearizable once `confirmed_read` has reached it."""
        if self._leadership is None:
            raise Unavailable("this replica does not lead")
        self._last_ticket += 1
        self._leadership.begin_read(self._last_ticket)
        return self._last_ticket

    def transfer_to(self, replica: ReplicaId, *, at_once: bool = False) -> None:
        """Refuse proposals until another voter has taken over, or an election timeout is up.

        With `at_once` it does not wait for its last entries to commit, so the host cannot tell
        their proposers the outcome. That is for a leader whose commits take too long.
        """
        if self._leadership is not None:
            self._leadership.transfer_to(replica, at_once=at_once)

    def match_index(self, replica: ReplicaId) -> int:
        """How much of this leader's log `replica` is known to hold durably."""
        if replica == self.me:
            return self._log.durable_index
        progress = self._leadership.peers.get(replica) if self._leadership else None
        return progress.match_index if progress else 0

    def is_responsive(self, replica: ReplicaId) -> bool:
        """Whether `replica` has answered this leader within an election timeout."""
        if self._leadership is None:
            return False
        if replica == self.me or (self.is_quiet and replica in self._leadership.peers):
            return True
        return self._leadership.is_responsive(replica)

    # Hastening an election

    def suspect(self, replica: ReplicaId) -> None:
        """The link from `replica` broke. If it led, look for another leader without delay."""
        self._accept_waiting()
        self._election.suspect(replica)

    def campaign_soon(self) -> None:
        """Unless a leader is being heard, ask for pre-votes at the next step and keep asking."""
        if self._leadership is None:
            self._election.campaign_soon()

    def renew_term(self) -> None:
        """Give up the lead, and stand for it again at once."""
        self._follow(self.term)
        self._election.take_over()

    def go_on_alone(self, term: int, data: bytes) -> None:
        """Become the only voter, and append `data`. Safe only if no other majority can act again.

        `term` must be above any that the group has had, so that no other log has an entry of it.
        """
        self._accept_waiting()
        self._follow(term)
        log = self._log
        alone = Membership((self.me,), (), log.membership.version)
        for command in _MEMBERSHIP + msgpack.encode(alone), _DATA + data:
            log.append(Entry(log.last_index + 1, term, command))

    # Trimming and checkpoints

    def trim_point(self, keep_bytes: int) -> int:
        """The highest applied index that leaves `keep_bytes` of entries after it."""
        return min(self._log.index_leaving(keep_bytes), self._applied_index)

    def trim(self, index: int) -> None:
        """The state is durable up to `index`: drop the entries below it."""
        if index > self._applied_index:
            raise BrokenInvariant(f"cannot trim to {index}: only {self._applied_index} is applied")
        self._log.trim(index)

    def needs_checkpoint(self) -> list[ReplicaId]:
        """The peers that answer this leader, but that its log can no longer serve."""
        if self._leadership is None:
            return []
        return [
            peer
            for peer, progress in self._leadership.peers.items()
            if progress.needs_checkpoint and self._leadership.is_responsive(peer)
        ]

    def wants_checkpoint(self, position: Position) -> bool:
        """Whether a checkpoint at `position` may be installed.

        It is refused if the log already covers that position. Installing it resets the log, which
        would erase later entries that this replica has acknowledged.
        """
        return (
            self._leadership is None
            and position.index > self._log.commit_index
            and self._log.term_at(position.index) != position.term
        )

    def restore(self, position: Position) -> None:
        """The state has just been replaced, durably, by a wanted checkpoint."""
        if not self.wants_checkpoint(position):
            raise BrokenInvariant(f"the checkpoint at {position.index} was not wanted")
        if position.term > self.term or self.leader is None:
            self._follow(position.term)
        self._engine.restore(position)
        self._applied_index = position.index
        self._election.restart()

    # State

    @property
    def is_leader(self) -> bool:
        return self._leadership is not None

    @property
    def accepts_proposals(self) -> bool:
        leadership = self._leadership
        return (
            leadership is not None
            and leadership.successor is None
            and self._closed_term != self.term
        )

    @property
    def is_settled(self) -> bool:
        """Whether this replica leads, and has handed out its term's first entry to be applied."""
        return self._leadership is not None and self._applied_index >= self._leadership.first_index

    @property
    def leader(self) -> ReplicaId | None:
        return self._election.leader if self._leadership is None else self.me

    @property
    def term(self) -> int:
        return self._log.ballot.term

    @property
    def membership(self) -> Membership:
        """The newest in the log, committed or not."""
        return self._log.membership

    @property
    def first_index(self) -> int:
        return self._log.first_index

    @property
    def last_index(self) -> int:
        return self._log.last_index

    @property
    def last_term(self) -> int:
        return self._log.last_term

    @property
    def watermark(self) -> Watermark:
        return self._log.watermark

    @property
    def durable_watermark(self) -> Watermark | None:
        """No crash can leave the replica below this. None until its first sync."""
        return self._log.durable_watermark

    @property
    def commit_index(self) -> int:
        return self._log.commit_index

    @property
    def log_bytes(self) -> int:
        """The size of the entries in memory, but for the first, which is always kept."""
        return self._log.bytes_between(self._log.first_index, self._log.last_index)

    @property
    def uncommitted_bytes(self) -> int:
        return self._log.bytes_between(self._log.commit_index, self._log.last_index)

    def _is_admissible(self, sender: ReplicaId, message: Message) -> bool:
        if sender == self.me:
            return False
        # Appends and requests for votes are accepted even from outside the known membership. A
        # replica that lags has not heard of the newest members, and if it ignored them it could
        # never catch up with their leader or help to elect one.
        if isinstance(message, Append):
            return message.is_well_formed()
        if isinstance(message, PreVoteRequest | VoteRequest):
            return True
        return self._log.membership.includes(sender)

    def _receive_as_follower(self, sender: ReplicaId, message: Message) -> None:
        match message:
            case Append():
                if sender != self._election.leader:
                    self._engine.follow(message.term)
                self._election.hear(sender)
                self._accept(sender, message)
                if not message.entries:
                    self._due_index = self._log.commit_index
            case PreVoteRequest():
                self._election.on_pre_vote_request(sender, message)
            case PreVote():
                self._election.on_pre_vote(sender)
            case VoteRequest():
                self._election.on_vote_request(sender, message)
            case Vote():
                self._election.on_vote(sender)
                self._lead_if_elected()
            case TimeoutNow():
                self._election.take_over()

    def _accept(self, leader: ReplicaId, append: Append) -> None:
        if answer := follower.accept(self._log, self._engine, leader, append):
            self._outbox.send_when_durable(leader, answer)

    def _accept_waiting(self) -> None:
        if self._waiting:
            waiting, self._waiting, self._has_waited_a_beat = self._waiting, [], False
            for leader, append in waiting:
                # A campaign or a checkpoint may have raised the term in the meantime.
                if append.term == self.term:
                    self._accept(leader, append)

    def _follow(self, term: int) -> None:
        self._engine.follow(term)
        self._election.forget_leader()
        if self._leadership is not None:
            self._leadership = None
            self._election.restart()

    def _lead_if_elected(self) -> None:
        if self._engine.is_leader:
            self._leadership = Leadership(
                *(self.me, self._log, self._engine, self._outbox, self._clock, self._timeouts),
                has_spares=self._in_batches,
            )
