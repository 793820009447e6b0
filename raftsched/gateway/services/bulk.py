"""BulkService: cancels, retries, replays or purges all the tasks that match a filter.

Each call does one bounded step in one partition. The page token holds the cursor, so any node can
serve the next step.
"""

import base64
import hashlib

from msgspec import MsgspecError, Struct, msgpack, structs

from raftsched import ids, limits
from raftsched.core.api import (
    SEARCH_FIELDS_IN_FORMAT_1,
    BulkStep,
    ChangeMatching,
    ClusterMap,
    Operation,
    ReadTime,
    SearchTasks,
    Sort,
)
from raftsched.errors import InvalidArgument, PermissionDenied, Unavailable
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing import reading, searches
from raftsched.gateway.routing.scatter import gather_or_cancel
from raftsched.gateway.routing.whole import ask_whole, by_one_map
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.node.splits.ownership import WRONG_PARTITION
from raftsched.tokens import Role
from raftsched.v1 import bulk_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.v1.task_service_pb2 import ListTasksRequest

_OPERATIONS = {
    pb.BULK_OPERATION_CANCEL: Operation.CANCEL,
    pb.BULK_OPERATION_RETRY: Operation.RETRY,
    pb.BULK_OPERATION_REPLAY: Operation.REPLAY,
    pb.BULK_OPERATION_PURGE: Operation.PURGE,
}
_FIRST_STEP = "", "first"  # the page tokens that begin a change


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
    now_us: int = 0  # the time that the filter's ages count from
    as_of_us: int = 0  # as in SearchTasks


class BulkService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def change_tasks(
        self, request: pb.ChangeTasksRequest, call: Call
    ) -> pb.ChangeTasksResponse:
        if (operation := _OPERATIONS.get(request.operation)) is None:
            raise InvalidArgument("operation must be one of cancel, retry, replay and purge")
        if operation is Operation.PURGE and Role.ADMIN not in call.access.roles:
            raise PermissionDenied(f"{call.access.name} may not purge, which takes the role admin")
        listing, deadline = _listing_for(request, operation), call.deadline()
        cursor = _Cursor("", "", 0)
        if request.page_token not in _FIRST_STEP:
            cursor = _parse_cursor(request.page_token, searches.sort_of(listing))
        if (search := await self._search_for(listing, cursor, request, deadline)) is None:
            return pb.ChangeTasksResponse()
        filters = _filters_of(listing, search)
        asked = _digest(operation, filters, request.dry_run)
        if not cursor.job:
            cursor.job = _digest(asked, request_id_for(self._node, request.request_id))
        # A dry run may continue from a real change's token, to count what is left. The reverse is
        # refused, since it would skip the tasks that the dry run only counted.
        elif cursor.asked not in (asked, _digest(operation, filters, False)):
            raise InvalidArgument("page_token is from another operation, filter or dry run")
        cursor.asked, search.as_of_us = asked, cursor.as_of_us

        async def take_step(cluster_map: ClusterMap) -> tuple[BulkStep, ClusterMap]:
            _locate(cursor, cluster_map, search)
            search.after = cursor.after
            command = ChangeMatching(cursor.job, operation, search, request.dry_run)
            if self._node.peers.formats.in_use >= 2:
                command.parents, command.began_us = cursor.parents, cursor.began_us
            self._node.peers.formats.require(command)
            step = await ask_whole(self._node, cluster_map, cursor.partition, command, deadline)
            return step, cluster_map

        step, cluster_map = await by_one_map(self._node, take_step, deadline)
        response = pb.ChangeTasksResponse(
            changed_count=step.changed,
            skipped_count=step.skipped,
            ids=step.ids,
            refusals={i: error for i, refusal in step.refusals if (error := views.error(refusal))},
        )
        if request.dry_run and cursor.as_of_us:
            response.as_of_time.FromMicroseconds(cursor.as_of_us)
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

    async def _search_for(
        self,
        listing: ListTasksRequest,
        cursor: _Cursor,
        request: pb.ChangeTasksRequest,
        deadline: float,
    ) -> SearchTasks | None:
        """Resolves the filter by the cursor's times, which the first step that has them fixes."""
        node, wall_us = self._node, self._node.env.clock.wall_us()
        if not cursor.as_of_us and request.HasField("as_of_time"):
            cursor.as_of_us = fields.time_us(request.as_of_time, "as_of_time")
        elif not cursor.as_of_us and request.dry_run and node.peers.formats.in_use >= 2:
            if (search := searches.search_for(listing, cursor.now_us or wall_us)) is None:
                return None
            # This node's own clock may be behind, and would then leave out tasks that are stored.
            partitions = reading.partitions_to_search(node.topology.map, search)
            asked = [node.router.ask(each, ReadTime(), deadline) for each in partitions]
            cursor.as_of_us = max(await gather_or_cancel(asked))
        if searches.has_age(listing):
            cursor.now_us = cursor.now_us or cursor.as_of_us or wall_us
        return searches.search_for(listing, cursor.now_us)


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


def _listing_for(request: pb.ChangeTasksRequest, operation: Operation) -> ListTasksRequest:
    request.filter.DiscardUnknownFields()
    listing = ListTasksRequest.FromString(request.filter.SerializeToString())
    if not (listing.ListFields() or request.all):
        raise InvalidArgument("the filter is empty; set all to have it match every task")
    if operation is Operation.RETRY and not (listing.state or listing.error_group):
        raise InvalidArgument("a retry by filter needs a state, as it also reruns what succeeded")
    if operation in (Operation.REPLAY, Operation.PURGE):
        if listing.state not in (task_pb2.STATE_UNSPECIFIED, task_pb2.STATE_FAILED):
            raise InvalidArgument("only tasks in state FAILED can be replayed or purged")
        listing.state = task_pb2.STATE_FAILED
    listing.tenant, listing.page_size = request.tenant, limits.BULK_STEP_TASKS
    return listing


def _filters_of(listing: ListTasksRequest, search: SearchTasks) -> object:
    """What must stay the same in every step. An age stays the same, and its time may not."""
    if search.since_format > 1 or searches.has_age(listing):
        return listing.SerializeToString(deterministic=True)
    # This is how release 0.1.0 encodes the search, so that tokens hold across an upgrade.
    return ["search", *structs.astuple(search)[:SEARCH_FIELDS_IN_FORMAT_1]]


def _parse_cursor(token: str, sort: Sort) -> _Cursor:
    try:
        cursor = msgpack.decode(base64.urlsafe_b64decode(token), type=_Cursor)
    except (ValueError, MsgspecError, RecursionError):
        raise InvalidArgument("page_token is not one that a step returned") from None
    fields.name(cursor.job, "page_token")
    for end_slot, after, _ in (cursor.end_slot, cursor.after, []), *cursor.split_off:
        fields.number(end_slot, "page_token", 0, limits.SLOTS)
        searches.checked_position(after, sort)
    for time_us in cursor.began_us, cursor.now_us, cursor.as_of_us:
        fields.number(time_us, "page_token", 0, limits.LATEST_TIME_US)
    cursor.parents = sorted({each for each in cursor.parents if cursor.after.startswith(each)})
    return cursor


def _digest(*parts: object) -> str:
    return hashlib.blake2b(msgpack.encode(parts), digest_size=8).hexdigest()
