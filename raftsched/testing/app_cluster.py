"""One real node on virtual time, with an app's handlers as its worker."""

import math
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from raftsched.app import App
from raftsched.client.clients import AsyncClient, Client
from raftsched.client.rates import parse_rate
from raftsched.client.times import Seconds, seconds_of
from raftsched.core.segments import first_segments
from raftsched.errors import InvalidArgument, RaftschedError
from raftsched.limits import SECOND_US
from raftsched.node.environment import Tuning
from raftsched.storage import keys
from raftsched.testing.virtual_cluster import VirtualCluster
from raftsched.testing.virtual_loop import VirtualLoop
from raftsched.timing.clock import ceil_ms
from raftsched.v1 import worker_service_pb2 as pb
from raftsched.v1.task_service_pb2 import WaitTaskRequest
from raftsched.worker.capture import capturing
from raftsched.worker.declaring import put_declared
from raftsched.worker.invoke import run_sync

T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_BOOT_US = SECOND_US
_PARTITION = 1


@contextmanager
def cluster(app: App | None = None, *, start: datetime | None = None) -> Iterator["AppCluster"]:
    """Inside, the app submits to a scheduler whose clock stands at `start` until it is advanced."""
    app = app or App()
    with closing(AppCluster(app, start)) as running, app.using(running.client):
        put_declared(running.client, app)
        yield running


class AppCluster:
    """Handlers run one at a time, only within `advance` and `client.wait`, and take no time."""

    def __init__(self, app: App, start: datetime | None = None) -> None:
        if start is not None and start.utcoffset() is None:
            raise InvalidArgument("start must have a time zone")
        self._app = app
        self._tenant = app.settings.tenant
        self._loop = VirtualLoop()
        self._refills_ms: set[int] = set()
        # The test may be running an event loop of its own.
        self._loop_thread = ThreadPoolExecutor(1)
        start_us = (start - _EPOCH) // _MICROSECOND if start else math.ceil(time.time()) * SECOND_US
        self._cluster = self._run(self._boot(start_us))
        self._machine = self._cluster.machines[0]
        self.client = Client(tenant=self._tenant, transport=_Transport(self))
        self.async_client = AsyncClient(tenant=self._tenant, transport=_Transport(self))

    @property
    def now(self) -> datetime:
        return _EPOCH + self._cluster.now_us() * _MICROSECOND

    def advance(self, duration: Seconds = 0) -> None:
        """Let time pass, running each task and tick at its own time, retries included."""
        for _ in self._steps(duration):
            pass

    def close(self) -> None:
        self._run(self._stop())
        self._loop_thread.submit(self._loop.dispose).result()
        self._loop_thread.shutdown()

    def call(self, method: str, request: Message) -> Any:
        """A unary call of the gRPC API. A wait lets time pass until its task has finished."""
        if isinstance(request, WaitTaskRequest):
            look = WaitTaskRequest(tenant=request.tenant, id=request.id, wait=Duration())
            for _ in self._steps(request.wait.ToTimedelta()):
                response = self._run(self._machine.call(method, look))
                if response.task.HasField("finish_time"):
                    break
            return response
        return self._run(self._machine.call(method, request))

    def _steps(self, duration: Seconds) -> Iterator[None]:
        duration_us = round(seconds_of(duration, "duration") * SECOND_US)
        end_ms = ceil_ms(self._cluster.now_us() + duration_us)
        while True:
            if sum(iter(self._run_one_task, False)):
                self._note_refills()
            yield
            if self._cluster.now_us() >= end_ms * 1000:
                return
            self._run(self._leap_to_next_timer(end_ms))

    def _run_one_task(self) -> bool:
        queues = [queue.name for queue in self.client.queues() if queue.pending]
        if not (queues and self._app.handlers):
            return False
        worker = pb.Worker(
            tenant=self._tenant,
            name="test",
            session_id="test",
            queues=queues,
            types=self._app.handlers,
        )
        lease = pb.LeaseTasksRequest(worker=worker, wait=Duration())
        leased = self.call("/raftsched.v1.WorkerService/LeaseTasks", lease).tasks
        for task in leased:
            handler = self._app.handlers[task.type]
            with capturing():
                if handler.is_async:
                    with ThreadPoolExecutor(1) as thread:
                        report = thread.submit(run_sync, handler, task).result()
                else:
                    report = run_sync(handler, task)
            complete = pb.CompleteTasksRequest(tenant=self._tenant, reports=[report])
            self.call("/raftsched.v1.WorkerService/CompleteTasks", complete)
        return bool(leased)

    def _note_refills(self) -> None:
        """No timer marks when a rate lets the next task start."""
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
        # With no network there are no round trips to hide.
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
        next_ms = min([end_ms, *timers_ms, *self._refills_ms])
        self._refills_ms.discard(next_ms)
        self._loop.leap(max(next_ms * 1000 - self._cluster.now_us(), 1))

    async def _stop(self) -> None:
        self._cluster.stop()


class _Transport:
    def __init__(self, target: AppCluster) -> None:
        self._target = target

    def send(self, method: str, request: Message, timeout_s: float, /) -> Future[Any]:
        answer: Future[Any] = Future()
        try:
            answer.set_result(self._target.call(method, request))
        except RaftschedError as error:
            answer.set_exception(error)
        return answer

    def close(self) -> None:
        pass
