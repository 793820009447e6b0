"""Passes workers' heartbeats on: one call to each partition for all that came together."""

import asyncio
from collections.abc import Callable

from raftsched.concurrency import Wakeup
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.leaser import WorkerFeed
from raftsched.node.messages import Renew, TaskName
from raftsched.node.node import Node

# A partition that is slower than this does not hold up the answer, nor the others' next beats.
PATIENCE_S = 0.25
SPACING_S = 0.02

Leases = list[tuple[TaskName, int]]  # each with its token
Renewed = Callable[[Leases], None]  # with the exclusive leases that are now safe


class Heartbeats:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: dict[WorkerFeed, Renewed] = {}
        self._beaten = Wakeup()
        node.tasks.spawn(self._run())

    def beat(self, feed: WorkerFeed, renewed: Renewed) -> None:
        self._waiting[feed] = renewed
        self._beaten.notify()

    async def _run(self) -> None:
        while True:
            if not self._waiting:
                await self._beaten.wait()
            beats, self._waiting = self._waiting, {}
            safe: dict[WorkerFeed, Leases] = {feed: [] for feed in beats}
            calls = [
                self._node.tasks.spawn(self._renew(partition, safe))
                for partition in self._node.topology.map.partitions
            ]
            await asyncio.wait(calls, timeout=PATIENCE_S)
            for feed, renewed in beats.items():
                renewed(safe[feed])
            await asyncio.sleep(SPACING_S)

    async def _renew(self, partition: int, safe: dict[WorkerFeed, Leases]) -> None:
        holdings = {feed: feed.holdings[partition] for feed in safe}
        sent = [(feed.session, holding.attachment) for feed, holding in holdings.items()]
        # Until an attachment is answered, the exclusive leases here may include ended ones.
        unsure = {each.attachment for each in holdings.values() if each.is_attaching}
        stopping = tuple(feed.session for feed, holding in holdings.items() if holding.stopping)
        try:
            stale = set(await self._node.router.try_leader(partition, Renew(sent, stopping)))
        except Unavailable:
            return
        for (feed, holding), (_, attachment) in zip(holdings.items(), sent, strict=True):
            if holding.attachment != attachment or attachment in unsure:
                continue
            if attachment in stale:
                feed.detach(partition)
            elif holding.is_attached:
                safe[feed] += [(holding.unreported[t], t) for t in sorted(holding.exclusive)]
