"""Reads and searches tasks across partitions, for GetTasks, ListTasks and bulk changes."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from typing import TypeVar

from raftsched import ids, limits
from raftsched.core.api import ClusterMap, Request, SearchTasks, State, TaskPage, TaskSnapshot
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.routing.scatter import gather_or_cancel, positions_by_partition
from raftsched.gateway.routing.whole import ask_whole, by_one_map
from raftsched.node.node import Node
from raftsched.v1 import task_service_pb2 as pb

Found = TypeVar("Found")

READ_STEP = 1000


async def read_many(
    node: Node,
    request: pb.GetTasksRequest,
    query: Callable[[str, list[str]], Request[list[Found]]],
    deadline: float,
) -> dict[int, Found]:
    """Returns the answers by position in `request.ids`, without those that did not fit."""
    tenant, task_ids = fields.tenant(request.tenant), list(request.ids)
    fields.batch(task_ids, "ids")
    for task_id in task_ids:
        ids.check_id(task_id, "each of ids")
    found: dict[int, Found] = {}

    async def read(partition: int, positions: list[int]) -> None:
        for start in range(0, len(positions), READ_STEP):
            step = positions[start : start + READ_STEP]
            asked = query(tenant, [task_ids[position] for position in step])
            answers = await node.router.read(partition, asked, deadline, stale=request.stale)
            found.update(zip(step, answers, strict=False))
            if len(answers) < len(step):
                return
            await asyncio.sleep(0)

    await gather_or_cancel(
        [read(*own) for own in positions_by_partition(node, tenant, task_ids).items()]
    )
    return found


async def read_page(
    node: Node, request: pb.ListTasksRequest, deadline: float
) -> tuple[list[TaskSnapshot], str | None]:
    """Returns the matching tasks in id order, and the id up to which every partition has looked."""
    search = search_for(request)
    if search is None:
        return [], None

    def ask(by: ClusterMap) -> Awaitable[list[TaskPage]]:
        partitions = partitions_to_search(by, search)
        return gather_or_cancel(
            [ask_whole(node, by, p, search, deadline, stale=request.stale) for p in partitions]
        )

    pages = await by_one_map(node, ask, deadline)
    through = min((p.examined_through for p in pages if p.examined_through), default=None)
    merged = heapq.merge(*(page.tasks for page in pages), key=lambda snapshot: snapshot.id)
    found = [snapshot for snapshot in merged if through is None or snapshot.id <= through]
    if len(found) > search.limit:
        return found[: search.limit], found[search.limit - 1].id
    return found, through


def partitions_to_search(cluster_map: ClusterMap, search: SearchTasks) -> list[int]:
    if ids.CHILD in search.id_prefix:
        return [cluster_map.partition_of_slot[ids.slot_of(search.tenant, search.id_prefix)]]
    return list(cluster_map.partitions)


def search_for(request: pb.ListTasksRequest) -> SearchTasks | None:
    """Validates the filters. Returns None if they imply id prefixes that exclude each other."""
    prefixes = [fields.text(request.id_prefix, "id_prefix", limits.MAX_ID_BYTES)]
    if request.key:
        prefixes.append(ids.keyed_id(request.key, ""))
    if request.parent:
        ids.check_id(request.parent, "parent")
        prefixes.append(request.parent + ids.CHILD)
    search = SearchTasks(
        fields.tenant(request.tenant),
        fields.page_size(request.page_size),
        fields.page_start(request.page_token),
        id_prefix=max(prefixes, key=len),
        queue=request.queue and fields.name(request.queue, "queue"),
        type=request.type and fields.name(request.type, "type"),
        labels=fields.labels(request.labels),
        keyed_only=bool(request.key),
        parent=request.parent,
    )
    if request.state:
        search.state = State(fields.number(request.state, "state", 0, max(State)))
    if request.HasField("since"):
        search.since_us = fields.time_us(request.since, "since")
    if request.HasField("until"):
        search.until_us = fields.time_us(request.until, "until")
    if search.since_us and search.until_us and search.since_us > search.until_us:
        raise InvalidArgument("since must not be after until")
    return search if all(map(search.id_prefix.startswith, prefixes)) else None
