"""Leases a task in the very entry that makes it ready, to a worker that has given credit.

A credit is a gateway's standing permission to send one worker a number of tasks. The gateway keeps
that much of the worker's room free for this partition; see `gateway/dispatch/credit.py`. When an
entry may make tasks ready, the leader ends it with a `GrantNew` command, and pushes the leased
tasks to the gateway as soon as the entry commits. Everything else is left to offers and `Grant`.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.durable.commands import MakeChildren, SendSignal, StartChild, WriteJournal
from raftsched.core.machine.requests import Request
from raftsched.core.machine.segments import Segment
from raftsched.core.schedules.commands import Tick
from raftsched.core.tasks.commands import Complete, Leased, Submit
from raftsched.core.tasks.new_grants import CreditOrder, GrantNew
from raftsched.core.tasks.spec import Handling, Lane, decode_spec, lane_of
from raftsched.core.workflows.commands import Advance, Deliver, Open
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.lateness import measure_starts
from raftsched.node.leader.leasing.messages import Deliveries, Delivery, Pushed, SetCredit
from raftsched.node.leader.leasing.offers import OfferBoard
from raftsched.node.leader.leasing.sessions import Sessions
from raftsched.node.leader.limits.lane_limiter import LaneLimiter
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.storage import keys

# A gateway confirms what it was pushed by its next `SetCredit`. Without one, the session must
# attach again, which resends whatever was lost.
CONFIRM_WITHIN_S = 2
# No more workers than this are considered for one lane of one entry.
MAX_CANDIDATES = 16
# Larger batches share their commits well enough without credits.
MAX_BATCH = 64
# What an entry releases is known only when it is applied. This much of a credit is set aside.
RELEASED_TASKS = 16
# How often a lane is looked at while the lease of its overdue first task is being committed.
LOOK_AGAIN_MS = 10

Queue = tuple[str, str]  # a tenant and a queue


@dataclass(eq=False, slots=True)
class _Credit:
    session: bytes
    attachment: int
    gateway: NodeId
    worker: str
    lease_us: int
    queues: list[Queue]
    types: tuple[str, ...]  # empty for all
    limit: int = 0  # on `pushed`
    pushed: int = 0
    reserved: int = 0  # by entries in flight
    unconfirmed: asyncio.TimerHandle | None = None

    def confirm(self) -> None:
        if self.unconfirmed is not None:
            self.unconfirmed.cancel()
            self.unconfirmed = None


_Shares = dict[_Credit, int]  # how much of each credit an entry may use


class Credits:
    def __init__(
        self,
        group: Group,
        time: LeaderTime,
        board: OfferBoard,
        sessions: Sessions,
        limiter: LaneLimiter,
    ) -> None:
        self._group = group
        self._host = group.host
        self._time = time
        self._board = board
        self._sessions = sessions
        self._limiter = limiter
        self._policy = DispatchPolicy(group.host.settings)
        self._loop = asyncio.get_running_loop()
        self._credits: dict[bytes, _Credit] = {}  # by session
        # For each queue, the credits in the order in which they last took a task from it.
        self._turns: defaultdict[Queue, dict[_Credit, None]] = defaultdict(dict)
        # Queues in which an entry in flight leaves tasks waiting, each with that entry's index.
        self._filling: dict[Queue, int] = {}
        self._in_flight: deque[_Shares] = deque()
        self._settled = Wakeup()
        # Segments that are falling due: those for the next entry, and those already in one.
        self._falling_due: dict[bytes, int] = {}  # each with its count
        self._proposed: set[bytes] = set()
        self.needs_entry: Callable[[], object] = lambda: None
        sessions.on_detach, sessions.has_credit = self._drop, self._has_credit
        board.withhold = self._lease_when_due

    async def set(self, gateway: NodeId, request: SetCredit) -> int | None:
        session = self._sessions.attached(request.session, request.attachment)
        if session is None or (serves := session.subscription) is None:
            return None
        if (credit := self._credits.get(request.session)) is None:
            queues = [(tenant, queue) for tenant in serves.tenants for queue in serves.queues]
            credit = self._credits[request.session] = _Credit(
                request.session,
                request.attachment,
                gateway,
                request.worker,
                session.lease_us,
                queues,
                serves.types,
            )
            for queue in queues:
                self._turns[queue][credit] = None
        credit.limit = request.limit
        while credit.reserved and credit.pushed + credit.reserved > credit.limit:
            await self._settled.wait()
        credit.confirm()
        return credit.pushed if self._credits.get(request.session) is credit else None

    def _drop(self, session: bytes) -> None:
        if credit := self._credits.pop(session, None):
            credit.confirm()
            for queue in credit.queues:
                del self._turns[queue][credit]
                if not self._turns[queue]:
                    del self._turns[queue]

    async def settle(self, session: bytes) -> None:
        """Waits until no entry in flight can lease to the session, whose credit has ended."""
        while self._is_in_flight(session):
            await self._settled.wait()

    def _has_credit(self, session: bytes) -> bool:
        return session in self._credits or self._is_in_flight(session)

    def _is_in_flight(self, session: bytes) -> bool:
        return any(each.session == session for shares in self._in_flight for each in shares)

    def close(self) -> None:
        for session in list(self._credits):
            self._drop(session)

    def end_entry(
        self, commands: list[Request[Any]]
    ) -> tuple[GrantNew, "asyncio.Future[list[list[Leased]]]"] | None:
        """The command to end an entry with, if workers can take what the others make ready."""
        falling_due = self._take_falling_due() if self._falling_due else []
        # The runs of an early tick get timers, which the command fires even if it leases nothing.
        has_early_runs = (
            self._time.round_trip_us() > 0
            and self._host.peers.formats.in_use >= 2
            and any(isinstance(command, Tick) for command in commands)
        )
        if not (self._credits or has_early_runs) or (cluster_us := self._time.cluster_us()) is None:
            return None
        through_ms = self._time.horizon_ms(cluster_us)
        shares: _Shares = {}
        segments = [
            key
            for key, count in falling_due
            if self._share_or_leave(lane_of(keys.index_of(key)), count, shares)
        ]
        for command in commands:
            if isinstance(command, Submit):
                self._share_submitted(command, through_ms * 1000, shares)
        if any(map(self._may_release, commands)):
            self._share_released(shares)
        if not (shares or has_early_runs):
            return None
        orders = []
        for credit, count in shares.items():
            credit.reserved += count
            queues = [queue for queue in credit.queues if self._policy.is_unhindered(*queue)]
            orders.append(
                CreditOrder(
                    credit.session, credit.worker, credit.lease_us, count, queues, credit.types
                )
            )
        tenants = {tenant for order in orders for tenant, _ in order.queues}
        limited_types = [(t, name) for t, name in self._policy.limited_types() if t in tenants]
        granted: asyncio.Future[list[list[Leased]]] = self._loop.create_future()
        self._limiter.granting_unlimited(granted)
        self._in_flight.append(shares)
        base_us = cluster_us - self._host.env.clock.monotonic_us()
        granted.add_done_callback(partial(self._group.guard, self._push_all, shares, base_us))
        if segments:
            self._proposed.update(segments)
            granted.add_done_callback(lambda _: self._proposed.difference_update(segments))
        return GrantNew(orders, through_ms, limited_types, tuple(segments)), granted

    def _take_falling_due(self) -> list[tuple[bytes, int]]:
        """The segments for this entry with their counts, most urgent first."""
        for index in dict.fromkeys(map(keys.index_of, self._falling_due)):
            self._board.refresh_more_urgent(index)
        taken, self._falling_due = self._falling_due, {}
        return sorted(taken.items(), key=lambda each: lane_of(keys.index_of(each[0])).priority)

    def _lease_when_due(
        self, index: bytes, segments: list[tuple[bytes, Segment]], cluster_us: int
    ) -> int:
        """Leases a lane's delayed tasks on credit, if the replicas are far apart.

        An offer would cost them two more trips, and each request would wait for the one before.
        Returns when to call again, in milliseconds, or 0 if the lane must be offered after all.
        """
        if not (trip_ms := self._time.round_trip_us() // 1000):
            return 0
        lane, horizon_ms = lane_of(index), self._time.horizon_ms(cluster_us)
        # A task that is still here so near its due time has not got a lease this way.
        left_ms = keys.time_ms_of(segments[0][0]) - cluster_us // 1000
        if segments[0][0] in self._proposed:
            # Its entry is still in flight. An offer would keep the tasks after it from the credit.
            left_ms = max(left_ms, LOOK_AGAIN_MS)
        soon = {
            key: len(segment.members)
            for key, segment in segments
            if keys.time_ms_of(key) <= horizon_ms + trip_ms and key not in self._proposed
        }
        free = sum(
            credit.limit - credit.pushed - credit.reserved
            for credit in islice(self._turns.get(lane.audience, ()), MAX_CANDIDATES)
            if not credit.types or lane.type in credit.types
        )
        if left_ms <= 0 or sum(soon.values()) > free or not self._is_plain(lane):
            return 0
        waits_ms = [left_ms, trip_ms]
        for key, count in soon.items():
            if (wait_ms := keys.time_ms_of(key) - horizon_ms) > 0:
                waits_ms.append(wait_ms)
            else:
                if not self._falling_due:
                    self.needs_entry()
                self._falling_due[key] = count
        return min(waits_ms)

    def _is_plain(self, lane: Lane) -> bool:
        is_limited = self._policy.is_limited(lane.tenant, lane.queue, lane.type)
        return lane.handling == Handling.PREFETCH and not (lane.key or is_limited)

    def _share_submitted(self, command: Submit, through_us: int, shares: _Shares) -> None:
        lead_us = self._time.lead_us
        due = Counter([t.spec for t in command.tasks if -lead_us <= t.due_us <= through_us])
        for position, count in due.items():
            spec = decode_spec(command.specs[position])
            queue = spec.tenant, spec.queue
            if spec.mode is not None or queue not in self._turns:
                continue
            if count > MAX_BATCH:
                self._leave_waiting(queue)
            else:
                self._share_or_leave(lane_of(spec.lane), count, shares)

    def _share_or_leave(self, lane: Lane, count: int, shares: _Shares) -> bool:
        if not (is_shared := self._share_lane(lane, count, shares)):
            self._leave_waiting((lane.tenant, lane.queue))
        return is_shared

    def _leave_waiting(self, queue: Queue) -> None:
        """Keeps later tasks from overtaking those that this entry does not lease."""
        self._filling[queue] = self._group.replica.last_index + 1

    def _share_lane(self, lane: Lane, count: int, shares: _Shares) -> bool:
        """Finds credit for all of a lane's new tasks, or for none. Workers take turns."""
        queue = lane.tenant, lane.queue
        if lane.handling != Handling.PREFETCH or not self._policy.is_unhindered(*queue):
            return False
        turns, found = self._turns.get(queue, {}), {}
        for credit in turns:
            if credit.types and lane.type not in credit.types:
                continue
            if free := self._free(credit, shares):
                found[credit] = free
                if len(found) >= min(count, MAX_CANDIDATES):
                    break
        if sum(found.values()) < count:
            return False
        # The smallest credits are filled first, so that the rest can be spread evenly.
        for done, credit in enumerate(sorted(found, key=found.__getitem__)):
            share = min(found[credit], -(-count // (len(found) - done)))
            shares[credit], count = shares.get(credit, 0) + share, count - share
            turns[credit] = turns.pop(credit)
        return True

    def _may_release(self, command: Request[Any]) -> bool:
        if isinstance(command, Complete) and len(command.reports) <= MAX_BATCH:
            prefix = keys.tasks_of(command.tenant)
            ended = self._group.store.records([prefix + r.id.encode() for r in command.reports])
            # A durable function that suspends or starts afresh may be ready again at once.
            return any(each.may_release_others or each.durable for each in ended.values() if each)
        if isinstance(command, WriteJournal):
            return any(isinstance(write.action, StartChild) for write in command.writes)
        return isinstance(command, Tick | Open | Advance | Deliver | SendSignal | MakeChildren)

    def _share_released(self, shares: _Shares) -> None:
        """Sets aside credit of one worker of each kind, for tasks whose lanes are not known yet."""
        kinds = set()
        for credit in self._credits.values():
            kind = (*credit.queues, credit.types)
            if kind not in kinds and (free := self._free(credit, shares)):
                kinds.add(kind)
                shares[credit] = shares.get(credit, 0) + min(free, RELEASED_TASKS)
                if len(kinds) == MAX_CANDIDATES:
                    break

    def _free(self, credit: _Credit, shares: _Shares) -> int:
        """How many tasks the worker may be given now. None while older ones wait for it."""
        free = credit.limit - credit.pushed - credit.reserved - shares.get(credit, 0)
        if free <= 0 or not self._board.is_loaded:
            return 0
        applied = self._group.position.index
        for queue in credit.queues:
            if self._filling.get(queue, 0) > applied or self._board.has_ready(queue, credit.types):
                return 0
        if self._board.has_ready(("", keys.addressee(credit.session)), ()):
            return 0
        return free if self._host.peers.is_reachable(credit.gateway) else 0

    def _push_all(
        self, shares: _Shares, base_us: int, answer: "asyncio.Future[list[list[Leased]]]"
    ) -> None:
        self._in_flight.remove(shares)
        for credit, count in shares.items():
            credit.reserved -= count
        self._settled.notify()
        if answer.exception() or not any(granted := answer.result()):
            return
        # The planned time, advanced by the commit's duration, is still a lower bound.
        cluster_us = base_us + self._host.env.clock.monotonic_us()
        for credit, leased in zip(shares, granted, strict=True):
            if leased:
                self._push(credit, leased, cluster_us)
        self._time.note_leases(granted, cluster_us)
        self._host.meters.add(measure_starts(granted, cluster_us, self._policy))

    def _push(self, credit: _Credit, leased: list[Leased], cluster_us: int) -> None:
        if self._credits.get(credit.session) is not credit:
            return  # The session must attach again, and gets these tasks then.
        group = self._group
        tasks = Delivery.all_of(group.store, leased)
        credit.pushed += len(tasks)
        deliveries = Deliveries(cluster_us, group.voter_nodes, tasks)
        pushed = Pushed(group.id, credit.session, credit.attachment, credit.pushed, deliveries)
        self._host.pushes.send(credit.gateway, pushed)
        # Other workers get the next of the tasks that entries release.
        self._credits[credit.session] = self._credits.pop(credit.session)
        if credit.unconfirmed is None:
            credit.unconfirmed = self._loop.call_later(
                CONFIRM_WITHIN_S, self._sessions.detach, credit.session
            )
