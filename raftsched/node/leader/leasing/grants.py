"""Answers workers' requests for tasks. Leases are committed before any worker sees them."""

import asyncio
from collections import deque

from raftsched.concurrency import Wakeup, reject, resolve
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.tasks.commands import Grant, GrantOrder, Leased
from raftsched.errors import Unavailable
from raftsched.limits import ANSWER_BUDGET_BYTES, SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.grant_plan import GrantPlan
from raftsched.node.leader.leasing.lateness import measure_starts
from raftsched.node.leader.leasing.messages import Deliveries, Delivery, Lease, Leases
from raftsched.node.leader.leasing.offers import OfferBoard
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.limits.lane_limiter import LaneLimiter
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals

GRANT_TASKS = 1000  # An entry stops growing here.
NO_TIME_RETRY_S = 0.05

_Waiting = tuple[NodeId, Lease, "asyncio.Future[Leases | None]"]


class LeaseGranter:
    """Batches the waiting requests into one Grant command at a time."""

    def __init__(
        self,
        group: Group,
        proposals: Proposals,
        time: LeaderTime,
        board: OfferBoard,
        sessions: Sessions,
        limiter: LaneLimiter,
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._board = board
        self._sessions = sessions
        self._limiter = limiter
        self._policy = DispatchPolicy(group.host.settings)
        self._clock = group.host.env.clock
        self._waiting: deque[_Waiting] = deque()
        self._granting: list[_Waiting] = []
        self._asked = Wakeup()
        board.watchers.count_asked = self._count_asked

    async def lease(self, gateway: NodeId, request: Lease) -> Leases | None:
        """Returns the leases, or None if the worker's session must attach again."""
        if request.attach is not None:
            if self._sessions.may_hold_leases(request.session):
                return None
            # Leadership need not be confirmed first, since the grant's commit does that.
            self._sessions.attach(gateway, request.attach)
        await self._limiter.prepare(request.wants)
        if early_s := self._board.wait_until_leasable_s(request.wants):
            await asyncio.sleep(early_s)
        self._proposals.require_current()
        answer: asyncio.Future[Leases | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((gateway, request, answer))
        self._asked.notify()
        return await answer

    def close(self) -> None:
        for *_, answer in (*self._granting, *self._waiting):
            reject(answer, Unavailable("the leader changed", "NO_LEADER"))

    async def run(self) -> None:
        """Commits one grant at a time, so that each is planned on the state that the last left."""
        while True:
            if not self._waiting:
                await self._asked.wait()
            if (cluster_us := self._time.cluster_us()) is None:
                await asyncio.sleep(NO_TIME_RETRY_S)
                continue
            planned_us = self._clock.monotonic_us()
            orders = self._plan(cluster_us)
            if any(order.picks or order.rounds for order in orders):
                granted = await self._proposals.commit(Grant(orders))
            else:
                granted = [[] for _ in orders]
            self._limiter.granted(granted)
            # The cluster time is advanced by the commit's duration. That is safe without a new
            # reading, because it is only used to time the rest of the tasks' lead.
            took_us = self._clock.monotonic_us() - planned_us
            cluster_us += took_us
            self._board.watchers.grant_s = took_us / SECOND_US
            self._time.note_leases(granted, cluster_us)
            self._group.host.meters.add(measure_starts(granted, cluster_us, self._policy))
            self._board.refresh(lane for _, request, _ in self._granting for lane in request.wants)
            for (gateway, request, answer), leased in zip(self._granting, granted, strict=True):
                resolve(answer, self._answer(gateway, request, leased, cluster_us))
            self._granting = []

    def _count_asked(self, lane: bytes) -> int:
        return sum(each.wants.get(lane, 0) for _, each, _ in (*self._granting, *self._waiting))

    def _plan(self, cluster_us: int) -> list[GrantOrder]:
        plan, orders = GrantPlan(self._group.store, self._limiter, cluster_us), []
        while self._waiting and plan.tasks < GRANT_TASKS and plan.size < ANSWER_BUDGET_BYTES:
            gateway, request, answer = self._waiting.popleft()
            session = self._sessions.attached(request.session, request.attachment)
            if session is None or answer.done():
                resolve(answer, None)
                continue
            self._sessions.hear(request.session)
            self._granting.append((gateway, request, answer))
            orders.append(plan.order(request, session.lease_us))
        return orders

    def _answer(
        self, gateway: NodeId, request: Lease, leased: list[Leased], cluster_us: int
    ) -> Leases | None:
        if self._sessions.attached(request.session, request.attachment) is None:
            # Whoever attached meanwhile has not seen these leases.
            self._sessions.detach(request.session)
            return None
        store = self._group.store
        tasks = Delivery.all_of(store, leased)
        deliveries = Deliveries(cluster_us, self._group.voter_nodes, tasks)
        offers = self._board.offers_for(gateway, request.known_offers, with_leases=True)
        return Leases(deliveries, offers)
