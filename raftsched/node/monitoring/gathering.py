"""Asks every node or every partition, and puts the answers together."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from raftsched.core.commands import Answer, Request
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.monitoring.inspections import Backlog, ReadBacklogs
from raftsched.errors import Unavailable
from raftsched.node.host import Host
from raftsched.node.messages import GetDoings
from raftsched.node.monitoring.meters import Doings
from raftsched.node.router import Router

PATIENCE_S = 1


class Gatherer:
    """Whoever does not answer within a second is left out."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._router = Router(host.topology, host.calls)

    async def from_nodes(self, request: Request[Answer]) -> list[Answer]:
        async def ask(node: int) -> list[Answer]:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(PATIENCE_S):
                    return [await self._host.calls.ask(node, 0, request)]
            return []

        asked = [ask(node) for node, _ in self._host.topology.live()]
        return [answer for answers in await asyncio.gather(*asked) for answer in answers]

    async def from_partitions(self, request: Request[Answer]) -> dict[int, Answer]:
        deadline = asyncio.get_running_loop().time() + PATIENCE_S
        answers: dict[int, Answer] = {}

        async def ask(partition: int) -> None:
            with suppress(Unavailable):
                answers[partition] = await self._router.ask(partition, request, deadline)

        await asyncio.gather(*map(ask, self._host.topology.map.partitions))
        return answers

    async def doings(self, tenant: str = "") -> Doings:
        total = Doings(defaultdict(Activity), defaultdict(Activity))
        for doings in await self.from_nodes(GetDoings(tenant)):
            for step, activity in doings.history.items():
                total.history[step].add(activity)
            for name, activity in doings.recent.items():
                total.recent[name].add(activity)
        return total

    async def backlogs(self, tenant: str = "") -> dict[QueueName, Backlog]:
        total: defaultdict[QueueName, Backlog] = defaultdict(Backlog)
        for backlogs in (await self.from_partitions(ReadBacklogs(tenant))).values():
            for name, backlog in backlogs.items():
                total[name].add(backlog)
        return total
