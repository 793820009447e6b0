"""Passes workers' heartbeats on to the partitions' leaders, which renew their leases.

Heartbeats that arrive together share one message to each node where the workers may have leases,
which tells all its leaders. Other nodes hear of them with the next status. Only a partition that
must also answer for a session is called, since that costs it a round of pings.
"""

import asyncio
from collections.abc import Callable

from raftsched.concurrency import Wakeup
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.leaser import WorkerLeaser
from raftsched.node.leader.leasing.messages import Heartbeats, Renew, TaskName
from raftsched.node.node import Node

# Wait this long for the leaders, so that a slow one delays neither the answers nor later
# heartbeats.
RENEW_TIMEOUT_S = 0.25
SPACING_S = 0.02
# Leaders say when a session must attach again. In case such a notice was missed, one in this many
# of a worker's heartbeats also asks each partition where it runs a task.
CHECK_EVERY_BEATS = 10

Leases = list[tuple[TaskName, int]]  # each with its fencing token
Renewed = Callable[[Leases], None]  # gets the exclusive leases that were renewed


def _partitions_to_ask(leaser: WorkerLeaser) -> list[int]:
    """Those that must answer for an exclusive task, hear of a stopping one, or see a drain end."""
    is_checking = leaser.beats % CHECK_EVERY_BEATS == 0
    return [
        partition
        for partition, held in leaser.by_partition.items()
        if leaser.is_draining
        or held.exclusive
        or held.stopping
        or (is_checking and held.unreported)
    ]


class HeartbeatBatcher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: dict[WorkerLeaser, Renewed] = {}
        self._beaten = Wakeup()
        node.tasks.spawn(self._run())

    def beat(self, leaser: WorkerLeaser, renewed: Renewed) -> None:
        """Queues a heartbeat. `renewed` is called once the leaders have answered or timed out."""
        leaser.beats += 1
        self._waiting[leaser] = renewed
        self._beaten.notify()

    async def _run(self) -> None:
        while True:
            if not self._waiting:
                await self._beaten.wait()
            beats, self._waiting = self._waiting, {}
            safe: dict[WorkerLeaser, Leases] = {leaser: [] for leaser in beats}
            if self._node.peers.formats.in_use >= 2:
                self._tell_all_nodes(list(beats))
                asked = sorted({each for leaser in beats for each in _partitions_to_ask(leaser)})
            else:
                asked = list(self._node.topology.map.partitions)
            if calls := [self._node.tasks.spawn(self._renew(each, safe)) for each in asked]:
                await asyncio.wait(calls, timeout=RENEW_TIMEOUT_S)
            for leaser, renewed in beats.items():
                renewed(safe[leaser])
            await asyncio.sleep(SPACING_S)

    def _tell_all_nodes(self, leasers: list[WorkerLeaser]) -> None:
        node, sessions = self._node, [leaser.session for leaser in leasers]
        node.host.roster.hear(sessions)
        partitions = {each for leaser in leasers for each in leaser.by_partition}
        leaders = set(map(node.topology.leader_of, partitions))
        for peer, status in node.topology.live():
            if peer in leaders:
                node.peers.send(peer, Heartbeats(sessions))
            elif status.replicas and peer != node.topology.me:
                node.statuses.pass_on(peer, sessions)

    async def _renew(self, partition: int, safe: dict[WorkerLeaser, Leases]) -> None:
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
