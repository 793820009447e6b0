"""A cluster of real nodes and gateways in one process, on a virtual loop, network and disk."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from random import Random
from typing import Any

from google.protobuf.message import Message

from raftsched.concurrency import Tasks
from raftsched.errors import OutcomeUnknown, Unavailable
from raftsched.gateway.call import Call
from raftsched.gateway.dispatch.work_stream import Receive
from raftsched.gateway.gateway import Gateway
from raftsched.limits import SECOND_US
from raftsched.node.environment import Environment, Tuning
from raftsched.node.network.certificate import NodeCertificate
from raftsched.node.node import Node
from raftsched.storage.interface import KNOWN_FORMATS
from raftsched.storage.memory import MemoryDisk
from raftsched.testing.virtual_loop import running_loop
from raftsched.testing.virtual_network import VirtualNetwork
from raftsched.v1.cluster_service_pb2 import InitClusterRequest
from raftsched.v1.worker_service_pb2 import WorkResponse

DEFAULT_EPOCH_US = 1_800_000_000 * SECOND_US


class VirtualCluster:
    """A set of simulated machines. Make it on a running `VirtualLoop`.

    `crashes` collects the exceptions that ended a node, each of which is a bug.
    """

    def __init__(
        self,
        nodes: int = 3,
        *,
        seed: int = 0,
        tuning: Tuning | None = None,
        epoch_us: int = DEFAULT_EPOCH_US,
        network: VirtualNetwork | None = None,
        sync_delay_s: Callable[[], float] = lambda: 0,
    ) -> None:
        self.loop = running_loop()
        self.random = Random(seed)
        self.tuning = tuning or Tuning()
        self.epoch_us = epoch_us
        self.network = network or VirtualNetwork()
        self.crashes: list[Exception] = []
        self.machines: list[Machine] = []
        self._numbers = count()
        self._sync_delay_s = sync_delay_s
        for _ in range(nodes):
            self.add_machine()

    def add_machine(self, name: str = "") -> "Machine":
        """Add a machine, without starting it."""
        name = name or f"node{next(self._numbers)}"
        machine = Machine(self, name, MemoryDisk(self._sync_delay_s))
        self.machines.append(machine)
        return machine

    def now_us(self) -> int:
        """The true virtual time, without any machine's clock offset."""
        return self.epoch_us + self.loop.now_us

    async def start(self, partitions: int = 0, replicas: int = 0) -> None:
        for machine in self.machines:
            machine.start()
        request = InitClusterRequest(partitions=partitions, replicas=replicas)
        await self.machines[0].call("/raftsched.v1.ClusterService/InitCluster", request)

    def stop(self) -> None:
        for machine in self.machines:
            machine.kill()

    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> None:
        """Stands in for the nodes' webhook requests. A test may replace it."""
        raise Unavailable("a virtual cluster reaches no webhook")

    def leader_of(self, group: int) -> "Machine | None":
        leaders = [
            (replica.replica.term, place)
            for place, machine in enumerate(self.machines)
            if machine.node and (replica := machine.node.replicas.groups.get(group))
            if replica.duties
        ]
        return self.machines[max(leaders)[1]] if leaders else None


class Machine:
    """A disk and a clock, and the node that runs on them while it is up."""

    def __init__(self, cluster: VirtualCluster, name: str, disk: MemoryDisk) -> None:
        self.name = name
        self.disk = disk
        self.clock_offset_us = 0
        # These take effect at the next start.
        self.zone = name
        self.service: tuple[str, ...] = ()
        self.gateway_only = False
        self.formats = KNOWN_FORMATS
        self.min_free_bytes: int | None = None
        self.certificate: NodeCertificate | None = None
        self.node: Node | None = None
        self._cluster = cluster
        self._gateway: Gateway | None = None
        self._calls = Tasks(lambda _: None)  # Each failure goes to its caller.

    def wall_us(self) -> int:
        return self._cluster.now_us() + self.clock_offset_us

    def monotonic_us(self) -> int:
        return self._cluster.loop.now_us

    def start(self) -> None:
        self._cluster.loop.within(self.name, self._start)

    def freeze(self) -> None:
        """Suspend the node until `thaw`, like SIGSTOP."""
        self._cluster.loop.freeze(self.name)

    def thaw(self) -> None:
        self._cluster.loop.thaw(self.name)

    async def stutter(self, stall_s: float) -> None:
        """Until cancelled, let the node run only for moments, as if it were starved of CPU."""
        try:
            while True:
                self.freeze()
                await asyncio.sleep(stall_s)
                self.thaw()
                await asyncio.sleep(0.02)
        finally:
            self.thaw()

    def _start(self) -> None:
        cluster = self._cluster
        env = Environment(
            address=self.name,
            peer_address=self.name,
            zone=self.zone,
            join=tuple(other.name for other in cluster.machines if other is not self),
            clock=self,
            random=Random(cluster.random.getrandbits(64)),
            network=cluster.network,
            disk=self.disk,
            post=lambda *call: cluster.post(*call),
            tuning=cluster.tuning,
            gateway_only=self.gateway_only,
            formats=self.formats,
            min_free_bytes=self.min_free_bytes,
            certificate=self.certificate,
            service=self.service,
        )
        self.node = Node(env, cluster.crashes.append)
        # Calls reach this gateway directly, so a probe has nothing to wait behind.
        self._gateway = Gateway(self.node, probe=lambda _: asyncio.sleep(0))
        self._calls = Tasks(lambda _: None)
        cluster.network.listeners[self.name] = self.node.peers
        self.node.start()

    async def hand_over(self) -> None:
        """End the worker streams and hand over leadership, as a node does on SIGTERM."""
        if self.node is not None and self._gateway is not None:
            self._gateway.workers.end_streams()
            await self.node.hand_over()

    def kill(self) -> None:
        """Like kill -9. For a power failure, call `disk.lose_power` after it."""
        if self.node is not None:
            self._calls.cancel()
            self.node.close()
            self.disk.lose_process()
            self._cluster.network.hang_up(self.name)
            self.node = self._gateway = None
        self.thaw()

    async def call(
        self, method: str, request: Message, timeout_s: float | None = None, token: str = ""
    ) -> Any:
        """Make a unary call to this node, such as "/raftsched.v1.TaskService/GetTask"."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._serve(method, request, Call.begin("test", timeout_s, token))
        except TimeoutError:
            raise OutcomeUnknown(f"no answer from {self.name}") from None

    async def work(
        self, receive: Receive, send: Callable[[WorkResponse], Awaitable[None]], token: str = ""
    ) -> None:
        """Serve a worker's stream until it ends."""
        await self._serve(
            "/raftsched.v1.WorkerService/Work",
            receive,
            lambda encoded: send(WorkResponse.FromString(encoded)),
            Call.begin("test", None, token),
        )

    async def _serve(self, method: str, *arguments: object) -> Any:
        if self._gateway is None:
            raise Unavailable(f"{self.name} is down")
        work = self._gateway.methods[method].serve(*arguments)
        serving = self._cluster.loop.within(self.name, self._calls.spawn, work)
        try:
            await asyncio.wait([serving])
        finally:
            serving.cancel()
        if serving.cancelled():
            raise OutcomeUnknown(f"{self.name} went down")
        return serving.result()
