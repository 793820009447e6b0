"""BulkService: cancels, retries or replays all the tasks that match a filter.

Each call does one bounded step in one partition. The page token holds the cursor, so any node can
serve the next step.
"""

import base64
import hashlib

from msgspec import MsgspecError, Struct, msgpack

from raftsched import ids, limits
from raftsched.core.api import BulkStep, ChangeMatching, ClusterMap, Operation, SearchTasks
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing import reading
from raftsched.gateway.routing.whole import ask_whole, by_one_map
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.node.splits.ownership import WRONG_PARTITION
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
    # Where the partition's slots ended when the cursor reached it. Zero in a token of 0.1.0.
    end_slot: int = 0
    # The slots that splits have since taken from it: where each range ends, and how far it had got.
    split_off: list[tuple[int, str, list[str]]] = []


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
        asked = _digest(operation, search, request.dry_run)
        job = _digest(asked, request_id_for(self._node, request.request_id))
        cursor = _Cursor(job, asked, 0)
        if request.page_token:
            cursor = _parse_cursor(request.page_token)
            # A dry run may continue from a real change's token, to count what is left. The reverse
            # is refused, since it would skip the tasks that the dry run only counted.
            fitting = asked, _digest(operation, search, False)
            if cursor.asked not in fitting:
                raise InvalidArgument("page_token is from another operation, filter or dry run")
        cursor.asked, deadline = asked, call.deadline()

        async def take_step(cluster_map: ClusterMap) -> tuple[BulkStep, ClusterMap]:
            _locate(cursor, cluster_map, search)
            search.after = cursor.after
            command = ChangeMatching(cursor.job, operation, search, request.dry_run)
            if self._node.peers.formats.in_use >= 2:
                command.parents, command.began_us = cursor.parents, cursor.began_us
            step = await ask_whole(self._node, cluster_map, cursor.partition, command, deadline)
            return step, cluster_map

        step, cluster_map = await by_one_map(self._node, take_step, deadline)
        response = pb.ChangeTasksResponse(
            changed_count=step.changed,
            skipped_count=step.skipped,
            ids=step.ids,
            refusals={i: error for i, refusal in step.refusals if (error := views.error(refusal))},
        )
        cursor.began_us = cursor.began_us or step.time_us
        if step.examined_through is not None:
            cursor.after = step.examined_through
        elif ids.CHILD in search.id_prefix or cursor.end_slot == limits.SLOTS:
            return response
        else:
            _next_partition(cursor, cluster_map)
        # Keep only parents that may have children ahead. Every id between a parent and its last
        # child begins with the parent's id.
        cursor.parents = [
            each for each in cursor.parents + step.parents if cursor.after.startswith(each)
        ]
        response.next_page_token = base64.urlsafe_b64encode(msgpack.encode(cursor)).decode()
        return response


def _locate(cursor: _Cursor, cluster_map: ClusterMap, search: SearchTasks) -> None:
    """Fits the cursor to the map. It takes the slots in order, whichever partitions have them."""
    if ids.CHILD in search.id_prefix:
        [cursor.partition] = reading.partitions_to_search(cluster_map, search)
        return
    cursor.partition = cursor.partition or cluster_map.partition_of_slot[0]
    if cursor.partition not in cluster_map.partitions:
        if any(each.child == cursor.partition for each in cluster_map.planned_splits):
            raise Unavailable("this node has yet to hear of a split", WRONG_PARTITION)
        raise InvalidArgument("page_token is not one that a step returned")
    end_slot = cluster_map.placements[cursor.partition].end_slot
    if end_slot < cursor.end_slot:
        cursor.split_off.append((cursor.end_slot, cursor.after, cursor.parents))
    elif end_slot > cursor.end_slot > 0:
        raise Unavailable("this node has yet to hear of a split", WRONG_PARTITION)
    cursor.end_slot = end_slot


def _next_partition(cursor: _Cursor, cluster_map: ClusterMap) -> None:
    cursor.partition = cluster_map.partition_of_slot[cursor.end_slot]
    end_slot = cluster_map.placements[cursor.partition].end_slot
    resumed = cursor.split_off.pop() if cursor.split_off else (end_slot, "", list[str]())
    cursor.end_slot, cursor.after, cursor.parents = resumed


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
    for end_slot, after, _ in (cursor.end_slot, cursor.after, []), *cursor.split_off:
        fields.number(end_slot, "page_token", 0, limits.SLOTS)
        fields.text(after, "page_token", limits.MAX_ID_BYTES)
    fields.number(cursor.began_us, "page_token", 0, limits.LATEST_TIME_US)
    cursor.parents = sorted({each for each in cursor.parents if cursor.after.startswith(each)})
    return cursor


def _digest(*parts: object) -> str:
    return hashlib.blake2b(msgpack.encode(parts), digest_size=8).hexdigest()
