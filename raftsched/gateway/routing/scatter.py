"""Splits a batch among the partitions, and puts the answers back in the batch's order."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from raftsched.core.api import Refusal
from raftsched.errors import RaftschedError
from raftsched.ids import slots_of
from raftsched.limits import KIB
from raftsched.node.node import Node

Item = TypeVar("Item")
Result = TypeVar("Result")

# These bound one command, since every replica applies it without yielding to its event loop.
COMMAND_ITEMS = 1000
COMMAND_BYTES = 512 * KIB

_UNANSWERED = Refusal.of(RaftschedError("the item was sent to no partition"))


def positions_by_partition(node: Node, tenant: str, ids: Iterable[str]) -> dict[int, list[int]]:
    """For each partition, the positions in `ids` of the ids that it owns."""
    owners = node.topology.map.partition_of_slot
    positions: dict[int, list[int]] = defaultdict(list)
    for position, slot in enumerate(slots_of(tenant, ids)):
        positions[owners[slot]].append(position)
    return positions


async def gather_or_cancel(work: Sequence[Awaitable[Result]]) -> list[Result]:
    """Like `asyncio.gather`, but the first failure also cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(part) for part in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def scatter(
    items: Sequence[Item],
    positions: dict[int, list[int]],
    size_of: Callable[[Item], int],
    send: Callable[[int, list[Item]], Awaitable[Sequence[Result]]],
) -> list[Result | Refusal]:
    """Sends each partition its items, in order and in chunks, and returns a result for each item.

    If a chunk fails, its items and that partition's later ones get the error as a refusal.
    """
    results: list[Result | Refusal] = [_UNANSWERED] * len(items)

    async def send_all(partition: int, own: list[int]) -> None:
        done = 0
        try:
            for chunk in _chunks([items[position] for position in own], size_of):
                answers = await send(partition, chunk)
                for position, answer in zip(own[done : done + len(chunk)], answers, strict=True):
                    results[position] = answer
                done += len(chunk)
        except RaftschedError as error:
            refusal = Refusal.of(error)
            for position in own[done:]:
                results[position] = refusal

    await gather_or_cancel([send_all(partition, own) for partition, own in positions.items()])
    return results


def _chunks(items: list[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    ends = [0, *accumulate(map(size_of, items))]
    start = 0
    while start < len(items):
        end = min(bisect_left(ends, ends[start] + COMMAND_BYTES), start + COMMAND_ITEMS)
        yield items[start:end]
        start = end
