"""WorkerService: the calls by which workers get tasks and report on them.

Work is the stream that the SDK uses. LeaseTasks, Heartbeat and CompleteTasks do the same job with
plain calls. Both ways are built on `gateway/dispatch`, which chooses the worker for each task.
"""

import asyncio
import heapq
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from raftsched import ids, limits
from raftsched.concurrency import Tasks
from raftsched.core.api import CheckLeases
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.dispatch.dispatcher import Dispatcher
from raftsched.gateway.dispatch.heartbeats import HeartbeatBatcher
from raftsched.gateway.dispatch.leaser import MAX_LEASE_TASKS, WorkerInfo, WorkerLeaser
from raftsched.gateway.dispatch.reports import commit_reports, parse_reports, record_updates
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.gateway.dispatch.work_stream import ONE_DOWN_S, Receive, Send, WorkStream
from raftsched.gateway.request_ids import random_id
from raftsched.gateway.routing.scatter import gather_or_cancel, positions_by_partition
from raftsched.gateway.services.tasks import views
from raftsched.gateway.services.tasks.specs import duration
from raftsched.node.leader.leasing.messages import Delivery, Renew
from raftsched.node.messages import GetWorkers
from raftsched.node.node import Node
from raftsched.v1 import worker_service_pb2 as pb

# A long poll ends this long before its deadline, so that a lease under way can still come back.
_LAST_LEASE_S = 0.3
_CHECK_STEP = 250
_PAGE_S = 0.002


class WorkerService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._dispatcher = Dispatcher(node)
        self._heartbeats = HeartbeatBatcher(node)
        self._streams: dict[WorkStream, None] = {}
        node.list_workers = self._own_workers

    def end_streams(self) -> None:
        for stream in self._streams:
            stream.end(Unavailable("the node is stopping"))

    async def work(
        self, first: pb.WorkRequest | None, receive: Receive, send: Send, call: Call
    ) -> None:
        if first is None or not first.HasField("hello"):
            raise InvalidArgument("the first message must have hello")
        fields.batch(first.hello.held, "held", 4 * limits.MAX_WORKER_TASKS)
        items = [lease for each in first.hello.held_items for lease in each.leases]
        fields.batch(items, "held_items", 4 * limits.MAX_WORKER_TASKS)
        worker = _parse_worker(first.hello.worker, call, default_session="")
        stream = WorkStream(self._node, self._dispatcher, self._heartbeats, worker, first.hello)
        self._streams[stream] = None
        try:
            await stream.serve(first, receive, send)
        finally:
            del self._streams[stream]

    async def lease_tasks(self, request: pb.LeaseTasksRequest, call: Call) -> pb.LeaseTasksResponse:
        worker = _parse_worker(request.worker, call, default_session=random_id(self._node))
        max_tasks = fields.number(request.max_tasks, "max_tasks", 0, limits.MAX_WORKER_TASKS) or 1
        wait_s = fields.wait_s(request.wait if request.HasField("wait") else None)
        until = min(asyncio.get_running_loop().time() + wait_s, call.answer_by - _LAST_LEASE_S)
        leased: list[Delivery] = []
        failures: list[Exception] = []
        tasks = Tasks(failures.append)
        leaser = WorkerLeaser(
            self._node, self._dispatcher, worker, 0, tasks, leased.extend, lambda *_: None
        )
        leaser.slots = min(max_tasks, MAX_LEASE_TASKS)
        try:
            async with asyncio.timeout_at(deadline := call.deadline(wait_s + ONE_DOWN_S)):
                await self._poll(leaser, until, deadline - _LAST_LEASE_S / 2, failures)
        except TimeoutError:
            if not leased:
                raise Unavailable("no partition's leader answered in time", "NO_LEADER") from None
        finally:
            tasks.cancel()
            leaser.close()
        found = map(pb.LeasedTask.FromString, views.leased_tasks(leased))
        return pb.LeaseTasksResponse(session_id=worker.session_id, tasks=found)

    async def heartbeat(self, request: pb.HeartbeatRequest, call: Call) -> pb.HeartbeatResponse:
        node, deadline = self._node, call.deadline()
        served = ServedTenants.parse(request.tenant, request.tenants)
        session = served.session(fields.name(request.session_id, "session_id"))
        fields.batch(request.leases, "leases")
        record_updates(node, served, request.session_id, request.updates)
        held: dict[int, dict[str, list[tuple[str, int]]]] = {}  # by partition and tenant
        for lease in request.leases:
            ids.check_id(lease.task_id, "task_id")
            tenant = served.tenant_of(lease.tenant)
            own = held.setdefault(node.router.partition_of(tenant, lease.task_id), {})
            own.setdefault(tenant, []).append((lease.task_id, lease.fencing_token))
        stopping = (session,) if any(u.stopping or u.deferred for u in request.updates) else ()
        response = pb.HeartbeatResponse()

        async def check(partition: int, tenant: str, leases: list[tuple[str, int]]) -> None:
            query = CheckLeases(tenant, session, leases)
            endings = await node.router.ask(partition, query, deadline)
            response.revocations.extend(
                views.revocation((tenant, task_id), token, outcome)
                for (task_id, token), outcome in zip(leases, endings, strict=True)
                if outcome is not None
            )

        async def renew(partition: int) -> None:
            renewal = Renew([(session, 0)], stopping)
            if partition not in held:
                with suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout_at(call.deadline(1)):
                        await node.router.try_leader(partition, renewal)
                return
            await node.router.ask(partition, renewal, deadline)
            for tenant, leases in held[partition].items():
                for start in range(0, len(leases), _CHECK_STEP):
                    await check(partition, tenant, leases[start : start + _CHECK_STEP])

        partitions = node.topology.map.partitions
        await gather_or_cancel([renew(partition) for partition in partitions])
        if partitions != node.topology.map.partitions:  # A split has moved some of the leases.
            return await self.heartbeat(request, call)
        return response

    async def complete_tasks(
        self, request: pb.CompleteTasksRequest, call: Call
    ) -> pb.CompleteTasksResponse:
        node, served = self._node, ServedTenants.parse(request.tenant, request.tenants)
        reports, deadline = parse_reports(request.reports), call.deadline()
        receipts = [pb.Receipt(task_id=each.id, fencing_token=each.token) for each in reports]

        async def commit(tenant: str, own_positions: Sequence[int]) -> None:
            own, windows = (
                [reports[position] for position in own_positions],
                self._dispatcher.reporting,
            )
            positions = positions_by_partition(node, tenant, [report.id for report in own])
            queues = call.access.queues
            refusals = await commit_reports(node, windows, tenant, queues, own, positions, deadline)
            for position, refusal in zip(own_positions, refusals, strict=True):
                receipts[position].MergeFrom(pb.Receipt(tenant=tenant, error=views.error(refusal)))

        await gather_or_cancel(
            [commit(*own) for own in served.positions_by_tenant(request.reports).items()]
        )
        return pb.CompleteTasksResponse(receipts=receipts)

    async def list_workers(
        self, request: pb.ListWorkersRequest, call: Call
    ) -> pb.ListWorkersResponse:
        size = fields.page_size(request.page_size)
        asked = GetWorkers(
            fields.tenant(request.tenant), fields.page_start(request.page_token), size
        )

        async def ask(node: int) -> list[pb.ConnectedWorker]:
            with suppress(Unavailable):
                found = await self._node.calls.ask(node, 0, asked)
                return [pb.ConnectedWorker.FromString(worker) for worker in found]
            return []

        lists = await gather_or_cancel([ask(node) for node, _ in self._node.topology.live()])
        response = pb.ListWorkersResponse()
        room = limits.ANSWER_BUDGET_BYTES
        for worker in islice(heapq.merge(*lists, key=lambda w: w.worker.session_id), size):
            response.workers.append(worker)
            room -= worker.ByteSize()
            if room <= 0 or len(response.workers) == size:
                response.next_page_token = fields.page_token(worker.worker.session_id)
                break
        return response

    async def serving(self, tenant: str, call: Call) -> list[pb.ConnectedWorker]:
        """Lists all of a tenant's connected workers, at every node."""
        request = pb.ListWorkersRequest(tenant=tenant, page_size=limits.MAX_PAGE_SIZE)
        workers: list[pb.ConnectedWorker] = []
        while True:
            page = await self.list_workers(request, call)
            workers += page.workers
            if not page.next_page_token:
                return workers
            request.page_token = page.next_page_token

    async def _poll(
        self, leaser: WorkerLeaser, until: float, last_round: float, failures: list[Exception]
    ) -> None:
        """Waits until some tasks are leased, or until the time `until`.

        Tasks that are on offer are still tried after that, but only up to `last_round`, since a
        round may wait for permits that never come.
        """
        loop, down = asyncio.get_running_loop(), self._dispatcher.down
        # A gateway that had no workers must hear from every leader first. Otherwise it would miss
        # the most urgent task, or some of the leases that a repeated call is owed.
        while down and (left_s := max(down.values()) + _LAST_LEASE_S - loop.time()) > 0.001:
            await leaser.changed.wait(left_s)
        while self._dispatcher.is_catching_up:  # noqa: ASYNC110
            await asyncio.sleep(_PAGE_S)
        while not leaser.leased:
            was_busy = await leaser.run_round(timeout_s=None)
            for failure in failures:
                raise failure
            if leaser.leased or (was_busy and loop.time() < last_round):
                continue
            left_s = until - loop.time()
            if left_s < 0.001 and self._reaches_a_leader():
                return
            await leaser.changed.wait(max(left_s, 0.01))
        while not leaser.is_quiet:
            await leaser.changed.wait()

    def _reaches_a_leader(self) -> bool:
        """A node that is cut off must not say that there are no tasks, even while it leads."""
        topology, down = self._node.topology, self._dispatcher.down
        return any(p not in down and topology.may_have_quorum(p) for p in topology.map.partitions)

    def _own_workers(self, request: GetWorkers) -> list[bytes]:
        streams = {
            stream.leaser.worker.session_id: stream
            for stream in self._streams
            if request.tenant in stream.leaser.worker.tenants.names
        }
        page = sorted(session for session in streams if session > request.after)[: request.limit]
        return [
            self._describe(streams[session], request.tenant).SerializeToString() for session in page
        ]

    def _describe(self, stream: WorkStream, tenant: str) -> pb.ConnectedWorker:
        """Describes a worker to one tenant, without revealing the other tenants that it serves."""
        leaser, worker, held = stream.leaser, stream.leaser.worker, stream.leaser.by_partition
        return pb.ConnectedWorker(
            worker=pb.Worker(
                tenant=tenant,
                session_id=worker.session_id,
                name=worker.name,
                host=worker.host,
                queues=worker.queues,
                types=sorted(worker.types),
                lease_duration=duration(worker.lease_us),
            ),
            capacity=pb.Capacity(
                slots=leaser.slots,
                prefetch=leaser.prefetch,
                reserved=leaser.reserved,
                batch_types=leaser.batches.describe(),
            ),
            leased=held.count_of(tenant) if worker.tenants.is_shared else leaser.leased,
            slots_taken=leaser.batches.slots_taken_by(tenant) if leaser.batches else None,
            node=self._node.env.address,
            resources=stream.resources,
            connect_time=views.timestamp(stream.connected_us),
        )


def _parse_worker(worker: pb.Worker, call: Call, default_session: str) -> WorkerInfo:
    fields.batch(worker.queues, "queues", limits.MAX_WORKER_NAMES)
    fields.batch(worker.types, "types", limits.MAX_WORKER_NAMES)
    lease_us = limits.DEFAULT_LEASE_US
    if worker.HasField("lease_duration"):
        lease_us = fields.duration_us(
            worker.lease_duration, "lease_duration", limits.MIN_LEASE_US, limits.MAX_LEASE_US
        )
    queues = {fields.name(queue, "each of queues") for queue in worker.queues}
    for queue in queues or [limits.DEFAULT_QUEUE]:
        call.access.require_queue(queue)
    return WorkerInfo(
        ServedTenants.parse(worker.tenant, worker.tenants),
        fields.name(worker.session_id, "session_id", default_session),
        fields.text(worker.name, "name", limits.MAX_NAME_BYTES) or call.caller,
        tuple(sorted(queues)) or (limits.DEFAULT_QUEUE,),
        frozenset(fields.name(task_type, "each of types") for task_type in worker.types),
        lease_us,
        call.access.queues,
        has_stable_session=bool(worker.session_id),
        host=fields.text(worker.host, "host", limits.MAX_ID_BYTES) or call.caller,
    )
