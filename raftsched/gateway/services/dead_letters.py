"""DeadLetterService: replays or purges failed tasks, given their ids."""

from raftsched import ids, limits
from raftsched.core.api import ChangeTasks, Operation, Refusal, TaskSnapshot
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing.scatter import positions_by_partition, scatter
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import dead_letter_service_pb2 as dead_pb


class DeadLetterService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def replay_dead_letters(
        self, request: dead_pb.ReplayDeadLettersRequest, call: Call
    ) -> dead_pb.ReplayDeadLettersResponse:
        results = await self._change(Operation.REPLAY, request, call)
        response = dead_pb.ReplayDeadLettersResponse(results=results)
        views.trim_errors(response, (result.error for result in response.results))
        return response

    async def purge_dead_letters(
        self, request: dead_pb.PurgeDeadLettersRequest, call: Call
    ) -> dead_pb.PurgeDeadLettersResponse:
        results = await self._change(Operation.PURGE, request, call)
        response = dead_pb.PurgeDeadLettersResponse(results=results)
        views.trim_errors(response, (result.error for result in response.results))
        return response

    async def _change(
        self,
        operation: Operation,
        request: dead_pb.ReplayDeadLettersRequest | dead_pb.PurgeDeadLettersRequest,
        call: Call,
    ) -> list[dead_pb.DeadLetterResult]:
        node, tenant, task_ids = self._node, fields.tenant(request.tenant), list(request.ids)
        fields.batch(task_ids, "ids")
        for task_id in task_ids:
            ids.check_id(task_id, "each of ids")
        request_id, deadline = request_id_for(node, request.request_id), call.deadline()

        async def send(partition: int, chunk: list[str]) -> list[TaskSnapshot | Refusal | None]:
            change = ChangeTasks(tenant, request_id, operation, chunk, show=False)
            change.queues = call.access.queues
            change.force = isinstance(request, dead_pb.ReplayDeadLettersRequest) and request.force
            return await node.router.ask(partition, change, deadline)

        # The records' sizes are unknown here, so assume large ones to keep each command small.
        positions = positions_by_partition(node, tenant, task_ids)
        answers = await scatter(task_ids, positions, lambda _: 4 * limits.KIB, send)
        return [
            dead_pb.DeadLetterResult(
                id=task_id, error=views.error(answer) if isinstance(answer, Refusal) else None
            )
            for task_id, answer in zip(task_ids, answers, strict=True)
        ]
