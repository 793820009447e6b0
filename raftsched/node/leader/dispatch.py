"""Chooses the tasks for each worker's request, and commits the leases before anyone sees them."""

import asyncio
from collections import deque
from collections.abc import Iterator

from raftsched.concurrency import Signal, reject, resolve
from raftsched.core.commands import Grant, Leased, Order
from raftsched.core.records import State
from raftsched.core.segments import Segment, read_segments
from raftsched.errors import Unavailable
from raftsched.limits import ANSWER_BUDGET_BYTES
from raftsched.node.group import Group
from raftsched.node.leader.offers import OfferBoard
from raftsched.node.leader.sessions import Sessions
from raftsched.node.leader.time import LeaderTime
from raftsched.node.messages import DELIVERY_OVERHEAD_BYTES, Deliveries, Delivery, Lease, Leases
from raftsched.node.proposals import Proposals
from raftsched.storage.interface import Store

GRANT_TASKS = 1000  # An entry stops growing here.
NO_TIME_RETRY_S = 0.05

_RUNNING = State.RUNNING
_Waiting = tuple[Lease, "asyncio.Future[Leases | None]"]


class _Plan:
    """Shares the front of each lane among the orders of one entry."""

    def __init__(self, store: Store, horizon_ms: int) -> None:
        self._store = store
        self._horizon_ms = horizon_ms
        self._rest: dict[bytes, Iterator[tuple[bytes, Segment]]] = {}
        self._first: dict[bytes, tuple[bytes, Segment] | None] = {}
        self.tasks = self.size = 0

    def pick(self, request: Lease) -> list[tuple[bytes, int]]:
        picks: list[tuple[bytes, int]] = []
        room = request.max_bytes
        for lane, wanted in request.wants.items():
            while wanted and (first := self._first_of(lane)):
                key, segment = first
                each = segment.member_bytes + DELIVERY_OVERHEAD_BYTES
                count = min(wanted, len(segment.members), max(room // each, 0 if picks else 1))
                if count <= 0:
                    return picks
                picks.append((key, count))
                del segment.members[:count]
                wanted, room = wanted - count, room - count * each
                self.tasks, self.size = self.tasks + count, self.size + count * each
        return picks

    def _first_of(self, lane: bytes) -> tuple[bytes, Segment] | None:
        if lane not in self._rest:
            self._rest[lane] = read_segments(self._store, lane, self._horizon_ms)
        first = self._first.get(lane)
        if first is None or not first[1].members:
            first = self._first[lane] = next(self._rest[lane], None)
        return first


class Dispatch:
    def __init__(
        self,
        group: Group,
        proposals: Proposals,
        time: LeaderTime,
        board: OfferBoard,
        sessions: Sessions,
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._board = board
        self._sessions = sessions
        self._clock = group.host.env.clock
        self._waiting: deque[_Waiting] = deque()
        self._granting: list[_Waiting] = []
        self._asked = Signal()

    async def lease(self, request: Lease) -> Leases | None:
        answer: asyncio.Future[Leases | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        self._asked.notify()
        return await answer

    def close(self) -> None:
        for _, answer in (*self._granting, *self._waiting):
            reject(answer, Unavailable("the leader changed", "NO_LEADER"))

    async def run(self) -> None:
        """One grant at a time, so that each is planned on the state that the last one left."""
        while True:
            if not self._waiting:
                await self._asked.wait()
            if (cluster_us := self._time.cluster_us()) is None:
                await asyncio.sleep(NO_TIME_RETRY_S)
                continue
            planned_us = self._clock.monotonic_us()
            orders = self._plan(self._time.horizon_ms(cluster_us))
            if any(order.picks for order in orders):
                granted = await self._proposals.commit(Grant(orders))
            else:
                granted = [[] for _ in orders]
            # This only times the rest of the lead, so it does not stretch the reading's life.
            cluster_us += self._clock.monotonic_us() - planned_us
            self._board.refresh(lane for request, _ in self._granting for lane in request.wants)
            for (request, answer), leased in zip(self._granting, granted, strict=True):
                resolve(answer, self._answer(request, leased, cluster_us))
            self._granting = []

    def _plan(self, horizon_ms: int) -> list[Order]:
        plan, orders = _Plan(self._group.store, horizon_ms), []
        while self._waiting and plan.tasks < GRANT_TASKS and plan.size < ANSWER_BUDGET_BYTES:
            request, answer = self._waiting.popleft()
            session = self._sessions.attached(request.session, request.attachment)
            if session is None or answer.done():
                resolve(answer, None)
                continue
            self._sessions.hear(request.session)
            self._granting.append((request, answer))
            orders.append(
                Order(request.session, request.worker, session.lease_us, plan.pick(request))
            )
        return orders

    def _answer(self, request: Lease, leased: list[Leased], cluster_us: int) -> Leases | None:
        if self._sessions.attached(request.session, request.attachment) is None:
            # Whoever attached meanwhile has not seen these leases.
            self._sessions.detach(request.session)
            return None
        tasks = [Delivery.of(key, record) for key, record in leased if record.state is _RUNNING]
        deliveries = Deliveries(cluster_us, self._group.voter_nodes, tasks)
        return Leases(deliveries, self._board.offers(request.known_offers))
