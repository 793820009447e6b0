"""Keeps a node's checkpoint transfers, in and out, from crowding out its other work."""

import asyncio

from raftsched.node.cluster.topology import Topology

SENT_AT_ONCE = 2
# Time that went on reading, writing or the other end's throttle counts toward the wait.
CREDIT_S = 0.1


class TransferLimit:
    def __init__(self, topology: Topology) -> None:
        self.turns = asyncio.Semaphore(SENT_AT_ONCE)
        self._topology = topology
        self._paid_until = 0.0

    async def spend(self, size_bytes: int) -> None:
        """Returns when the policy's rate allows for all that has been spent."""
        now = asyncio.get_running_loop().time()
        cost_s = size_bytes / self._topology.map.policy.move_bytes_per_s
        self._paid_until = max(self._paid_until, now - CREDIT_S) + cost_s
        if self._paid_until > now:
            await asyncio.sleep(self._paid_until - now)
