"""Client calls that back a cluster up to a directory, and restore a cluster from one."""

import os
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from raftsched.client.backup import files
from raftsched.client.backup.files import BackedUpGroup, Backup, BackupWriter, file_errors
from raftsched.client.cluster.status import ClusterStatus
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.steps import Steps, result_of
from raftsched.client.values.times import instant_of, set_instant
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.ids import new_id
from raftsched.v1 import backup_service_pb2 as api
from raftsched.v1.cluster_service_pb2 import InitClusterRequest

T = TypeVar("T")
OnProgress = Callable[[int], object]  # with the number of blocks so far

BACKUP_TRIES = 3

_BACKUPS = "/raftsched.v1.BackupService/"


class BackupOperations:
    _nodes: Nodes
    cluster_status: Callable[..., Steps[ClusterStatus]]
    _write_with_election: Callable[..., Steps[Any]]

    def back_up(
        self, directory: str | os.PathLike[str], *, on_progress: OnProgress = lambda _: None
    ) -> Steps[Backup]:
        """Back up the running cluster to a new or empty directory, and return the manifest.

        A failure leaves the directory empty. `on_progress` is called with the number of blocks
        copied so far.
        """
        path = Path(directory)
        with file_errors(path), ThreadPoolExecutor(1) as disk:
            writer, tries_left = BackupWriter(path), BACKUP_TRIES
            while True:
                try:
                    backup = yield from self._copy(writer, disk, on_progress)
                    yield from _on(disk, writer.finish, backup)
                    return backup
                except BaseException as error:
                    disk.submit(writer.discard).result()
                    tries_left -= 1
                    if not (tries_left and getattr(error, "reason", "") == "SNAPSHOT_LOST"):
                        raise

    def restore(
        self,
        directory: str | os.PathLike[str],
        *,
        replicas: int | None = None,
        keep_tokens: bool = False,
        on_progress: OnProgress = lambda _: None,
    ) -> Steps[bool]:
        """Verify a backup and load it into the cluster, which is first formed if need be.

        The cluster must hold no task or schedule. Call this again to resume an interrupted restore.
        It returns False if this backup had already been restored there.

        The backup's access tokens are left out unless `keep_tokens` is set, because some may have
        been revoked since it was taken.
        """
        path = Path(directory)
        with file_errors(path), ThreadPoolExecutor(1) as disk:
            backup = yield from _on(disk, files.verify_backup, path)
            first_slots = [group.first_slot for group in backup.groups[1:]]
            if replicas is not None or (yield from self.cluster_status()).cluster_id is None:
                init = InitClusterRequest(
                    partitions=backup.partitions, replicas=replicas or 0, first_slots=first_slots
                )
                yield from self._write_with_election("InitCluster", init)
            # `keep_tokens` is part of the name, so a restore that is resumed with the other choice
            # starts again instead of mixing the two.
            name = f"{backup.id}-tokens" if keep_tokens else backup.id
            begin = api.BeginRestoreRequest(
                backup_id=name,
                state_format=backup.state_format,
                partitions=backup.partitions,
                first_slots=first_slots,
            )
            begun = yield from self._nodes.write(_BACKUPS + "BeginRestore", begin)
            if begun.finished:
                return False
            finish, done = api.FinishRestoreRequest(backup_id=name), 0
            for group, loaded in zip(backup.groups, begun.block_counts, strict=True):
                blocks = files.read_blocks(path, group.id)
                for number in range(group.blocks):
                    load = api.LoadBlockRequest(backup_id=name, group=group.id, number=number)
                    if (block := (yield from _on(disk, next, blocks, None))) is None:
                        raise FailedPrecondition(f"{path} changed while it was being restored")
                    if number >= loaded:
                        load.block.CopyFrom(block)
                        load.keep_tokens = keep_tokens
                        yield from self._nodes.write(_BACKUPS + "LoadBlock", load)
                    on_progress(done := done + 1)
                taken = finish.groups.add(block_count=group.blocks).take_time
                set_instant(taken, group.take_time, "take_time")
        yield from self._nodes.write(_BACKUPS + "FinishRestore", finish)
        return True

    def _copy(self, writer: BackupWriter, disk: Executor, on_progress: OnProgress) -> Steps[Backup]:
        begun = yield from self._nodes.read(_BACKUPS + "BeginBackup", api.BeginBackupRequest())
        counts: Counter[int] = Counter()
        # Read the snapshots in turn, because a node drops one that is left unread for too long.
        unfinished = list(begun.snapshots)
        while unfinished:
            snapshot = unfinished.pop(0)
            block = yield from self._read_block(snapshot, counts[snapshot.group])
            yield from _on(disk, writer.add, snapshot.group, block)
            if block is not None:
                counts[snapshot.group] += 1
                unfinished.append(snapshot)
                on_progress(counts.total())
        groups = [
            BackedUpGroup(
                s.group, instant_of(s.take_time), s.first_slot, s.last_slot, counts[s.group]
            )
            for s in begun.snapshots
        ]
        return Backup(files.FORMAT, new_id(), begun.cluster_id, begun.state_format, groups)

    def _read_block(self, snapshot: api.Snapshot, number: int) -> Steps[api.Block | None]:
        request = api.ReadBlockRequest(snapshot_id=snapshot.id, number=number)
        try:
            response = yield from self._nodes.read(_BACKUPS + "ReadBlock", request)
        except Unavailable as error:  # Its node is gone, but the cluster may be well.
            raise Unavailable(error.message, "SNAPSHOT_LOST") from None
        if zlib.crc32(response.block.data) != response.block.checksum:
            raise FailedPrecondition("a block was damaged on its way here", "SNAPSHOT_LOST")
        return response.block if response.HasField("block") else None


def _on(disk: Executor, work: Callable[..., T], *arguments: object) -> Steps[T]:
    """Do file I/O on the `disk` thread, since the caller may be running on an event loop."""
    return result_of(disk.submit(work, *arguments))
