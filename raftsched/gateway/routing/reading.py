"""Reads and searches tasks across partitions, for GetTasks, ListTasks and bulk changes."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from typing import TypeVar

from raftsched import ids
from raftsched.core.api import ClusterMap, Request, SearchTasks, TaskPage, TaskSnapshot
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
    node: Node, search: SearchTasks, deadline: float, *, stale: bool
) -> tuple[list[TaskSnapshot], str | None]:
    """Returns the matching tasks in order, and the position that every partition has reached."""
    node.peers.formats.require(search)

    def ask(by: ClusterMap) -> Awaitable[list[TaskPage]]:
        partitions = partitions_to_search(by, search)
        return gather_or_cancel(
            [ask_whole(node, by, p, search, deadline, stale=stale) for p in partitions]
        )

    pages = await by_one_map(node, ask, deadline)
    through = min((p.examined_through for p in pages if p.examined_through), default=None)
    position_of, found = search.position_of, list[TaskSnapshot]()
    for snapshot in heapq.merge(*(page.tasks for page in pages), key=position_of):
        if through is not None and position_of(snapshot) > through:
            break
        if len(found) == search.limit:
            return found, position_of(found[-1])
        found.append(snapshot)
    return found, through


def partitions_to_search(cluster_map: ClusterMap, search: SearchTasks) -> list[int]:
    if ids.CHILD in search.id_prefix:
        return [cluster_map.partition_of_slot[ids.slot_of(search.tenant, search.id_prefix)]]
    return list(cluster_map.partitions)
