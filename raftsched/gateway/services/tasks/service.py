"""TaskService's calls. Each goes to the leader of the partition that owns the task's id."""

import asyncio
from collections.abc import Mapping

from raftsched import ids, limits
from raftsched.core.api import (
    ChangeTasks,
    GetSnapshots,
    GetStates,
    Operation,
    Refusal,
    TaskSnapshot,
)
from raftsched.errors import InvalidArgument, NotFound, OutcomeUnknown, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing import reading, searches
from raftsched.gateway.services.tasks import submitting, views
from raftsched.node.messages import Wait
from raftsched.node.node import Node
from raftsched.v1 import task_pb2
from raftsched.v1 import task_service_pb2 as pb

_ChangeRequest = (
    pb.CancelTaskRequest
    | pb.PauseTaskRequest
    | pb.ResumeTaskRequest
    | pb.RescheduleTaskRequest
    | pb.RetryTaskRequest
)

# A wait ends this long before the call's deadline, to leave time to read the task and answer.
_FINAL_READ_S = 0.2
_VIEW_STEP = 500
_MAX_STEP_LABEL_BYTES = limits.MAX_ENTRY_NAME_BYTES + len("#2147483648")


class TaskService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def submit_task(self, request: pb.SubmitTaskRequest, call: Call) -> pb.SubmitTaskResponse:
        if not request.HasField("task"):
            raise InvalidArgument("task is required, with at least its type")
        [(task_id, stored)] = await submitting.submit(self._node, call, request)
        if isinstance(stored, Refusal):
            raise stored.error()
        try:
            task = views.task(await self._get(fields.tenant(request.tenant), task_id, call))
        except NotFound:  # It has already run, and its retention has passed.
            task = task_pb2.Task(id=task_id, state=task_pb2.State.ValueType(stored.state))
        except Unavailable as error:
            raise OutcomeUnknown(f"the task was stored, then {error.message}") from error
        return pb.SubmitTaskResponse(task=task, created=stored.created)

    async def submit_tasks(
        self, request: pb.SubmitTasksRequest, call: Call
    ) -> pb.SubmitTasksResponse:
        response = pb.SubmitTasksResponse()
        add, errors = response.results.add, []
        ordered: set[str] = set()
        results = await submitting.submit(self._node, call, request, ordered_queues=ordered)
        if ordered:
            response.ordered_queues.extend(sorted(ordered))
        for task_id, stored in results:
            if isinstance(stored, Refusal):
                errors.append(add(id=task_id, error=views.error(stored)).error)
            else:
                result = add()
                result.MergeFromString(
                    views.submit_result(stored.created, stored.state, stored.due_us)
                )
                result.id = task_id
        if errors:
            views.trim_errors(response, errors)
        if response.results and not (first := response.results[0]).HasField("error"):
            partition = self._node.router.partition_of(fields.tenant(request.tenant), first.id)
            response.forwarded = not self._leads(partition)
        return response

    async def get_led_slots(
        self, request: pb.GetLedSlotsRequest, call: Call
    ) -> pb.GetLedSlotsResponse:
        cluster_map, response = self._node.topology.map, pb.GetLedSlotsResponse()
        for partition in filter(self._leads, cluster_map.partitions):
            placement = cluster_map.placements[partition]
            response.ranges.add(first=placement.first_slot, end=placement.end_slot)
        return response

    async def get_task(self, request: pb.GetTaskRequest, call: Call) -> pb.GetTaskResponse:
        ids.check_id(request.id)
        snapshot = await self._get(fields.tenant(request.tenant), request.id, call, request.stale)
        return pb.GetTaskResponse(task=views.task(snapshot))

    async def get_tasks(self, request: pb.GetTasksRequest, call: Call) -> pb.GetTasksResponse:
        found: Mapping[int, TaskSnapshot | tuple[int, int] | None]
        queues = call.access.queues
        if request.state_only and not queues:
            found = await reading.read_many(self._node, request, GetStates, call.deadline())
        else:
            found = await reading.read_many(self._node, request, GetSnapshots, call.deadline())
        response = pb.GetTasksResponse()
        # The ids that remain are sent back, so they count too.
        room = max(limits.ANSWER_BUDGET_BYTES - request.ByteSize(), 1)
        for position, task_id in enumerate(request.ids):
            if position not in found or room <= 0:
                response.remaining_ids.append(task_id)
            elif (answer := found[position]) is None or (
                isinstance(answer, TaskSnapshot) and answer.record.is_outside(queues)
            ):
                response.missing_ids.append(task_id)
            elif isinstance(answer, TaskSnapshot):
                response.tasks.append(task := views.task(answer))
                room -= task.ByteSize()
                if position % _VIEW_STEP == 0:
                    await asyncio.sleep(0)
            else:
                response.tasks.add(id=task_id, state=answer[0], version=answer[1])
        return response

    async def list_tasks(self, request: pb.ListTasksRequest, call: Call) -> pb.ListTasksResponse:
        now_us, after = searches.page_start(request, self._node.env.clock.wall_us())
        response = pb.ListTasksResponse(sort=pb.Sort.ValueType(searches.sort_of(request)))
        if (search := searches.search_for(request, now_us)) is None:
            return response
        search.after, room = after, limits.ANSWER_BUDGET_BYTES
        found, through = await reading.read_page(
            self._node, search, call.deadline(), stale=request.stale
        )
        for snapshot in (each for each in found if not each.record.is_outside(call.access.queues)):
            response.tasks.append(task := views.task(snapshot, with_payloads=request.with_payloads))
            if (room := room - task.ByteSize()) <= 0:
                through = search.position_of(snapshot)
                break
        response.next_page_token = searches.page_token(request, now_us, through)
        return response

    async def wait_task(self, request: pb.WaitTaskRequest, call: Call) -> pb.WaitTaskResponse:
        tenant, now = fields.tenant(request.tenant), asyncio.get_running_loop().time()
        ids.check_id(request.id)
        wait_s = fields.wait_s(request.wait if request.HasField("wait") else None)
        wait_s = max(min(wait_s, call.answer_by - now - _FINAL_READ_S), 0)
        router, wait = self._node.router, Wait(tenant, request.id, int(wait_s * limits.SECOND_US))
        try:
            partition = router.partition_of(tenant, request.id)
            snapshot = await router.ask(partition, wait, now + wait_s + _FINAL_READ_S / 2)
        except Unavailable:  # A new leader restarts the wait, which then overruns the deadline.
            snapshot = None
        if snapshot is None or snapshot.record.is_outside(call.access.queues):
            snapshot = await self._get(tenant, request.id, call)
        return pb.WaitTaskResponse(task=views.task(snapshot))

    async def cancel_task(self, request: pb.CancelTaskRequest, call: Call) -> pb.CancelTaskResponse:
        return pb.CancelTaskResponse(task=await self._change(Operation.CANCEL, request, call))

    async def pause_task(self, request: pb.PauseTaskRequest, call: Call) -> pb.PauseTaskResponse:
        return pb.PauseTaskResponse(task=await self._change(Operation.PAUSE, request, call))

    async def resume_task(self, request: pb.ResumeTaskRequest, call: Call) -> pb.ResumeTaskResponse:
        return pb.ResumeTaskResponse(task=await self._change(Operation.RESUME, request, call))

    async def retry_task(self, request: pb.RetryTaskRequest, call: Call) -> pb.RetryTaskResponse:
        return pb.RetryTaskResponse(task=await self._change(Operation.RETRY, request, call))

    async def reschedule_task(
        self, request: pb.RescheduleTaskRequest, call: Call
    ) -> pb.RescheduleTaskResponse:
        if request.HasField("scheduled_time"):
            due_us = fields.time_us(request.scheduled_time, "scheduled_time")
        elif request.HasField("delay"):
            # A negative time is a delay, counted from when the leader takes the command.
            due_us = -fields.duration_us(request.delay, "delay")
        else:
            raise InvalidArgument("one of scheduled_time and delay is required")
        task = await self._change(Operation.RESCHEDULE, request, call, due_us)
        return pb.RescheduleTaskResponse(task=task)

    def _leads(self, partition: int) -> bool:
        return self._node.topology.leader_of(partition) == self._node.topology.me

    async def _get(
        self, tenant: str, task_id: str, call: Call, stale: bool = False
    ) -> TaskSnapshot:
        router = self._node.router
        partition = router.partition_of(tenant, task_id)
        [snapshot] = await router.read(
            partition, GetSnapshots(tenant, [task_id]), call.deadline(), stale=stale
        )
        if snapshot is None or snapshot.record.is_outside(call.access.queues):
            raise NotFound(f"there is no task {task_id!r}")
        return snapshot

    async def _change(
        self, operation: Operation, request: _ChangeRequest, call: Call, due_us: int = 0
    ) -> task_pb2.Task:
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        request_id = request_id_for(self._node, request.request_id)
        change = ChangeTasks(
            tenant, request_id, operation, [request.id], request.expected_version, due_us
        )
        change.queues = call.access.queues
        if isinstance(request, pb.RetryTaskRequest | pb.CancelTaskRequest):
            change.force = request.force
        if isinstance(request, pb.RetryTaskRequest):
            change.from_step = fields.text(request.from_step, "from_step", _MAX_STEP_LABEL_BYTES)
        [answer] = await router.ask(
            router.partition_of(tenant, request.id), change, call.deadline()
        )
        if isinstance(answer, Refusal):
            raise answer.error()
        if answer is None:
            raise NotFound(f"task {request.id!r} was changed, and has since been swept")
        return views.task(answer)
