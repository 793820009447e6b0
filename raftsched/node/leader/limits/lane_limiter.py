"""Decides how many tasks each lane may start, given pauses, concurrency limits and rates."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from raftsched.concurrency import Tasks
from raftsched.core.catalog.records import RecordName
from raftsched.core.limits.keyed.records import UNLIMITED, read_queue
from raftsched.core.limits.permits.messages import Lent, OpenAccount, PermitRequest
from raftsched.core.machine.entry import Applied
from raftsched.core.ordering.records import read_ordered_queue
from raftsched.core.tasks.commands import Leased
from raftsched.core.tasks.spec import Lane, decode_spec, lane_of
from raftsched.errors import Unavailable
from raftsched.ids import slot_of
from raftsched.node.cluster.dispatch_policy import DispatchPolicy, changed_scopes
from raftsched.node.leader.limits.permit_borrower import PermitBorrower
from raftsched.node.leader.limits.permit_lender import PermitLender
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

# A worker's request waits this long for permits, and so keeps its slots free for them.
PERMIT_WAIT_S = 0.1
LOAD_STEP = 500


class LaneLimiter:
    """Caps offers and grants, and owns this leader's permit borrowers and lenders."""

    def __init__(self, group: Group, proposals: Proposals, time: LeaderTime, tasks: Tasks) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._tasks = tasks
        self._settings = group.host.settings
        self._policy = DispatchPolicy(self._settings)
        self._borrowers: dict[str, PermitBorrower] = {}  # by tenant
        self._lenders: dict[str, PermitLender] = {}
        self._granting: Counter[bytes] = Counter()  # by lane, in the grant under way
        self._spending: Counter[tuple[str, str, str]] = Counter()  # its permits, by tenant and flow
        # Grants on credit that are in flight, each with the version of the settings that it obeys.
        self._unlimited: dict[asyncio.Future[Any], tuple[int, int]] = {}
        self._stop_listening: Callable[[], object] = lambda: None
        self.is_open = False
        self.offer_again: Callable[[Iterable[bytes]], None] = lambda _: None
        self.offer_tenant_again: Callable[[str], None] = lambda _: None

    async def open(self) -> None:
        """Waits until this node's settings are as new as any live peer's. No task starts before."""
        host = self._group.host
        while not self._settings.is_loaded or any(
            status.settings_version > self._settings.version for _, status in host.topology.live()
        ):
            await self._settings.changed.wait(host.env.tuning.timeouts.heartbeat_s)
        self._stop_listening = self._settings.listen(self._settings_changed)
        self.is_open = True

    async def report_running(self, start: bytes = keys.RUNNING) -> None:
        store, end = self._group.store, keys.end_of(keys.RUNNING)
        while rows := [row for row, _ in islice(store.scan(start, end), LOAD_STEP)]:
            self._report(rows)
            start = rows[-1] + b"\0"
            await asyncio.sleep(0)

    def observe(self, applied: Applied) -> None:
        if self.is_open:
            self._report(applied.running)

    def close(self) -> None:
        self._stop_listening()
        for borrower in self._borrowers.values():
            borrower.drop_all()
        for lender in self._lenders.values():
            lender.close()

    async def serve(self, request: PermitRequest) -> object:
        if not self.is_open:
            raise Unavailable("this leader's copy of the settings is behind", "NO_LEADER")
        if isinstance(request, Lent):
            self._borrower(request.tenant).receive(request)
            return None
        if request.partition not in self._group.host.topology.map.partitions:
            raise Unavailable(f"this node knows no partition {request.partition}")
        if isinstance(request, OpenAccount):
            return await self._lender(request.tenant).open(request)
        return await self._lender(request.tenant).report(request)

    def horizon_ms(self, index: bytes, cluster_us: int) -> int:
        """The latest due time that may be leased now.

        Limited tasks are not leased ahead, because they would start later than their permit was
        counted.
        """
        lane = lane_of(index)
        if lane.is_line or self._needs_permits(lane):
            return cluster_us // 1000
        return self._time.horizon_ms(cluster_us)

    def most_offered(self, index: bytes) -> int:
        if self._is_shut(lane := lane_of(index)):
            return 0
        borrower = self._borrowers.get(lane.tenant)
        most = borrower.most_offered(index) if borrower else None
        return UNLIMITED if most is None else most

    async def prepare(self, wants: Mapping[bytes, int]) -> None:
        """Asks once for the permits that a worker's request needs, and waits briefly for them."""
        asked: dict[PermitBorrower, None] = {}
        for index, count in wants.items() if self.is_open else ():
            is_limited = self._needs_permits(lane := lane_of(index)) and not self._is_shut(lane)
            if is_limited and (borrower := self._borrower(lane.tenant)).ask(index, count):
                asked[borrower] = None
        if asked:
            with suppress(TimeoutError):
                async with asyncio.timeout(PERMIT_WAIT_S):
                    await asyncio.gather(*(borrower.next_answer() for borrower in asked))

    def most_granted(self, index: bytes) -> int:
        if self._is_shut(lane := lane_of(index)):
            return 0
        return self._borrower(lane.tenant).spare(index) if self._needs_permits(lane) else UNLIMITED

    def granting(self, index: bytes, count: int) -> None:
        """Reserves permits for `count` more of the lane's tasks in the grant being planned."""
        self._granting[index] += count
        if self._needs_permits(lane := lane_of(index)):
            self._borrower(lane.tenant).take(index, count)
            self._spending[lane.tenant, lane.queue, lane.type] += count

    def granted(self, leased: Iterable[list[Leased]]) -> None:
        """Ends the grant, and gives back the permits that it reserved but did not spend."""
        for index in self._granting if self._borrowers else ():
            if self._needs_permits(lane := lane_of(index)):
                self._borrower(lane.tenant).report_soon()
        self._granting.clear()
        if self._spending:
            for encoded, count in Counter(r.spec for own in leased for _, r in own).items():
                spec = decode_spec(encoded)
                self._spending[spec.tenant, spec.queue, spec.type] -= count
            for (tenant, queue, task_type), unspent in (+self._spending).items():
                self._borrowers[tenant].give_back((queue, task_type), unspent)
            self._spending.clear()

    def granting_unlimited(self, granted: "asyncio.Future[Any]") -> None:
        """Notes a grant of tasks that have no limits now, but may get one before it is applied."""
        self._unlimited[granted] = self._settings.version
        granted.add_done_callback(self._unlimited.pop)

    async def _await_earlier_grants(self) -> None:
        """Returns once every task that was leased without a present limit is stored as running."""
        while earlier := [
            f for f, seen in self._unlimited.items() if seen < self._settings.version
        ]:
            await asyncio.wait(earlier)

    def _needs_permits(self, lane: Lane) -> bool:
        return self.is_open and bool(self._policy.limited_scopes(lane.tenant, lane.flow))

    def _is_shut(self, lane: Lane) -> bool:
        if not self.is_open or (queue := self._policy.queue(lane.tenant, lane.queue)).paused:
            return True
        if queue.ordered and not self._is_order_in_force(lane):
            return True
        if lane.is_line:  # Applying a grant goes by the limits in the log.
            return read_queue(self._group.store, lane.tenant, lane.queue).limits != queue.key_limits
        return bool(queue.key_limits) and not lane.key  # Its tasks are about to be sorted by key.

    def _is_order_in_force(self, lane: Lane) -> bool:
        """Whether the log has the queue's `ordered`, or a later setting than this node knows."""
        stored = read_ordered_queue(self._group.store, lane.tenant, lane.queue)
        return stored.is_ordered or stored.is_newer_than(self._settings.version)

    def _report(self, running_keys: Iterable[bytes]) -> None:
        for tenant, queue, task_type in map(keys.parts_of_running, running_keys):
            if self._policy.limited_scopes(tenant, (queue, task_type)):
                self._borrower(tenant).report_soon()

    def _settings_changed(self, changed: list[tuple[str, RecordName]]) -> None:
        owners, tenants = self._group.host.topology.map.partition_of_slot, {}
        for tenant, scope in changed_scopes(changed):
            tenants[tenant] = True
            is_home = owners[slot_of(tenant, "")] == self._group.id
            if tenant in self._lenders or (is_home and self._policy.limits_on(tenant, scope)):
                self._lender(tenant).limits_changed(scope)
        for tenant in tenants:
            if borrower := self._borrowers.get(tenant):
                borrower.settings_changed()
            self.offer_tenant_again(tenant)

    def _borrower(self, tenant: str) -> PermitBorrower:
        if tenant not in self._borrowers:
            self._borrowers[tenant] = borrower = PermitBorrower(
                tenant, self._group, self._proposals, self._granting, self.offer_again
            )
            borrower.before_report = self._await_earlier_grants
            self._tasks.spawn(borrower.run())
        return self._borrowers[tenant]

    def _lender(self, tenant: str) -> PermitLender:
        if tenant not in self._lenders:
            self._lenders[tenant] = PermitLender(
                tenant, self._group, self._proposals, self._time, self._tasks
            )
        return self._lenders[tenant]
