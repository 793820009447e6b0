"""BulkService: cancels, retries or replays all the tasks that match a filter.

Each call does one bounded step in one partition. The page token holds the cursor, so any node can
serve the next step.
"""

import base64
import hashlib

from msgspec import MsgspecError, Struct, msgpack

from raftsched import limits
from raftsched.core.api import ChangeMatching, Operation, SearchTasks
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing import reading
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import bulk_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.v1.task_service_pb2 import ListTasksRequest

_OPERATIONS = {
    pb.BULK_OPERATION_CANCEL: Operation.CANCEL,
    pb.BULK_OPERATION_RETRY: Operation.RETRY,
    pb.BULK_OPERATION_REPLAY: Operation.REPLAY,
}


class _Cursor(Struct, array_like=True):
    """How far a bulk change has got. It is encoded in the page token."""

    job: str  # a digest of `asked` and the request id
    asked: str  # a digest of the operation, the filter and dry_run
    partition: int
    after: str = ""
    parents: list[str] = []  # changed parents whose children may come after `after`
    began_us: int = 0


class BulkService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def change_tasks(
        self, request: pb.ChangeTasksRequest, call: Call
    ) -> pb.ChangeTasksResponse:
        if (operation := _OPERATIONS.get(request.operation)) is None:
            raise InvalidArgument("operation must be one of cancel, retry and replay")
        if (search := _search_for(request, operation)) is None:
            return pb.ChangeTasksResponse()
        partitions = reading.partitions_to_search(self._node, search)
        asked = _digest(operation, search, request.dry_run)
        job = _digest(asked, request_id_for(self._node, request.request_id))
        cursor = _Cursor(job, asked, partitions[0])
        if request.page_token:
            cursor = _parse_cursor(request.page_token)
            # A dry run may continue from a real change's token, to count what is left. The reverse
            # is refused, since it would skip the tasks that the dry run only counted.
            fitting = asked, _digest(operation, search, False)
            if cursor.asked not in fitting or cursor.partition not in partitions:
                raise InvalidArgument("page_token is from another operation, filter or dry run")
        search.after, cursor.asked = cursor.after, asked
        command = ChangeMatching(cursor.job, operation, search, request.dry_run)
        if self._node.peers.formats.in_use >= 2:
            command.parents, command.began_us = cursor.parents, cursor.began_us
        step = await self._node.router.ask(cursor.partition, command, call.deadline())
        response = pb.ChangeTasksResponse(
            changed_count=step.changed,
            skipped_count=step.skipped,
            ids=step.ids,
            refusals={i: error for i, refusal in step.refusals if (error := views.error(refusal))},
        )
        cursor.began_us = cursor.began_us or step.time_us
        if step.examined_through is not None:
            cursor.after = step.examined_through
        elif cursor.partition != partitions[-1]:
            cursor.partition, cursor.after = partitions[partitions.index(cursor.partition) + 1], ""
        else:
            return response
        # Keep only parents that may have children ahead. Every id between a parent and its last
        # child begins with the parent's id.
        cursor.parents = [
            each for each in cursor.parents + step.parents if cursor.after.startswith(each)
        ]
        response.next_page_token = base64.urlsafe_b64encode(msgpack.encode(cursor)).decode()
        return response


def _search_for(request: pb.ChangeTasksRequest, operation: Operation) -> SearchTasks | None:
    request.filter.DiscardUnknownFields()
    listing = ListTasksRequest.FromString(request.filter.SerializeToString())
    if not (listing.ListFields() or request.all):
        raise InvalidArgument("the filter is empty; set all to have it match every task")
    if operation is Operation.RETRY and not listing.state:
        raise InvalidArgument("a retry by filter needs a state, as it also reruns what succeeded")
    if operation is Operation.REPLAY:
        if listing.state not in (task_pb2.STATE_UNSPECIFIED, task_pb2.STATE_FAILED):
            raise InvalidArgument("only tasks in state FAILED can be replayed")
        listing.state = task_pb2.STATE_FAILED
    listing.tenant, listing.page_size = request.tenant, limits.BULK_STEP_TASKS
    return reading.search_for(listing)


def _parse_cursor(token: str) -> _Cursor:
    try:
        cursor = msgpack.decode(base64.urlsafe_b64decode(token), type=_Cursor)
    except (ValueError, MsgspecError):
        raise InvalidArgument("page_token is not one that a step returned") from None
    fields.name(cursor.job, "page_token")
    fields.text(cursor.after, "page_token", limits.MAX_ID_BYTES)
    fields.number(cursor.began_us, "page_token", 0, limits.LATEST_TIME_US)
    cursor.parents = sorted({each for each in cursor.parents if cursor.after.startswith(each)})
    return cursor


def _digest(*parts: object) -> str:
    return hashlib.blake2b(msgpack.encode(parts), digest_size=8).hexdigest()
