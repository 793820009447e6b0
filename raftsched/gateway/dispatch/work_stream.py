"""Serves one worker's Work stream.

The worker sends its capacity, reports and heartbeats. The gateway sends tasks, a receipt for each
committed report, revocations of leases that have ended, and answers to heartbeats.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from raftsched import limits
from raftsched.concurrency import Tasks, Wakeup, reject, resolve
from raftsched.core.api import Outcome, Report, decode_spec
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.dispatch.dispatcher import Dispatcher
from raftsched.gateway.dispatch.heartbeats import HeartbeatBatcher, Leases
from raftsched.gateway.dispatch.holdings import HeldLeases
from raftsched.gateway.dispatch.leaser import WorkerInfo, WorkerLeaser
from raftsched.gateway.dispatch.reports import (
    commit_reports,
    parse_reports,
    record_updates,
    size_of,
)
from raftsched.gateway.routing.scatter import positions_by_partition
from raftsched.gateway.services.tasks import views
from raftsched.internal.v1.encoded_pb2 import EncodedTasks
from raftsched.node.leader.leasing.messages import Delivery, TaskName
from raftsched.node.node import Node
from raftsched.v1 import task_pb2
from raftsched.v1 import worker_service_pb2 as pb

Receive = Callable[[], Awaitable[pb.WorkRequest | None]]  # None at the end
Send = Callable[[bytes], Awaitable[None]]  # an encoded WorkResponse

ROUND_TIMEOUT_S = 0.25
# The stream ends, so that the worker tries another node, if this node reaches no leader at all for
# ALL_DOWN_S, or misses one partition's leader for ONE_DOWN_S.
ALL_DOWN_S = 0.5
ONE_DOWN_S = 3
WATCH_S = 0.25
# Reports are gathered for this long while the worker holds more tasks, because a commit costs as
# much as a hundred reports. The worker's slots are free meanwhile; only the receipts wait.
GATHER_REPORTS_S = 0.04
# Reports that went to more partitions than this are followed by a longer wait, in proportion, so
# that batches do not shrink as partitions multiply.
GATHER_PARTITIONS = 6
LONGEST_GATHER_S = 0.16
# The gateway stops reading while this many reports, or bytes of them, await their receipts.
MAX_OPEN_REPORTS = 2 * limits.MAX_WORKER_TASKS
MAX_OPEN_BYTES = 32 * limits.MIB
# It stops leasing while this many bytes of tasks wait for the worker to read them.
MAX_UNSENT_BYTES = 4 * limits.MIB
# Up to this many receipts wait this long for a message that is sent anyway, since one of their
# own costs both ends more than a small task does.
MAX_WAITING_RECEIPTS = 32
RECEIPT_WAIT_S = 0.02
# This bounds the revocations in a message too.
MAX_RECEIPTS_PER_MESSAGE = 2000


class WorkStream:
    """Runs the stream's five loops: read, write, lease, commit reports, and check liveness."""

    def __init__(
        self,
        node: Node,
        dispatcher: Dispatcher,
        heartbeats: HeartbeatBatcher,
        worker: WorkerInfo,
        hello: pb.Hello,
    ) -> None:
        tenant_of = worker.tenants.tenant_of
        held = [((tenant_of(each.tenant), each.task_id), each.fencing_token) for each in hello.held]
        items = [
            (tenant_of(lease.tenant), each.queue or limits.DEFAULT_QUEUE, each.type, lease)
            for each in hello.held_items
            for lease in each.leases
        ]
        self._node = node
        self._dispatcher = dispatcher
        self._heartbeats = heartbeats
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._tasks = Tasks(self.end)
        self._deliveries: deque[Delivery] = deque()
        self._receipts: deque[tuple[str, Report, task_pb2.Error | None]] = deque()
        self._revocations: deque[pb.Revocation] = deque()
        self._renewal: pb.Renewal | None = None
        self._receipts_due: asyncio.TimerHandle | None = None
        self._open_reports = self._open_bytes = self._unsent_bytes = 0
        self._uncommitted: dict[tuple[str, int], list[Report]] = {}  # by tenant and partition
        self._reported = Wakeup()
        # A report is committed at once if another task needs its permit or waits for its end.
        self._urgent_report = Wakeup()
        self._outgoing = Wakeup()
        self._written = Wakeup()
        self._opened_at = self._heard_at = self._loop.time()
        self.resources: pb.Resources | None = None
        self.connected_us = node.env.clock.wall_us()
        self.leaser = WorkerLeaser(
            node, dispatcher, worker, hello.stream_number, self._tasks, self._deliver, self._revoke
        )
        self.leaser.by_partition.hold(held)
        for tenant, queue, task_type, lease in items:
            kind, name = (tenant, queue, task_type), (tenant, lease.task_id)
            self.leaser.by_partition.hold_item(kind, name, lease.fencing_token)
        self.leaser.open_stream()

    async def serve(self, first: pb.WorkRequest, receive: Receive, send: Send) -> None:
        try:
            for job in (
                self._read(first, receive),
                self._write(send),
                self._fill(),
                self._gather_reports(),
                self._watch(),
            ):
                self._tasks.spawn(job)
            await self._ended
        finally:
            self._tasks.cancel()
            self.leaser.close()

    def end(self, error: Exception) -> None:
        reject(self._ended, error)

    async def _fill(self) -> None:
        """Leases tasks whenever the worker has room."""
        while True:
            if not await self.leaser.run_round(ROUND_TIMEOUT_S):
                await self.leaser.changed.wait()

    async def _read(self, request: pb.WorkRequest | None, receive: Receive) -> None:
        while request is not None:
            self._heard_at = self._loop.time()
            self._on_request(request)
            while self._open_reports > MAX_OPEN_REPORTS or self._open_bytes > MAX_OPEN_BYTES:
                await self._written.wait()
            if (request := await receive()) and request.HasField("hello"):
                raise InvalidArgument("hello belongs in the first message only")
        self.leaser.slots = self.leaser.prefetch = self.leaser.reserved = 0
        self.leaser.changed.notify()
        while self._open_reports:
            await self._written.wait()
        resolve(self._ended, None)

    def _on_request(self, request: pb.WorkRequest) -> None:
        leaser = self.leaser
        if request.HasField("capacity"):
            most = limits.MAX_WORKER_TASKS
            leaser.slots = fields.number(request.capacity.slots, "slots", 0, most)
            leaser.prefetch = fields.number(
                request.capacity.prefetch, "prefetch", 0, most - leaser.slots
            )
            leaser.reserved = fields.number(request.capacity.reserved, "reserved", 0, leaser.slots)
            leaser.batches.update(request.capacity, leaser.worker.tenants)
            leaser.set_draining(leaser.slots + leaser.prefetch == 0)
            leaser.changed.notify()
        if request.reports:
            reports = parse_reports(request.reports)
            for tenant, positions in leaser.worker.tenants.positions_by_tenant(
                request.reports
            ).items():
                self._on_reports(tenant, [reports[position] for position in positions])
        if request.updates:
            record_updates(
                self._node, leaser.worker.tenants, leaser.worker.session_id, request.updates
            )
            for update in (each for each in request.updates if each.stopping or each.deferred):
                name = leaser.worker.tenants.tenant_of(update.tenant), update.task_id
                leaser.by_partition.note_stopping(name, update.fencing_token)
        if request.HasField("resources"):
            used = request.resources  # A copy, so that the request's reports are not kept.
            self.resources = pb.Resources(
                cpu_cores=used.cpu_cores, memory_bytes=used.memory_bytes, deadlocked=used.deadlocked
            )
        if request.heartbeat:
            self._heartbeats.beat(leaser, partial(self._renewed, request.heartbeat))

    def _on_reports(self, tenant: str, reports: list[Report]) -> None:
        self._open_reports += len(reports)
        self._open_bytes += _size_of(reports)
        positions = positions_by_partition(self._node, tenant, [report.id for report in reports])
        for partition, own_positions in positions.items():
            held, own = (
                self.leaser.by_partition.at(partition),
                [reports[position] for position in own_positions],
            )
            tokens = {report.token: (tenant, report.id) for report in own}
            held.reported.update(tokens)
            for token in tokens:
                held.unreported.pop(token, None)
            releases = not held.releasing.isdisjoint(tokens)
            if held.limited or releases:
                self._urgent_report.notify()
            held.unmark(tokens)
            if releases:
                self.leaser.expect_released(partition)
            self._uncommitted.setdefault((tenant, partition), []).extend(own)
        self.leaser.changed.notify()
        self._reported.notify()

    async def _gather_reports(self) -> None:
        while True:
            if not self._uncommitted:
                await self._reported.wait()
            gathered, self._uncommitted = self._uncommitted, {}
            for (tenant, partition), reports in gathered.items():
                self._tasks.spawn(
                    self._commit(tenant, self.leaser.by_partition.at(partition), reports)
                )
            if self.leaser.leased:
                spread = max(len({partition for _, partition in gathered}) / GATHER_PARTITIONS, 1)
                await self._urgent_report.wait(min(GATHER_REPORTS_S * spread, LONGEST_GATHER_S))

    async def _commit(self, tenant: str, held: HeldLeases, reports: list[Report]) -> None:
        """Commits reports, retrying until each is accepted or refused for good."""
        while True:
            positions = {held.partition: list(range(len(reports)))}
            windows, queues = self._dispatcher.reporting, self.leaser.worker.allowed_queues
            refusals = await commit_reports(
                self._node, windows, tenant, queues, reports, positions, may_wait=True
            )
            unsettled = []
            for report, refusal in zip(reports, refusals, strict=True):
                if refusal and refusal.error().retryable:
                    unsettled.append(report)
                else:
                    if held.reported.pop(report.token, None) is None:
                        self.leaser.by_partition.settle_moved((tenant, report.id), report.token)
                    self._receipts.append((tenant, report, views.error(refusal)))
            if self.leaser.batches:  # Batches may have taken all the tasks that a worker may hold.
                self.leaser.changed.notify()
            if len(self._receipts) > MAX_WAITING_RECEIPTS:
                self._outgoing.notify()
            elif self._receipts and self._receipts_due is None:
                self._receipts_due = self._loop.call_later(RECEIPT_WAIT_S, self._outgoing.notify)
            if not (reports := unsettled):
                return
            await asyncio.sleep(WATCH_S)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        self._deliveries.extend(deliveries)
        self._unsent_bytes += sum(
            [len(each.payload) + len(each.workflow_context) for each in deliveries]
        )
        self.leaser.is_backed_up = self._unsent_bytes >= MAX_UNSENT_BYTES
        self._outgoing.notify()

    def _revoke(self, name: TaskName, token: int, outcome: Outcome) -> None:
        self._revocations.append(views.revocation(name, token, outcome))
        self._outgoing.notify()

    def _renewed(self, heartbeat: int, exclusive: Leases) -> None:
        if self._ended.done():
            return  # Another heartbeat would keep a dead worker's leases for ever.
        # To a draining worker, a renewal also promises that no task is still on its way and that no
        # broadcast counts on it. Until both are true, repeat the heartbeat instead of answering it.
        leaser = self.leaser
        if leaser.slots + leaser.prefetch == 0 and not (leaser.is_quiet and leaser.is_attached):
            self._heartbeats.beat(leaser, partial(self._renewed, heartbeat))
            return
        leases = (
            pb.Lease(tenant=tenant, task_id=task_id, fencing_token=token)
            for (tenant, task_id), token in exclusive
        )
        self._renewal = pb.Renewal(heartbeat=heartbeat, exclusive=leases)
        self._outgoing.notify()

    async def _write(self, send: Send) -> None:
        await send(b"")
        while True:
            if not (self._deliveries or self._receipts or self._revocations or self._renewal):
                await self._outgoing.wait()
                continue
            if self._renewal is not None and not self._deliveries:
                # It gets a message of its own, since it may list every task that the worker holds.
                renewal, self._renewal = self._renewal, None
                await send(pb.WorkResponse(renewals=[renewal]).SerializeToString())
                continue
            may_wait = self._may_reports_wait()
            tasks = self._next_tasks()
            answers = self._next_receipts_and_revocations()
            answers.reports_may_wait = may_wait
            await send(tasks.SerializeToString() + answers.SerializeToString())
            self._open_reports -= len(answers.receipts)
            self._written.notify()

    def _may_reports_wait(self) -> bool:
        """Whether there are tasks to send, and no limit, workflow or key waits for their ends."""
        specs = [*map(decode_spec, {each.spec for each in self._deliveries})]
        is_limited = self._dispatcher.policy.is_limited
        return bool(self._deliveries) and not (
            any(each.workflow_context for each in self._deliveries)
            or any(is_limited(spec.tenant, spec.queue, spec.type) for spec in specs)
            or any(map(self._dispatcher.policy.is_ordered, specs))
        )

    def _next_tasks(self) -> EncodedTasks:
        room, tasks = limits.ANSWER_BUDGET_BYTES, []
        while self._deliveries and room > 0:
            tasks.append(each := self._deliveries.popleft())
            room -= each.size
        self._unsent_bytes -= sum(
            [len(each.payload) + len(each.workflow_context) for each in tasks]
        )
        if self.leaser.is_backed_up and self._unsent_bytes < MAX_UNSENT_BYTES:
            self.leaser.is_backed_up = False
            self.leaser.changed.notify()
        return EncodedTasks(tasks=views.leased_tasks(tasks))

    def _next_receipts_and_revocations(self) -> pb.WorkResponse:
        if self._receipts_due is not None:
            self._receipts_due.cancel()
            self._receipts_due = None
        response = pb.WorkResponse()
        add_receipt = response.receipts.add
        count = min(len(self._receipts), MAX_RECEIPTS_PER_MESSAGE)
        receipts = [self._receipts.popleft() for _ in range(count)]
        for tenant, report, error in receipts:
            add_receipt(tenant=tenant, task_id=report.id, fencing_token=report.token, error=error)
        self._open_bytes -= _size_of([report for _, report, _ in receipts])
        # A revocation must not overtake its task.
        if not self._deliveries:
            for _ in range(min(len(self._revocations), MAX_RECEIPTS_PER_MESSAGE)):
                response.revocations.append(self._revocations.popleft())
        return response

    async def _watch(self) -> None:
        """Ends the stream if this node cannot reach the leaders, or the worker has gone silent."""
        lease_s = self.leaser.worker.lease_us / limits.SECOND_US
        while True:
            await asyncio.sleep(WATCH_S)
            now = self._loop.time()
            down_s = [now - max(since, self._opened_at) for since in self._dispatcher.down.values()]
            are_all_down = len(down_s) == len(self._node.topology.map.partitions)
            if (are_all_down and min(down_s) > ALL_DOWN_S) or max(down_s, default=0) > ONE_DOWN_S:
                raise Unavailable("this node cannot reach a partition's leader", "NO_LEADER")
            # Otherwise a frozen worker would go on being leased tasks, and so never expire.
            if now - self._heard_at > lease_s * 3 / 4:
                raise Unavailable("the worker's heartbeats have stopped", "NO_HEARTBEAT")
            self.leaser.require_latest()


def _size_of(reports: list[Report]) -> int:
    return sum(map(size_of, reports))
