"""Sizes commands by the stored tasks that they will load, which may be far more than they carry.

Applying an entry is one step of the event loop, on every replica. So a command that loads much
takes up more of its entry, and one that loads more than a whole entry may is committed in parts.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import structs

from raftsched.core.machine.write_back import SCAN_FROM_KEYS
from raftsched.core.tasks.commands import ChangeTasks, Complete
from raftsched.core.tasks.records import Outcome, TaskRecord
from raftsched.errors import OutcomeUnknown, Unavailable
from raftsched.limits import KIB, MIB
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

PART_BYTES = 2 * MIB
BYTES_A_TASK = 2 * KIB  # Loading this much counts as much towards an entry's size as moving a task.

Answer = TypeVar("Answer")


async def commit_change(group: Group, proposals: Proposals, command: ChangeTasks) -> object:
    def commit(part: slice, tasks: int) -> Awaitable[Sequence[object]]:
        return proposals.commit(structs.replace(command, ids=command.ids[part]), tasks=tasks)

    return await commit_in_parts(group, command.tenant, command.ids, commit, reads_payloads=True)


async def commit_reports(
    group: Group, command: Complete, commit: Callable[[Complete, int], Awaitable[list[int]]]
) -> Sequence[int]:
    async def commit_part(part: slice, tasks: int) -> list[int]:
        reports = command.reports[part]
        stale = await commit(structs.replace(command, reports=reports), len(reports) + tasks)
        return [part.start + position for position in stale]

    ids = [report.id for report in command.reports]
    # A function that starts afresh keeps a digest of the payload that it had.
    restarts = Outcome.RESTARTED in [report.outcome for report in command.reports]
    return await commit_in_parts(group, command.tenant, ids, commit_part, reads_payloads=restarts)


async def commit_in_parts(
    group: Group,
    tenant: str,
    ids: list[str],
    commit: Callable[[slice, int], Awaitable[Sequence[Answer]]],
    *,
    reads_payloads: bool,
) -> Sequence[Answer]:
    """Commits a command's items in order, and joins the answers. Nearly always there is one part.

    `commit` is given a part of the items, and how many tasks its loads are worth.
    """
    prefix = keys.tasks_of(tenant)
    answers: list[Answer] = []
    start = size = 0
    try:
        for first in range(0, len(ids), SCAN_FROM_KEYS):
            step = [prefix + each.encode() for each in ids[first : first + SCAN_FROM_KEYS]]
            found = group.store.look_ahead(step)
            if not any(found.values()):
                continue
            sizes = [_loaded_bytes(found[key], reads_payloads) for key in step]
            for position, each in enumerate(sizes, first):
                if size >= PART_BYTES:
                    answers += await commit(slice(start, position), size // BYTES_A_TASK)
                    start, size = position, 0
                size += each
        last = await commit(slice(start, None), size // BYTES_A_TASK)
    except Unavailable as error:
        if start:
            raise OutcomeUnknown(error.message) from error
        raise
    return [*answers, *last] if start else last


def _loaded_bytes(record: TaskRecord | None, reads_payload: bool) -> int:
    """The parts of a task that can be large."""
    if record is None:
        return 0
    size = len(record.spec) + len(record.payload) + len(record.result)
    size += record.apart_bytes if reads_payload else 0
    for attempt in record.attempts:
        size += len(attempt.error)
    if record.links is not None:
        size += record.links.extra_bytes
    if record.successor is not None:
        size += len(record.successor.payload)
    return size
