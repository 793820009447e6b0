import asyncio

import pytest

from raftsched.concurrency import Tasks
from raftsched.gateway.overload.grpc_backlog import (
    PATIENCE_CALLS,
    PATIENCE_S,
    TRICKLE_ITEMS_PER_S,
    GrpcBacklog,
)
from tests.gateway.rig import on_cluster

MANY = PATIENCE_CALLS + 1


class Port:
    """Its probes come back only once it is opened."""

    def __init__(self):
        self.is_open, self.probes = asyncio.Event(), 0
        self.arrivals = GrpcBacklog(Tasks(pytest.fail), self._probe)

    async def _probe(self):
        self.probes += 1
        await self.is_open.wait()

    def take(self, calls):
        for _ in range(calls):
            self.arrivals.note()

    async def held_s(self, items):
        loop = asyncio.get_running_loop()
        began = loop.time()
        await self.arrivals.make_way(items)
        return round(loop.time() - began, 2)

    async def probe_for(self, seconds, calls_meanwhile):
        self.take(MANY)
        assert await self.held_s(1) == 0
        await asyncio.sleep(seconds)
        self.take(calls_meanwhile)


@on_cluster(nodes=1, partitions=1)
@pytest.mark.parametrize(
    ("probe_s", "calls_meanwhile", "held_s"),
    [(PATIENCE_S / 2, MANY, 0), (10, PATIENCE_CALLS, 0), (2 * PATIENCE_S, MANY, 1)],
)
async def test_work_is_held_only_when_a_probe_waits_long_behind_many_calls(
    rig, probe_s, calls_meanwhile, held_s
):
    port = Port()
    await port.probe_for(probe_s, calls_meanwhile)
    assert await port.held_s(TRICKLE_ITEMS_PER_S) == held_s
    port.is_open.set()


@on_cluster(nodes=1, partitions=1)
async def test_held_work_trickles_in_turn_until_the_backlog_is_gone(rig):
    port = Port()
    await port.probe_for(2 * PATIENCE_S, MANY)
    rig.loop.call_later(2.5, port.is_open.set)
    held = await asyncio.gather(*(port.held_s(TRICKLE_ITEMS_PER_S) for _ in range(5)))
    assert held == [1, 2, 2.5, 2.5, 2.5]


@on_cluster(nodes=1, partitions=1)
async def test_a_probe_is_sent_once_in_many_calls(rig):
    port = Port()
    port.is_open.set()
    for _ in range(3 * MANY):
        port.take(1)
        assert await port.held_s(100) == 0
        await asyncio.sleep(0.001)
    assert port.probes == 3
