"""Sends a tenant's journal writes to their partitions, and makes children that are elsewhere."""

from msgspec import structs

from raftsched.core.api import (
    ConfirmChild,
    Entry,
    EntryStatus,
    JoinChildren,
    JournalWrite,
    MakeChildren,
    OutboxRow,
    Refusal,
    ReservedChild,
    StartChild,
    StepTry,
    WriteJournal,
    Written,
)
from raftsched.errors import AlreadyExists, FailedPrecondition
from raftsched.gateway.routing.scatter import COMMAND_BYTES, positions_by_partition, scatter
from raftsched.ids import root_of
from raftsched.node.node import Node

# The work of applying a write or a start, expressed as extra bytes of its command.
_WRITE_WEIGHT = COMMAND_BYTES // 500
_START_WEIGHT = COMMAND_BYTES // 200


class JournalWriter:
    def __init__(self, node: Node, tenant: str, queues: tuple[str, ...], deadline: float) -> None:
        self._node = node
        self._tenant = tenant
        self._queues = queues
        self._deadline = deadline

    async def write(self, writes: list[JournalWrite]) -> list[Written | Refusal]:
        answers = await self._commit([*map(_without_unused_payload, writes)])
        reserved = {
            index: _reserved(write.id, write.action, answer.entry)
            for index, (write, answer) in enumerate(zip(writes, answers, strict=True))
            if isinstance(write.action, StartChild)
            and isinstance(answer, Written)
            and answer.entry.status is EntryStatus.PENDING
        }
        if not reserved:
            return answers
        confirmations: dict[int, JournalWrite] = {}
        for index, refusal in zip(reserved, await self._make([*reserved.values()]), strict=True):
            if refusal is None or isinstance(refusal.error(), AlreadyExists | FailedPrecondition):
                confirmations[index] = structs.replace(writes[index], action=ConfirmChild(refusal))
            else:  # The entry stays reserved, and a repeat of the write tries again.
                answers[index] = refusal
        confirmed = await self._commit([*confirmations.values()])
        for index, answer in zip(confirmations, confirmed, strict=True):
            answers[index] = answer
        return answers

    async def _commit(self, writes: list[JournalWrite]) -> list[Written | Refusal]:
        async def send(partition: int, chunk: list[JournalWrite]) -> list[Written | Refusal]:
            command = WriteJournal(self._tenant, chunk, self._queues)
            return await self._node.router.ask(partition, command, self._deadline)

        positions = positions_by_partition(self._node, self._tenant, [each.id for each in writes])
        return await scatter(writes, positions, _weight_of, send)

    async def _make(self, children: list[ReservedChild]) -> list[Refusal | None]:
        async def send(partition: int, chunk: list[ReservedChild]) -> list[Refusal | None]:
            command = MakeChildren(self._tenant, chunk, self._queues)
            return await self._node.router.ask(partition, command, self._deadline)

        child_ids = [each.start.task.id for each in children]
        positions = positions_by_partition(self._node, self._tenant, child_ids)
        return await scatter(children, positions, lambda each: _start_weight(each.start), send)


def _without_unused_payload(write: JournalWrite) -> JournalWrite:
    """The parent's partition only reserves the entry of a child with another root."""
    start = write.action
    if not isinstance(start, StartChild) or root_of(start.task.id) == root_of(write.id):
        return write
    task = structs.replace(start.task, payload=b"")
    return structs.replace(write, action=StartChild(b"", task, start.has_own_id))


def _reserved(parent_id: str, start: StartChild, entry: Entry) -> ReservedChild:
    assert entry.child is not None
    # The record that makes an outbox's row apply once does the same for a child, even if it has
    # been swept by the time of a repeat.
    row = OutboxRow(entry.child.origin, "", 0)
    task = structs.replace(start.task, id=entry.child.id, outbox_row=row)
    return ReservedChild(parent_id, entry.position, structs.replace(start, task=task))


def _weight_of(write: JournalWrite) -> int:
    match write.action:
        case StepTry() as step:
            return _WRITE_WEIGHT + len(step.result) + len(step.error) + len(step.error_details)
        case StartChild() as start:
            return _start_weight(start)
        case JoinChildren(children):
            return _WRITE_WEIGHT + len(children.bitmap)
    return _WRITE_WEIGHT


def _start_weight(start: StartChild) -> int:
    return _START_WEIGHT + len(start.spec) + len(start.task.payload) + len(start.task.trace)
