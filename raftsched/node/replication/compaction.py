"""Trims a group's Raft log, and sends a checkpoint to a replica that is too far behind it."""

import asyncio
import itertools

from raftsched.consensus import Position, ReplicaId
from raftsched.core.machine.write_back import WriteBack
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.limits import MIB, SECOND_US
from raftsched.log import log
from raftsched.node.identity import node_name, node_of
from raftsched.node.messages import PutChunk
from raftsched.node.replication.group import Group, decode_position
from raftsched.node.replication.transfer_limit import TransferLimit
from raftsched.storage import keys
from raftsched.storage.interface import Checkpoint, Chunk, IncomingCheckpoint, StorageError

# How many times its usual size a log may grow for a slow follower, and during a transfer.
LAGGING_ALLOWANCE = 4
TRANSFER_ALLOWANCE = 16
MAX_USUAL_LOG_BYTES = 8 * MIB
# What was applied since the last flush is applied again after a crash.
FLUSH_INTERVAL_US = 30 * SECOND_US
# Draining the write cache this often keeps each pause short, and frees an idle group's memory.
DRAIN_INTERVAL_US = 2 * SECOND_US
# A node's groups may keep this many records between them for longer, while they have a backlog.
BACKLOG_RECORDS = 48_000
STALLED_TRANSFER_US = 30 * SECOND_US
# The check of a checkpoint's content counts as stalled only if it is slower than this.
SLOWEST_CHECK_BYTES_PER_S = MIB


def _timeout_us(put: PutChunk) -> int:
    """How long the recipient may take. After the last chunk it reads the whole checkpoint."""
    check_s = put.total_bytes // SLOWEST_CHECK_BYTES_PER_S if put.chunk is None else 0
    return STALLED_TRANSFER_US + check_s * SECOND_US


class Compaction:
    def __init__(self, group: Group, transfer_limit: TransferLimit) -> None:
        self.received_bytes = self.expected_bytes = 0  # of the checkpoint that is arriving
        self._group = group
        self._transfer_limit = transfer_limit
        self._env = group.host.env
        self._owed: set[ReplicaId] = set()  # peers that need a checkpoint, sent or still queued
        self._sending: set[ReplicaId] = set()
        self._is_flushing = False
        self._fullness = 0.0  # of the log, as a multiple of its usual size
        self._flushed_index = self._checked_index = group.position.index
        self._flushed_us = self._drained_us = self._env.clock.monotonic_us()
        self._incoming: IncomingCheckpoint | None = None
        self._expected = (0, 0)  # transfer, chunk number
        self._stalled_at_us = 0

    def tick(self, groups: int) -> None:
        """Starts any transfer, flush or trim that is due. `groups` share the node's log budget."""
        group, now_us = self._group, self._env.clock.monotonic_us()
        for peer in group.replica.needs_checkpoint():
            if peer not in self._owed:
                self._owed.add(peer)
                group.tasks.spawn(self._send(peer))
        if not self._is_flushing:
            trim_index = self._trim_index(groups)
            is_overdue = now_us - self._flushed_us > FLUSH_INTERVAL_US
            if trim_index or (is_overdue and group.position.index > self._flushed_index):
                self._is_flushing = True
                group.tasks.spawn(self._flush_then_trim(trim_index))
        if now_us - self._drained_us > DRAIN_INTERVAL_US:
            self._drained_us = now_us
            self._drain_unless_backlogged(groups)
        if now_us > self._stalled_at_us:
            self.discard_incoming()

    async def receive(self, put: PutChunk) -> None:
        group = self._group
        if put.number == 0 and put.recipient == group.replica.me:
            self.discard_incoming()
            self._incoming = self._env.disk.receive_checkpoint(group.id)
            self._expected, self.expected_bytes = (put.transfer, 0), put.total_bytes
        incoming = self._incoming
        if incoming is None or (put.transfer, put.number) != self._expected:
            raise FailedPrecondition("this chunk belongs to no transfer that is under way")
        self._expected = put.transfer, put.number + 1
        self._stalled_at_us = self._env.clock.monotonic_us() + _timeout_us(put)
        if put.chunk is not None:
            self.received_bytes += len(put.chunk.data)
            await incoming.add(put.chunk)
            if not put.is_urgent:
                await self._transfer_limit.spend(len(put.chunk.data))
            return
        try:
            position = decode_position(await incoming.verify(keys.POSITION))
            if incoming is self._incoming and group.replica.wants_checkpoint(position):
                self._install(incoming, position)
        finally:
            if incoming is self._incoming:
                self.discard_incoming()

    def discard_incoming(self) -> None:
        if self._incoming is not None:
            self._incoming.discard()
            self._incoming = None
            self.received_bytes = self.expected_bytes = 0

    def _drain_unless_backlogged(self, groups: int) -> None:
        """Tasks that wait for a worker will soon change again, so writing them now is wasted.

        A cache that fills up is still drained, and so is every cache at a flush.
        """
        group, now_us = self._group, self._env.clock.wall_us()
        is_busy = group.position.index > self._checked_index
        self._checked_index = group.position.index
        if not (is_busy and group.store.holds_backlog(now_us, BACKLOG_RECORDS // groups)):
            group.drain()

    def _install(self, incoming: IncomingCheckpoint, position: Position) -> None:
        group = self._group
        try:
            group.store.close()
            group.store, group.position = WriteBack(incoming.install()), position
            group.damage = None
            group.replica.restore(position)
            group.adopt_state()
        except Exception as error:
            group.fail(error)
            raise StorageError(f"the checkpoint could not be installed: {error}") from error
        log.info("installed a checkpoint", group=group.id, index=position.index)

    def _trim_index(self, groups: int) -> int:
        """Where to trim to, or zero if that is not worth a flush yet."""
        replica, tuning = self._group.replica, self._env.tuning
        usual_bytes = min(tuning.log_bytes // groups, MAX_USUAL_LOG_BYTES)
        entries = replica.last_index - replica.first_index
        fullness = max(replica.log_bytes / usual_bytes, entries / tuning.log_entries)
        self._fullness = fullness
        if fullness < (TRANSFER_ALLOWANCE if self._sending else 1):
            return 0
        applied = self._group.position.index
        index = max(replica.trim_point(usual_bytes // 4), applied - tuning.log_entries // 4)
        if fullness < LAGGING_ALLOWANCE:
            peers = {*replica.membership.voters, *replica.membership.learners} - self._owed
            index = min(
                [index, *(replica.match_index(p) for p in peers if replica.is_responsive(p))]
            )
        return index if index - replica.first_index > entries // 4 else 0

    async def _flush_then_trim(self, trim_index: int) -> None:
        group = self._group
        index = group.position.index
        await group.store.sync()
        self._flushed_index, self._flushed_us = index, self._env.clock.monotonic_us()
        if trim_index > group.replica.first_index:
            group.replica.trim(trim_index)
            group.wake()
        self._is_flushing = False

    async def _send(self, peer: ReplicaId) -> None:
        group, election_s = self._group, self._env.tuning.timeouts.election_s
        async with self._transfer_limit.turns:
            if peer in group.replica.needs_checkpoint() and not group.damage:
                self._sending.add(peer)
                await group.store.sync()
                group.store.drain()
                checkpoint = self._env.disk.checkpoint(group.id)
                log.info("sending a checkpoint", group=group.id, node=node_name(node_of(peer)))
                try:
                    await self._stream(checkpoint, peer)
                finally:
                    checkpoint.discard()
        # The peer needs a moment to tell the leader where it now stands, and then the entries that
        # were written during the transfer. To trim those would call for another checkpoint.
        written_index = group.position.index
        while True:
            await asyncio.sleep(election_s)
            if not self._is_replaying(peer, written_index):
                break
        self._owed.remove(peer)
        self._sending.discard(peer)

    def _is_replaying(self, peer: ReplicaId, last_index: int) -> bool:
        replica = self._group.replica
        return (
            replica.is_responsive(peer)
            and replica.first_index <= replica.match_index(peer) < last_index
        )

    async def _is_sound(self, checkpoint: Checkpoint) -> bool:
        """Checks a checkpoint. It shares files with the state, so damage is this replica's too."""
        try:
            damage = await checkpoint.find_damage()
        except Unavailable as error:
            log.warning("could not check a checkpoint", group=self._group.id, cause=error.message)
            return False
        if damage:
            self._group.note_damage(damage)
        return not damage

    async def _stream(self, checkpoint: Checkpoint, peer: ReplicaId) -> None:
        """One chunk at a time, each awaited, so that a slow peer costs one chunk of memory."""
        transfer, numbers = self._env.random.getrandbits(62), itertools.count()

        async def put(chunk: Chunk | None) -> bool:
            # A transfer ignores the rate limit once the log is filling up. If the log had to be
            # trimmed past the checkpoint, this transfer would be wasted, and so would the next.
            is_urgent = self._fullness > TRANSFER_ALLOWANCE / 2
            return await self._is_taken(
                PutChunk(peer, transfer, next(numbers), chunk, checkpoint.total_bytes, is_urgent)
            )

        # A peer may refuse the first chunk many times, and each check starts a process.
        if not await put(await checkpoint.next_chunk()):
            return
        # The check runs beside the transfer, and the recipient installs nothing before the end.
        is_sound = self._group.tasks.spawn(self._is_sound(checkpoint))
        try:
            while (chunk := await checkpoint.next_chunk()) is not None:
                if not await put(chunk):
                    return
            if await is_sound:
                await put(None)
        finally:
            is_sound.cancel()

    async def _is_taken(self, put: PutChunk) -> bool:
        """Sends a chunk, unless the transfer has become pointless or unsafe."""
        group, peer = self._group, put.recipient
        if group.damage or not (
            group.replica.is_leader and group.replica.membership.includes(peer)
        ):
            return False
        try:
            async with asyncio.timeout(_timeout_us(put) / SECOND_US):
                await group.host.calls.ask(node_of(peer), group.id, put)
        except (RaftschedError, TimeoutError) as error:
            log.warning("checkpoint not taken", group=group.id, cause=str(error) or "no answer")
            return False
        if put.chunk is not None and not put.is_urgent:
            await self._transfer_limit.spend(len(put.chunk.data))
        return True
