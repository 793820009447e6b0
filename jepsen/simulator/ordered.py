"""Simulated load on an ordered queue, with cancels, and dead letters that a client replays."""

import asyncio
from itertools import count

from jepsen.history import Ordered
from jepsen.simulator.clients import EDITED, Clients
from jepsen.simulator.workers import ORDERED_QUEUE
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.core.tasks.records import FINISHED
from raftsched.errors import RaftschedError
from raftsched.ids import root_of
from raftsched.limits import SECOND_US
from raftsched.v1 import queue_service_pb2 as pb
from raftsched.v1.dead_letter_service_pb2 import ReplayDeadLettersRequest
from raftsched.v1.task_pb2 import STATE_FAILED, NewTask
from raftsched.v1.task_service_pb2 import GetTasksRequest

BURSTS = 3


class OrderedKeys:
    def __init__(self, world: World, clients: Clients) -> None:
        self._world = world
        self._clients = clients
        self._task_ids: list[str] = []
        self._replays = count()

    async def begin(self) -> None:
        """Order the queue and start the load. Call it before any worker or fault."""
        world, clients = self._world, self._clients
        for _ in range(world.random.choice([0, 4])):  # a backlog, which must then be sorted
            await clients.submit([self._new_task()])
        settings = pb.QueueSettings(ordered=True, key_max_running=world.random.choice([0, 0, 2]))
        request = pb.UpdateQueueSettingsRequest(
            name=ORDERED_QUEUE, settings=settings, request_id="ordered"
        )
        request.update_mask.paths[:] = ["ordered", "key_max_running"]
        answer = await clients.call_until_answered("UpdateQueueSettings", request, "Queue")
        if isinstance(answer, RaftschedError):
            raise answer
        await asyncio.sleep(0.5)
        clients.scenarios.append(world.tasks.spawn(self._scenario()))

    async def read_back(self) -> None:
        """Replay whatever holds a key, until every task has finished."""
        deadline_us = self._world.now_us() + PATIENCE_S * SECOND_US
        while self._task_ids and self._world.now_us() < deadline_us:
            if await self._replay_dead_letters():
                break
            await asyncio.sleep(0.3)

    async def _scenario(self) -> None:
        world, random = self._world, self._world.random
        for _ in range(BURSTS):
            await self._clients.submit([self._new_task() for _ in range(random.randint(2, 5))])
            await world.idle(0, 1)
            if world.chance(0.3):
                await self._clients.cancel(random.choice(self._task_ids))
            await self._replay_dead_letters()

    def _new_task(self) -> NewTask:
        task = self._clients.new_task(self._world.random.choice([0, 0, 0.3]), EDITED)
        task.options.queue, task.key = ORDERED_QUEUE, root_of(task.id)
        self._world.events.append(Ordered(task.id, task.key, len(self._task_ids)))
        self._task_ids.append(task.id)
        return task

    async def _replay_dead_letters(self) -> bool:
        """Returns whether all the tasks have finished, and none is a dead letter."""
        ask = self._clients.call_until_answered
        found = await ask("GetTasks", GetTasksRequest(ids=self._task_ids, state_only=True))
        if dead := [task.id for task in found.tasks if task.state == STATE_FAILED]:
            request = ReplayDeadLettersRequest(ids=dead, request_id=f"replay{next(self._replays)}")
            await ask("ReplayDeadLetters", request, "DeadLetter")
            self._world.totals["dead letters that held a key"] += len(dead)
        return not dead and all(task.state in FINISHED for task in found.tasks)
