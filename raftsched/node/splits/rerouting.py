"""Sends a request that a partition has refused after a split to its new owners instead."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import count, takewhile
from typing import Any, cast

from msgspec import structs

from raftsched.core.machine.requests import Answer, PartitionWrite, Request
from raftsched.core.tasks.commands import Complete
from raftsched.core.workflows.commands import Deliver
from raftsched.errors import OutcomeUnknown, RaftschedError
from raftsched.node.cluster.topology import Topology
from raftsched.node.leader.leasing.messages import CompleteSoon
from raftsched.node.splits.ownership import BATCHES, SINGLES, slots_in

POLL_S = 0.05

Send = Callable[[int, Any], Awaitable[Any]]  # partition, request


def can_reroute(request: object) -> bool:
    return isinstance(request, (*BATCHES, CompleteSoon)) or type(request) in SINGLES


async def reroute(
    topology: Topology,
    refusal: RaftschedError,
    by: int,
    request: Request[Answer],
    send: Send,
    deadline: float,
) -> Answer:
    """Waits for the map to show the split, and answers as the undivided partition would have."""
    if isinstance(request, CompleteSoon):
        request = cast(Request[Answer], request.command)
    slots = slots_in(request)
    while all(topology.map.partition_of_slot[slot] == by for slot in slots):
        if asyncio.get_running_loop().time() >= deadline:
            raise refusal
        await topology.changed.wait(POLL_S)
    positions: defaultdict[int, list[int]] = defaultdict(list)
    for position, slot in enumerate(slots):
        positions[topology.map.partition_of_slot[slot]].append(position)
    if len(positions) == 1:
        return cast(Answer, await send(next(iter(positions)), request))
    field = BATCHES[type(request)].field
    items = getattr(request, field)
    parts = [
        send(partition, structs.replace(request, **{field: [items[each] for each in own]}))
        for partition, own in positions.items()
    ]
    answers = await asyncio.gather(*parts, return_exceptions=True)
    for error in (each for each in answers if isinstance(each, BaseException)):
        if isinstance(error, RaftschedError) and isinstance(request, PartitionWrite):
            raise OutcomeUnknown(f"{error.message}; part of the write may have happened")
        raise error
    return cast(Answer, _merged(request, list(zip(positions.values(), answers, strict=True))))


def _merged(request: object, parts: list[tuple[list[int], Any]]) -> object:
    if isinstance(request, Deliver):
        return None
    if isinstance(request, Complete):  # It answers with positions.
        return sorted(own[stale] for own, answer in parts for stale in answer)
    # A read may answer for only its first items, and so does the merged answer.
    found = {p: each for own, answer in parts for p, each in zip(own, answer, strict=False)}
    return [found[position] for position in takewhile(found.__contains__, count())]
