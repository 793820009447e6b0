"""Serves the requests about durable functions, after the checks that only a leader can make."""

from collections.abc import Awaitable, Sequence

from msgspec import structs

from raftsched.core.durable import costs
from raftsched.core.durable.commands import (
    JournalWrite,
    MakeChildren,
    Receive,
    ReservedChild,
    SendSignal,
    Sleep,
    StartChild,
    StepTry,
    WriteJournal,
    Written,
)
from raftsched.core.durable.queries import ReadJournal
from raftsched.core.machine.requests import Refusal
from raftsched.errors import ResourceExhausted
from raftsched.node.leader.admission import admit_new_work, admit_other_write
from raftsched.node.leader.limits.quotas import QuotaEnforcer
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals

JournalRequest = WriteJournal | ReadJournal | MakeChildren | SendSignal

# What a write and a start cost to apply, as a number of tasks that a command moves.
_WRITE_TASKS = 2
_START_TASKS = 4


class JournalKeeper:
    def __init__(
        self, group: Group, proposals: Proposals, time: LeaderTime, quotas: QuotaEnforcer
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._quotas = quotas

    async def serve(self, request: JournalRequest) -> object:
        match request:
            case WriteJournal():
                return await self._write(request)
            case MakeChildren():
                return await self._make_children(request)
            case SendSignal():
                return await self._signal(request)
        await self._proposals.confirm()
        page = request.answer(self._group.store, self._time.stamp_us())
        if not request.token:  # A lease that is granted early also ends a sleep early.
            await self._time.hide_early_leases()
        return page

    async def _write(self, command: WriteJournal) -> Sequence[Written | Refusal]:
        admit_other_write(self._group, self._proposals)
        if any(map(_needs_the_time, command.writes)):
            await self._time.require_agreement()
        if not any(map(_is_start, command.writes)):
            return await self._commit(command, command.writes)
        try:
            admit_new_work(self._group, self._proposals)
        except ResourceExhausted as error:
            others = [write for write in command.writes if not _is_start(write)]
            answers = iter(await self._commit(command, others) if others else ())
            return [Refusal.of(error) if _is_start(w) else next(answers) for w in command.writes]
        store, tenant = self._group.store, command.tenant
        return await self._quotas.admit(
            tenant,
            command.writes,
            lambda writes: [costs.of_write(store, tenant, each) for each in writes],
            lambda writes: self._commit(command, writes),
        )

    def _commit(
        self, command: WriteJournal, writes: list[JournalWrite]
    ) -> Awaitable[list[Written | Refusal]]:
        tasks = sum(_START_TASKS if _is_start(write) else _WRITE_TASKS for write in writes)
        return self._proposals.commit(structs.replace(command, writes=writes), tasks=tasks)

    async def _make_children(self, command: MakeChildren) -> Sequence[Refusal | None]:
        def commit(some: list[ReservedChild]) -> Awaitable[list[Refusal | None]]:
            part = structs.replace(command, children=some)
            return self._proposals.commit(part, tasks=_START_TASKS * len(some), yields=True)

        admit_new_work(self._group, self._proposals)
        if any(child.start.task.due_us < 0 for child in command.children):
            await self._time.require_agreement()
        return await self._quotas.admit(
            command.tenant,
            command.children,
            lambda some: [costs.of_child(self._group.store, command, each) for each in some],
            commit,
        )

    async def _signal(self, command: SendSignal) -> Refusal | None:
        async def commit(_: list[SendSignal]) -> list[Refusal | None]:
            return [await self._proposals.commit(command, tasks=_WRITE_TASKS, yields=True)]

        admit_new_work(self._group, self._proposals)
        [answer] = await self._quotas.admit(
            command.tenant,
            [command],
            lambda signals: [costs.of_signal(self._group.store, each) for each in signals],
            commit,
        )
        return answer


def _is_start(write: JournalWrite) -> bool:
    return isinstance(write.action, StartChild)


def _needs_the_time(write: JournalWrite) -> bool:
    """Whether it fixes or ends a wait, which a wrong clock would cut short."""
    match write.action:
        case StepTry(retry_after_us=wait_us) | Receive(timeout_us=wait_us):
            return bool(wait_us)
        case StartChild(task=task):
            return task.due_us < 0
    return isinstance(write.action, Sleep)
