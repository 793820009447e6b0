"""Simulated load of durable functions, which clients signal and cancel."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Answer, Call, Final, Journal, Launched, Signalled, Verb
from jepsen.random_functions import Plan, draw_function
from jepsen.simulator.clients import Clients
from jepsen.simulator.function_attempts import FUNCTION, FunctionAttempt, Surroundings, new_function
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.client.tasks.journals import JournalEntry
from raftsched.client.tasks.records import StoredTask
from raftsched.errors import FailedPrecondition, NotFound, RaftschedError
from raftsched.limits import SECOND_US
from raftsched.v1.journal_service_pb2 import ReadJournalRequest, SignalTaskRequest
from raftsched.v1.task_service_pb2 import CancelTaskRequest, ListTasksRequest, SubmitTaskRequest
from raftsched.v1.worker_service_pb2 import CompleteTasksRequest, LeaseTasksRequest, Worker

FUNCTIONS = 3

# Repeats a call such as "TaskService/GetTask" until it is answered, and raises a refusal.
Ask = Callable[[str, Message], Awaitable[Any]]


class Functions:
    def __init__(self, world: World, clients: Clients) -> None:
        self._world = world
        self._clients = clients
        self._names: list[str] = []
        self._numbers = count()
        # The signals and cancels that were sent, which a restored cluster must be sent again.
        self._sent: list[tuple[str, Message]] = []

    def begin(self) -> None:
        for _ in range(FUNCTIONS):
            self._clients.scenarios.append(self._world.tasks.spawn(self._scenario()))

    async def launch(self, plan: Plan) -> str:
        task = new_function(plan)
        task.id = f"{FUNCTION}{next(self._numbers)}"
        self._names.append(task.id)
        await self._ask("TaskService/SubmitTask", SubmitTaskRequest(task=task))
        self._world.events.append(Launched(task.id, Answer.OK))
        return task.id

    async def read_back(self) -> None:
        if not self._names:
            return
        world = self._world
        deadline_us = world.now_us() + PATIENCE_S * SECOND_US
        # A listing is no snapshot: it may miss a child, and yet show that its parent has finished.
        for _ in range(2):
            while not all(task.state.finished for task in await _list(self._ask)):
                if world.now_us() > deadline_us:
                    break
                await asyncio.sleep(0.3)
        world.events += [Final.of(task, world.now_us()) for task in await _list(self._ask)]
        world.events += await self.read_journals(self._ask)

    async def read_journals(self, ask: Ask) -> list[Journal]:
        journals = []
        for task in await _list(ask) if self._names else ():
            page = await ask("JournalService/ReadJournal", ReadJournalRequest(id=task.id))
            waiting = [signal.name for signal in page.signals]
            journals.append(Journal.of(task, map(JournalEntry.of, page.entries), waiting))
        return journals

    async def finish_restored(self, ask: Ask) -> None:
        """Require a restored cluster to finish the functions, and to make no child twice.

        Its partitions are from different moments, so a child may lack its parent, and never end.
        """
        world = self._world
        for method, request in self._sent:
            with suppress(NotFound, FailedPrecondition):
                await ask(method, request)

        def ask_journal(method: str, request: Message) -> Awaitable[Any]:
            return ask(f"JournalService/{method}", request)

        worker = Surroundings(world.random, [], world.now_us, asyncio.sleep, ask_journal)
        lease = LeaseTasksRequest(worker=Worker(types=[FUNCTION]), max_tasks=20)
        lease.wait.FromSeconds(1)
        deadline_us = world.now_us() + PATIENCE_S * SECOND_US
        while self._names:
            left = [t.id for t in await _list(ask) if t.id in self._names and not t.state.finished]
            if not left:
                break
            if world.now_us() > deadline_us:
                world.incident(f"{left[0]} does not finish in a restored cluster")
                break
            tasks = (await ask("WorkerService/LeaseTasks", lease)).tasks
            if reports := await asyncio.gather(*(FunctionAttempt(t, worker).run() for t in tasks)):
                await ask("WorkerService/CompleteTasks", CompleteTasksRequest(reports=reports))
                world.totals["attempts of restored functions"] += len(reports)
        origins = [each.origin for each in await self.read_journals(ask) if each.origin]
        if len(set(origins)) < len(origins):
            world.incident(f"a restored cluster has made a child twice: {sorted(origins)}")

    async def _scenario(self) -> None:
        world, is_endless = self._world, self._world.chance(0.25)
        await world.idle(0, 1.5)
        name = await self.launch(plan := draw_function(world.random, endless=is_endless))
        calls = [partial(self._signal, name, signal) for signal in plan.signals]
        if is_endless or world.chance(0.15):
            calls.append(partial(self._cancel, name))
        await asyncio.gather(*(call() for call in calls))

    async def _signal(self, task: str, name: str) -> None:
        """Send a signal, and often send it again, as after an answer that was lost."""
        world, value = self._world, str(next(self._numbers))
        await world.idle(0, world.random.choice([0.1, 2]))
        signal_id = value if world.chance(0.5) else ""
        for repeat in range(world.random.randint(1, 2)):
            request = SignalTaskRequest(id=task, name=name, payload=value.encode())
            request.signal_id, request.request_id = signal_id, value + "'" * repeat * len(signal_id)
            began_us, answer = await self._send("JournalService/SignalTask", request)
            world.events.append(Signalled(task, name, value, began_us, world.now_us(), answer))
            await world.idle(0, 0.5)

    async def _cancel(self, task: str) -> None:
        world = self._world
        await world.idle(0, 3)
        request = CancelTaskRequest(id=task, request_id=task, force=world.chance(0.2))
        began_us, answer = await self._send("TaskService/CancelTask", request)
        world.events.append(Call(Verb.CANCEL, task, began_us, world.now_us(), answer))

    async def _send(self, method: str, request: Message) -> tuple[int, Answer]:
        began_us, answer = self._world.now_us(), Answer.OK
        self._sent.append((method, request))
        try:
            await self._ask(method, request)
        except FailedPrecondition:
            answer = Answer.REFUSED
        self._world.totals[f"functions: {method.partition('/')[2]} {answer}"] += 1
        return began_us, answer

    async def _ask(self, path: str, request: Message) -> Any:
        service, _, method = path.partition("Service/")
        answer = await self._clients.call_until_answered(method, request, service)
        if isinstance(answer, RaftschedError):
            raise answer
        return answer


async def _list(ask: Ask) -> list[StoredTask]:
    request = ListTasksRequest(id_prefix=FUNCTION, page_size=1000, with_payloads=True)
    return list(map(StoredTask, (await ask("TaskService/ListTasks", request)).tasks))
