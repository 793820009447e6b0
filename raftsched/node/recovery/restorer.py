"""Loads a backup into a group through its Raft log."""

from raftsched.core.backup import blocks, restore
from raftsched.core.backup.restore import Restore, RestoreAction, RestorePhase, RestoreProgress
from raftsched.core.catalog import tokens
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.machine.requests import Refusal
from raftsched.core.splits.rows import slot_of_row
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.node.leader.admission import admit_new_work
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.storage import keys


class Restorer(GroupReconciler):
    """Leads a group during a restore, in place of the usual leader. It runs no tasks or timers."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._time = LeaderTime(group)
        # Clearing runs in the background, so that a restore that claimed the group too late is
        # given up even if its caller has gone.
        self.tasks.spawn(self._clear())

    def stamp_us(self) -> int:
        return self._time.stamp_us()

    async def serve(self, command: Restore) -> RestoreProgress | Refusal:
        if command.action is RestoreAction.LOAD:
            self._require_own(blocks.decode(command.block))
            admit_new_work(self.group, self.proposals)
        elif command.action is RestoreAction.FINISH:
            await self._time.require_agreement()  # Fencing tokens go on from that time.
        answer = await self.proposals.commit(command)
        if isinstance(answer, RestoreProgress) and answer.phase is RestorePhase.CLEARING:
            await self._clear()
        return answer

    def _require_own(self, items: list[blocks.Item]) -> None:
        """Refuses tasks of other slots, which no call would find here."""
        placement = self._placement
        for key, _ in items if self.group.id != CATALOG else ():
            if key.startswith((keys.TASKS, keys.SCHEDULES, keys.WORKFLOWS)) and not (
                placement.first_slot <= (slot_of_row(key) or 0) < placement.end_slot
            ):
                raise FailedPrecondition(
                    f"partition {self.group.id} has other slots here than in the backup; restore"
                    " it with this release's client, into nodes that are in no cluster yet"
                )

    async def _clear(self) -> None:
        while (now := restore.read_progress(self.group.store)) and now.phase < RestorePhase.LOADING:
            await self.proposals.commit(Restore(RestoreAction.CLEAR, now.backup_id))


async def serve_restore(leader: GroupReconciler, command: Restore) -> RestoreProgress | Refusal:
    await leader.proposals.confirm()
    progress = restore.claim(leader.group.store, command.backup_id)
    if command.action is RestoreAction.CHECK or isinstance(progress, Refusal):
        return progress
    if progress.phase is RestorePhase.DONE:
        return progress
    if isinstance(leader, Restorer):
        answer = await leader.serve(command)
    else:
        answer = await leader.proposals.commit(command)
    if isinstance(answer, Refusal) and answer.error().retryable:
        raise Unavailable(answer.message)
    return answer


def without_tokens(block: bytes) -> bytes:
    """Removes access tokens from a block, since some may have been revoked after the backup."""
    items = blocks.decode(block)
    return blocks.encode([item for item in items if not item[0].startswith(tokens.KEY_PREFIXES)])
