"""Simulated workers, which speak the public protocol over a stream or by unary calls."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import count
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Balance, Posting, Receipt, Start
from jepsen.simulator.function_attempts import FUNCTION, FunctionAttempt, Surroundings
from jepsen.simulator.world import World
from raftsched.client.enums import Outcome
from raftsched.concurrency import Tasks
from raftsched.errors import RaftschedError, Unavailable
from raftsched.limits import SECOND_US
from raftsched.v1 import task_pb2
from raftsched.v1 import worker_service_pb2 as pb

# As long as the SDK's worker waits for the answer to a heartbeat.
SILENCE_US = 5 * SECOND_US // 4
LIMITED_QUEUE = "limited"
ORDERED_QUEUE = "ordered"
SLOW_LABEL = "slow"  # Such a task takes a while, and succeeds.
_SLOW_S = 2.5
_OUTCOME_WEIGHTS = {
    task_pb2.OUTCOME_SUCCEEDED: 15,
    task_pb2.OUTCOME_FAILED: 3,
    task_pb2.OUTCOME_FAILED_PERMANENTLY: 0.5,
    task_pb2.OUTCOME_SNOOZED: 1,
    task_pb2.OUTCOME_RELEASED: 1,
}

Key = tuple[str, int]  # A task's id and a fencing token.


class Ledger:
    """An outside system that takes each idempotency key once, and no token below the last."""

    def __init__(self) -> None:
        self.rows: dict[str, Posting] = {}
        self.last_leases: dict[str, pb.LeasedTask] = {}  # Of each durable function.

    def post(self, task: pb.LeasedTask) -> None:
        key, token = task.idempotency_key, task.fencing_token
        if key not in self.rows or token > self.rows[key].token:
            self.rows[key] = Posting(key, task.id, token, int(task.payload))

    def balance(self, id_prefix: str) -> Balance:
        return Balance(sum(r.amount for r in self.rows.values() if r.task.startswith(id_prefix)))


class Worker(ABC):
    """One life of a worker process, and so one session. Its attempts end in random outcomes."""

    def __init__(self, world: World, ledger: Ledger, name: str) -> None:
        self.name = name
        self.held: dict[Key, None] = {}
        self._world = world
        self._ledger = ledger
        queues = "default", LIMITED_QUEUE, ORDERED_QUEUE
        self._described = pb.Worker(session_id=name, name=name, queues=queues)
        self._described.lease_duration.FromMilliseconds(int(1000 * world.shape.lease_s))
        self._slots = world.random.randint(3, 6)
        self._free_slots = asyncio.Semaphore(self._slots)
        self._revoked: dict[Key, task_pb2.Outcome.ValueType] = {}
        # Reports with no receipt yet, each with the time at which it was made.
        self._reports: dict[Key, tuple[pb.Report, int]] = {}
        self._awake = asyncio.Event()
        self._awake.set()
        self._tasks = Tasks(world.crashed)
        self._tasks.spawn(self._run())

    def freeze(self) -> None:
        self._awake.clear()

    def thaw(self) -> None:
        self._awake.set()

    def add_slots(self, more: int) -> None:
        self._slots += more
        for _ in range(more):
            self._free_slots.release()

    def die(self) -> None:
        self._tasks.cancel()

    @abstractmethod
    async def _run(self) -> None: ...

    async def _sleep(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)
        await self._awake.wait()

    async def _ask(
        self, method: str, request: Message, timeout_s: float, service: str = "Worker"
    ) -> Any:
        """The answer, or None if this try got none."""
        world = self._world
        await self._awake.wait()
        with suppress(Unavailable):
            return await world.call(
                world.any_machine(), f"{service}Service/{method}", request, timeout_s
            )
        await self._sleep(0.1)
        return None

    async def _ask_journal(self, method: str, request: Message) -> Any:
        """Some calls are given up midway, as if their connection had broken."""
        world, shape = self._world, self._world.shape
        commit_s = 2 * shape.network_delay_s + shape.sync_delay_s
        # A start may take three commits, and is the call that can be left half done.
        is_start = any(write.HasField("start") for write in getattr(request, "writes", ()))
        is_cut = world.chance(0.5 if is_start else 0.1)
        timeout_s = world.random.uniform(0.5, 3) * commit_s if is_cut else 1
        return await self._ask(method, request, timeout_s, "Journal")

    async def _attempt(self, task: pb.LeasedTask) -> pb.Report:
        report = await (self._run_function if task.type == FUNCTION else self._run_plain)(task)
        self._reports[task.id, task.fencing_token] = report, self._world.now_us()
        return report

    async def _run_function(self, task: pb.LeasedTask) -> pb.Report:
        """It never checks whether its lease was revoked, so only the cluster can stop it."""
        world, key = self._world, (task.id, task.fencing_token)
        here = Surroundings(
            world.random, world.events, world.now_us, self._sleep, self._ask_journal
        )
        async with self._free_slots:
            await self._awake.wait()
            self._note_start(task)
            earlier = self._ledger.last_leases.get(task.id, task)
            self._ledger.last_leases[task.id] = task
            if earlier.fencing_token < task.fencing_token and world.chance(0.3):
                await self._sleep(0.001)
                await FunctionAttempt(earlier, here).write_late()
            report = await FunctionAttempt(task, here).run()
            # Signals and the ends of children race a suspension that is on its way.
            await self._sleep(world.random.choice([0, 0, 0.4]) * world.random.random())
        report.outcome = self._revoked.pop(key, report.outcome)
        return report

    async def _run_plain(self, task: pb.LeasedTask) -> pb.Report:
        world, key = self._world, (task.id, task.fencing_token)
        [outcome] = world.random.choices([*_OUTCOME_WEIGHTS], [*_OUTCOME_WEIGHTS.values()])
        work_s = world.random.choice([0.002, 0.1, 0.8]) * world.random.random()
        if SLOW_LABEL in task.options.labels:
            outcome, work_s = task_pb2.OUTCOME_SUCCEEDED, _SLOW_S
        async with self._free_slots:
            await self._awake.wait()
            if outcome != task_pb2.OUTCOME_RELEASED and key not in self._revoked:
                self._note_start(task)
                self._ledger.post(task)
                await self._sleep(work_s)
                # Half of the handlers never check whether their lease was revoked.
                if world.chance(0.5):
                    self._revoked.pop(key, None)
        report = pb.Report(task_id=task.id, fencing_token=task.fencing_token)
        report.outcome, report.result = self._revoked.pop(key, outcome), b"%d" % task.fencing_token
        report.log = "working\n" * (task.fencing_token % 2)
        report.snooze.FromMilliseconds(150)
        if report.outcome == task_pb2.OUTCOME_RELEASED and task.fencing_token % 2:
            # The wait is sometimes over at once, so that a mismatch also counts as a failure.
            report.outcome, report.payload_mismatch = task_pb2.OUTCOME_FAILED, True
            report.mismatch_wait.FromMilliseconds(400 * (task.fencing_token % 3))
            world.totals["payloads that did not fit"] += 1
        return report

    def _note_start(self, task: pb.LeasedTask) -> None:
        world = self._world
        due_us = task.due_time.ToMicroseconds() or task.scheduled_time.ToMicroseconds()
        world.events.append(Start(task.id, task.fencing_token, world.now_us(), due_us, self.name))
        world.totals["handlers started"] += 1

    def _note_revocation(self, revocation: pb.Revocation) -> None:
        self._revoked[revocation.task_id, revocation.fencing_token] = revocation.outcome
        self._world.totals["leases revoked"] += 1

    def _note_receipt(self, receipt: pb.Receipt) -> None:
        key, is_accepted = (receipt.task_id, receipt.fencing_token), not receipt.HasField("error")
        report, sent_us = self._reports.pop(key)
        del self.held[key]
        outcome = Outcome[task_pb2.Outcome.Name(report.outcome).removeprefix("OUTCOME_")]
        result = report.result.decode()
        self._world.events.append(
            Receipt(*key, outcome, is_accepted, sent_us, result, report.payload_mismatch)
        )
        self._world.totals[f"reports: {outcome.lower() if is_accepted else 'refused'}"] += 1


class _Wire:
    """One direction of a stream. It delays messages and keeps their order."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    def put(self, message: pb.WorkRequest | pb.WorkResponse) -> None:
        arrival = self._loop.time() + self._world.delay_s(self._world.shape.network_delay_s)
        self._messages.put_nowait((arrival, message.SerializeToString()))

    async def get(self) -> bytes:
        arrival, encoded = await self._messages.get()
        await asyncio.sleep(arrival - self._loop.time())
        return encoded


class StreamWorker(Worker):
    _outgoing: _Wire
    _stream_broke: asyncio.Future[None]

    def add_slots(self, more: int) -> None:
        super().add_slots(more)
        self._outgoing.put(pb.WorkRequest(capacity=pb.Capacity(slots=self._slots)))

    def reset_stream(self) -> None:
        """Break the stream, losing the messages in flight. The gateway notices a little later."""
        self._stream_broke.cancel()

    async def _run(self) -> None:
        for number in count(1):
            await self._hold_stream(number)
            self._world.totals["worker streams ended"] += 1
            await self._sleep(self._world.random.uniform(0.02, 0.15))

    async def _hold_stream(self, number: int) -> None:
        world, loop = self._world, asyncio.get_running_loop()
        self._outgoing, incoming = _Wire(world), _Wire(world)
        self._stream_broke, self._heard_us = loop.create_future(), world.now_us()
        held = [pb.Lease(task_id=task_id, fencing_token=token) for task_id, token in self.held]
        self._outgoing.put(
            pb.WorkRequest(
                hello=pb.Hello(worker=self._described, stream_number=number, held=held),
                capacity=pb.Capacity(slots=self._slots, prefetch=world.random.choice([0, 2])),
                heartbeat=1,
                reports=[report for report, _ in self._reports.values()],
            )
        )
        serving = world.tasks.spawn(self._be_served(self._outgoing, incoming))
        ours = [self._tasks.spawn(self._listen(incoming)), self._tasks.spawn(self._beat())]
        try:
            await asyncio.wait([serving, self._stream_broke], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in ours:
                task.cancel()
            if world.chance(0.5):  # gRPC may show a lost connection as the end of the requests.
                self._outgoing.put(pb.WorkRequest())
            loop.call_later(world.random.choice([0, 0.05, 0.5]), serving.cancel)

    async def _be_served(self, requests: _Wire, responses: _Wire) -> None:
        async def receive() -> pb.WorkRequest | None:
            encoded = await requests.get()
            return pb.WorkRequest.FromString(encoded) if encoded else None

        async def send(response: pb.WorkResponse) -> None:
            responses.put(response)

        try:
            await self._world.any_machine().work(receive, send)
        except RaftschedError as error:
            if not (error.retryable or error.reason == "SUPERSEDED"):
                raise

    async def _beat(self) -> None:
        for heartbeat in count(2):
            await self._sleep(self._world.shape.lease_s / 4)
            self._outgoing.put(pb.WorkRequest(heartbeat=heartbeat))
            if self._world.now_us() - self._heard_us > SILENCE_US:
                self.reset_stream()

    async def _listen(self, incoming: _Wire) -> None:
        while True:
            response = pb.WorkResponse.FromString(await incoming.get())
            await self._awake.wait()
            self._heard_us = self._world.now_us()
            for task in response.tasks:
                if (task.id, task.fencing_token) not in self.held:
                    self.held[task.id, task.fencing_token] = None
                    self._tasks.spawn(self._work_on(task))
            for revocation in response.revocations:
                self._note_revocation(revocation)
            for receipt in response.receipts:
                self._note_receipt(receipt)

    async def _work_on(self, task: pb.LeasedTask) -> None:
        report = await self._attempt(task)
        self._outgoing.put(pb.WorkRequest(reports=[report]))


class UnaryWorker(Worker):
    """Takes a few tasks at a time, each time in a session of its own."""

    async def _run(self) -> None:
        for number in count(1):
            request = pb.LeaseTasksRequest(worker=self._described, max_tasks=self._slots)
            request.worker.session_id = session_id = f"{self.name}.{number}"
            request.wait.FromSeconds(2)
            leased = pb.LeaseTasksResponse()
            while not leased.tasks:
                leased = await self._ask("LeaseTasks", request, timeout_s=3) or leased
            self._world.totals["leases by plain calls"] += len(leased.tasks)
            self.held = {(task.id, task.fencing_token): None for task in leased.tasks}
            beating = self._tasks.spawn(self._beat(session_id))
            await asyncio.wait([self._tasks.spawn(self._work_on(task)) for task in leased.tasks])
            beating.cancel()

    async def _beat(self, session_id: str) -> None:
        while True:
            await self._sleep(self._world.shape.lease_s / 4)
            leases = (pb.Lease(task_id=task, fencing_token=token) for task, token in self.held)
            request = pb.HeartbeatRequest(session_id=session_id, leases=leases)
            if response := await self._ask("Heartbeat", request, timeout_s=0.5):
                for revocation in response.revocations:
                    self._note_revocation(revocation)

    async def _work_on(self, task: pb.LeasedTask) -> None:
        request = pb.CompleteTasksRequest(reports=[await self._attempt(task)])
        while True:
            response = await self._ask("CompleteTasks", request, timeout_s=1)
            if response and response.receipts[0].error.code != Unavailable.code:
                self._note_receipt(response.receipts[0])
                return
            await self._sleep(0.05)
