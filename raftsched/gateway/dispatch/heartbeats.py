"""Passes workers' heartbeats on to the partitions' leaders, which renew their leases.

Heartbeats that arrive together share one call to each partition.
"""

import asyncio
from collections.abc import Callable

from raftsched.concurrency import Wakeup
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.leaser import WorkerLeaser
from raftsched.node.messages import Renew, TaskName
from raftsched.node.node import Node

# Wait this long for the leaders, so that a slow one delays neither the answers nor later
# heartbeats.
RENEW_TIMEOUT_S = 0.25
SPACING_S = 0.02

Leases = list[tuple[TaskName, int]]  # each with its fencing token
Renewed = Callable[[Leases], None]  # gets the exclusive leases that were renewed


class HeartbeatBatcher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: dict[WorkerLeaser, Renewed] = {}
        self._beaten = Wakeup()
        node.tasks.spawn(self._run())

    def beat(self, leaser: WorkerLeaser, renewed: Renewed) -> None:
        """Queues a heartbeat. `renewed` is called once the leaders have answered or timed out."""
        self._waiting[leaser] = renewed
        self._beaten.notify()

    async def _run(self) -> None:
        while True:
            if not self._waiting:
                await self._beaten.wait()
            beats, self._waiting = self._waiting, {}
            safe: dict[WorkerLeaser, Leases] = {leaser: [] for leaser in beats}
            calls = [
                self._node.tasks.spawn(self._renew(partition, safe))
                for partition in self._node.topology.map.partitions
            ]
            await asyncio.wait(calls, timeout=RENEW_TIMEOUT_S)
            for leaser, renewed in beats.items():
                renewed(safe[leaser])
            await asyncio.sleep(SPACING_S)

    async def _renew(self, partition: int, safe: dict[WorkerLeaser, Leases]) -> None:
        # A stream that has ended hears of no later split.
        all_held = {each: held for each in safe if (held := each.by_partition.get(partition))}
        sent = [(leaser.session, held.attachment) for leaser, held in all_held.items()]
        # While an attachment is unanswered, `held.exclusive` may include leases that have ended.
        unsure = {each.attachment for each in all_held.values() if each.is_attaching}
        stopping = tuple(leaser.session for leaser, held in all_held.items() if held.stopping)
        try:
            stale = set(await self._node.router.try_leader(partition, Renew(sent, stopping)))
        except Unavailable:
            return
        for (leaser, held), (_, attachment) in zip(all_held.items(), sent, strict=True):
            if held.attachment != attachment or attachment in unsure:
                continue
            if attachment in stale:
                leaser.detach(partition)
            elif held.is_attached:
                safe[leaser] += [(held.unreported[t], t) for t in sorted(held.exclusive)]
