"""Simulated load of random graphs, as workflows and as tasks that depend on each other."""

import asyncio
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Answer, Final, Planned
from jepsen.random_graphs import Vertex, draw_graph
from jepsen.simulator.clients import GRAPH, Clients
from jepsen.simulator.world import PATIENCE_S, World
from raftsched.client.enums import wire_name
from raftsched.client.tasks.records import StoredTask
from raftsched.errors import FailedPrecondition, RaftschedError
from raftsched.limits import SECOND_US
from raftsched.v1 import task_pb2
from raftsched.v1 import task_service_pb2 as task_pb
from raftsched.v1 import workflow_service_pb2 as pb

MOST_VERTICES = 6


class Graphs:
    def __init__(self, world: World, clients: Clients) -> None:
        self._world = world
        self._clients = clients
        self._count = 0

    def begin(self) -> None:
        for scenario in self._run, self._tasks:
            self._count += 1
            self._clients.scenarios.append(
                self._world.tasks.spawn(scenario(f"{GRAPH}{self._count}"))
            )

    async def read_back(self) -> None:
        world, request = self._world, task_pb.ListTasksRequest(id_prefix=GRAPH, page_size=1000)
        deadline_us = world.now_us() + PATIENCE_S * SECOND_US
        request.with_payloads = True
        while self._count:
            tasks = list(map(StoredTask, (await self._call_or_raise("ListTasks", request)).tasks))
            if all(task.state.finished for task in tasks) or world.now_us() > deadline_us:
                world.events += [Final.of(task, world.now_us()) for task in tasks]
                return
            await asyncio.sleep(0.3)

    async def _tasks(self, name: str) -> None:
        """Submit a graph as separate tasks, each with its own root, so that it spans partitions."""
        for vertex in draw_graph(self._world.random, MOST_VERTICES, with_rules=False):
            task = task_pb2.NewTask(id=f"{name}-{vertex.name}", type="pay", payload=b"1")
            task.options.CopyFrom(_options(vertex))
            task.depends_on.extend(f"{name}-{each}" for each in vertex.depends_on)
            await self._call_or_raise("SubmitTask", task_pb.SubmitTaskRequest(task=task))
            self._world.events.append(Planned.of(vertex, f"{name}-", Answer.OK))
            await self._world.idle(0, 0.3)

    async def _run(self, run: str) -> None:
        world, may_retry = self._world, self._world.chance(0.5)
        # After a retry, a clean-up step may rightly have run before what it depends on ran again.
        graph = draw_graph(world.random, MOST_VERTICES, with_rules=not may_retry)
        request = pb.StartWorkflowRunRequest(run=task_pb2.NewTask(id=run, type=run))
        for vertex in graph:
            step = request.steps.add(name=vertex.name, type="pay", payload=b"1")
            step.MergeFrom(
                pb.Step(rule=pb.StepRule.Value(wire_name(vertex.rule)), options=_options(vertex))
            )
            step.failure = pb.StepFailure.Value(wire_name(vertex.failure))
            step.depends_on.extend(vertex.depends_on)
        await world.idle(0, 1)
        await self._call_or_raise("StartWorkflowRun", request, "Workflow")
        world.events += Planned.of_run(run, graph, Answer.OK, may_retry)
        await world.idle(0, 1)
        if world.chance(0.3):
            await self._change("PauseTask", task_pb.PauseTaskRequest(id=run, request_id=run))
            await world.idle(0, 1)
            await self._change("ResumeTask", task_pb.ResumeTaskRequest(id=run, request_id=run))
        if may_retry:
            await world.idle(0, 1)
            await self._change("RetryTask", task_pb.RetryTaskRequest(id=run, request_id=run))

    async def _change(self, method: str, request: Message) -> None:
        answer = await self._clients.call_until_answered(method, request)
        if isinstance(answer, RaftschedError) and not isinstance(answer, FailedPrecondition):
            raise answer
        self._world.totals[f"runs: {method} ok"] += not isinstance(answer, RaftschedError)

    async def _call_or_raise(self, method: str, request: Message, service: str = "Task") -> Any:
        if isinstance(
            answer := await self._clients.call_until_answered(method, request, service), Exception
        ):
            raise answer
        return answer


def _options(vertex: Vertex) -> task_pb2.TaskOptions:
    return task_pb2.TaskOptions(shards=vertex.shards, broadcast=vertex.broadcast, max_attempts=1)
