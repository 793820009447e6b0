"""Starts a leader's workflow duties, runs deferred work on graphs, and serves workflow requests."""

from collections.abc import Coroutine, Sequence
from typing import Any

from msgspec import structs

from raftsched.concurrency import Tasks, Wakeup
from raftsched.core.limits import quota_costs
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.requests import Refusal
from raftsched.core.machine.segments import first_segments
from raftsched.core.workflows import queries, registration
from raftsched.core.workflows.commands import (
    Advance,
    DeleteWorkflow,
    Deliver,
    PutWorkflows,
    WorkflowPutResult,
    WorkflowToPut,
)
from raftsched.core.workflows.records import Message, WatchDependency
from raftsched.core.workflows.work_budget import ENTRY_BUDGET
from raftsched.node.leader.admission import admit_new_work, admit_other_write
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.limits.quotas import QuotaEnforcer
from raftsched.node.leader.time import LeaderTime
from raftsched.node.leader.workflows.departed_workers import DepartedWorkers
from raftsched.node.leader.workflows.dependency_relay import DependencyRelay
from raftsched.node.leader.workflows.parent_opener import ParentOpener
from raftsched.node.messages import WorkflowRequest
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import ENTRY_TASKS, Proposals
from raftsched.storage import keys


class WorkflowDuties:
    def __init__(
        self,
        group: Group,
        proposals: Proposals,
        time: LeaderTime,
        sessions: Sessions,
        quotas: QuotaEnforcer,
        tasks: Tasks,
    ) -> None:
        self._quotas = quotas
        router = Router(group.host.topology, group.host.calls)
        self._group = group
        self._proposals = proposals
        self._relay = DependencyRelay(group, proposals, router, tasks)
        self._openings = ParentOpener(group, proposals, time, sessions, router)
        self._departures = DepartedWorkers(group, proposals, sessions)
        self._more_work = Wakeup()

    def work(self) -> list[Coroutine[Any, Any, None]]:
        return [
            self._run_pending_work(),
            self._relay.run(),
            self._relay.ask_again(),
            self._openings.run(),
            self._departures.run(),
        ]

    def observe(self, applied: Applied) -> None:
        for index, head in applied.heads.items():
            if not head.count:
                continue
            if index == keys.PENDING_WORK:
                self._more_work.notify()
            elif index.startswith(keys.OUTBOX):
                self._relay.note(index)
            elif index.startswith(keys.OPENINGS):
                self._openings.note(index)
            elif keys.is_addressed(index):
                self._departures.note(index)

    def worker_attached(self) -> None:
        self._openings.worker_attached()

    async def serve(self, request: WorkflowRequest) -> object:
        store = self._group.store
        match request:
            case Deliver(messages):
                await self._deliver(messages)
                return None
            case PutWorkflows(dry_run=False):
                return await self._put(request)
            case DeleteWorkflow():
                admit_other_write(self._group, self._proposals)
                return await self._proposals.commit(request)
        await self._proposals.confirm()
        if isinstance(request, PutWorkflows):
            return [
                registration.judge(wanted, store.get(keys.workflow(request.tenant, wanted.name)))
                for wanted in request.workflows
            ]
        return queries.answer(store, request)

    async def _deliver(self, messages: list[Message]) -> None:
        """Commits dependency messages, except for repeated questions that are already answered."""
        admit_other_write(self._group, self._proposals)
        store = self._group.store
        if new := [
            m
            for m in messages
            if not (isinstance(m, WatchDependency) and queries.is_answered(store, m))
        ]:
            await self._proposals.commit(Deliver(new), tasks=len(new))

    async def _put(self, command: PutWorkflows) -> Sequence[WorkflowPutResult | Refusal]:
        def only(workflows: list[WorkflowToPut]) -> PutWorkflows:
            return structs.replace(command, workflows=workflows)

        admit_new_work(self._group, self._proposals)
        return await self._quotas.admit(
            command.tenant,
            command.workflows,
            lambda workflows: quota_costs.of_workflows(self._group.store, only(workflows)),
            lambda workflows: self._proposals.commit(only(workflows), yields=True),
        )

    async def _run_pending_work(self) -> None:
        """Commits deferred work one batch at a time, so that it holds up no other command."""
        while True:
            if pending := first_segments(self._group.store, keys.PENDING_WORK, None, ENTRY_BUDGET):
                await self._proposals.commit(Advance(pending), tasks=ENTRY_TASKS // 2)
            else:
                await self._more_work.wait()
