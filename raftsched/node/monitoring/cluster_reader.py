"""Gathers activity, backlogs and dead letters from every node or partition."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import structs

from raftsched.core.catalog.settings import QUEUES
from raftsched.core.machine.requests import Answer, Request
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.monitoring.queue_scans import Backlog, ReadBacklogs, ReadDeadLetters
from raftsched.core.ordering.queries import OrderSummary, ReadOrderSummaries
from raftsched.errors import Unavailable
from raftsched.node.messages import GetActivity
from raftsched.node.monitoring.meters import NodeActivity
from raftsched.node.network.router import Router
from raftsched.node.replication.host import Host

TIMEOUT_S = 1

Survey = ReadBacklogs | ReadDeadLetters | ReadOrderSummaries
Findings = list[tuple[QueueName, Any]]


async def survey(router: Router, partition: int, asked: Survey, timeout_s: float) -> Findings:
    """Reads every page of one partition's answer. The timeout applies to each page."""
    found: Findings = []
    while True:
        request: Request[Any] = asked
        page = await router.ask(partition, request, asyncio.get_running_loop().time() + timeout_s)
        found += page.found
        if page.next is None:
            return found
        asked = structs.replace(asked, place=page.next)
        await asyncio.sleep(0)


def total_backlogs(by_partition: Mapping[int, Findings]) -> dict[QueueName, Backlog]:
    total: defaultdict[QueueName, Backlog] = defaultdict(Backlog)
    for found in by_partition.values():
        for name, backlog in found:
            total[name].add(backlog)
    return total


def total_order_summaries(by_partition: Mapping[int, Findings]) -> dict[QueueName, OrderSummary]:
    total: defaultdict[QueueName, OrderSummary] = defaultdict(OrderSummary)
    for _, found in sorted(by_partition.items()):
        for name, summary in found:
            total[name].add(summary)
    return total


class ClusterReader:
    """Leaves out any node or partition that does not answer within a second."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._router = Router(host.topology, host.calls)

    async def from_nodes(self, request: Request[Answer]) -> list[Answer]:
        async def ask(node: int) -> list[Answer]:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(TIMEOUT_S):
                    return [await self._host.calls.ask(node, 0, request)]
            return []

        asked = [ask(node) for node, _ in self._host.topology.live()]
        return [answer for answers in await asyncio.gather(*asked) for answer in answers]

    async def from_partitions(
        self, asked: Survey, only: Iterable[int] | None = None
    ) -> dict[int, Findings]:
        answers: dict[int, Findings] = {}

        async def ask(partition: int) -> None:
            if asked.since_format > self._host.peers.formats.in_use:
                answers[partition] = []  # What it asks about cannot be stored yet.
                return
            with suppress(Unavailable):
                answers[partition] = await survey(self._router, partition, asked, TIMEOUT_S)

        await asyncio.gather(
            *map(ask, self._host.topology.map.partitions if only is None else only)
        )
        return answers

    async def total_activity(self, tenant: str = "") -> NodeActivity:
        total = NodeActivity(defaultdict(Activity), defaultdict(Activity))
        for node_activity in await self.from_nodes(GetActivity(tenant)):
            for step, activity in node_activity.history.items():
                total.history[step].add(activity)
            for name, activity in node_activity.recent.items():
                total.recent[name].add(activity)
        return total

    async def order_summaries(self, tenant: str) -> dict[QueueName, OrderSummary]:
        queues = self._host.settings.of(QUEUES)
        if not any(name[0] == tenant and queue.ordered for name, queue in queues.items()):
            return {}
        return total_order_summaries(await self.from_partitions(ReadOrderSummaries(tenant)))

    async def backlogs(self, tenant: str = "") -> dict[QueueName, Backlog]:
        return total_backlogs(await self.from_partitions(ReadBacklogs(tenant)))
