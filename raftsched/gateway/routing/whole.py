"""Asks partitions about all their slots, so that a split makes no answer miss or repeat any."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from raftsched.core.api import ClusterMap, Request
from raftsched.errors import Unavailable
from raftsched.gateway.routing.scatter import gather_or_cancel
from raftsched.node.messages import AsOfSplit
from raftsched.node.network.calls import decode_answer
from raftsched.node.node import Node
from raftsched.node.splits.ownership import WRONG_PARTITION

Answer = TypeVar("Answer")

RETRY_S = 0.05


async def by_one_map(
    node: Node, work: Callable[[ClusterMap], Awaitable[Answer]], deadline: float
) -> Answer:
    """Does the work again, with a newer map, for as long as a partition finds the map outdated."""
    while True:
        try:
            return await work(cluster_map := node.topology.map)
        except Unavailable as error:
            if error.reason != WRONG_PARTITION or asyncio.get_running_loop().time() >= deadline:
                raise
        if cluster_map is node.topology.map:
            await asyncio.sleep(RETRY_S)


async def ask_whole(
    node: Node,
    cluster_map: ClusterMap,
    partition: int,
    request: Request[Answer],
    deadline: float,
    *,
    stale: bool = False,
) -> Answer:
    """Asks one partition, which refuses unless it has the slots that this map gives it."""
    last_child = cluster_map.last_children.get(partition, 0)
    if stale:
        return await node.router.read(partition, request, deadline, stale=True, as_of=last_child)
    if not last_child:  # It says the same, in a form that format 1 has.
        return await node.router.ask(partition, request, deadline)
    wrapped = AsOfSplit(last_child, cast(Any, request))
    return decode_answer(request, await node.router.ask(partition, wrapped, deadline))


async def ask_all(node: Node, request: Request[Answer], deadline: float) -> list[Answer]:
    """Every partition's answer. Together they cover each slot exactly once."""

    def ask(by: ClusterMap) -> Awaitable[list[Answer]]:
        return gather_or_cancel([ask_whole(node, by, p, request, deadline) for p in by.partitions])

    return await by_one_map(node, ask, deadline)
