"""The test cluster: one real node on virtual time, with an app's handlers as its worker."""

import asyncio
import math
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from raftsched.app import App
from raftsched.client.clients import AsyncClient, Client
from raftsched.client.enums import State
from raftsched.client.tasks.records import Task
from raftsched.client.tasks.task_type import TaskType
from raftsched.client.values.rates import parse_rate
from raftsched.client.values.times import Seconds, seconds_of
from raftsched.core.machine.segments import first_segments
from raftsched.errors import FailedPrecondition, InvalidArgument, RaftschedError
from raftsched.limits import ANSWER_BUDGET_BYTES, DEFAULT_CONCURRENCY, MAX_LEASE_US, SECOND_US
from raftsched.node.environment import Tuning
from raftsched.outbox.delivery import deliver_batch
from raftsched.outbox.drivers import database_of
from raftsched.outbox.table import Table
from raftsched.storage import keys
from raftsched.testing.batches import PendingBatches, reports_of
from raftsched.testing.crash_points import CrashPoints, WatchedContext, lost
from raftsched.testing.failures import Failures
from raftsched.testing.virtual_cluster import VirtualCluster
from raftsched.testing.virtual_loop import VirtualLoop
from raftsched.timing.clock import ceil_ms
from raftsched.v1 import worker_service_pb2 as pb
from raftsched.v1.journal_service_pb2 import WriteJournalResponse
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_TIMED_OUT
from raftsched.v1.task_service_pb2 import (
    CancelTaskRequest,
    SubmitTaskResponse,
    SubmitTasksResponse,
    WaitTaskRequest,
)
from raftsched.worker.batching.calling import run_batch
from raftsched.worker.batching.context import BatchContext
from raftsched.worker.declarations import put_declared
from raftsched.worker.durable.journal_client import JournalClient
from raftsched.worker.execution import lifespans
from raftsched.worker.execution.capture import capturing
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.invoke import report_of, run_sync
from raftsched.worker.task_context import Context, current

T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_BOOT_US = SECOND_US
_PARTITION = 1
_LASTING_SESSION = "test"
# A waiting handler runs the others on its own stack. This many fit in Python's recursion limit.
_HANDLERS_A_THREAD = 16
# If the handlers' loop gets no turn for this long, a waiting handler is blocking it.
_BLOCKED_LOOP_S = 5
_FAILURES = OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_TIMED_OUT


@contextmanager
def cluster(
    app: App | None = None, *, start: datetime | None = None, concurrency: int = DEFAULT_CONCURRENCY
) -> Iterator["AppCluster"]:
    """Run a scheduler in this process, to which `app` submits within the block.

        with raftsched.testing.cluster(app) as cluster:
            task = remind.options(delay=3600).submit()
            cluster.advance(3600)
            assert cluster.client.get(task.id).state == "SUCCEEDED"

    The clock stands at `start`, by default now, until it is advanced. `concurrency` is the
    worker's, and matters only to handlers that wait for other tasks. The app's lifespans last
    as long as the block. An exception that leaves the block, such as a failed assertion, gets a
    note with the tracebacks of the handlers that failed.
    """
    app = app or App()
    with ExitStack() as stack:
        running = stack.enter_context(closing(AppCluster(app, start, concurrency)))
        stack.enter_context(app.applied_to(running.async_client))
        stack.enter_context(app.using(running.client))
        stack.enter_context(lifespans.entered(app.hooks, running.handler_loop))
        put_declared(running.client, app)
        try:
            yield running
        except BaseException as error:
            if failures := running.describe_failures():
                error.add_note(failures)
            raise


@dataclass
class _Running:
    """A handler that has been called and has not returned."""

    context: Context
    session_id: str
    timeout_at: datetime | None
    awaited_id: str = ""
    calls: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))


class AppCluster:
    """The test cluster that `cluster` yields. `client` and `async_client` are connected to it.

    Handlers run one at a time, only within `advance` and `client.wait`, and take no virtual time.
    While one waits for a task, the others run inside its `wait`. If that would deadlock a real
    worker, the test's own `advance` or `wait` raises RuntimeError.
    """

    def __init__(
        self, app: App, start: datetime | None = None, concurrency: int = DEFAULT_CONCURRENCY
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InvalidArgument(f"concurrency must be a whole number from 1; got {concurrency!r}")
        if start is not None and start.utcoffset() is None:
            raise InvalidArgument("start must have a time zone")
        self._app = app
        self.handler_loop = HandlerLoop()
        self._concurrency = concurrency
        self._running: list[_Running] = []  # Each but the last is waiting.
        self._deadlock = ""
        self._submitted_ids: dict[str, None] = {}  # an ordered set
        self._failures = Failures()
        self._tenant = app.settings.tenant
        self._loop = VirtualLoop()
        self._refills_ms: set[int] = set()
        # The virtual loop gets a thread, since the test may be running an event loop of its own.
        self._loop_thread = ThreadPoolExecutor(1)
        start_us = (start - _EPOCH) // _MICROSECOND if start else math.ceil(time.time()) * SECOND_US
        self._cluster = self._run(self._boot(start_us))
        self._machine = self._cluster.machines[0]
        self.client = Client(tenant=self._tenant, transport=_Transport(self))
        self.async_client = AsyncClient(tenant=self._tenant, transport=_Transport(self))
        self._batches = PendingBatches(app.handlers, self.client)
        self._journals = JournalClient([_Transport(self)])
        self._points: CrashPoints | None = None

    @property
    def now(self) -> datetime:
        """The cluster's virtual time, in UTC."""
        return _EPOCH + self._cluster.now_us() * _MICROSECOND

    def advance(self, duration: Seconds = 0) -> None:
        """Move the clock forward, running each task, retry and tick at the time that it is due.

        With no `duration`, run only what is due now.
        """
        for _ in self._steps(duration):
            pass

    def submitted(self, type: TaskType | str | None = None) -> list[Task]:
        """The tasks that have been submitted, oldest first, as they are now. This runs nothing.

        With a task function or a type's name, it returns only tasks of that type.
        """
        name = type.name if isinstance(type, TaskType) else type
        found = self.client.get_many(self._submitted_ids)
        tasks = (found[each] for each in self._submitted_ids if each in found)
        return [task for task in tasks if name in (None, task.type)]

    def describe_failures(self) -> str:
        """The error and traceback of each distinct failure of a handler so far, or ""."""
        return self._failures.describe()

    def relay(self, connection: object) -> int:
        """Deliver the outbox's rows that a blocking connection can see, and return how many.

        This joins the connection's open transaction, so it also works in a test that is rolled
        back. Delays count from now. Raises FailedPrecondition if a row is left with an error.
        """
        database = database_of(connection)
        table, delivered = Table(database), 0
        with database.transaction():
            table.resume_postponed()
            while (outcome := deliver_batch(table, self.client, count_age=False)).read:
                delivered += outcome.delivered
            failed = table.failed()
        if failed:
            raise FailedPrecondition("; ".join(f"{row.task_id}: {row.error}" for row in failed))
        return delivered

    def watch(self, points: CrashPoints) -> None:
        """For `explore`: note each point at which the worker could die, and die at one."""
        self._points = points

    def close(self) -> None:
        self._journals.close()
        self.handler_loop.close()
        self._run(self._stop())
        self._loop_thread.submit(self._loop.dispose).result()
        self._loop_thread.shutdown()

    def call(self, method: str, request: Message) -> Any:
        """Make a unary call of the gRPC API. WaitTask lets time pass until its task ends."""
        if isinstance(request, WaitTaskRequest):
            return self._wait(method, request)
        response = self._run(self._machine.call(method, request))
        if isinstance(response, SubmitTaskResponse):
            self._submitted_ids[response.task.id] = None
        elif isinstance(response, SubmitTasksResponse):
            accepted = (each.id for each in response.results if not each.HasField("error"))
            self._submitted_ids.update(dict.fromkeys(accepted))
        elif isinstance(response, WriteJournalResponse):
            children = (each.entry.child_id for each in response.results)
            self._submitted_ids.update(dict.fromkeys(filter(None, children)))
        elif isinstance(request, CancelTaskRequest):
            for each in self._running:
                self._heartbeat(each)
        return response

    def send(self, method: str, request: Message) -> Future[Any]:
        """Like `call`, for a client."""
        if self.handler_loop.is_current:
            # Other handlers may run within this call, so the loop that they share must stay free.
            for each in self._running:
                if each.context is current.get(None):
                    return each.calls.submit(self.call, method, request)
        answer: Future[Any] = Future()
        try:
            answer.set_result(self.call(method, request))
        except RaftschedError as error:
            answer.set_exception(error)
        return answer

    def _wait(self, method: str, request: WaitTaskRequest) -> Any:
        look = WaitTaskRequest(tenant=request.tenant, id=request.id, wait=Duration())
        waiter = self._running[-1] if self._running else None
        if waiter:
            waiter.awaited_id = request.id
        for _ in self._steps(request.wait.ToTimedelta()):
            response = self._run(self._machine.call(method, look))
            if response.task.HasField("finish_time") or (waiter and waiter.context.cancelled):
                break
        return response

    def _steps(self, duration: Seconds) -> Iterator[None]:
        duration_us = round(seconds_of(duration, "duration") * SECOND_US)
        end_ms = ceil_ms(self._cluster.now_us() + duration_us)
        self._complete(self._batches.drop_revoked())
        while True:
            has_run = False
            try:
                while self._run_one_task():
                    has_run = True
                    if self._running:  # A handler goes on as soon as its wait is over.
                        self._heartbeat(self._running[-1])
                        yield
            finally:
                if has_run:
                    self._note_refills()
            for each in self._running[-1:]:
                self._heartbeat(each)
            yield
            if self._cluster.now_us() >= end_ms * 1000:
                return
            self._run(self._leap_to_next_timer(end_ms))
            for each in self._running[:-1]:
                self._heartbeat(each)

    def _run_one_task(self) -> bool:
        self._raise_any_deadlock()
        if not self._has_free_slot() or (found := self._next_to_run()) is None:
            return False
        context, session_id = found
        timeout = context.leased.options.timeout.ToTimedelta()
        running = _Running(context, session_id, self.now + timeout if timeout else None)
        started = self.now
        self._running.append(running)
        try:
            reports = self._call_handler(context)
        finally:
            running.calls.shutdown()
            self._running.pop()
        members = context.members if isinstance(context, BatchContext) else [context]
        ran = self.now - started
        if has_died := isinstance(context, WatchedContext) and context.has_died:
            reports = [lost(context.leased)]
        reports = [self._settle(*each, ran) for each in zip(members, reports, strict=True)]
        if self._points is not None and not has_died:
            reports = self._points.reports_after_handler([m.leased for m in members], reports)
        self._complete(reports)
        self._raise_any_deadlock()
        return True

    def _next_to_run(self) -> tuple[Context, str] | None:
        """The next task or complete batch, and its session. Items met on the way gather."""
        while (batch := self._batches.take()) is None:
            if (leased := self._lease()) is None:
                self._batches.close_due(self._cluster.now_us())
                return (batch, "") if (batch := self._batches.take()) else None
            [task] = leased.tasks
            if (limits := self._app.handlers[task.type].batch) is None:
                context = WatchedContext(task, self._journals, self._points, self._failures.note)
                return context, leased.session_id
            if leased.session_id == _LASTING_SESSION:  # That session can hold one task at a time.
                return BatchContext([Context(task)]), leased.session_id
            more = self._ask("", [task.options.queue], [task.type], limits.max_size).tasks
            self._batches.add([task, *more], self._cluster.now_us())
            self._note_refills()
        return batch, ""

    def _settle(self, context: Context, report: pb.Report, ran: timedelta) -> pb.Report:
        """Apply a task's timeout to its report, and remember a failure."""
        task = context.leased
        if ran > (timeout := task.options.timeout.ToTimedelta()) > timedelta():
            error = f"the handler outran its timeout of {timeout.total_seconds():g} s"
            report, log = report_of(task, OUTCOME_TIMED_OUT, error), report.log
            report.log = log
        if report.outcome in _FAILURES:
            self._failures.note(context, f"attempt {task.attempt}", report.error)
        report.payload_mismatch = False  # No worker of another release will come.
        return report

    def _complete(self, reports: list[pb.Report]) -> None:
        while reports:
            request, size = pb.CompleteTasksRequest(tenant=self._tenant), 0
            for report in reports:
                request.reports.append(report)
                if (size := size + report.ByteSize()) > ANSWER_BUDGET_BYTES:
                    break
            self.call("/raftsched.v1.WorkerService/CompleteTasks", request)
            reports = reports[len(request.reports) :]

    def _call_handler(self, context: Context) -> list[pb.Report]:
        handler = self._app.handlers[context.type]

        def run(loop: HandlerLoop | None = None) -> list[pb.Report]:
            if not isinstance(context, BatchContext):
                return [run_sync(handler, context.leased, context, loop)]
            run_batch(handler, context, loop)
            return reports_of(context)

        with capturing():
            if handler.is_async and handler.hooks.needs_loop:
                if not wait([self.handler_loop.start(asyncio.sleep(0))], _BLOCKED_LOOP_S).done:
                    self._deadlock = (
                        "deadlock: an async handler blocks the event loop while it waits for a"
                        " task. Use wait_async or an AsyncClient"
                    )
                    self._raise_any_deadlock()
                return run(self.handler_loop)
            if handler.is_async or len(self._running) % _HANDLERS_A_THREAD == 0:
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(run).result()
            return run()

    def _lease(self) -> pb.LeaseTasksResponse | None:
        queues = [queue.name for queue in self.client.queues() if queue.pending]
        if not (queues and self._app.handlers):
            return None
        # A session that asks twice is sent the same task again, so each handler gets a new session.
        # Only a broadcast's copy needs the one that lasts.
        every_type = list(self._app.handlers)
        asks = [("", every_type)]
        if self._running:
            # Prefer the waiting handler's own type: a real worker would have started those with it.
            asks.insert(0, ("", [self._running[-1].context.type]))
        if all(each.session_id != _LASTING_SESSION for each in self._running):
            asks.append((_LASTING_SESSION, every_type))
        for session_id, types in asks:
            if (leased := self._ask(session_id, queues, types)).tasks:
                return leased
        return None

    def _ask(
        self, session_id: str, queues: list[str], types: list[str], count: int = 1
    ) -> pb.LeaseTasksResponse:
        worker = pb.Worker(
            tenant=self._tenant, name="test", session_id=session_id, queues=queues, types=types
        )
        if any(self._app.handlers[each].batch for each in types):
            # Items gather without heartbeats. A leap of the clock does not age a lease this long.
            worker.lease_duration.FromMicroseconds(MAX_LEASE_US)
        request = pb.LeaseTasksRequest(worker=worker, max_tasks=count, wait=Duration())
        leased: pb.LeaseTasksResponse = self.call("/raftsched.v1.WorkerService/LeaseTasks", request)
        return leased

    def _heartbeat(self, waiting: _Running) -> None:
        """Keep a waiting handler's lease, and tell it of a cancel or a timeout."""
        context = waiting.context
        if isinstance(context, BatchContext):
            self._batches.pass_on_cancels(context)
        else:
            heartbeat = pb.HeartbeatRequest(tenant=self._tenant, session_id=waiting.session_id)
            heartbeat.leases.add(task_id=context.task_id, fencing_token=context.fencing_token)
            if self.call("/raftsched.v1.WorkerService/Heartbeat", heartbeat).revocations:
                context.cancel()
        if waiting.timeout_at is not None and self.now > waiting.timeout_at:
            context.cancel()

    def _has_free_slot(self) -> bool:
        """Whether another handler may start. Raises RuntimeError on a deadlock.

        A handler whose wait is over does not count, since on a real worker it would have gone on
        and freed its slot.
        """
        if not self._running:
            return True
        *earlier, last = self._running
        if any(each.context.task_id == last.awaited_id for each in earlier):
            self._deadlock = (
                f"deadlock: task {last.context.task_id} waits for task {last.awaited_id}, whose"
                " handler is waiting too. In a test cluster, the one that began to wait first"
                " goes on last"
            )
        elif len(self._running) >= self._concurrency:
            awaited_ids = [each.awaited_id for each in self._running if each.awaited_id]
            found = self.client.get_many(awaited_ids)
            states = [found[each].state for each in awaited_ids if each in found]
            blocking = [state for state in states if not state.finished]
            if len(blocking) >= self._concurrency:
                if set(blocking) - {State.RUNNING} != {State.QUEUED}:
                    return False
                self._deadlock = (
                    f"deadlock: the handlers in all {self._concurrency} of the worker's slots wait"
                    " for tasks that need one of those slots. Use depends_on or a workflow in"
                    " place of wait, or give the cluster a higher concurrency"
                )
        self._raise_any_deadlock()
        return True

    def _raise_any_deadlock(self) -> None:
        """Raise a detected deadlock in each waiting handler, and finally in the test itself."""
        if message := self._deadlock:
            if not self._running:
                self._deadlock = ""
            raise RuntimeError(message)

    def _note_refills(self) -> None:
        """Record when each rate limit next allows a task, since no stored timer marks that time."""
        queues = list(self.client.queue_settings())
        limited = *queues, *self.client.type_settings(), self.client.get_tenant(self._tenant)
        rates = [each.rate for each in limited] + [queue.key_rate for queue in queues]
        for count, period_us in (parse_rate(rate, "rate") for rate in rates if rate):
            self._refills_ms.add(ceil_ms(self._cluster.now_us() + math.ceil(period_us / count)))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        async def then_settle() -> T:
            try:
                return await work
            finally:
                await self._loop.settle()

        return self._loop_thread.submit(self._loop.run_until_complete, then_settle()).result()

    async def _boot(self, start_us: int) -> VirtualCluster:
        # Tasks need not be leased ahead of their time, since there is no network delay to hide.
        booted = VirtualCluster(
            1, tuning=Tuning(lead_us=0, roll_call_s=0), epoch_us=start_us - _BOOT_US
        )
        await booted.start(partitions=1)
        self._loop.leap(start_us - booted.now_us())
        return booted

    async def _leap_to_next_timer(self, end_ms: int) -> None:
        assert self._machine.node is not None
        store = self._machine.node.replicas.running(_PARTITION).store
        firsts = [first_segments(store, index, end_ms, 1) for index in (keys.TIMERS, keys.TICKS)]
        timers_ms = [keys.time_ms_of(first[0]) for first in firsts if first]
        batches_ms = self._batches.closing_times_ms(self._cluster.now_us())
        next_ms = min([end_ms, *timers_ms, *batches_ms, *self._refills_ms])
        self._refills_ms.discard(next_ms)
        self._loop.leap(max(next_ms * 1000 - self._cluster.now_us(), 1))

    async def _stop(self) -> None:
        self._cluster.stop()


class _Transport:
    longest_poll_s = timedelta(days=30).total_seconds()

    def __init__(self, target: AppCluster) -> None:
        self._target = target

    def send(self, method: str, request: Message, timeout_s: float, /) -> Future[Any]:
        return self._target.send(method, request)

    def close(self) -> None:
        pass
