"""Decides when a replica campaigns, and runs the pre-vote that comes before an election.

A replica raises its term only after a quorum has said that it would vote for it. Without that rule,
a replica that was cut off would come back with a high term and depose a healthy leader. pysyncobj
casts and counts the real votes.
"""

import math
from collections.abc import Callable
from random import Random

from raftsched.consensus.deadline import Deadline
from raftsched.consensus.library import Engine
from raftsched.consensus.log import Log
from raftsched.consensus.messages import PreVote, PreVoteRequest, Vote, VoteRequest
from raftsched.consensus.model import ReplicaId, Timeouts
from raftsched.consensus.outbox import Outbox

# Followers that have seen their leader die campaign one after another, this many heartbeats apart,
# so that they do not split the vote.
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
        # The shortest wait before the next campaign. It is short while the leader is known to be
        # gone.
        self._wait_s = timeouts.election_s
        # The voters that have granted the current pre-vote, including this replica. The set is
        # empty when no pre-vote is under way.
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

    def note_contact(self, at: float) -> None:
        """Like `hear`, for a sign of the present leader that came at an earlier time."""
        if at > self._heard_at:
            self._heard_at, self._wait_s = at, self._timeouts.election_s
            self.deadline.set(at + self._wait_s * (1 + self._random.random()))

    def forget_leader(self) -> None:
        self.leader = None
        self._heard_at = -math.inf
        self._pre_votes.clear()

    def suspect(self, replica: ReplicaId) -> None:
        """Campaigns early if `replica`, whose link has broken, was the leader."""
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
        # A pre-vote is refused if the candidate's log is behind this one, because the real vote
        # would be refused too. It is also refused while a leader is being heard, so that one
        # replica with a bad link cannot depose a leader that the others can reach.
        if theirs < mine or self._has_live_leader():
            return
        self._outbox.send_when_durable(sender, PreVote(request.term))
        # When two replicas ask at once, the one with the older log, or else the lower id, abandons
        # its pre-vote, because they would otherwise split the vote. It yields only once in a term,
        # since the other replica may be unable to win.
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
            # A vote is sent only once it is on disk. A replica that forgot its vote in a crash
            # could vote again in the same term, and two leaders could be elected.
            self._outbox.send_when_durable(sender, Vote(request.term))
            self._await_outcome()

    def on_vote(self, sender: ReplicaId) -> None:
        # Each voter's vote is passed to the library only once. The library counts messages, so a
        # duplicate or a learner's vote could elect a leader without a quorum.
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
        # The wait doubles with each try, up to the election timeout. Every vote waits for a disk,
        # so with slow disks a short wait would restart the election forever.
        self._wait_s = min(2 * self._wait_s, self._timeouts.election_s)
        self._pre_votes.clear()
        self._wait()

    def _hurry(self, delay_s: float) -> None:
        self._wait_s = self._timeouts.heartbeat_s
        self.deadline.set(self._clock() + delay_s, may_extend=False)

    def _wait(self) -> None:
        self.deadline.set(self._clock() + self._wait_s * (1 + self._random.random()))
