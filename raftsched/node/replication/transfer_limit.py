"""Keeps a node's checkpoint transfers, in and out, from crowding out its other work."""

import asyncio

from raftsched.core.catalog.settings import Rate
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.limits import SECOND_US
from raftsched.node.cluster.topology import Topology

SENT_AT_ONCE = 2
# A token is a microsecond of transfer, so a change of the policy's rate does not reprice the bytes
# already sent. The burst lets time spent on reading, writing or the other end count as waiting.
_TRANSFER_TIME = Rate(count=1, period_us=1, burst=SECOND_US // 10)


class TransferLimit:
    def __init__(self, topology: Topology) -> None:
        self.turns = asyncio.Semaphore(SENT_AT_ONCE)
        self._topology = topology
        self._bucket = TokenBucket()

    async def spend(self, size_bytes: int) -> None:
        """Counts these bytes, and waits until the policy's rate allows for all counted so far."""
        now_us = round(asyncio.get_running_loop().time() * SECOND_US)
        self._bucket.refill(_TRANSFER_TIME, now_us, keep_debt=True)
        self._bucket.missing += size_bytes * SECOND_US / self._topology.map.policy.move_bytes_per_s
        if (wait_us := self._bucket.time_of(_TRANSFER_TIME, 0) - now_us) > 0:
            await asyncio.sleep(wait_us / SECOND_US)
