"""DeadLetterService: counts failed tasks by their errors, and replays or purges them by id."""

from collections import defaultdict

from raftsched import ids, limits
from raftsched.core.api import (
    ChangeTasks,
    ErrorGroup,
    ListErrorGroups,
    Operation,
    Refusal,
    TaskSnapshot,
)
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing.listing import merged_page
from raftsched.gateway.routing.scatter import positions_by_partition, scatter
from raftsched.gateway.routing.whole import ask_all
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import dead_letter_service_pb2 as dead_pb


class DeadLetterService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def list_dead_letter_groups(
        self, request: dead_pb.ListDeadLetterGroupsRequest, call: Call
    ) -> dead_pb.ListDeadLetterGroupsResponse:
        queue = request.queue and fields.name(request.queue, "queue")
        task_type = request.type and fields.name(request.type, "type")
        size = fields.page_size(request.page_size)
        query = ListErrorGroups(
            fields.tenant(request.tenant), fields.page_start(request.page_token)
        )
        self._node.peers.formats.require(query)
        pages = await ask_all(self._node, query, call.deadline())
        parts: defaultdict[str, list[ErrorGroup]] = defaultdict(list)
        for page in pages:
            for group_id, part in page.groups.items():
                is_asked = queue in ("", part.queue) and task_type in ("", part.type)
                if is_asked and call.access.has_queue(part.queue):
                    parts[group_id].append(part)
        through = min((p.examined_through for p in pages if p.examined_through), default=None)
        groups, token = merged_page([(sorted(parts.items()), through)], size, _group)
        return dead_pb.ListDeadLetterGroupsResponse(groups=groups, next_page_token=token)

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


def _group(group_id: str, parts: list[ErrorGroup]) -> dead_pb.DeadLetterGroup:
    latest = min(parts, key=lambda part: (-part.last_us, part.last_id))
    return dead_pb.DeadLetterGroup(
        id=group_id,
        queue=latest.queue,
        type=latest.type,
        error=latest.pattern,
        count=sum(part.count for part in parts),
        first_time=views.timestamp(min(part.first_us for part in parts)),
        last_time=views.timestamp(latest.last_us),
        last_task_id=latest.last_id,
    )
