"""BackupService: streams each group's snapshot out in blocks, and loads blocks into a new cluster.

The client drives both, and keeps the files.
"""

import asyncio
import re
import zlib
from collections.abc import Sequence

from raftsched import limits
from raftsched.core.api import (
    CATALOG,
    ClusterMap,
    Refusal,
    Restore,
    RestoreAction,
    RestorePhase,
    RestoreProgress,
)
from raftsched.errors import FailedPrecondition, InvalidArgument, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.routing.scatter import gather_or_cancel
from raftsched.gateway.routing.whole import ask_whole, by_one_map
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.node.recovery.messages import OpenSnapshot, ReadSnapshot, SnapshotOpened
from raftsched.node.recovery.restorer import without_tokens
from raftsched.v1 import backup_service_pb2 as pb

_SNAPSHOT_ID = re.compile(r"([0-9]{1,4})-([0-9a-f]{1,10})-([0-9a-f]{1,16})")  # group, node, name
_MAX_BLOCKS = 2**40


class BackupService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def begin_backup(
        self, request: pb.BeginBackupRequest, call: Call
    ) -> pb.BeginBackupResponse:
        node, deadline = self._node, call.deadline()

        async def open_all(by: ClusterMap) -> tuple[ClusterMap, list[SnapshotOpened]]:
            opening = [ask_whole(node, by, p, OpenSnapshot(), deadline) for p in by.partitions]
            return by, await gather_or_cancel(opening)

        cluster_map, opened = await by_one_map(node, open_all, deadline)
        # The catalog comes last, so that it has whatever the partitions' state relies on.
        opened.insert(CATALOG, await node.router.ask(CATALOG, OpenSnapshot(), deadline))
        return pb.BeginBackupResponse(
            cluster_id=cluster_map.cluster_id,
            state_format=cluster_map.format_version,
            snapshots=(
                pb.Snapshot(
                    group=placement.group,
                    id=f"{placement.group}-{snapshot.node:x}-{snapshot.snapshot:x}",
                    take_time=views.timestamp(snapshot.taken_us),
                    first_slot=placement.first_slot,
                    last_slot=max(placement.end_slot - 1, 0),
                )
                for placement, snapshot in zip(cluster_map.placements, opened, strict=True)
            ),
        )

    async def read_block(self, request: pb.ReadBlockRequest, call: Call) -> pb.ReadBlockResponse:
        if not (parts := _SNAPSHOT_ID.fullmatch(request.snapshot_id)):
            raise InvalidArgument("snapshot_id must be one that BeginBackup gave")
        read = ReadSnapshot(int(parts[3], 16), _block_number(request.number, "number"))
        try:
            async with asyncio.timeout_at(call.deadline()):
                data = await self._node.calls.ask(int(parts[2], 16), int(parts[1]), read)
        except TimeoutError:
            raise Unavailable("the snapshot's node did not answer in time") from None
        block = pb.Block(data=data, checksum=zlib.crc32(data)) if data else None
        return pb.ReadBlockResponse(block=block)

    async def begin_restore(
        self, request: pb.BeginRestoreRequest, call: Call
    ) -> pb.BeginRestoreResponse:
        backup_id, cluster_map = (
            fields.name(request.backup_id, "backup_id"),
            self._node.topology.map,
        )
        if (
            fields.number(request.state_format, "state_format", 1, 2**31)
            > cluster_map.format_version
        ):
            raise FailedPrecondition(
                f"the backup's state has format {request.state_format}, and this cluster runs"
                f" format {cluster_map.format_version}; run a newer release",
                "NEWER_FORMAT",
            )
        if request.partitions != len(cluster_map.partitions):
            raise FailedPrecondition(
                f"the backup has {request.partitions} partitions, and the cluster has"
                f" {len(cluster_map.partitions)}; restore into nodes that are in no cluster yet"
            )
        first_slots = [each.first_slot for each in cluster_map.placements[CATALOG + 1 :]]
        if list(request.first_slots) not in ([], first_slots):
            raise FailedPrecondition(
                "the cluster's partitions do not have the slots of the backup's; restore into nodes"
                " that are in no cluster yet"
            )
        # Only the partitions know whether the cluster is in use, so check them before the catalog
        # changes.
        check = Restore(RestoreAction.CHECK, backup_id)
        checked = await self._at_all(cluster_map.partitions, check, call)
        # A split that is planned after the restore began waits for it, so that one may resume.
        if cluster_map.planned_splits and all(p.phase is RestorePhase.CLAIMED for p in checked):
            raise FailedPrecondition(
                "the cluster's partitions are being split; restore into nodes that are in no"
                " cluster yet"
            )
        claim, progresses = Restore(RestoreAction.CLAIM, backup_id), list[RestoreProgress]()
        for groups in (cluster_map.partitions, [CATALOG]):
            claimed = await self._at_all(groups, claim, call)
            while any(progress.phase < RestorePhase.LOADING for progress in claimed):
                claimed = await self._at_all(groups, claim, call)
            progresses = claimed + progresses
        return pb.BeginRestoreResponse(
            block_counts=[progress.next_block for progress in progresses],
            finished=all(progress.phase is RestorePhase.DONE for progress in progresses),
        )

    async def load_block(self, request: pb.LoadBlockRequest, call: Call) -> pb.LoadBlockResponse:
        group = fields.number(request.group, "group", 0, len(self._node.topology.map.partitions))
        data, number = request.block.data, _block_number(request.number, "number")
        if len(data) > limits.MAX_BLOCK_BYTES or zlib.crc32(data) != request.block.checksum:
            raise InvalidArgument("the block is damaged")
        if group == CATALOG and not request.keep_tokens:
            data = without_tokens(data)
        load = Restore(
            RestoreAction.LOAD, fields.name(request.backup_id, "backup_id"), number, data
        )
        await self._at(group, load, call)
        return pb.LoadBlockResponse()

    async def finish_restore(
        self, request: pb.FinishRestoreRequest, call: Call
    ) -> pb.FinishRestoreResponse:
        backup_id, cluster_map = (
            fields.name(request.backup_id, "backup_id"),
            self._node.topology.map,
        )
        if len(request.groups) != len(cluster_map.placements):
            raise InvalidArgument(f"groups must have {len(cluster_map.placements)} items")
        finishes = [
            Restore(
                RestoreAction.FINISH,
                backup_id,
                _block_number(group.block_count, "block_count"),
                taken_us=fields.time_us(group.take_time, "take_time"),
            )
            for group in request.groups
        ]
        progresses = await self._at_all(
            range(len(finishes)), Restore(RestoreAction.CHECK, backup_id), call
        )
        for group, (progress, finish) in enumerate(zip(progresses, finishes, strict=True)):
            if progress.phase < RestorePhase.LOADING or progress.next_block != finish.number:
                raise FailedPrecondition(f"group {group} has not loaded {finish.number} blocks")
        # The catalog finishes first, since its limits must be in force before any task starts.
        await self._at(CATALOG, finishes[CATALOG], call)
        await self._node.catalog.catch_up_everywhere(call.deadline())
        await gather_or_cancel([self._at(p, finishes[p], call) for p in cluster_map.partitions])
        return pb.FinishRestoreResponse()

    async def _at_all(
        self, groups: Sequence[int], command: Restore, call: Call
    ) -> list[RestoreProgress]:
        return await gather_or_cancel([self._at(group, command, call) for group in groups])

    async def _at(self, group: int, command: Restore, call: Call) -> RestoreProgress:
        answer = await self._node.router.ask(group, command, call.deadline())
        if isinstance(answer, Refusal):
            raise answer.error()
        return answer


def _block_number(given: int, field: str) -> int:
    return fields.number(given, field, 0, _MAX_BLOCKS)
