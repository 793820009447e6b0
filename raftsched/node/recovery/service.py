"""Answers the backup, restore and recovery requests that recovery/messages.py defines."""

from msgspec import msgpack

from raftsched.core.backup.after_loss import ResumeAfterLoss
from raftsched.core.backup.restore import Restore
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.transaction import read_serials
from raftsched.errors import Unavailable
from raftsched.log import log
from raftsched.node.identity import node_name
from raftsched.node.leader.time import LeaderTime
from raftsched.node.network.router import group_name
from raftsched.node.recovery import messages
from raftsched.node.recovery.restorer import Restorer, serve_restore
from raftsched.node.recovery.snapshots import Snapshots, snapshot_lost
from raftsched.node.replication.group import Group
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas
from raftsched.node.splits.splitter import agrees_with_map
from raftsched.storage.files import is_shortage
from raftsched.storage.interface import StorageError


class RecoveryHandler:
    def __init__(self, host: Host, replicas: Replicas) -> None:
        self._host = host
        self._replicas = replicas
        self._snapshots = Snapshots()
        replicas.splitter.readers.append(self._snapshots.is_reading)

    async def serve(self, group_id: int, request: messages.RecoveryRequest) -> object:
        match request:
            case messages.Survey():
                return self._survey()
            case messages.Discard():
                self._replicas.discard_stopped(group_id)
                return None
            case messages.ReadSnapshot() if group_id not in self._replicas.groups:
                raise snapshot_lost(group_id)
            case messages.Reseed() if group_id not in self._replicas.groups:
                self._replicas.renew_outdated(group_id)  # The next survey finds it running.
                self._replicas.running(group_id)
                return None
        group = self._replicas.running(group_id)
        try:
            match request, group.duties:
                case messages.ReadSnapshot() as read, _:
                    return self._snapshots.read(group, read)
                case messages.Reseed() as reseed, _:
                    self._reseed(group, reseed)
                    return None
                case Restore() as restore, GroupReconciler() as leader:
                    return await serve_restore(leader, restore)
                case _, Restorer():
                    raise Unavailable(f"{group_name(group_id)} is being restored", "RESTORING")
                case messages.OpenSnapshot(), GroupReconciler() as leader if agrees_with_map(group):
                    await leader.proposals.confirm()
                    me, now_us = self._host.topology.me, LeaderTime(group).stamp_us()
                    return messages.SnapshotOpened(me, self._snapshots.open(group), now_us)
        except StorageError as error:
            group.fail(error)
        raise Unavailable(f"this node does not lead {group_name(group_id)}", "NO_LEADER")

    def _survey(self) -> messages.Surveyed:
        topology, survivors = self._host.topology, {}
        for group in list(self._replicas.groups.values()):
            try:
                survivors[group.id] = _survivor(group)
            except StorageError as error:
                group.fail(error)
        if lack := next(filter(is_shortage, self._replicas.failures.values()), None):
            # A recovery deletes stopped replicas, and this one's data is sound.
            raise Unavailable(f"a replica on node {node_name(topology.me)} cannot open yet: {lack}")
        stopped = [group for group in self._replicas.statuses() if group not in survivors]
        reached = [node for node, _ in topology.live()]
        outdated = self._replicas.read_outdated(_survivor)
        return messages.Surveyed(topology.map, reached, survivors, stopped, outdated)

    def _reseed(self, group: Group, request: messages.Reseed) -> None:
        now, then = _survivor(group), request.survivor
        if (now.replica, now.log_end) != (then.replica, then.log_end) or now.term >= request.term:
            raise Unavailable(f"{group_name(group.id)} has moved on since it was surveyed")
        resume = msgpack.encode(ResumeAfterLoss(self._host.topology.map))
        group.replica.go_on_alone(
            request.term, encode_batch(request.now_us, [resume], self._host.peers.formats.in_use)
        )
        group.wake()
        log.warning("recovering as the only voter", group=group.id, index=now.log_end[1])


def _survivor(group: Group) -> messages.Survivor:
    replica = group.replica
    # The time is that of the applied state, and not of the log's last entry. A deposed leader's
    # last entry may be later than a committed one that it lacks.
    applied_us = 0 if group.id == CATALOG else read_serials(group.store).stamp_us
    return messages.Survivor(
        replica.me,
        replica.membership.voters,
        replica.term,
        (replica.last_term, replica.last_index),
        applied_us,
    )
