"""Takes a backup under faults, and later restores it into a second cluster that loses power."""

import asyncio
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Restored
from jepsen.simulator.audit import audit
from jepsen.simulator.backups import Backup
from jepsen.simulator.clients import Clients
from jepsen.simulator.functions import Functions
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.tasks.records import FINISHED
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.testing.virtual_cluster import VirtualCluster
from raftsched.v1.cluster_service_pb2 import InitClusterRequest
from raftsched.v1.task_pb2 import NewTask
from raftsched.v1.task_service_pb2 import ListTasksRequest, SubmitTaskRequest
from raftsched.v1.worker_service_pb2 import LeaseTasksRequest, Worker


class Restores:
    def __init__(self, world: World, clients: Clients, functions: Functions) -> None:
        self._functions = functions
        self._world = world
        self._clients = clients
        self._backup: Backup | None = None
        self._began_us = 0

    def begin(self) -> None:
        self._clients.scenarios.append(self._world.tasks.spawn(self._back_up()))

    async def restore(self) -> None:
        if self._backup is None:
            return
        world, began_us = self._world, self._world.now_us()
        second = VirtualCluster(world.random.choice([1, 3]), seed=world.random.getrandbits(64))
        calls_until_failure = world.random.randint(1, 2 + 2 * len(self._backup.blocks))

        async def call(method: str, request: Message) -> Any:
            while True:
                with suppress(Unavailable):
                    return await second.machines[0].call(f"/raftsched.v1.{method}", request, 5)
                await asyncio.sleep(0.2)

        async def ask(method: str, request: Message) -> Any:
            nonlocal calls_until_failure
            calls_until_failure -= 1
            for machine in () if calls_until_failure else second.machines:
                machine.kill()
                machine.disk.lose_power()
                machine.start()
            return await call(f"BackupService/{method}", request)

        try:
            async with asyncio.timeout(3 * PATIENCE_S):
                for machine in second.machines:
                    machine.start()
                slots = self._backup.first_slots
                init = InitClusterRequest(partitions=len(slots), first_slots=slots)
                await second.machines[0].call("/raftsched.v1.ClusterService/InitCluster", init)
                await self._backup.restore(ask)
                tasks = (
                    await call("TaskService/ListTasks", ListTasksRequest(page_size=1000))
                ).tasks
                await call(
                    "TaskService/SubmitTask", SubmitTaskRequest(task=NewTask(id="p", type="p"))
                )
                probe = LeaseTasksRequest(worker=Worker(types=["p"], session_id="probe"))
                [leased] = (await call("WorkerService/LeaseTasks", probe)).tasks
                journals = tuple(await self._functions.read_journals(call))
                await self._functions.finish_restored(call)
                queues = sorted({task.options.queue for task in tasks})
                greedy = LeaseTasksRequest(worker=Worker(queues=queues), max_tasks=1000)
                again = (await call("WorkerService/LeaseTasks", greedy)).tasks
            for group, store in second.machines[0].disk.stores.items():
                for problem in audit(store.items) if group > CATALOG else ():
                    world.incident(f"restored partition {group}: {problem}")
        finally:
            second.stop()
            world.cluster.crashes += second.crashes
        finished = tuple(task.id for task in tasks if task.state in FINISHED)
        rest = tuple(task.id for task in tasks if task.state not in FINISHED)
        started = tuple(task.id for task in again)
        world.events.append(
            Restored(
                self._began_us, began_us, finished, rest, leased.fencing_token, started, journals
            )
        )
        world.totals["backups restored"] += 1

    async def _back_up(self) -> None:
        world = self._world

        async def ask(method: str, request: Message) -> Any:
            return await world.call(world.any_machine(), f"BackupService/{method}", request, 1)

        while self._backup is None:
            await world.idle(0.5, 2)
            self._began_us = world.now_us()
            with suppress(Unavailable, FailedPrecondition):
                self._backup = await Backup.take(ask)
