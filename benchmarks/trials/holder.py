"""A worker on the bare gRPC stub, which takes tasks and holds them until told to finish."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import grpc

from raftsched import ids
from raftsched.client.transport.channels import CHANNEL_OPTIONS
from raftsched.v1 import worker_service_pb2 as pb
from raftsched.v1.task_pb2 import OUTCOME_SUCCEEDED
from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub

HEARTBEATS_A_LEASE = 4
RECONNECT_S = 0.1


class Holder:
    """One worker stream that holds its leases.

    A task counts as `lost` if its lease is revoked, its report is refused, or it is leased twice.
    """

    def __init__(self, queue: str, slots: int, lease_s: float) -> None:
        self.held: dict[str, int] = {}
        self.lost: set[str] = set()
        self.completed = 0
        self.streams = 0
        self._slots = slots
        self._heartbeat_s = lease_s / HEARTBEATS_A_LEASE
        self._heartbeats = itertools.count(1)
        self._finishing = asyncio.Event()
        self._worker = pb.Worker(session_id=ids.new_id(), name="holder", queues=[queue])
        self._worker.lease_duration.FromTimedelta(timedelta(seconds=lease_s))

    def finish(self) -> None:
        self._finishing.set()

    async def run(self, endpoints: Sequence[str]) -> None:
        """Hold a stream open until cancelled, moving to the next endpoint whenever it breaks."""
        for endpoint in itertools.cycle(endpoints):
            async with grpc.aio.insecure_channel(endpoint, CHANNEL_OPTIONS) as channel:
                stub: Any = WorkerServiceStub(channel)  # It is typed for a blocking channel.
                with suppress(grpc.RpcError):
                    async for response in stub.Work(self._requests()):
                        self._take(response)
            await asyncio.sleep(RECONNECT_S)

    async def _requests(self) -> AsyncIterator[pb.WorkRequest]:
        self.streams += 1
        held = [pb.Lease(task_id=id, fencing_token=token) for id, token in self.held.items()]
        yield pb.WorkRequest(
            hello=pb.Hello(worker=self._worker, stream_number=self.streams, held=held),
            capacity=pb.Capacity(slots=self._slots),
            heartbeat=next(self._heartbeats),
        )
        # Start at a random phase, since real workers' heartbeats are not synchronised.
        pause_s = random.uniform(0, self._heartbeat_s)
        reported: set[str] = set()
        while True:
            if self._finishing.is_set():
                await asyncio.sleep(pause_s)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._finishing.wait(), pause_s)
            pause_s = self._heartbeat_s
            request = pb.WorkRequest(heartbeat=next(self._heartbeats))
            if self._finishing.is_set():
                for id in self.held.keys() - reported:
                    token = self.held[id]
                    request.reports.add(task_id=id, fencing_token=token, outcome=OUTCOME_SUCCEEDED)
                    reported.add(id)
            yield request

    def _take(self, response: pb.WorkResponse) -> None:
        for task in response.tasks:
            if task.attempt > 1 or self.held.get(task.id, task.fencing_token) != task.fencing_token:
                self.lost.add(task.id)
            self.held[task.id] = task.fencing_token
        self.lost.update(revocation.task_id for revocation in response.revocations)
        for receipt in response.receipts:
            if self.held.pop(receipt.task_id, None) is None:
                continue
            if receipt.HasField("error"):
                self.lost.add(receipt.task_id)
            else:
                self.completed += 1
