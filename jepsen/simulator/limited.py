"""Simulated load on a queue with concurrency, rate and per-key limits, which a client changes."""

import asyncio

from jepsen.history import Answer, Leased, Limit, Probe, Under
from jepsen.simulator.clients import Clients
from jepsen.simulator.workers import LIMITED_QUEUE, SLOW_LABEL
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.client.tasks.records import StoredTask
from raftsched.core.tasks.records import FINISHED
from raftsched.errors import RaftschedError
from raftsched.ids import root_of
from raftsched.limits import SECOND_US
from raftsched.v1 import queue_service_pb2 as pb
from raftsched.v1.task_pb2 import NewTask
from raftsched.v1.task_service_pb2 import GetTasksRequest

MOST_RUNNING = 3  # No worker has fewer slots.
BURSTS = 3


class Limited:
    def __init__(self, world: World, clients: Clients) -> None:
        self._world = world
        self._clients = clients
        self._task_ids: list[str] = []
        self._keys: set[str] = set()
        self._changes = 0

    async def begin(self) -> None:
        """Set the limits and start the load. Call it before any fault, so every node knows them."""
        world, random = self._world, self._world.random
        settings = pb.QueueSettings(max_running=random.randint(1, MOST_RUNNING))
        if world.chance(0.6):
            _set_rate(settings.rate, random.choice([2, 4, 10]), random.choice([1, 3]))
        if world.chance(0.6):
            settings.key_max_running = random.randint(0, 2)
            _set_rate(settings.key_rate, random.choice([1, 3, 20]), random.choice([1, 2]))
        self._settings = settings
        self._first_call = await self._update()
        await asyncio.sleep(0.5)
        self._clients.scenarios.append(world.tasks.spawn(self._scenario()))

    async def read_back(self) -> None:
        if not self._task_ids:
            return
        await self._finish(self._task_ids)
        self._settings.max_running = MOST_RUNNING
        await self._update()
        probes = [self._new_task(keyed=False) for _ in range(MOST_RUNNING)]
        for probe in probes:
            probe.options.labels[SLOW_LABEL] = "yes"
        await self._clients.submit(probes, tries=20)
        self._world.events.append(Probe("the queue", tuple(probe.id for probe in probes)))
        await self._finish([probe.id for probe in probes])

    async def _scenario(self) -> None:
        world, random = self._world, self._world.random
        for _ in range(BURSTS):
            tasks = [self._new_task(world.chance(0.8)) for _ in range(random.randint(2, 6))]
            await self._clients.submit(tasks)
            await world.idle(0, 1)
            if world.chance(0.2):
                self._settings.max_running = random.randint(1, MOST_RUNNING)
                await self._update()

    def _new_task(self, keyed: bool) -> NewTask:
        task, settings = self._clients.new_task(self._world.random.choice([0, 0.3])), self._settings
        task.options.queue, task.key = LIMITED_QUEUE, root_of(task.id) if keyed else ""
        self._task_ids.append(task.id)
        self._world.events.append(
            Under(task.id, ("the queue", task.key) if keyed else ("the queue",))
        )
        if keyed and task.key not in self._keys:
            self._keys.add(task.key)
            limits = settings.key_max_running, settings.key_rate.count, settings.key_rate.burst
            self._world.events.append(Limit(task.key, *self._first_call, Answer.OK, *limits))
        return task

    async def _update(self) -> tuple[int, int]:
        """Send the current settings, and return when the call began and ended."""
        world, settings, began_us = self._world, self._settings, self._world.now_us()
        self._changes += 1
        request = pb.UpdateQueueSettingsRequest(
            name=LIMITED_QUEUE, settings=settings, request_id=f"limits{self._changes}"
        )
        request.update_mask.paths[:] = ["max_running", "rate", "key_max_running", "key_rate"]
        answer = await self._clients.call_until_answered("UpdateQueueSettings", request, "Queue")
        if isinstance(answer, RaftschedError):
            raise answer
        limits = settings.max_running, settings.rate.count, settings.rate.burst
        world.events.append(Limit("the queue", began_us, world.now_us(), Answer.OK, *limits))
        return began_us, world.now_us()

    async def _finish(self, task_ids: list[str]) -> None:
        world = self._world
        deadline_us = world.now_us() + PATIENCE_S * SECOND_US
        while True:
            found = await self._clients.call_until_answered(
                "GetTasks", GetTasksRequest(ids=task_ids)
            )
            if all(task.state in FINISHED for task in found.tasks) or world.now_us() > deadline_us:
                break
            await asyncio.sleep(0.3)
        world.events += [each for task in found.tasks for each in Leased.all_of(StoredTask(task))]


def _set_rate(rate: pb.Rate, per_s: int, burst: int) -> None:
    rate.count, rate.burst = per_s, burst
    rate.period.FromSeconds(1)
