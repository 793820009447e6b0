"""Borrows permits to start a tenant's limited tasks, and reports their use to the lender.

Permits live only in the leader's memory. A report counts those that a grant under way may still
spend, and a deposed leader can commit no grant. So no report understates what runs.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.records import NO_VERSION
from raftsched.core.limits.permits.messages import (
    Counts,
    Flow,
    Lent,
    Loan,
    OpenAccount,
    ReportUse,
    Want,
)
from raftsched.core.limits.permits.records import read_running
from raftsched.core.machine.segments import read_head, read_segments
from raftsched.core.tasks.spec import lane_of
from raftsched.errors import Unavailable
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

# Permits that no worker takes for this long go back.
IDLE_S = 0.25
# Reports are repeated, since the home may have a new leader, or have been restored.
WAITING_REPORT_S = 0.25
HOLDING_REPORT_S = 1
RETRY_S = 0.05
CALL_S = 1


class PermitBorrower:
    def __init__(
        self,
        tenant: str,
        group: Group,
        proposals: Proposals,
        granting: Mapping[bytes, int],
        offer_again: Callable[[Iterable[bytes]], None],
    ) -> None:
        """`granting` is kept current: by lane, the most tasks that the grant under way starts."""
        self._tenant = tenant
        self._group = group
        self._proposals = proposals
        self._granting = granting
        self._offer_again = offer_again
        self._policy = DispatchPolicy(group.host.settings)
        self._router = Router(group.host.topology, group.host.calls)
        self._epoch = self._last_loan = self._reports = self._settled_reports = 0
        self._settings_version = NO_VERSION  # at the last change of the tenant's settings
        # by lane, what workers asked for and lacked permits for
        self._wanted: dict[Flow, dict[bytes, int]] = {}
        self._spare: Counter[Flow] = Counter()
        self._returned: Counter[Flow] = Counter()
        self._idle: dict[Flow, asyncio.TimerHandle] = {}
        self._has_changes = True
        self._wakeup = Wakeup()
        # Waits for the grants in flight that `granting` does not list.
        self.before_report: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self._settled = Wakeup()

    def most_offered(self, index: bytes) -> int | None:
        """How many tasks to offer, or None for all.

        A lane is offered in full until a request finds too few permits, and then only as permits
        come.
        """
        flow = lane_of(index).flow
        return self._spare[flow] if index in self._wanted.get(flow, ()) else None

    def ask(self, index: bytes, count: int) -> bool:
        """Notes that a worker wants `count` tasks. Returns whether more permits are needed."""
        if self._spare[flow := lane_of(index).flow] >= count:
            return False
        lanes = self._wanted.setdefault(flow, {})
        lanes[index] = lanes.get(index, 0) + count
        self.report_soon()
        return True

    async def next_answer(self) -> None:
        wanted = self._reports + 1
        while self._settled_reports < wanted:
            await self._settled.wait()

    def spare(self, index: bytes) -> int:
        return self._spare[lane_of(index).flow]

    def take(self, index: bytes, count: int) -> None:
        self._spare[flow := lane_of(index).flow] -= count
        lanes = self._wanted.get(flow, {})
        if (left := lanes.pop(index, 0) - count) > 0:
            lanes[index] = left
        if timer := self._idle.pop(flow, None):
            timer.cancel()
        self._watch_spare(flow)

    def give_back(self, flow: Flow, count: int) -> None:
        """A grant has ended, with this many of its permits unspent."""
        self._returned[flow] += count
        self.report_soon()

    def receive(self, lent: Lent) -> None:
        if lent.loans and lent.epoch == self._epoch:
            self._accept(lent.loans)
        else:
            self.report_soon()

    def settings_changed(self) -> None:
        self._settings_version = self._group.host.settings.version
        self.drop_all()

    def report_soon(self) -> None:
        self._has_changes = True
        self._wakeup.notify()

    def drop_all(self) -> None:
        for flow in [*self._wanted, *self._spare]:
            self._drop(flow)
        self.report_soon()

    async def run(self) -> None:
        while True:
            self._has_changes, self._reports = False, self._reports + 1
            try:
                async with asyncio.timeout(CALL_S):
                    wait_s = await self._report()
            except (Unavailable, TimeoutError):
                self._proposals.require_current()
                self._has_changes, wait_s = False, RETRY_S
            self._settled_reports = self._reports
            self._settled.notify()
            if not self._has_changes:
                await self._wakeup.wait(wait_s)

    async def _report(self) -> float | None:
        """Sends one report. Returns the time until the next is due, or None if none is needed."""
        home, partition = self._router.partition_of(self._tenant, ""), self._group.id
        if not self._epoch:
            partitions = len(self._group.host.topology.map.partitions)
            opening = OpenAccount(self._tenant, partition, partitions)
            opened = await self._router.try_leader(home, opening)
            # Leadership is confirmed, or a deposed leader could take its successor's account.
            await self._proposals.confirm()
            self._epoch, self._last_loan = opened.epoch, opened.last_loan
        await self.before_report()
        wants = [want for flow in list(self._wanted) if (want := self._most_urgent_want(flow))]
        granting = ((lane_of(index), count) for index, count in self._granting.items())
        spending = [(lane.flow, count) for lane, count in granting if lane.tenant == self._tenant]
        returned, self._returned = self._returned, Counter()
        report = ReportUse(
            self._tenant,
            partition,
            self._epoch,
            self._reports,
            self._group.host.settings.version,
            self._last_loan,
            running=self._by_scope(read_running(self._group.store, self._tenant)),
            unspent=self._by_scope([*self._spare.items(), *spending]),
            returned=self._by_scope(returned.items()),
            wants=wants,
        )
        if (loans := await self._router.try_leader(home, report)) is None:
            self._epoch = 0
            self.drop_all()
        else:
            self._accept(loans)
        if self._wanted:
            return WAITING_REPORT_S
        return HOLDING_REPORT_S if report.running or report.unspent else None

    def _most_urgent_want(self, flow: Flow) -> Want | None:
        store, lanes, spare = self._group.store, self._wanted[flow], self._spare[flow]
        for index in sorted(lanes, key=lambda index: lane_of(index).priority):
            if (first := next(read_segments(store, index), None)) is None:
                del lanes[index]
                self._offer_again([index])
                continue
            lane = lane_of(index)
            if not lane.is_line:  # A turn may stand for several tasks.
                lanes[index] = min(lanes[index], read_head(store, index).count)
            if lanes[index] > spare:
                return Want(flow, lane.priority, keys.time_ms_of(first[0]), lanes[index] - spare)
            spare -= lanes[index]
        if not lanes:
            self._drop(flow)
        return None

    def _by_scope(self, by_flow: Iterable[tuple[Flow, int]]) -> Counts:
        counts: Counts = {}
        for flow, count in by_flow:
            for scope in self._policy.limited_scopes(self._tenant, flow) if count else ():
                counts[scope] = counts.get(scope, 0) + count
        return counts

    def _accept(self, loans: list[Loan]) -> None:
        for loan in loans:
            if loan.number <= self._last_loan:
                continue
            self._last_loan = loan.number
            if loan.settings_version < self._settings_version or not self._wanted.get(loan.flow):
                self.give_back(loan.flow, loan.permits)
            else:
                self._spare[loan.flow] += loan.permits
                self._watch_spare(loan.flow)
                self._offer_again(self._wanted[loan.flow])

    def _watch_spare(self, flow: Flow) -> None:
        if not self._spare[flow]:
            del self._spare[flow]
        elif flow not in self._idle:
            self._idle[flow] = asyncio.get_running_loop().call_later(IDLE_S, self._drop, flow)

    def _drop(self, flow: Flow) -> None:
        """Returns a flow's permits. Its lanes are offered in full again, so workers ask anew."""
        if timer := self._idle.pop(flow, None):
            timer.cancel()
        if spare := self._spare.pop(flow, 0):
            self.give_back(flow, spare)
        self._offer_again(self._wanted.pop(flow, ()))
