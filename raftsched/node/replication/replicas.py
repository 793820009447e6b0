"""Opens this node's replicas, stops any that fails, and rebuilds it from the group's others."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from msgspec import msgpack

from raftsched.consensus import Membership, Position, ReplicaId
from raftsched.core.catalog import machine as catalog
from raftsched.core.catalog.cluster_map import CATALOG, ClusterMap
from raftsched.core.machine import partition
from raftsched.core.machine.requests import Mark
from raftsched.errors import RaftschedError, Unavailable
from raftsched.log import log
from raftsched.node.cluster.catalog_leader import CatalogLeader
from raftsched.node.identity import FOUNDING_SERIAL, Identity, replica_id, serial_of
from raftsched.node.leader.partition_leader import PartitionLeader
from raftsched.node.messages import ReplicaRole, ReplicaStatus
from raftsched.node.network.router import Router, group_name
from raftsched.node.recovery.restorer import Restorer
from raftsched.node.replication.beats import Beats
from raftsched.node.replication.compaction import Compaction
from raftsched.node.replication.digests import Digests
from raftsched.node.replication.group import Duties, Group
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.node.replication.host import Host
from raftsched.node.replication.log_writer import LogWriter
from raftsched.node.replication.transfer_limit import TransferLimit
from raftsched.node.replication.voter_changes import fulfils
from raftsched.node.splits.children import Children
from raftsched.node.splits.splitter import Splitter, agrees_with_map, last_child_of
from raftsched.storage import keys
from raftsched.storage.files import is_shortage
from raftsched.storage.interface import Changes, IncomingCheckpoint, StorageError, Store
from raftsched.storage.raft_log import RaftLog

PROBE_S = 5
REOPEN_S = 1
OLD_COPY = "the data directory is an old copy, which has forgotten votes or entries"

T = TypeVar("T")


class Replicas:
    def __init__(
        self, host: Host, identity: Identity, router: Router, announce: Callable[[], None]
    ) -> None:
        self._host = host
        self._disk = host.env.disk
        self._identity = identity
        self._router = router
        self._announce = announce
        self._is_announcing = False
        self._log_writer: LogWriter | None = None
        self._building: int | None = None  # the group whose empty replica is being created
        self._transfer_limit = TransferLimit(host.topology)
        self.beats = Beats(host, self._status)
        self.groups: dict[int, Group] = {}
        self.compactions: dict[int, Compaction] = {}
        self.digests: dict[int, Digests] = {}
        self.failures: dict[int, Exception] = {}
        self.on_start: Callable[[Group], None] = lambda _: None
        self.splitter = Splitter(host, self._start_child, announce)
        self.splitter.readers.append(lambda group: self.digests[group.id].is_hashing)
        self.children = Children(host.topology, identity, self.groups)

    def open(self) -> None:
        if not self._identity.replicas:
            return
        try:
            self._log_writer = LogWriter(
                self._disk.open_log(create=False), self._log_failed, self._host.meters
            )
        except StorageError as error:
            self._log_failed(error)
            return
        for group in self._identity.replicas:
            self._start(group)
        placements = self._host.topology.map.placements
        with suppress(StorageError):  # The log's writer has reported it.
            # A crash may have cut a deletion short.
            self._erase_logs(
                [p.group for p in placements if p.group not in self._identity.replicas]
            )

    def close(self) -> None:
        for group in list(self.groups):
            self._stop(group)
        if self._log_writer is not None:
            with suppress(StorageError):
                self._log_writer.close()
            self._log_writer = None

    def running(self, group: int) -> Group:
        if group not in self.groups:
            raise Unavailable(f"no replica of {group_name(group)} runs here", "NO_LEADER")
        return self.groups[group]

    def statuses(self) -> dict[int, ReplicaStatus]:
        self.beats.refresh(even_quiet=self._may_be_splitting)
        running, replicas = self.beats.statuses.rows, self._identity.replicas
        if len(running) == len(replicas):
            return running
        stopped = {
            group: ReplicaStatus(replica, ReplicaRole.STOPPED, 0, 0)
            for group, replica in replicas.items()
            if group not in running
        }
        return stopped | running

    def beat(self) -> None:
        due = self.beats.beat()
        for group in due:
            if compaction := self.compactions.get(group.id):  # The beat may have stopped it.
                compaction.tick(len(self.groups))
        running = {each.id: each for each in due if each.id in self.groups}
        self.splitter.tend_all(self.groups if self._may_be_splitting else running)

    @property
    def _may_be_splitting(self) -> bool:
        """A group may prepare a split while it is quiet."""
        return bool(self.groups and self._host.topology.map.planned_splits) or self.splitter.is_busy

    def take_longest_sync_us(self) -> int:
        return self._log_writer.take_longest_sync_us() if self._log_writer else 0

    def probe_disk(self) -> None:
        if self._log_writer is not None:
            self._log_writer.probe()

    def stop_outdated(self) -> None:
        """Stops an old copy's replicas. Each is rebuilt once its group commits without it."""
        for group in list(self.groups.values()):
            group.fail(StorageError(OLD_COPY))
        # They must stay stopped after a restart, when the peer that knows better may be down.
        self._identity.save(self._disk)

    async def found(self, cluster_map: ClusterMap) -> None:
        """Create this node's replicas of a new cluster. Until the identity is saved, none runs."""
        identity = self._identity
        placed = [each for each in cluster_map.placements if identity.node in each.nodes]
        for placement in placed:
            founders = sorted(replica_id(node, FOUNDING_SERIAL) for node in placement.nodes)
            state = (
                catalog.founding_state(cluster_map)
                if placement.group == CATALOG
                else partition.founding_state(cluster_map.founded_us)
            )
            await self._create(placement.group, Position(1, 0, Membership(tuple(founders))), state)
        identity.cluster_map = cluster_map
        identity.replicas = {p.group: replica_id(identity.node, FOUNDING_SERIAL) for p in placed}
        identity.save(self._disk)
        for placement in placed:
            self._start(placement.group)

    async def repair(self) -> None:
        """Delete what has moved away. Give each group that lacks a replica here an empty one."""
        identity = self._identity
        placed = self._host.topology.map.groups_by_holder.get(identity.node, set())
        if self.groups.keys() == placed == identity.replicas.keys() and not self.failures:
            return
        await self._create_missed_children()
        self._delete_moved()
        if short := [group for group, error in self.failures.items() if is_shortage(error)]:
            self._reopen(short)
            if any(map(is_shortage, self.failures.values())):
                await asyncio.sleep(REOPEN_S)  # A disk may stay full for hours, and each try logs.
            return
        damaged = [g for g, error in self.failures.items() if isinstance(error, StorageError)]
        if self._log_writer is None and identity.replicas:
            # The shared Raft log has failed and must be replaced, so all replicas are discarded or
            # none.
            if not all([await self._commits_without_us(group) for group in identity.replicas]):
                return
            self._discard(list(identity.replicas))
        elif spare := [group for group in damaged if await self._commits_without_us(group)]:
            # A recovery may have deleted one meanwhile, or made it the very leader that answered.
            self._discard([group for group in spare if group in self.failures])
        for placement in self._host.topology.map.placements:
            if identity.node in placement.nodes and placement.group not in identity.replicas:
                if self._log_writer is None and identity.replicas:
                    return
                if not self.children.is_awaited(placement.group):
                    await self._build(placement.group)

    def read_outdated(self, read: Callable[[Group], T]) -> dict[int, T]:
        """Read each undamaged replica of an old copy. It is closed before it can take a step."""
        results = {}
        for group_id in filter(self._is_outdated, self._identity.replicas):
            try:
                with closing(self._open(group_id)) as group:
                    results[group_id] = read(group)
            except StorageError as error:
                if is_shortage(error):
                    raise Unavailable(f"an old copy's replica cannot open yet: {error}") from error
        return results

    def renew_outdated(self, group: int) -> None:
        """Runs an old copy's replica under a new id, which has made no vote or promise."""
        if self._is_outdated(group):
            log.warning("keeping an old copy's replica for a recovery", group=group)
            self._start_anew(group)

    def discard_stopped(self, group: int) -> None:
        if group in self._identity.replicas and group not in self.groups:
            log.warning("deleting a stopped replica for a recovery", group=group)
            self._discard([group])
            self._identity.save(self._disk)

    # As the groups' owner

    def lead(self, group: Group) -> Duties:
        if group.is_restoring:
            return Restorer(group)
        if not agrees_with_map(group):
            return GroupReconciler(group)  # It serves nothing until the two agree on its slots.
        return CatalogLeader(group) if group.id == CATALOG else PartitionLeader(group)

    def role_changed(self, group: Group) -> None:
        event = "leading" if group.duties else "no longer leading"
        log.info(event, group=group.id, term=group.replica.term)
        # A failover changes many roles in one round, and each status lists every replica.
        if not self._is_announcing:
            self._is_announcing = True
            asyncio.get_running_loop().call_soon(self._announce_roles)

    def _announce_roles(self) -> None:
        self._is_announcing = False
        if self.groups:  # Otherwise the node has stopped, or has announced its failures.
            self._announce()

    def woke(self, group: Group) -> None:
        self.beats.note_awake(group)

    def marked(self, group: Group, mark: int) -> None:
        self.digests[group.id].begin(mark)

    def sealed(self, group: Group) -> None:
        self.splitter.sealed(group)

    def failed(self, group: Group, error: Exception) -> None:
        self._note_failure(group.id, error)
        self._stop(group.id)
        self._announce()

    def _start_child(self, parent: Group, child: int, state: IncomingCheckpoint) -> None:
        """Starts a split's child from its half, unless this node has a replica of it already."""
        if self.children.inherited_id(child) == parent.replica.me and child != self._building:
            # The store is passed on open, since the child's tasks wait for every step here.
            store = state.install()
            try:
                self._start_as(child, parent.replica.me, store)
            finally:
                if child not in self.groups:
                    with suppress(StorageError):  # The first error is the one to report.
                        store.close()
            if child in self.groups:
                # Whichever replica is the second to start finds a quorum at once.
                self.groups[child].replica.campaign_soon()

    async def _create_missed_children(self) -> None:
        for child, replica in self.children.missed():
            await self._build(child, replica)

    async def _build(self, group: int, replica: ReplicaId | None = None) -> None:
        """Starts an empty replica, which its leader will send a checkpoint."""
        self._building = group
        try:
            await self._create(group, Position(), {})
        finally:
            self._building = None
        log.info("building a new replica", group=group)
        if replica is None:
            self._start_anew(group)
        else:
            self._start_as(group, replica)

    def _reopen(self, groups: list[int]) -> None:
        """Reopens replicas that stopped for lack of a resource, since their data is undamaged."""
        for group in groups:
            del self.failures[group]
        gc.collect()  # A failure's traceback may hold a store, and with it the store's lock.
        if self._log_writer is None:
            self.failures.clear()
            self.open()
        else:
            for group in groups:
                self._start(group)

    def _log_failed(self, error: Exception) -> None:
        for group in self._identity.replicas:
            self._note_failure(group, error)
        self.close()
        self._announce()

    def _note_failure(self, group: int, error: Exception) -> None:
        self.failures[group] = error
        is_bug = not isinstance(error, RaftschedError)
        log.critical("replica stopped", group=group, cause=str(error), exc_info=is_bug and error)

    async def _commits_without_us(self, group: int) -> bool:
        """Whether the group can commit without this replica.

        Damaged data may still be the best copy, so it is deleted only once that has been shown.
        """
        try:
            async with asyncio.timeout(PROBE_S):
                await self._router.try_leader(group, Mark())
        except (RaftschedError, TimeoutError):
            return False
        return True

    def _status(self, group: Group) -> ReplicaStatus:
        status, compaction = group.status(), self.compactions[group.id]
        status.received_bytes = compaction.received_bytes
        status.expected_bytes = compaction.expected_bytes
        status.split_child, status.split_percent = self.splitter.progress(group)
        placements = self._host.topology.map.placements
        placement = placements[group.id]
        # The catalog must hear of a split before it hears of a move that ended after it.
        is_known = last_child_of(group) < len(placements)
        if placement.former and is_known and fulfils(group.position.membership, placement):
            status.fulfilled_version = placement.version
        return status

    def _delete_moved(self) -> None:
        identity, placements = self._identity, self._host.topology.map.placements
        moved = (g for g in identity.replicas if identity.node not in placements[g].holders)
        # One at a time, since closing a store takes a moment.
        if (group := next(moved, None)) is None:
            return
        log.info("deleting a replica that has moved away", group=group)
        if group in self.groups:
            self._stop(group)
        self._discard([group])
        # No crash may leave the replica's id without the votes and entries that go with it.
        identity.save(self._disk)
        self._erase_logs([group])
        if not identity.replicas:
            self.close()
            self._disk.open_log(create=True).close()

    def _erase_logs(self, groups: list[int]) -> None:
        for group in groups:
            writer = self._log_writer
            if writer is not None and (erasure := RaftLog(writer.store, group).erasure()):
                writer.write(erasure, on_durable=lambda: None)

    def _discard(self, groups: list[int]) -> None:
        for group in groups:
            self._disk.remove_state(group)
            del self._identity.replicas[group]
            self.failures.pop(group, None)

    async def _create(self, group: int, position: Position, state: Changes) -> None:
        # No crash may leave an old replica's id beside a new one's empty data.
        self._identity.save(self._disk)
        if self._log_writer is None:
            self._log_writer = LogWriter(
                self._disk.open_log(create=True), self._log_failed, self._host.meters
            )
        await self._log_writer.write_durably(RaftLog(self._log_writer.store, group).erasure())
        store = self._disk.open_state(group, create=True)
        try:
            store.write({**state, keys.POSITION: msgpack.encode(position)})
            await store.sync()
        finally:
            store.close()

    def _is_outdated(self, group: int) -> bool:
        replica = self._identity.replicas.get(group)
        return replica is not None and serial_of(replica) <= self._identity.outdated_serial

    def _open(self, group_id: int, store: Store | None = None) -> Group:
        if self._log_writer is None:
            raise StorageError("the Raft log has failed")
        me = self._identity.replicas[group_id]
        machine = catalog.apply if group_id == CATALOG else partition.apply
        store = store or self._disk.open_state(group_id, create=False)
        try:
            return Group(group_id, me, store, machine, self._log_writer, self._host, self)
        except StorageError:
            with suppress(StorageError):  # The first error is the one to report.
                store.close()
            raise

    def _start_anew(self, group: int) -> None:
        identity = self._identity
        identity.last_serial += 1
        self._start_as(group, replica_id(identity.node, identity.last_serial))

    def _start_as(self, group: int, replica: ReplicaId, store: Store | None = None) -> None:
        identity = self._identity
        identity.replicas[group] = replica
        if group in self._host.topology.map.parents and group not in identity.children_held:
            identity.children_held.append(group)
        identity.save(self._disk)
        self.failures.pop(group, None)
        self._start(group, store)

    def _start(self, group_id: int, store: Store | None = None) -> None:
        try:
            if self._is_outdated(group_id):
                raise StorageError(OLD_COPY)
            group = self._open(group_id, store)
        except StorageError as error:
            self._note_failure(group_id, error)
            return
        self.groups[group_id], self.compactions[group_id] = (
            group,
            Compaction(group, self._transfer_limit),
        )
        self.digests[group_id] = Digests(group)
        self.beats.note_awake(group)
        if self._host.topology.map.placements[group_id].nodes[0] == self._identity.node:
            group.replica.campaign_soon()
        self.on_start(group)

    def _stop(self, group: int) -> None:
        self.beats.remove(self.groups[group])
        del self.digests[group]
        self.compactions.pop(group).discard_incoming()
        with suppress(StorageError):  # Closing flushes, which a failed disk may refuse.
            self.groups.pop(group).close()
