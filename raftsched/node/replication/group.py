"""Runs this node's replica of one Raft group: stores its log, and applies what commits."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar, cast

from msgspec import msgpack

from raftsched.concurrency import Tasks, Wakeup
from raftsched.consensus import (
    Ballot,
    Effects,
    Entry,
    EntryKind,
    LogWrite,
    Position,
    Replica,
    ReplicaId,
    Watermark,
    membership_of,
)
from raftsched.core.backup.restore import is_under_way
from raftsched.core.catalog.cluster_map import CATALOG, NodeId
from raftsched.core.machine.entry import Applied, Machine
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.splits.commands import read_split
from raftsched.log import log
from raftsched.node.identity import node_of
from raftsched.node.messages import RaftMessage, ReplicaRole, ReplicaStatus
from raftsched.node.replication import quiet
from raftsched.node.replication.host import Host
from raftsched.node.replication.log_writer import LogWriter
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys
from raftsched.storage.interface import StorageError, Store
from raftsched.storage.raft_log import RaftLog

T = TypeVar("T")
PeerWatermarks = dict[NodeId, tuple[ReplicaId, Watermark]]


class Duties(Protocol):
    """What a group's leader does, from its first commit until it loses the lead."""

    proposals: Proposals

    def stamp_us(self) -> int: ...

    def observe(self, applied: Applied) -> None: ...

    def close(self) -> None: ...


class Owner(Protocol):
    """The callbacks through which a group reports to `Replicas`."""

    def lead(self, group: "Group") -> Duties: ...

    def role_changed(self, group: "Group") -> None: ...

    def woke(self, group: "Group") -> None: ...

    def marked(self, group: "Group", mark: int) -> None: ...

    def sealed(self, group: "Group") -> None: ...

    def failed(self, group: "Group", error: Exception) -> None: ...


def decode_position(stored: bytes | None) -> Position:
    if stored is None:
        raise StorageError("the state does not say what it has applied")
    return msgpack.decode(stored, type=Position)


class Group:
    """Drives a consensus `Replica` in rounds: propose, step, send, store and apply."""

    def __init__(
        self,
        group_id: int,
        me: ReplicaId,
        store: Store,
        machine: Machine,
        log_writer: LogWriter,
        host: Host,
        owner: Owner,
    ) -> None:
        self.id = group_id
        self.host = host
        self.store = WriteBack(store)
        self.position = decode_position(store.get(keys.POSITION))
        self.duties: Duties | None = None
        self.damage: str | None = None  # that a check has found in the state's files
        self.tasks = Tasks(self.fail)
        self._machine = machine
        self._owner = owner
        self._log_writer = log_writer
        self._log = RaftLog(log_writer.store, group_id)
        # The last watermarks heard from the other nodes' replicas. See old_copy_check.py.
        peer_watermarks = log_writer.store.get(self._log.peer_watermarks_key)
        self.peer_watermarks: PeerWatermarks = (
            msgpack.decode(peer_watermarks, type=PeerWatermarks) if peer_watermarks else {}
        )
        self._loop = asyncio.get_running_loop()
        self._is_closed = False
        self._cache: dict[object, tuple[Position, object]] = {}
        self._effects: Effects | None = None  # of the round that is under way
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        self.quiet_peers: list[ReplicaId] = []  # whose statuses keep it quiet, while it is
        self.woke = Wakeup()
        self.advanced = Wakeup()  # It has applied entries.
        entries = [Entry(*stored) for stored in self._log.read_entries()]
        # The log is trimmed only up to durable state, so this state has lost what it once held.
        if entries and entries[0].index > self.position.index:
            raise StorageError("the state is older than the start of the Raft log")
        self.replica = Replica(
            me,
            self.position,
            Ballot(*self._log.read_ballot()),
            entries,
            clock=self._now_s,
            random=host.env.random,
            timeouts=host.env.tuning.timeouts,
            # The catalog seldom changes, and every node should see a change soon.
            in_batches=group_id != CATALOG,
        )
        self.adopt_state()

    def adopt_state(self) -> None:
        """Reads what the state says of itself, after it has been opened or replaced."""
        self.is_restoring = is_under_way(self.store)
        self.last_split = read_split(self.store, keys.LAST_SPLIT)
        # A committed split. No later entry is applied until node/splits has divided the state.
        self.sealed_by = read_split(self.store, keys.SEALED)
        self.replica.is_holding = self.sealed_by is not None
        self.wake()

    @property
    def voter_nodes(self) -> list[NodeId]:
        return sorted({node_of(voter) for voter in self.replica.membership.voters})

    def cached(self, read: Callable[[WriteBack], T]) -> T:
        """What `read` finds in the state. It is called again only once the state has changed."""
        position, found = self._cache.get(read, (None, None))
        if position is not self.position:
            self._cache[read] = self.position, (found := read(self.store))
        return cast(T, found)

    def status(self) -> ReplicaStatus:
        replica = self.replica
        role = (
            ReplicaRole.FOLLOWER if replica.me in replica.membership.voters else ReplicaRole.LEARNER
        )
        return ReplicaStatus(
            replica.me,
            ReplicaRole.LEADER if self.duties else role,
            replica.term,
            self.position.index,
            is_damaged=self.damage is not None,
            is_idle=replica.is_idle,
        )

    def record_watermark(self, node: NodeId, seen: tuple[ReplicaId, Watermark]) -> None:
        self.peer_watermarks[node] = seen
        # This need not wait for a sync. Losing it leaves an older watermark, which can miss an old
        # copy but never accuses a sound one.
        self._log_writer.write_lazily(
            {self._log.peer_watermarks_key: msgpack.encode(self.peer_watermarks)}
        )

    def note_damage(self, damage: str | None) -> None:
        if damage and not self.damage:
            log.critical("a replica's files are damaged", group=self.id, cause=damage)
        self.damage = damage
        self.wake()

    def receive(self, raft: RaftMessage) -> None:
        # A replica that was rebuilt must not answer for the one before it.
        if raft.recipient != self.replica.me:
            return
        self.end_quiet()
        try:
            self.replica.receive(raft.sender, raft.message)
        except Exception as error:
            self.fail(error)
        if not self.replica.is_waiting:
            self.wake()

    def beat(self) -> None:
        """Lets an awake group go quiet, or else has it send its own heartbeats."""
        host = self.host
        peers, are_all = quiet.level_peers(host, self.id, self.replica)
        quiet.note_contacts(host, self.replica, peers)
        if are_all and all(quiet.is_in_touch(host, node_of(peer)) for peer in peers):
            self.replica.is_quiet, self.quiet_peers = True, peers
        else:
            self._call_and_wake(self.replica.beat)

    def end_quiet(self) -> None:
        """It must be called before the replica gets any input, or a peer's row for it changes."""
        if self.replica.is_quiet:
            self.replica.is_quiet = False
            quiet.note_contacts(self.host, self.replica, self.quiet_peers)
            self._owner.woke(self)
            self.woke.notify()

    def drain(self) -> None:
        self.guard(self.store.drain)

    def suspect(self, node: NodeId) -> None:
        leader = self.replica.leader
        if leader is not None and node_of(leader) == node:
            self._call_and_wake(self.replica.suspect, leader)

    def wake(self) -> None:
        self.end_quiet()
        self.host.rounds.wake(self)

    def begin_round(self) -> None:
        if not self._is_closed:
            try:
                self._effects = self._step()
            except Exception as error:
                self.fail(error)

    def end_round(self) -> None:
        self._log_writer.flush()
        effects, self._effects = self._effects, None
        if effects is not None and not self._is_closed:
            try:
                self._act_on(effects)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self._is_closed:
            self._owner.failed(self, error)

    def guard(self, callback: Callable[..., None], *arguments: object) -> None:
        """Runs a callback that no task watches. An error, such as damage, stops the replica."""
        try:
            callback(*arguments)
        except Exception as error:
            self.fail(error)

    def close(self) -> None:
        self._is_closed = True
        self._resign()
        self.tasks.cancel()
        if self._timer is not None:
            self._timer.cancel()
        self.store.close()

    def _call_and_wake(self, method: Callable[..., None], *arguments: object) -> None:
        self.end_quiet()
        self.guard(method, *arguments)
        self.wake()

    def _step(self) -> Effects:
        self.end_quiet()
        self._resign_if_deposed()
        while self.duties and self.duties.proposals.can_propose:
            self.duties.proposals.propose(self.duties.stamp_us())
        effects = self.replica.step()
        self._resign_if_deposed()
        for recipient, message in effects.messages:
            raft = RaftMessage(self.id, self.replica.me, recipient, message)
            self.host.peers.send(node_of(recipient), raft)
        if effects.write is not None:
            self._store_log(effects.write)
        return effects

    def _act_on(self, effects: Effects) -> None:
        was_restoring = self.is_restoring
        for entry in effects.committed:
            self._apply(entry)
            if self.sealed_by is not None:
                self._hold_for_split()
                break
        if effects.committed:
            self.advanced.notify()
        if self.duties is not None and self.is_restoring != was_restoring:
            # A restore has begun or ended, so other duties take over. They need a new term, because
            # the term identifies all that a leader keeps in memory.
            self.replica.renew_term()
            self._resign_if_deposed()
            self.wake()
        if self.duties is not None:
            self.duties.proposals.release_reads()
        elif self.replica.is_settled:
            self.host.meters.elections_won += 1
            self.duties = self._owner.lead(self)
            self._owner.role_changed(self)
        if effects.more or (self.duties and self.duties.proposals.can_propose):
            self.wake()
        self._set_timer()

    def _store_log(self, write: LogWrite) -> None:
        entries = ((entry.index, entry.term, entry.command) for entry in write.entries)
        ballot = None if write.ballot is None else (write.ballot.term, write.ballot.vote)
        changes = self._log.changes(write.deleted, entries, ballot)
        self._log_writer.stage(changes, partial(self._on_synced, write.number))

    def _on_synced(self, number: int) -> None:
        try:
            self.replica.synced(number)
        except Exception as error:
            self.fail(error)
        if not self.replica.awaits_followers:
            self.wake()

    def _apply(self, entry: Entry) -> None:
        applied, membership = Applied({}, []), self.position.membership
        if entry.kind == EntryKind.DATA:
            applied = self._machine(self.store, entry.data)
        elif entry.kind == EntryKind.MEMBERSHIP:
            membership = membership_of(entry)
        self.position = Position(entry.index, entry.term, membership)
        applied.changes[keys.POSITION] = msgpack.encode(self.position)
        self.store.write(applied.changes, applied.tasks)
        if keys.RESTORING in applied.changes:
            self.is_restoring = is_under_way(self.store)
        if keys.SEALED in applied.changes:
            self.sealed_by = read_split(self.store, keys.SEALED)
        if applied.mark:
            self._owner.marked(self, applied.mark)
        if self.duties is not None:
            self.duties.observe(applied)
            self.duties.proposals.applied(entry.index, applied.answers)

    def _hold_for_split(self) -> None:
        self.replica.hold(self.position.index)
        if self.duties is not None:
            # All that the leader has in memory is about both halves, so it begins a new term.
            self.replica.renew_term()
            self._resign_if_deposed()
            self.wake()
        self._owner.sealed(self)

    def _resign_if_deposed(self) -> None:
        if self.duties and not self.duties.proposals.is_current:
            self._resign()
            self._owner.role_changed(self)

    def _resign(self) -> None:
        if self.duties is not None:
            duties, self.duties = self.duties, None
            duties.close()

    def _set_timer(self) -> None:
        """Sets a timer for a deadline before the next heartbeat, which brings a round anyway."""
        deadline = self.replica.next_deadline
        if deadline == self._timer_at:
            return
        if self._timer is not None:
            self._timer.cancel()
            self._timer = self._timer_at = None
        if deadline is None:
            return
        wait_s = deadline - self._now_s()
        if wait_s < self.host.env.tuning.timeouts.heartbeat_s:
            # The loop's timers may be up to a millisecond early.
            self._timer, self._timer_at = self._loop.call_later(wait_s + 0.002, self.wake), deadline

    def _now_s(self) -> float:
        return self.host.env.clock.monotonic_us() / 1e6
