"""A partition's leader, which starts its background duties and routes requests to them."""

import asyncio
from typing import cast

from msgspec import structs

from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.limits.permits.messages import Lent, OpenAccount, ReportUse
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.requests import Inspection, Mark, PartitionWrite
from raftsched.core.tasks import bulk, queries
from raftsched.core.tasks.commands import ChangeTasks, Complete, Operation, Submit, TaskSnapshot
from raftsched.node import messages
from raftsched.node.leader import sizing
from raftsched.node.leader.admission import admit_new_work, admit_other_write
from raftsched.node.leader.firing import Firing
from raftsched.node.leader.indexing import build_indexes
from raftsched.node.leader.journals import JournalKeeper, JournalRequest
from raftsched.node.leader.leasing.attachment import reconcile_leases
from raftsched.node.leader.leasing.credits import Credits
from raftsched.node.leader.leasing.grants import LeaseGranter
from raftsched.node.leader.leasing.messages import (
    Attach,
    CompleteSoon,
    Lease,
    OpenStream,
    Renew,
    SetCredit,
    WatchOffers,
)
from raftsched.node.leader.leasing.offers import OfferBoard
from raftsched.node.leader.leasing.results import ResultSharing
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.limits.key_limits import KeyLimitSync
from raftsched.node.leader.limits.lane_limiter import LaneLimiter
from raftsched.node.leader.limits.quota_messages import Admit, GetQuotaAccount
from raftsched.node.leader.limits.quotas import QuotaEnforcer
from raftsched.node.leader.ordering import OrderSync
from raftsched.node.leader.schedules.scheduler import Scheduler
from raftsched.node.leader.sweeping import keep_sweeping
from raftsched.node.leader.time import LeaderTime
from raftsched.node.leader.waiters import Waiters
from raftsched.node.leader.workflows.duties import WorkflowDuties
from raftsched.node.recovery.review import review_tasks
from raftsched.node.replication.group import Group
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.node.splits.load import LoadWatch
from raftsched.storage import keys
from raftsched.storage.interface import StorageError


class PartitionLeader(GroupReconciler):
    """Exists for one term of leadership, so nothing in its memory survives a failover."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        proposals = self.proposals
        self._time = time = LeaderTime(group)
        self._firing = Firing(group, proposals, time)
        self._limiter = limiter = LaneLimiter(group, proposals, time, self.tasks)
        self._board = OfferBoard(group, proposals, time, limiter)
        limiter.offer_again, limiter.offer_tenant_again = self._board.refresh, self._offer_again
        self._key_limits = KeyLimitSync(group, proposals, self._offer_again)
        self._order = OrderSync(group, proposals, self._offer_again)
        self._sessions = Sessions(group, proposals, time, self._board)
        self._granter = LeaseGranter(group, proposals, time, self._board, self._sessions, limiter)
        self._waiters = Waiters(proposals, self._read_one)
        self._credits = Credits(group, time, self._board, self._sessions, limiter)
        proposals.last_command = self._credits.end_entry
        self._credits.needs_entry = lambda: self.tasks.spawn(proposals.commit(Mark()))
        self._results = ResultSharing(group, proposals, self._waiters)
        self._quotas = QuotaEnforcer(group, proposals, self.tasks)
        self._scheduler = Scheduler(group, proposals, time, self._quotas)
        self._workflows = WorkflowDuties(
            group, proposals, time, self._sessions, self._quotas, self.tasks
        )
        self._journals = JournalKeeper(group, proposals, time, self._quotas)
        self.load_watch = LoadWatch(group)
        group.host.roster.leaders[group.id] = self
        for duty in (
            *self._workflows.work(),
            self._scheduler.run(),
            self._firing.run(),
            self._begin_offering(),
            self._sessions.run_expiry_checks(),
            self._granter.run(),
            keep_sweeping(group, proposals, time),
            review_tasks(group, proposals),
            build_indexes(group, proposals),
            self.load_watch.run(),
        ):
            self.tasks.spawn(duty)

    def stamp_us(self) -> int:
        return self._time.stamp_us()

    def observe(self, applied: Applied) -> None:
        """Shows each duty what a log entry has just changed."""
        self.group.host.meters.add(applied.activity)
        self._firing.observe(applied)
        self._board.observe(applied)
        self._limiter.observe(applied)
        self._key_limits.observe(applied)
        self._sessions.observe(applied)
        self._waiters.observe(applied)
        self._scheduler.observe(applied)
        self._workflows.observe(applied)
        self.load_watch.observe(applied)

    def meet(self, gateway: NodeId, stream: OpenStream) -> bool:
        try:
            return self._sessions.meet(gateway, stream)
        except StorageError as error:
            # Not at once, since the roster is going through the leaders and the others must answer.
            asyncio.get_running_loop().call_soon(self.group.fail, error)
            return True

    def worker_arrived(self) -> None:
        self._workflows.worker_attached()

    def close(self) -> None:
        super().close()
        del self.group.host.roster.leaders[self.group.id]
        self._granter.close()
        self._credits.close()
        self._limiter.close()
        self._waiters.close()
        self._board.close()

    async def serve(self, caller: NodeId, request: messages.LeaderRequest) -> object:
        match request:
            case Submit():
                admit_new_work(self.group, self.proposals)
                if any(task.due_us < 0 for task in request.tasks):
                    await self._time.require_agreement()
                ordered_ids = await self._order.prepare(request)
                self._results.note_submission()
                answer: object = await self._quotas.submit(request, ordered_ids)
            case CompleteSoon():
                admit_other_write(self.group, self.proposals)
                return await sizing.commit_reports(
                    self.group, request.command, self._results.commit
                )
            case SetCredit():
                return await self._credits.set(caller, request)
            case Complete():
                admit_other_write(self.group, self.proposals)
                return await sizing.commit_reports(
                    self.group,
                    request,
                    lambda part, tasks: self.proposals.commit(part, tasks=tasks),
                )
            case Lease():
                return await self._granter.lease(caller, request)
            case WatchOffers():
                return await self._board.watch(caller, request)
            case Renew():
                return await self._sessions.renew(request)
            case Attach():
                await self.proposals.confirm()
                self._sessions.attach(caller, request)
                self.worker_arrived()
                await self._credits.settle(request.session)
                self.proposals.require_current()
                return await reconcile_leases(self.group, self.proposals, self._time, request)
            case _ if isinstance(request, JournalRequest):
                return await self._journals.serve(request)
            case _:
                answer = await self._serve_other(request)
        await self._time.hide_early_leases()
        return answer

    async def _serve_other(self, request: messages.LeaderRequest) -> object:
        match request:
            case bulk.ChangeMatching():
                return await self._change_matching(request)
            case ChangeTasks():
                admit_other_write(self.group, self.proposals)
                if request.operation is Operation.RESCHEDULE and request.due_us < 0:
                    await self._time.require_agreement()
                return await sizing.commit_change(self.group, self.proposals, request)
            case messages.Wait():
                return await self._waiters.wait(request)
            case Admit() | GetQuotaAccount():
                return await self._quotas.serve(request)
            case OpenAccount() | ReportUse() | Lent():
                return await self._limiter.serve(request)
            case _:
                if isinstance(request, messages.ScheduleRequest):
                    return await self._scheduler.serve(request)
                if isinstance(request, messages.WorkflowRequest):
                    return await self._workflows.serve(request)
                if isinstance(request, PartitionWrite):
                    admit_other_write(self.group, self.proposals)
                    return await self.proposals.commit(request)
                await self.proposals.confirm()
                if isinstance(request, Inspection):
                    return request.answer(self.group.store, self.stamp_us())
                query = cast(queries.Query, request)  # `serve` has taken the other kinds.
                return queries.answer(self.group.store, query, self.stamp_us())

    async def _change_matching(self, command: bulk.ChangeMatching) -> bulk.BulkStep:
        admit_other_write(self.group, self.proposals)
        await self.proposals.confirm()
        plan = bulk.plan(self.group.store, command, self.stamp_us())
        if command.dry_run or not plan.ids:
            return plan
        planned = structs.replace(command, plan=plan)
        return await self.proposals.commit(planned, tasks=2 * len(plan.ids), yields=True)

    async def _begin_offering(self) -> None:
        await self._limiter.open()
        self.tasks.spawn(self._key_limits.run())
        self.tasks.spawn(self._order.run())
        self.tasks.spawn(self._limiter.report_running())
        await self._board.load()

    def _offer_again(self, tenant: str) -> None:
        self.tasks.spawn(self._board.load(keys.lanes_of(tenant)))

    def _read_one(self, tenant: str, task_id: str) -> TaskSnapshot | None:
        answer = queries.answer(
            self.group.store, queries.GetSnapshots(tenant, [task_id]), self.stamp_us()
        )
        return cast(list[TaskSnapshot | None], answer)[0]
