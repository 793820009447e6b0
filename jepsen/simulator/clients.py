"""Simulated clients. They run random scenarios, each on one task or batch, and record the calls."""

import asyncio
from collections.abc import Callable, Coroutine
from datetime import timedelta
from itertools import count
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Answer, Call, Seen, Verb
from jepsen.simulator.invariants import Invariants
from jepsen.simulator.moments import Moment
from jepsen.simulator.world import World
from raftsched.client.tasks.records import StoredTask
from raftsched.core.tasks.payloads import APART_FROM_BYTES
from raftsched.errors import (
    AlreadyExists,
    FailedPrecondition,
    NotFound,
    OutcomeUnknown,
    RaftschedError,
    Unavailable,
    error_from,
)
from raftsched.gateway.services.tasks.views import timestamp
from raftsched.limits import SECOND_US
from raftsched.testing.virtual_cluster import Machine
from raftsched.v1 import task_pb2
from raftsched.v1 import task_service_pb2 as pb

# The prefix of a task's id says which checkers can judge it; see `judging.py`.
PLAIN = "plain"
EDITED = "edited"  # The task is paused or replaced.
SHORT_LIVED = "fleeting"  # The task expires, or is deleted right after it ends.
GRAPH = "graph"  # The task is in a workflow, or has dependencies or dependents.
RECURRING = "recurring"  # The task is a run of a schedule.

CALL_TIMEOUT_S = 1
_MANY_TRIES = 1000


def _payload(number: int) -> bytes:
    """Every third one is padded, so that it is stored apart from its record."""
    return (b"%d" % number).ljust(0 if number % 3 else APART_FROM_BYTES)


class Clients:
    def __init__(self, world: World, invariants: Invariants) -> None:
        self._world = world
        self._invariants = invariants
        self._random = world.random
        self._numbers = count(1)
        self.scenarios: list[asyncio.Task[None]] = []
        self.task_ids: list[str] = []

    async def keep_busy(self, mean_gap_s: float) -> None:
        scenarios: list[Callable[[], Coroutine[Any, Any, None]]]
        scenarios = [self._batch, self._contested, self._paused, self._short_lived]
        scenarios += [self._replaced, self._debounced, self._singleton]
        weights = [3, 5, 1, 1] + [2.5 if "repeats" in self._world.mix else 0] * 3
        while True:
            [scenario] = self._random.choices(scenarios, weights)
            self.scenarios.append(self._world.tasks.spawn(scenario()))
            await asyncio.sleep(self._world.delay_s(mean_gap_s))

    async def read_after_elections(self, until_us: int) -> None:
        """Write through each new leader, and read from every node. One may think it still leads."""
        world = self._world

        async def write_and_read(leader: Machine) -> None:
            task = self.new_task(self._due_in_s())
            await self.submit([task], leader, tries=1)
            await world.idle(0.001, 0.01)  # Calls that touch in time may take effect in any order.
            await asyncio.gather(*(self.get(task.id, machine) for machine in world.machines))

        while leader := await world.machine_at(Moment.ELECTION, until_us):
            self.scenarios.append(world.tasks.spawn(write_and_read(leader)))

    def new_task(self, due_in_s: float, kind: str = PLAIN) -> task_pb2.NewTask:
        random, number = self._random, next(self._numbers)
        # Ids share a few roots, because fencing tokens are ordered only within a root. These
        # hash to slots that are far apart, so that a split parts them.
        task = task_pb2.NewTask(id=f"{kind}{random.choice('agmx')}~~{number:04}", type="pay")
        task.payload = _payload(number)
        task.scheduled_time.FromMicroseconds(self._world.now_us() + int(due_in_s * SECOND_US))
        options = task.options
        options.priority = random.choice(task_pb2.Priority.values())
        options.max_attempts, options.max_lost_leases = random.randint(1, 4), random.randint(1, 4)
        options.retry_delay.FromMilliseconds(random.choice([10, 200]))
        options.at_most_once, options.exclusive = random.random() < 0.2, random.random() < 0.1
        if options.at_most_once:
            options.ClearField("max_attempts")
            options.ClearField("max_lost_leases")
        if random.random() < 0.3:
            options.labels["batch"] = str(number % 3)
        self.task_ids.append(task.id)
        return task

    async def submit(
        self,
        tasks: list[task_pb2.NewTask],
        at: Machine | None = None,
        tries: int = 3,
        request_id: str = "",
    ) -> list[Answer]:
        began_us, request = self._world.now_us(), pb.SubmitTasksRequest(tasks=tasks)
        request.request_id = request_id or self._request_id()
        results: dict[str, pb.SubmitResult | RaftschedError] = {}
        doubted: set[str] = set()
        for _ in range(tries):
            machine = at or self._world.any_machine()
            results |= await self._try_submit(machine, request)
            doubted.update(i for i, each in results.items() if isinstance(each, OutcomeUnknown))
            left = [task for task in tasks if isinstance(results[task.id], Unavailable)]
            if not left:
                break
            request = pb.SubmitTasksRequest(tasks=left, request_id=request.request_id)
            await self._world.idle(0.02, 0.3)
        answers = [self._answer_of(results[task.id], task.id in doubted) for task in tasks]
        for task, answer in zip(tasks, answers, strict=True):
            call = Call(
                Verb.SUBMIT,
                task.id,
                began_us,
                self._world.now_us(),
                answer,
                due_us=task.scheduled_time.ToMicroseconds(),
                created=getattr(results[task.id], "created", True),
                at_most_once=task.options.at_most_once,
                amount=int(task.payload),
            )
            self._record(call, "replace" if task.replace else Verb.SUBMIT)
        return answers

    async def get(self, task_id: str, at: Machine | None = None) -> None:
        await self._recorded(Verb.GET, "GetTask", pb.GetTaskRequest(id=task_id), at)

    async def cancel(self, task_id: str, at: Machine | None = None) -> None:
        request = pb.CancelTaskRequest(id=task_id, request_id=self._request_id())
        await self._recorded(Verb.CANCEL, "CancelTask", request, at)

    async def reschedule(self, task_id: str, due_in_s: float, at: Machine | None = None) -> None:
        due_us = self._world.now_us() + int(due_in_s * SECOND_US)
        request = pb.RescheduleTaskRequest(
            id=task_id, request_id=self._request_id(), scheduled_time=timestamp(due_us)
        )
        await self._recorded(Verb.RESCHEDULE, "RescheduleTask", request, at, due_us)

    async def call_until_answered(
        self, method: str, request: Message, service: str = "Task"
    ) -> Any:
        """Retry until the cluster answers or refuses, and return the answer or the error."""
        return (await self._ask(method, request, None, _MANY_TRIES, service))[0]

    # Scenarios

    async def _batch(self) -> None:
        due_in_s = self._due_in_s()
        tasks = [
            self.new_task(due_in_s if self._world.chance(0.5) else self._due_in_s())
            for _ in range(self._random.randint(1, 5))
        ]
        await self.submit(tasks, tries=self._random.randint(1, 4))

    async def _contested(self) -> None:
        world, task = self._world, self.new_task(self._due_in_s())

        async def interfere() -> None:
            await world.idle(0, 0.8)
            match self._random.randrange(8):
                case 0:
                    await self.submit([task])
                case 1 | 2:
                    await self.cancel(task.id)
                case 3 | 4 | 5:
                    await self.reschedule(task.id, self._due_in_s())
            await self.get(task.id)

        await asyncio.gather(self.submit([task]), *(interfere() for _ in range(2)))

    async def _paused(self) -> None:
        world, task = self._world, self.new_task(self._due_in_s(), EDITED)
        await self.submit([task], tries=_MANY_TRIES)
        pause = pb.PauseTaskRequest(id=task.id, request_id=self._request_id())
        if isinstance(
            paused := await self.call_until_answered("PauseTask", pause), FailedPrecondition
        ):
            return
        world.totals["calls: pause ok"] += 1
        await world.idle(0, 1.5)
        later = await self.call_until_answered("GetTask", pb.GetTaskRequest(id=task.id))
        if later.task != paused.task or later.task.state != task_pb2.STATE_PAUSED:
            world.incident(f"{task.id} did not stay paused")
        resume = pb.ResumeTaskRequest(id=task.id, request_id=self._request_id())
        await self.call_until_answered("ResumeTask", resume)

    async def _replaced(self) -> None:
        world, task = self._world, self.new_task(self._due_in_s(), EDITED)
        task.replace, generations = True, self._random.randint(2, 3)
        is_relayed = self._random.random() < 0.5
        for generation in range(generations):
            task.payload = _payload(next(self._numbers))
            if is_relayed:
                # A relay that died sends its row again, in a request with another id.
                task.outbox_row.id = f"{task.id.replace('~', '-')}-{generation}"
                await self.submit([task], tries=_MANY_TRIES)
            await self.submit([task], tries=_MANY_TRIES)
            await world.idle(0, 0.5)
        last = (await self.call_until_answered("GetTask", pb.GetTaskRequest(id=task.id))).task
        is_replaced = last.replacement_pending or last.payload == task.payload
        if not is_replaced or last.generation > generations:
            world.incident(f"{task.id} lost a replacement, or had one twice")

    async def _debounced(self) -> None:
        """Each submission asks for an hour's delay, so only `max_delay` lets the task finish."""
        task = self.new_task(0, EDITED)
        task.replace = True
        task.delay.FromSeconds(3600)
        task.max_delay.FromMilliseconds(self._random.choice([0, 300, 1000]))
        for _ in range(self._random.randint(2, 4)):
            task.payload = _payload(next(self._numbers))
            await self.submit([task], tries=_MANY_TRIES)
            await self._world.idle(0, 0.5)
        last = (await self.call_until_answered("GetTask", pb.GetTaskRequest(id=task.id))).task
        if not (last.replacement_pending or last.payload == task.payload):
            self._world.incident(f"{task.id} lost the last submission of a burst")

    async def _singleton(self) -> None:
        """Every call is made twice, as after a lost answer, and starts one generation at most."""
        world, task, started = self._world, self.new_task(0, EDITED), 0
        task.singleton = True
        for _ in range(self._random.randint(2, 3)):
            task.payload, request_id = _payload(next(self._numbers)), self._request_id()
            first = len(world.events)
            for _ in range(2):
                await self.submit([task], tries=_MANY_TRIES, request_id=request_id)
                await world.idle(0, 0.3)
            calls = [each for each in world.events[first:] if isinstance(each, Call)]
            started += any(call.created for call in calls if call.task == task.id)
        last = (await self.call_until_answered("GetTask", pb.GetTaskRequest(id=task.id))).task
        if last.generation != started:
            world.incident(f"{started} calls started {last.generation} generations of {task.id}")

    async def _short_lived(self) -> None:
        task = self.new_task(self._due_in_s(), SHORT_LIVED)
        task.options.retention.FromSeconds(1)
        patience = timedelta(seconds=self._random.choice([0.01, 0.5]))
        task.expire_time.FromDatetime(task.scheduled_time.ToDatetime() + patience)
        await self.submit([task])

    # Calls

    async def _try_submit(
        self, machine: Machine, request: pb.SubmitTasksRequest
    ) -> dict[str, pb.SubmitResult | RaftschedError]:
        try:
            response = await machine.call(
                "/raftsched.v1.TaskService/SubmitTasks", request, CALL_TIMEOUT_S
            )
        except RaftschedError as error:
            return {task.id: error for task in request.tasks}
        results: dict[str, pb.SubmitResult | RaftschedError] = {}
        for each in response.results:
            if each.HasField("error"):
                results[each.id] = error_from(
                    each.error.code, each.error.reason, each.error.message
                )
                continue
            results[each.id] = each
            if not each.id.startswith(SHORT_LIVED):
                self._invariants.acknowledged(each.id)
        return results

    async def _recorded(
        self, verb: Verb, method: str, request: Any, at: Machine | None, due_us: int = 0
    ) -> None:
        began_us = self._world.now_us()
        result, is_doubted = await self._ask(method, request, at, self._random.randint(1, 3))
        answer = self._answer_of(result, is_doubted)
        seen = Seen.of(StoredTask(result.task)) if answer is Answer.OK else None
        call = Call(verb, request.id, began_us, self._world.now_us(), answer, seen, due_us)
        self._record(call, verb)

    async def _ask(
        self, method: str, request: Message, at: Machine | None, tries: int, service: str = "Task"
    ) -> tuple[Any, bool]:
        """The last try's answer or error, and whether any try was left in doubt."""
        world, is_doubted = self._world, False
        while True:
            try:
                machine, path = at or world.any_machine(), f"{service}Service/{method}"
                return await world.call(machine, path, request, CALL_TIMEOUT_S), is_doubted
            except RaftschedError as error:
                is_doubted, tries = is_doubted or isinstance(error, OutcomeUnknown), tries - 1
                if not (error.retryable and tries):
                    return error, is_doubted
            await world.idle(0.02, 0.3)

    def _answer_of(self, result: object, is_doubted: bool) -> Answer:
        if not isinstance(result, RaftschedError):
            return Answer.OK
        if not isinstance(result, Unavailable | NotFound | AlreadyExists | FailedPrecondition):
            self._world.incident(f"a sound request was answered with {result!r}")
        return Answer.UNKNOWN if is_doubted and result.retryable else Answer.of(result)

    def _record(self, call: Call, name: str) -> None:
        self._world.events.append(call)
        self._world.totals[f"calls: {name} {call.answer}"] += 1

    def _due_in_s(self) -> float:
        return self._random.choice([0, 0, 0.1, 1, 2]) * self._random.random()

    def _request_id(self) -> str:
        return f"request{next(self._numbers)}"
