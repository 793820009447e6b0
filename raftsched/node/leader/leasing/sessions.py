"""Tracks workers' heartbeats, expires their leases, and times out their attempts.

A lease belongs to a worker's session. When a session has been silent for its lease period,
`Sessions._check` commits a Reclaim command, and `reclaim` in core/tasks/leases.py applies it,
retrying or failing each task.

Heartbeats are kept only in the leader's memory. Silence is measured in "lease time", a clock that
runs only while this leader runs and hears from a quorum, so that an outage of the cluster does not
expire the leases of healthy workers.
"""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.segments import first_segments, read_head, read_heads, read_segments
from raftsched.core.tasks.commands import Reclaim
from raftsched.core.tasks.records import Outcome
from raftsched.errors import Unavailable
from raftsched.limits import LATEST_TIME_US, SECOND_US
from raftsched.node.leader.leasing.messages import Attach, OpenStream, Renew, Subscription
from raftsched.node.leader.leasing.offers import OfferBoard
from raftsched.node.leader.leasing.roster import superseded
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.node.ticker import TICK_US
from raftsched.storage import keys

CHECK_AT_LEAST_EVERY_US = 5 * SECOND_US
LOAD_STEP = 200
RECLAIM_STEP = 1000
_NEVER_MS = LATEST_TIME_US // 1000


@dataclass(slots=True)
class Session:
    """What the leader knows of one worker's session."""

    lease_us: int
    heard_us: int  # in lease time
    overdue_ms: int = _NEVER_MS  # The earliest timeout among its tasks.
    # The worker has said that it is still stopping a handler, so no attempt times out until then.
    timeouts_paused_until_us: int = 0  # in lease time
    stream_number: int = 0
    stream_id: int = 0
    attachment: int | None = None
    gateway: NodeId | None = None
    is_expiring: bool = False
    subscription: Subscription | None = None


class Sessions:
    def __init__(
        self, group: Group, proposals: Proposals, time: LeaderTime, board: OfferBoard
    ) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._board = board
        self._clock = group.host.env.clock
        self._roster = group.host.roster
        self._sessions: dict[bytes, Session] = {}
        self._checks: list[tuple[int, bytes]] = []  # a heap, one for each session
        self._check_due = Wakeup()
        self.on_detach: Callable[[bytes], None] = lambda _: None
        self.has_credit: Callable[[bytes], bool] = lambda _: False
        # Lease time runs only while this leader runs and hears from a quorum.
        self._lease_time_us = 0
        self._ticked_us = self._clock.monotonic_us()

    def attach(self, gateway: NodeId, request: Attach) -> None:
        if not self._roster.is_latest(request.session, request.stream_number):
            raise superseded()
        session = self._sessions.get(request.session) or self._add(
            request.session, request.lease_us
        )
        if session.is_expiring:
            raise Unavailable("the session's leases are being reclaimed")
        if request.stream_number < session.stream_number:
            raise superseded()
        self.on_detach(request.session)
        session.lease_us, session.stream_number = request.lease_us, request.stream_number
        session.attachment, session.gateway = request.attachment, gateway
        session.stream_id = request.stream_id
        session.heard_us, session.subscription = self._now_us(), request.subscription

    def may_hold_leases(self, name: bytes) -> bool:
        """If not, attaching has nothing to reconcile.

        A `Grant` may still be in flight. The granter detaches the session again when that commits.
        """
        return self.has_credit(name) or read_head(self._group.store, name).count > 0

    def meet(self, gateway: NodeId, stream: OpenStream) -> bool:
        """Takes the session from any earlier stream. Returns whether this one must attach."""
        name, session = stream.session, self._sessions.get(stream.session)
        if session and session.attachment is not None and session.stream_id == stream.stream_id:
            return False
        must_attach = self.may_hold_leases(name)
        if session and session.stream_number <= stream.stream_number:
            if session.attachment is not None and session.gateway != gateway:
                self.detach(name)
            self.on_detach(name)
            session.attachment, session.gateway = None, gateway
        return must_attach

    def serving(self, tenant: str, queue: str, task_type: str) -> list[str]:
        """The addressees (see `keys.addressee`) of the sessions that serve this kind of task."""
        names = [*self._sessions, *(stream.session for stream in self._roster.streams())]
        return [
            keys.addressee(name)
            for name in dict.fromkeys(names)
            if (serves := self._subscription_of(name)) and serves.has(tenant, queue, task_type)
            if not self._is_expiring(name)
        ]

    def has_left(self, name: bytes) -> bool:
        return name not in self._sessions and self._roster.stream_of(name) is None

    def is_draining(self, name: bytes) -> bool:
        """Whether the worker takes no more tasks, which it shows by subscribing to no queue."""
        serves = self._subscription_of(name)
        return serves is not None and not serves.queues

    def _subscription_of(self, name: bytes) -> Subscription | None:
        """The roster lacks the workers that call LeaseTasks, and all workers in format 1."""
        known = self._roster.stream_of(name) or self._sessions.get(name)
        return known.subscription if known else None

    def attached(self, name: bytes, attachment: int) -> Session | None:
        session = self._sessions.get(name)
        return session if session and session.attachment == attachment else None

    def detach(self, name: bytes) -> None:
        if session := self._sessions.get(name):
            session.attachment = None
            self.on_detach(name)
            if session.gateway is not None:
                self._board.tell_detached(session.gateway, name)

    def hear(self, name: bytes) -> None:
        if session := self._sessions.get(name):
            session.heard_us = self._now_us()

    async def renew(self, request: Renew) -> list[int]:
        """Records heartbeats, and returns the attachments that are no longer current."""
        for name, _ in request.sessions:
            self.hear(name)
        for name in request.stopping:
            if session := self._sessions.get(name):
                session.timeouts_paused_until_us = self._now_us() + session.lease_us
        # Leadership is confirmed first. Otherwise a deposed leader could renew a lease that its
        # successor has already given to another worker.
        await self._proposals.confirm(releases_held=False)
        if any(self._is_expiring(name) for name, attachment in request.sessions if not attachment):
            raise Unavailable("the session's leases are being reclaimed")
        return [each for name, each in request.sessions if not self.attached(name, each)]

    def observe(self, applied: Applied) -> None:
        for name in dict.fromkeys(applied.revoked_from):
            self.detach(name)
        for key in applied.new_segments:
            if key.startswith(keys.SESSIONS):
                name = keys.index_of(key)
                if session := self._sessions.get(name):
                    session.overdue_ms = min(session.overdue_ms, keys.time_ms_of(key))
                else:
                    self._track(name)

    async def run_expiry_checks(self) -> None:
        """Checks each session when it is due. A new leader first gives each a full lease period."""
        with self._group.host.ticker.calling(self._tick):
            store, after = self._group.store, b""
            while heads := list(islice(read_heads(store, keys.SESSIONS, after), LOAD_STEP)):
                for after, _ in heads:
                    self._track(after)
                await asyncio.sleep(0)
            while True:
                await self._check_due.wait()
                while due := self._take_due():
                    await asyncio.gather(*(self._check(name) for name in due))

    def _tick(self) -> None:
        """Advances lease time, as long as a majority of the voters is being heard."""
        if not self._sessions:
            return
        host, base_us, ticked_us = self._group.host, self._lease_time_us, self._ticked_us
        for name, at_us in self._roster.lately.items():
            if session := self._sessions.get(name):
                # This is what `hear` would have recorded when the heartbeat arrived.
                heard_us = base_us + min(at_us - ticked_us, 2 * TICK_US)
                session.heard_us = max(session.heard_us, heard_us)
        if host.topology.reaches_majority(self._group.voter_nodes, 2 * TICK_US):
            self._lease_time_us = self._now_us()
        self._ticked_us = self._clock.monotonic_us()
        if self._checks and self._checks[0][0] <= self._lease_time_us:
            self._check_due.notify()

    def _take_due(self) -> list[bytes]:
        """The next sessions to check. A live one with no attempt to time out is passed over."""
        due: list[bytes] = []
        while self._checks and self._checks[0][0] <= self._lease_time_us and len(due) < LOAD_STEP:
            name = heapq.heappop(self._checks)[1]
            session = self._sessions[name]
            if session.overdue_ms == _NEVER_MS and not self._is_silent(session):
                self._schedule_check(name, session)
            else:
                due.append(name)
        return due

    def _is_silent(self, session: Session) -> bool:
        return self._lease_time_us - session.heard_us >= session.lease_us

    async def _check(self, name: bytes) -> None:
        """Expires the session's leases if it is silent, or else times out its overdue attempts."""
        session = self._sessions[name]
        if self._is_silent(session):
            session.is_expiring = True
            self.detach(name)
            await self._reclaim(name, Outcome.LEASE_LOST, through_ms=None)
            del self._sessions[name]
            return
        # After a failover, reports that were made in time get one lease period to arrive.
        timeouts_paused = self._lease_time_us < max(
            session.lease_us, session.timeouts_paused_until_us
        )
        now_us = None if timeouts_paused else self._time.trusted_us()
        if now_us is not None and session.overdue_ms <= now_us // 1000:
            await self._reclaim(name, Outcome.TIMED_OUT, through_ms=now_us // 1000)
            session.overdue_ms = _NEVER_MS
            self._track(name)
        self._schedule_check(name, session)

    async def _reclaim(self, name: bytes, outcome: Outcome, through_ms: int | None) -> None:
        while leases := first_segments(self._group.store, name, through_ms, RECLAIM_STEP):
            tasks = min(read_head(self._group.store, name).count, RECLAIM_STEP)
            await self._proposals.commit(Reclaim(leases, outcome), tasks=tasks)

    def _track(self, name: bytes) -> None:
        """Watch a session that holds leases in the store."""
        for key, segment in islice(read_segments(self._group.store, name), 1):
            assert isinstance(segment.tag, int)
            session = self._sessions.get(name) or self._add(name, segment.tag)
            session.overdue_ms = keys.time_ms_of(key)

    def _add(self, name: bytes, lease_us: int) -> Session:
        self._sessions[name] = session = Session(lease_us, self._now_us())
        self._schedule_check(name, session)
        return session

    def _schedule_check(self, name: bytes, session: Session) -> None:
        expiry_us = session.heard_us + session.lease_us
        check_us = min(expiry_us, self._lease_time_us + CHECK_AT_LEAST_EVERY_US)
        heapq.heappush(self._checks, (check_us, name))

    def _is_expiring(self, name: bytes) -> bool:
        return name in self._sessions and self._sessions[name].is_expiring

    def _now_us(self) -> int:
        return self._lease_time_us + min(self._clock.monotonic_us() - self._ticked_us, 2 * TICK_US)
