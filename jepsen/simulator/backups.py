"""A backup in memory, taken and restored by the same calls that the SDK makes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from raftsched.v1 import backup_service_pb2 as pb

Ask = Callable[[str, Message], Awaitable[Any]]  # Calls a method of BackupService with a request.


@dataclass
class Backup:
    begun: pb.BeginBackupResponse
    blocks: list[list[pb.Block]]  # The blocks of each group.

    @staticmethod
    async def take(ask: Ask) -> "Backup":
        backup = Backup(await ask("BeginBackup", pb.BeginBackupRequest()), [])
        for snapshot in backup.begun.snapshots:
            backup.blocks.append(blocks := [])
            request = pb.ReadBlockRequest(snapshot_id=snapshot.id)
            while (read := await ask("ReadBlock", request)).HasField("block"):
                blocks.append(read.block)
                request.number += 1
        return backup

    @property
    def id(self) -> str:
        return self.begun.snapshots[0].id

    @property
    def first_slots(self) -> list[int]:
        return [snapshot.first_slot for snapshot in self.begun.snapshots[1:]]

    async def restore(self, ask: Ask) -> None:
        await self.load(ask)
        await self.finish(ask)

    async def load(self, ask: Ask) -> None:
        begin = pb.BeginRestoreRequest(
            backup_id=self.id,
            state_format=self.begun.state_format,
            partitions=len(self.first_slots),
            first_slots=self.first_slots,
        )
        for group, loaded in enumerate((await ask("BeginRestore", begin)).block_counts):
            for number, block in list(enumerate(self.blocks[group]))[loaded:]:
                load = pb.LoadBlockRequest(
                    backup_id=self.id, group=group, number=number, block=block
                )
                await ask("LoadBlock", load)

    async def finish(self, ask: Ask) -> None:
        groups = (
            pb.LoadedGroup(block_count=len(blocks), take_time=snapshot.take_time)
            for snapshot, blocks in zip(self.begun.snapshots, self.blocks, strict=True)
        )
        await ask("FinishRestore", pb.FinishRestoreRequest(backup_id=self.id, groups=groups))
