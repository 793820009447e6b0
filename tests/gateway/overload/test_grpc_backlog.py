"""The real admission control, behind a model of gRPC's queue and of a busy event loop."""

import asyncio
import statistics
from collections import deque
from itertools import pairwise

import pytest

from raftsched.concurrency import Tasks, Wakeup
from raftsched.errors import ResourceExhausted
from raftsched.gateway.overload.admission import Admission
from raftsched.gateway.overload.grpc_backlog import (
    CALM_S,
    PATIENCE_CALLS,
    PATIENCE_S,
    TRICKLE_ITEMS_PER_S,
    GrpcBacklog,
)
from raftsched.v1 import task_service_pb2 as pb
from tests.gateway.rig import on_cluster

MANY = PATIENCE_CALLS + 1
SUBMIT = pb.DESCRIPTOR.services_by_name["TaskService"].methods_by_name["SubmitTasks"]
BULK = pb.SubmitTasksRequest(tasks=[{"type": "t", "payload": bytes(100)}] * 1000)
SINGLE = pb.SubmitTasksRequest(tasks=[{"type": "t"}])
TAKE_S = 0.002
WORK_S = 0.048  # for a thousand tasks
CAPACITY_CALLS_PER_S = 1 / (TAKE_S + WORK_S)

on_virtual_time = on_cluster(nodes=1, partitions=1)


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


@on_virtual_time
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


@on_virtual_time
async def test_held_work_trickles_in_turn_until_the_backlog_is_gone(rig):
    port = Port()
    await port.probe_for(2 * PATIENCE_S, MANY)
    rig.loop.call_later(2.5, port.is_open.set)
    held = await asyncio.gather(*(port.held_s(TRICKLE_ITEMS_PER_S) for _ in range(5)))
    assert held == [1, 2, 2.5, 2.5, 2.5]


@on_virtual_time
async def test_a_probe_is_sent_once_in_several_calls(rig):
    port = Port()
    port.is_open.set()
    for _ in range(3 * PATIENCE_CALLS):
        port.take(1)
        assert await port.held_s(100) == 0
        await asyncio.sleep(0.001)
    assert port.probes == 3


class BusyNode:
    """In each round it takes one call from gRPC's queue, and then does all the admitted work."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.accepted_s, self.refusal_waits_s = [], []
        self._queue, self._work, self._has_come = deque(), [], Wakeup()
        self._tasks = Tasks(pytest.fail)
        self.bounded = Admission(self._tasks, self._wait_in_queue).bounded(SUBMIT, self._serve)

    def __enter__(self):
        self._tasks.spawn(self._run())
        return self

    def __exit__(self, *_):
        self._tasks.cancel()

    async def call(self, request=BULK):
        began = self.loop.time()
        await self._wait_in_queue()
        try:
            await self.bounded.serve(request)
        except ResourceExhausted:
            self.refusal_waits_s.append(self.loop.time() - began)
            return False
        self.accepted_s.append(self.loop.time())
        return True

    async def flood(self, seconds):
        for _ in range(round(seconds * 10 * CAPACITY_CALLS_PER_S)):
            self._tasks.spawn(self.call())
            await asyncio.sleep(1 / (10 * CAPACITY_CALLS_PER_S))

    async def load(self, in_flight, calls_each):
        """Returns the share of the node's capacity that patient callers get."""

        async def in_turn():
            for _ in range(calls_each):
                assert await self.call()

        began = self.loop.time()
        await asyncio.gather(*(in_turn() for _ in range(in_flight)))
        return in_flight * calls_each / (self.loop.time() - began) / CAPACITY_CALLS_PER_S

    async def _wait_in_queue(self, _path=None):
        self._queue.append(taken := asyncio.Event())
        self._has_come.notify()
        await taken.wait()

    async def _serve(self, request):
        self._work.append((WORK_S * len(request.tasks) / 1000, done := asyncio.Event()))
        self._has_come.notify()
        await done.wait()

    async def _run(self):
        while True:
            if not (self._queue or self._work):
                await self._has_come.wait()
            if self._queue:
                self._queue.popleft().set()
                await asyncio.sleep(TAKE_S)
            work, self._work = self._work, []
            for work_s, done in work:
                await asyncio.sleep(work_s)
                done.set()


@on_virtual_time
async def test_at_ten_times_capacity_refusals_are_quick_and_work_goes_on(rig):
    with BusyNode() as node:
        await node.flood(seconds=20)
    assert statistics.median(node.refusal_waits_s) < 0.1
    assert max(node.refusal_waits_s) < 1
    assert len(node.accepted_s) > 0.2 * 20 * CAPACITY_CALLS_PER_S
    assert max(later - earlier for earlier, later in pairwise(node.accepted_s)) < 1.2


@on_virtual_time
async def test_a_flood_of_bulk_calls_leaves_room_for_single_tasks(rig):
    with BusyNode() as node:
        flood = asyncio.create_task(node.flood(seconds=10))
        await asyncio.sleep(5)
        while not flood.done():
            assert await node.call(SINGLE)
            await asyncio.sleep(0.1)


@on_virtual_time
async def test_a_flood_is_refused_by_its_size_alone(rig):
    with BusyNode() as node:
        await node.flood(seconds=6)
        while node.loop.time() - node.accepted_s[-1] < 0.02:
            await node.flood(seconds=0.01)
        with pytest.raises(ResourceExhausted):
            node.bounded.require_room(BULK.ByteSize())
        node.bounded.require_room(SINGLE.ByteSize())


@on_virtual_time
@pytest.mark.parametrize("in_flight", [4, 8])
async def test_bulk_loaders_are_neither_refused_nor_slowed(rig, in_flight):
    with BusyNode() as node:
        assert await node.load(in_flight, calls_each=25) > 0.95


@on_virtual_time
async def test_full_speed_returns_soon_after_a_flood(rig):
    with BusyNode() as node:
        await node.flood(seconds=5)
        await asyncio.sleep(2 * CALM_S)
        assert await node.load(in_flight=8, calls_each=10) > 0.95
