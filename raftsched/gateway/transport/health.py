"""The standard gRPC health service, for liveness and readiness probes."""

import asyncio
from collections.abc import Iterable

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from raftsched.node.node import Node

READINESS = "readiness"
CHECK_S = 0.25


class Health:
    """Reports readiness under the name "readiness", and liveness under every other name.

    The empty name and the services' names are SERVING even before the node is in a cluster.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._servicer = health.aio.HealthServicer()
        self._seen_ready: set[int] = set()

    def is_ready(self) -> bool:
        """Whether this node is ready, and each other member in its service has been since it began.

        A probe of a shared port reaches any one process, and must hold up a rolling restart until
        all have caught up. One that dies later does not take the others out of service.
        """
        node, topology = self._node, self._node.topology
        if not topology.statuses[topology.me].is_ready:
            return False
        awaited = {m.node for m in topology.map.members if m.peer_address in node.env.service}
        self._seen_ready.update(n for n, each in topology.live() if n in awaited and each.is_ready)
        return awaited <= self._seen_ready

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def start(self, services: Iterable[str]) -> None:
        for service in services:
            await self._servicer.set(service, HealthCheckResponse.SERVING)
        await self._servicer.set(READINESS, HealthCheckResponse.NOT_SERVING)
        self._node.tasks.spawn(self._follow_readiness())

    async def stop(self) -> None:
        """From now on every check says NOT_SERVING."""
        await self._servicer.enter_graceful_shutdown()

    async def _follow_readiness(self) -> None:
        was_ready = False
        while True:
            await asyncio.sleep(CHECK_S)
            if (is_ready := self.is_ready()) != was_ready:
                status = (
                    HealthCheckResponse.SERVING if is_ready else HealthCheckResponse.NOT_SERVING
                )
                await self._servicer.set(READINESS, status)
                was_ready = is_ready


async def add_never_ready(server: grpc.aio.Server) -> None:
    """Adds health checks that say alive but not ready, for a node that has been removed."""
    servicer = health.aio.HealthServicer()
    await servicer.set(READINESS, HealthCheckResponse.NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
