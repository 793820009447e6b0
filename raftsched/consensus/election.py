"""When to campaign, and pre-votes. The library casts and counts the real votes."""

import math
from collections.abc import Callable
from random import Random

from raftsched.consensus.deadline import Deadline
from raftsched.consensus.library import Engine
from raftsched.consensus.log import Log
from raftsched.consensus.messages import PreVote, PreVoteRequest, Vote, VoteRequest
from raftsched.consensus.model import ReplicaId, Timeouts
from raftsched.consensus.outbox import Outbox

# The gap between the turns of followers that have seen their leader die.
_TURN_HEARTBEATS = 0.4


class Election:
    """The part of a replica that runs while it does not lead."""

    def __init__(
        self,
        me: ReplicaId,
        log: Log,
        engine: Engine,
        outbox: Outbox,
        clock: Callable[[], float],
        random: Random,
        timeouts: Timeouts,
    ) -> None:
        self._me = me
        self._log = log
        self._engine = engine
        self._outbox = outbox
        self._clock = clock
        self._random = random
        self._timeouts = timeouts

        self.leader: ReplicaId | None = None
        self._heard_at = -math.inf
        # The least wait before the next try: short while the leader is known to be gone.
        self._wait_s = timeouts.election_s
        # Who has said yes to the pre-vote under way, this replica included; empty if none is.
        self._pre_votes: set[ReplicaId] = set()
        self._yielded_term = -1
        self._votes: set[ReplicaId] = set()
        self.deadline = Deadline(math.inf)
        self.restart()

    @property
    def next_deadline(self) -> float | None:
        return self.deadline.at if self._is_voter or self.leader is not None else None

    def restart(self) -> None:
        """Wait a whole election timeout from now."""
        self._wait_s = self._timeouts.election_s
        self._pre_votes.clear()
        self._wait()

    def hear(self, leader: ReplicaId) -> None:
        self.leader = leader
        self._heard_at = self._clock()
        self.restart()

    def forget_leader(self) -> None:
        self.leader = None
        self._heard_at = -math.inf
        self._pre_votes.clear()

    def suspect(self, replica: ReplicaId) -> None:
        if replica != self.leader:
            return
        self.forget_leader()
        if self._is_voter:
            # Followers take turns, in an order that moves with the term to spread leaderships.
            candidates = [voter for voter in self._log.membership.voters if voter != replica]
            turn = (candidates.index(self._me) + self._log.ballot.term) % len(candidates)
            turns = turn + 0.25 + 0.25 * self._random.random()
            self._hurry(turns * _TURN_HEARTBEATS * self._timeouts.heartbeat_s)

    def campaign_soon(self) -> None:
        if not self._has_live_leader():
            self._hurry(0)

    def take_over(self) -> None:
        """Campaign without a pre-vote, because the leader asked for it."""
        if self._is_voter:
            self._wait_s = self._timeouts.heartbeat_s
            self._campaign()

    def step(self, now: float) -> None:
        if self._log.membership.voters == (self._me,):
            self._campaign()
        elif now >= self.deadline.at:
            self.forget_leader()
            self._wait()
            if self._is_voter:
                self._ask_for_pre_votes()

    def on_pre_vote_request(self, sender: ReplicaId, request: PreVoteRequest) -> None:
        log = self._log
        theirs, mine = (request.last_term, request.last_index), (log.last_term, log.last_index)
        if theirs < mine or self._has_live_leader():
            return
        self._outbox.send_when_durable(sender, PreVote(request.term))
        # Two that ask at once would split the vote, so the lesser gives way. It does so once a
        # term, because the other may be unable to win.
        outranked = (theirs, sender) > (mine, self._me)
        if self._pre_votes and outranked and self._yielded_term < log.ballot.term:
            self._yielded_term = log.ballot.term
            self._pre_votes.clear()

    def on_pre_vote(self, sender: ReplicaId) -> None:
        membership = self._log.membership
        if self._pre_votes and sender in membership.voters:
            self._pre_votes.add(sender)
            if len(self._pre_votes) >= membership.quorum:
                self._campaign()

    def on_vote_request(self, sender: ReplicaId, request: VoteRequest) -> None:
        if self._engine.cast_vote(sender, request):
            self._outbox.send_when_durable(sender, Vote(request.term))
            self._await_outcome()

    def on_vote(self, sender: ReplicaId) -> None:
        # The library counts messages, not voters.
        if sender in self._log.membership.voters and sender not in self._votes:
            self._votes.add(sender)
            self._engine.count_vote(sender)

    @property
    def _is_voter(self) -> bool:
        return self._me in self._log.membership.voters

    def _has_live_leader(self) -> bool:
        return self._clock() - self._heard_at < self._timeouts.election_s

    def _ask_for_pre_votes(self) -> None:
        log = self._log
        self._pre_votes = {self._me}
        request = PreVoteRequest(log.ballot.term, log.last_index, log.last_term)
        for voter in log.membership.voters:
            if voter != self._me:
                self._outbox.send_when_durable(voter, request)

    def _campaign(self) -> None:
        self.forget_leader()
        self._votes.clear()
        for voter, request in self._engine.campaign():
            self._outbox.send_when_durable(voter, request)
        self._await_outcome()

    def _await_outcome(self) -> None:
        # Votes wait for disks. Backing off lets an election end even when those are slow.
        self._wait_s = min(2 * self._wait_s, self._timeouts.election_s)
        self._pre_votes.clear()
        self._wait()

    def _hurry(self, delay_s: float) -> None:
        self._wait_s = self._timeouts.heartbeat_s
        self.deadline.set(self._clock() + delay_s, may_extend=False)

    def _wait(self) -> None:
        self.deadline.set(self._clock() + self._wait_s * (1 + self._random.random()))
