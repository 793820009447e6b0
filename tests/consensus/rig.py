"""A Raft group in memory: virtual time, links that a test controls, disks that forget.

The rig checks as it runs that each term has one leader, that all replicas apply the same entries,
that an applied entry is on a quorum of disks, and that no read is stale.
"""

import random
from collections import defaultdict, deque

from msgspec import msgpack

from raftsched.consensus import (
    Ballot,
    EntryKind,
    Membership,
    Message,
    Position,
    Replica,
    Timeouts,
    membership_of,
)
from raftsched.consensus.messages import Accepted, Vote, VoteRequest

# Ids are large, as real ones are.
A, B, C, D, E = (2**63 - 5 + n for n in range(5))
TIMEOUTS = Timeouts()

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(Message).decode


class Disk:
    """`entries` and `ballot` are what survives a power loss."""

    def __init__(self):
        self.entries = {}
        self.ballot = Ballot()
        self.unsynced = deque()

    def sync_one(self):
        write = self.unsynced.popleft()
        for deleted in write.deleted:
            for index in deleted:
                self.entries.pop(index, None)
        self.entries.update((entry.index, entry) for entry in write.entries)
        self.ballot = write.ballot or self.ballot
        return write.number


class Host:
    """What a node keeps for one replica. The state is a position and a tuple of values."""

    def __init__(self, position, clock_offset_s):
        self.replica = None
        self.disk = Disk()
        self.syncs_at_once = True
        self.position, self.values = position, ()
        self.flushed = position, ()
        self.clock_offset_s = clock_offset_s
        self.reads = deque()


class Group:
    def __init__(self, voters=(A, B, C), seed=0, in_batches=False):
        self.in_batches = in_batches
        self.now = 0.0
        self.random = random.Random(seed)
        self.hosts = {}
        self.links = defaultdict(deque)
        self.cuts = set()
        self.sent = []
        self.leaders = {}
        self.history = {}
        self.applied_index = 1
        self.reads_served = 0
        self._beat_at = 0.0
        for voter in voters:
            self.add_host(voter, Position(1, 0, Membership(tuple(voters))))

    @classmethod
    def led_by_a(cls, voters=(A, B, C), seed=0, in_batches=False):
        group = cls(voters, seed, in_batches)
        group[A].campaign_soon()
        group.run(0.3)
        assert group[A].is_settled
        return group

    def __getitem__(self, member):
        return self.hosts[member].replica

    def values(self, member):
        return list(self.hosts[member].values)

    @property
    def running(self):
        return [member for member, host in self.hosts.items() if host.replica]

    @property
    def leader(self):
        leaders = [member for member in self.running if self[member].is_leader]
        return max(leaders, key=lambda member: self[member].term, default=None)

    # Processes and disks

    def add_host(self, member, position=None):
        self.hosts[member] = Host(position or Position(), self.random.uniform(-1e4, 1e4))
        self.start(member)

    def start(self, member):
        host = self.hosts[member]
        host.replica = Replica(
            member,
            host.position,
            host.disk.ballot,
            [entry for _, entry in sorted(host.disk.entries.items())],
            clock=lambda: self.now + host.clock_offset_s,
            random=random.Random(self.random.random()),
            timeouts=TIMEOUTS,
            in_batches=self.in_batches,
        )

    def crash(self, member):
        """Lose power: unsynced writes, unflushed state and incoming messages are gone."""
        host = self.hosts[member]
        host.replica = None
        host.disk.unsynced.clear()
        host.reads.clear()
        host.position, host.values = host.flushed
        for other in self.hosts:
            self.links[other, member].clear()

    def restart(self, member):
        self.crash(member)
        self.start(member)

    def delay_syncs(self, *members):
        for member in members:
            self.hosts[member].syncs_at_once = False

    def resume_syncs(self, *members):
        for member in members:
            self.hosts[member].syncs_at_once = True
            self.step(member)

    def sync(self, member, writes=None):
        disk = self.hosts[member].disk
        for _ in range(len(disk.unsynced) if writes is None else writes):
            self[member].synced(disk.sync_one())
        self.step(member)

    def flush(self, member):
        host = self.hosts[member]
        host.flushed = host.position, host.values

    def trim(self, member, keep_bytes=0):
        self.flush(member)
        self[member].trim(self[member].trim_point(keep_bytes))
        self.step(member)

    def checkpoint(self, member):
        return self.hosts[member].position, self.hosts[member].values

    def install(self, member, checkpoint):
        host = self.hosts[member]
        if not host.replica.wants_checkpoint(checkpoint[0]):
            return False
        host.position, host.values = host.flushed = checkpoint
        host.replica.restore(host.position)
        self.step(member)
        return True

    # The network

    def cut(self, one, other):
        for link in (one, other), (other, one):
            self.cuts.add(link)
            self.links[link].clear()

    def isolate(self, *side):
        for inside in side:
            for outside in self.hosts.keys() - side:
                self.cut(inside, outside)

    def heal(self):
        self.cuts.clear()

    def take(self, sender, receiver):
        """Remove the messages on a link, to lose them or to deliver them late."""
        return list(self.links.pop((sender, receiver), ()))

    def deliver(self, sender, receiver, count=None):
        link = self.links[sender, receiver]
        self.hand(sender, receiver, [link.popleft() for _ in range(count or len(link))])

    def hand(self, sender, receiver, messages):
        for message in messages:
            self[receiver].receive(sender, _decode(_encode(message)))
        self.step(receiver)

    def exchange(self, one, other):
        self.deliver(one, other)
        self.deliver(other, one)

    def settle(self, among=None):
        """Deliver until nothing is left on the links. No time passes."""
        among = among or self.running
        for _ in range(1000):
            busy = [(a, b) for a in among for b in among if self.links[a, b]]
            if not busy:
                return
            for link in busy:
                self.deliver(*link)
        raise AssertionError("the replicas never fall silent")

    # Time

    def run(self, duration_s, among=None, until=lambda: False):
        """Run as nodes do, with instant links. Replicas not `among` those given are frozen."""
        end = self.now + duration_s
        while self.now < end and not until():
            self.now += 0.01
            is_beat = self.now >= self._beat_at - 1e-6
            if is_beat:
                self._beat_at = self.now + TIMEOUTS.heartbeat_s
            for member in among or self.running:
                if is_beat:
                    self[member].beat()
                if is_beat or self.is_due(member):
                    self.step(member)
            self.settle(among)

    def is_due(self, member):
        deadline = self[member].next_deadline
        return deadline is not None and deadline <= self.now + self.hosts[member].clock_offset_s

    def elect(self, candidate, voters):
        """Have `voters` elect `candidate`, and stop before its first appends are delivered."""
        term = self[candidate].term
        for member in candidate, *voters:
            if self[member].leader is not None:
                self[member].suspect(self[member].leader)
        for _ in range(3):
            self[candidate].campaign_soon()
            self.step(candidate)
            for _ in ("pre-vote", "vote"):
                for voter in voters:
                    self.deliver(candidate, voter)
                for voter in voters:
                    self.deliver(voter, candidate)
                if self[candidate].is_leader and self[candidate].term > term:
                    return
        raise AssertionError("the candidate was not elected")

    # Clients

    def propose(self, member, *values):
        for value in values:
            self[member].propose(value)
            self.step(member)

    def read(self, member):
        ticket = self[member].begin_read()
        self.hosts[member].reads.append((ticket, self.applied_index))
        return ticket

    # One round of a node

    def step(self, member):
        host = self.hosts[member]
        while True:
            effects = host.replica.step()
            if host.replica.is_leader:
                assert self.leaders.setdefault(host.replica.term, member) == member
            for receiver, message in effects.messages:
                self._send(member, receiver, message)
            if effects.write:
                host.disk.unsynced.append(effects.write)
            for entry in effects.committed:
                self._apply(host, entry)
            while host.reads and host.reads[0][0] <= host.replica.confirmed_read:
                assert host.position.index >= host.reads.popleft()[1], "a stale read"
                self.reads_served += 1
            if host.syncs_at_once and host.disk.unsynced:
                host.replica.synced(host.disk.sync_one())
            elif not effects.more:
                return

    def _send(self, sender, receiver, message):
        host = self.hosts[sender]
        if isinstance(message, Vote | VoteRequest):
            vote = receiver if isinstance(message, Vote) else sender
            assert host.disk.ballot == Ballot(message.term, vote), "a vote that is not on disk"
        if isinstance(message, Accepted):
            index = message.match_index
            assert index in host.disk.entries or index <= host.flushed[0].index, "an early ack"
        self.sent.append((sender, receiver, message))
        if (sender, receiver) not in self.cuts and receiver in self.running:
            self.links[sender, receiver].append(message)

    def _apply(self, host, entry):
        assert entry.index == host.position.index + 1
        assert host.disk.entries.get(entry.index) == entry, "applied before it was synced"
        if entry.index not in self.history:
            self._check_durable(entry, [host.position.membership, host.replica.membership])
        assert self.history.setdefault(entry.index, entry) == entry, "the replicas diverged"
        self.applied_index = max(self.applied_index, entry.index)
        membership = host.position.membership
        if entry.kind == EntryKind.MEMBERSHIP:
            membership = membership_of(entry)
        elif entry.kind == EntryKind.DATA:
            host.values += (bytes(entry.data),)
        host.position = Position(entry.index, entry.term, membership)

    def _check_durable(self, entry, memberships):
        holders = {
            m for m, host in self.hosts.items() if host.disk.entries.get(entry.index) == entry
        }
        assert any(len(holders.intersection(m.voters)) >= m.quorum for m in memberships), (
            "committed without a quorum of disks"
        )
