"""Carries out the map's splits on this node's replicas.

Each replica copies its state into two halves while it serves. When they all have, the leader
commits a `Seal`. Each replica then copies the last writes, starts the child on one half, and goes
on with the other. The halves are scratch files until then, so after a crash it just begins again.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from msgspec import msgpack

from raftsched.concurrency import Wakeup
from raftsched.consensus import Position, ReplicaId
from raftsched.core.catalog.cluster_map import ClusterMap, Split
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.splits.commands import Seal
from raftsched.core.splits.division import Division, stored_bytes
from raftsched.log import log
from raftsched.node.identity import node_of
from raftsched.node.monitoring.disk_watch import least_free_bytes
from raftsched.node.replication.group import Group
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.node.replication.host import Host
from raftsched.storage.interface import IncomingCheckpoint, StorageError, Store

# This many of the planned splits are prepared at once, each on its own nodes.
PREPARED_AHEAD = 8
FOLLOW_S = 0.05
# Copying rests this many times as long as it works, and leaves the rest of the core to tasks.
REST_FACTOR = 2
SHORTEST_REST_S = 0.001
FLUSH_S = 1

StartChild = Callable[[Group, int, IncomingCheckpoint], None]  # the parent, the child, its state


def last_child_of(group: Group) -> int:
    return group.last_split.child if group.last_split else 0


def agrees_with_map(group: Group) -> bool:
    """Whether the replica's state has been through just the splits that the map has."""
    return last_child_of(group) == group.host.topology.map.last_children.get(group.id, 0)


@dataclass
class _Work:
    split: Split
    whole: WriteBack
    size_bytes: int
    percent: int = 0


class Splitter:
    def __init__(self, host: Host, start_child: StartChild, announce: Callable[[], None]) -> None:
        self._host = host
        self._topology = host.topology
        self._start_child = start_child
        self._announce = announce
        self._work: dict[Group, _Work] = {}
        self._sealed = Wakeup()
        self._due_by: tuple[ClusterMap | None, dict[int, list[Split]]] = None, {}
        self.alarm = ""  # It follows "the node's".
        # Each says whether something is reading a frozen view of a replica's state.
        self.readers: list[Callable[[Group], bool]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._work or self.alarm)

    def tend_all(self, groups: Mapping[int, Group]) -> None:
        """Begins what is due. Only one replica copies at a time, unless another is sealed."""
        self.alarm = ""
        if not (groups and self._topology.map.splits):
            return
        due = []
        for group in list(groups.values()):
            if group.sealed_by is not None:
                self.sealed(group)
            elif type(group.duties) is GroupReconciler and agrees_with_map(group):
                group.replica.renew_term()  # It can take up a leader's duties now.
                group.wake()
            elif group not in self._work and (split := self._next_split(group)):
                due.append((split.child, split, group))
        if due and all(work.percent == 100 for work in self._work.values()):
            _, split, group = min(due)
            try:
                self._begin_if_it_fits(group, split)
            except StorageError as error:
                group.fail(error)

    def sealed(self, group: Group) -> None:
        assert group.sealed_by is not None
        self._sealed.notify()
        if group not in self._work:
            self._begin(group, _Work(group.sealed_by, group.store, 0))
        # A replica that still has to copy must not keep the others waiting as their leader.
        elif self._work[group].percent < 100 and group.replica.accepts_proposals:
            for voter in self._further_on(group)[:1]:
                group.replica.transfer_to(voter)
                group.wake()

    def progress(self, group: Group) -> tuple[int, int]:
        """The child of the split that the replica is preparing, and the percentage done."""
        work = self._work.get(group)
        if work is None:
            return 0, 0
        # The cut would end a backup or a verification, so it waits for them.
        is_read = any(is_reading(group) for is_reading in self.readers)
        return work.split.child, min(work.percent, 99 if is_read else 100)

    def _next_split(self, group: Group) -> Split | None:
        cluster_map = self._topology.map
        # Copying would read a damaged block and stop the replica, so the split waits for a repair.
        if not (cluster_map.splits and group.position.index) or group.damage:
            return None
        if self._due_by[0] is not cluster_map:
            self._due_by = cluster_map, {}
            for each in cluster_map.splits:
                if each.child < len(cluster_map.placements) + PREPARED_AHEAD:
                    self._due_by[1].setdefault(each.parent, []).append(each)
        due, last_child = self._due_by[1].get(group.id, ()), last_child_of(group)
        return next((each for each in due if each.child > last_child), None)

    def _begin_if_it_fits(self, group: Group, split: Split) -> None:
        env, work = self._host.env, _Work(split, group.store, stored_bytes(group.store))
        free_bytes, total_bytes = env.disk.space()
        needed = sum(each.size_bytes for each in (work, *self._work.values()))
        if self._is_short_of_space or (
            free_bytes - needed < least_free_bytes(env.min_free_bytes, total_bytes)
        ):
            self.alarm = f"disk has no room to copy partition {group.id}, so its split waits"
        else:
            self._begin(group, work)

    def _begin(self, group: Group, work: _Work) -> None:
        self._work[group] = work
        task = group.tasks.spawn(self._carry_out(group, work))
        task.add_done_callback(lambda _: self._work.pop(group))

    def _further_on(self, group: Group) -> list[ReplicaId]:
        """The voters that have applied entries after this replica's seal."""
        return [
            each.replica
            for each in self._topology.replicas(group.id).values()
            if each.applied_index > group.position.index
            and each.replica in group.replica.membership.voters
        ]

    @property
    def _is_short_of_space(self) -> bool:
        own = self._topology.statuses.get(self._topology.me)
        return own is not None and own.disk_nearly_full

    async def _carry_out(self, group: Group, work: _Work) -> None:
        disk, split = self._host.env.disk, work.split
        log.info("preparing a split", group=group.id, child=split.child)
        with ExitStack() as cleanup, ExitStack() as opened:
            drafts = [disk.receive_checkpoint(each) for each in (split.parent, split.child)]
            stores = []
            for draft in drafts:
                cleanup.callback(draft.discard)
                stores.append(store := draft.open_empty())
                opened.callback(_close, store)
            division = Division(work.whole, split, *stores)
            opened.callback(division.close)
            if not await self._copy_until_sealed(group, work, division, stores):
                return
            division.finish(msgpack.encode(Position(1, 0, group.position.membership)))
            # The whole is flushed too, on its own thread, so that closing it takes no time.
            await _flush(group, stores)
            opened.close()
            if group.store is work.whole:
                self._cut(group, split, *drafts)

    async def _copy_until_sealed(
        self, group: Group, work: _Work, division: Division, stores: list[Store]
    ) -> bool:
        """Returns False if the work is void, as after a checkpoint or on a disk that is full."""
        loop, split = asyncio.get_running_loop(), work.split

        def is_void() -> bool:
            is_short = self._is_short_of_space and group.sealed_by is None
            is_another_sealed = group.sealed_by not in (None, split)
            return is_short or is_another_sealed or group.store is not work.whole

        def is_sealed() -> bool:
            return group.sealed_by is not None and self._has_in_map(split)

        while not division.is_complete:
            if is_void():
                return False
            began = loop.time()
            division.step()
            work.percent = min(division.percent, 99)
            rest_s = max(REST_FACTOR * (loop.time() - began), SHORTEST_REST_S)
            is_awaited = group.sealed_by is not None and not self._further_on(group)
            await asyncio.sleep(0 if is_awaited else rest_s)
        flushing = group.tasks.spawn(_flush(group, stores))
        flush_at = loop.time() + FLUSH_S
        while not (is_void() or is_sealed()):
            division.step()
            # Flushing ahead leaves little for the flush that the partition has to wait for.
            if flushing.done():
                work.percent = 100
                if self._may_seal(group, split):
                    self._seal(group, split)
                elif loop.time() >= flush_at:
                    flushing = group.tasks.spawn(_flush(group, stores))
                    flush_at = loop.time() + FLUSH_S
            await self._sealed.wait(FOLLOW_S)
        await flushing
        # A disk alarm that ended the loop may have cleared by now, and that is no seal.
        return is_sealed() and not is_void()

    def _has_in_map(self, split: Split) -> bool:
        return split in (self._topology.map.splits or ())

    def _may_seal(self, group: Group, split: Split) -> bool:
        topology, replica, ready = self._topology, group.replica, (split.child, 100)
        if (
            group.duties is None
            or not replica.accepts_proposals
            or group.is_restoring
            or split.child > len(topology.map.placements)  # An earlier split is yet to happen.
            or self.progress(group) != ready
            # A node can follow a split at once only if its map has the plan.
            or any(status.map_version < topology.map.version for _, status in topology.live())
        ):
            return False
        statuses = topology.replicas(group.id)
        others = [
            statuses.get(node_of(voter))
            for voter in replica.membership.voters
            if voter != replica.me and replica.is_responsive(voter)
        ]
        return len(others) + 1 >= replica.membership.quorum and all(
            each is not None and (each.split_child, each.split_percent) == ready for each in others
        )

    def _seal(self, group: Group, split: Split) -> None:
        assert group.duties is not None
        command, formats = msgpack.encode(Seal(split)), self._host.peers.formats
        group.replica.propose_last(encode_batch(group.duties.stamp_us(), [command], formats.in_use))
        group.wake()

    def _cut(
        self, group: Group, split: Split, own: IncomingCheckpoint, childs: IncomingCheckpoint
    ) -> None:
        # The child comes first. A crash in between leaves the parent sealed, to be divided again.
        self._topology.grow_to(split.child)
        self._start_child(group, split.child, childs)
        group.store.close()
        group.store = WriteBack(own.install())
        group.adopt_state()
        self._announce()
        log.info("split", group=group.id, child=split.child, at_slot=split.middle_slot)


async def _flush(group: Group, halves: list[Store]) -> None:
    async def flush_whole() -> None:
        # The store is looked up only now, since a checkpoint may have closed the one being copied.
        await group.store.sync()

    await asyncio.gather(*(half.sync() for half in halves), flush_whole())


def _close(store: Store) -> None:
    with suppress(StorageError):  # It is either synced already, or about to be deleted.
        store.close()
