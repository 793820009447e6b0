"""A node's HTTP port: health probes, Prometheus metrics, the API and the dashboard."""

import ipaddress
import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf import message_factory
from prometheus_client import CONTENT_TYPE_LATEST

from raftsched.addresses import Address
from raftsched.errors import PermissionDenied, Unauthenticated, Unavailable
from raftsched.gateway.call import Call, credential_in
from raftsched.gateway.gateway import Gateway
from raftsched.gateway.transport.connect.endpoint import Endpoint
from raftsched.gateway.transport.health import Health
from raftsched.gateway.transport.service_metrics import ServiceMetrics
from raftsched.node.monitoring.metrics import Metrics
from raftsched.node.network.listener import Listener
from raftsched.node.node import Node

# Makes a call of the public API. It takes a method such as "TaskService/GetTask", the request's
# fields, a token and the caller's host.
Serve = Callable[[str, dict[str, Any], str, str], Awaitable[Any]]
Mount = Callable[[web.Application, Serve], None]

CALL_S = 5
LAST_REQUESTS_S = 0.2  # how long requests may take to finish when the node stops
_PROBES = "/healthz", "/readyz"


class HttpServer:
    def __init__(
        self, node: Node, gateway: Gateway, api: Endpoint, hosts: Collection[str], mount: Mount
    ) -> None:
        self._node = node
        self._gateway = gateway
        self._api = api
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._metrics = Metrics(node)
        self._is_ready: Callable[[], bool] = lambda: (
            node.topology.statuses[node.topology.me].is_ready
        )
        self._listeners: list[Listener] = []
        self._service_metrics: dict[int, ServiceMetrics] = {}  # by the port that serves them
        app = web.Application(middlewares=[self._check_host], client_max_size=64 * 1024)
        app.router.add_get("/healthz", self._liveness)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._scrape)
        api.add_to(app)
        mount(app, self._serve)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            shutdown_timeout=LAST_REQUESTS_S,
            # A long poll whose caller has gone must not go on to lease a task.
            handler_cancellation=True,
            auto_decompress=False,  # The API does that itself, up to its limit.
        )

    async def start(self, address: Address, max_connections: int) -> None:
        await self._runner.setup()
        await self._new_listener(max_connections).start(address)

    async def share(
        self, address: Address, max_connections: int, health: Health, metrics: ServiceMetrics
    ) -> None:
        """After `start`, also listen on the port that a service's processes share."""
        self._is_ready = health.is_ready
        self._service_metrics[address.port] = metrics
        await self._new_listener(max_connections).start(address, shared=True)

    def _new_listener(self, max_connections: int) -> Listener:
        assert self._runner.server is not None
        # Browsers keep idle connections, which must not shut out a liveness probe.
        listener = Listener(self._runner.server, self._tls, max_connections, drops_oldest=True)
        self._listeners.append(listener)
        return listener

    def drain(self) -> None:
        """Refuses new calls of the API, and leaves a shared port to the other processes."""
        self._api.drain()
        for shared in self._listeners[1:]:
            shared.close()

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        await self._runner.cleanup()
        self._api.close()

    def _tls(self) -> ssl.SSLContext | None:
        certificate = self._node.env.certificate
        return certificate.serving if certificate else None

    @web.middleware
    async def _check_host(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses unknown host names, to stop DNS rebinding.

        With TLS, the certificate does that.
        """
        if not (request.secure or request.path in _PROBES or self._is_ours(request)):
            raise web.HTTPMisdirectedRequest(text="This node has no such name. See --http-host.\n")
        return await handler(request)

    def _is_ours(self, request: web.Request) -> bool:
        with suppress(ValueError):
            host = request.url.host or ""
            return host in self._hosts or ipaddress.ip_address(host) is not None
        return False

    async def _serve(self, name: str, fields: dict[str, Any], token: str, caller: str) -> Any:
        method = self._gateway.methods[f"/raftsched.v1.{name}"]
        request = message_factory.GetMessageClass(method.descriptor.input_type)(**fields)
        return await method.serve(request, Call.begin(caller, CALL_S, token))

    async def _liveness(self, _: web.Request) -> web.Response:
        """Shows only that the event loop runs, since a restart would fix nothing else."""
        return web.Response(text="ok\n")

    async def _readiness(self, _: web.Request) -> web.Response:
        if self._is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def _scrape(self, request: web.Request) -> web.Response:
        """Serves the metrics to any caller that may read the cluster's status."""
        token = credential_in(request.headers.get("Authorization", ""))
        try:
            await self._serve("ClusterService/GetClusterStatus", {}, token, request.remote or "")
        except Unauthenticated as error:
            raise web.HTTPUnauthorized(
                text=error.message, headers={"WWW-Authenticate": "Bearer"}
            ) from None
        except PermissionDenied as error:
            raise web.HTTPForbidden(text=error.message) from None
        except Unavailable as error:
            raise web.HTTPServiceUnavailable(text=error.message) from None
        _, port, *_ = request.get_extra_info("sockname", ("", 0))
        if service := self._service_metrics.get(port):
            body = await service.exposition(request.headers.get("Authorization", ""))
        else:
            body = await self._metrics.exposition()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
