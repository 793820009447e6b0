"""Runs a node as a process, for `raftctl serve`.

This is where a `Node` gets its real clock, network and disk, where the gateway and the dashboard
get their ports, and where the order of starting and stopping is set.
"""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import grpc
import uvloop

from raftsched import web
from raftsched.addresses import Address
from raftsched.concurrency import reject, resolve
from raftsched.errors import FailedPrecondition
from raftsched.gateway.gateway import Gateway
from raftsched.gateway.overload.port_probe import PortProbe
from raftsched.gateway.transport import grpc_server
from raftsched.gateway.transport.connect.endpoint import Endpoint
from raftsched.gateway.transport.health import Health, add_never_ready
from raftsched.gateway.transport.http_server import HttpServer
from raftsched.gateway.transport.open_calls import OpenCalls
from raftsched.gateway.transport.service_metrics import ServiceMetrics
from raftsched.log import json_formatter, log
from raftsched.node.environment import Environment, Tuning
from raftsched.node.identity import REMOVED, node_name
from raftsched.node.monitoring.webhook_client import post
from raftsched.node.network.certificate import NodeCertificate
from raftsched.node.network.tcp import PeerListener, TcpNetwork
from raftsched.node.node import HAND_OVER_S, Node
from raftsched.storage import open_files
from raftsched.storage.data_directory import DataDirectory
from raftsched.timing.clock import Clock

# A removed node keeps serving for this long, so that the caller who removed it sees the result.
LINGER_S = 2
# Once a stopping node has handed over its leaderships, calls have this long to finish. Only long
# polls should remain after that.
LAST_CALLS_S = 0.2
# After this long, a stopping node closes the connections of clients that do not read their answers.
GRACE_S = HAND_OVER_S + 1


@dataclass(frozen=True)
class Sharing:
    """Makes a node one of a service's processes, which share the client, HTTP and health ports."""

    number: int  # from 1
    own_listen: Address  # a port for clients that reaches this process alone
    # Each process's own HTTP port and peer address, in order.
    http_listens: tuple[Address, ...]
    peer_addresses: tuple[Address, ...]

    @property
    def own_http_listen(self) -> Address | None:
        return self.http_listens[self.number - 1] if self.http_listens else None


@dataclass(frozen=True)
class ServerConfig:
    data_dir: Path
    listen: Address
    peer_listen: Address
    # The addresses by which clients and other nodes reach those two ports.
    address: Address
    peer_address: Address
    zone: str
    join: tuple[Address, ...] = ()
    # Stop when standard input closes, so as not to outlive the process that started it.
    supervised: bool = False
    tuning: Tuning = field(default_factory=Tuning)
    gateway_only: bool = False
    health_listen: Address | None = None
    min_free_bytes: int | None = None
    tls_dir: Path | None = None
    insecure: bool = False  # It may listen beyond loopback without TLS.
    http_listen: Address | None = None
    http_hosts: tuple[str, ...] = ()  # names by which it is reached, beside the advertised one
    http_origins: tuple[str, ...] = ()  # of the web pages that may call the API
    log_as_json: bool = False
    if_removed: str = "fail"  # or "exit" or "idle", for a supervisor that would restart it
    sharing: Sharing | None = None


@dataclass
class Progress:
    """How far a node got, for a supervisor that must decide whether to start it again."""

    has_served: bool = False
    was_removed: bool = False


class SystemClock:
    def wall_us(self) -> int:
        return time.time_ns() // 1000

    def monotonic_us(self) -> int:
        return time.monotonic_ns() // 1000


def start_logging(as_json: bool, process: int | None = None) -> None:
    """Log to stderr. A service's processes share it, so each puts its number on its lines."""
    stderr = logging.StreamHandler()
    if as_json:
        stderr.setFormatter(json_formatter(lambda: {"process": process} if process else {}))
    else:
        tag = f"[{process}] " if process else ""
        stderr.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)-8s {tag}%(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[stderr])


def run(config: ServerConfig, clock: Clock | None = None, progress: Progress | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    start_logging(config.log_as_json, config.sharing.number if config.sharing else None)
    grpc_server.ignore_lost_answers()
    open_files.raise_limit()
    os.umask(0o077)  # RocksDB makes most of the files, and has no option for their mode.
    # The thread that syncs the log needs the GIL briefly before and after each fsync.
    sys.setswitchinterval(0.0005)
    # Collect garbage rarely: a batch makes thousands of short-lived objects and no cycles.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(_serve(config, clock or SystemClock(), progress or Progress()))


async def _serve(config: ServerConfig, clock: Clock, progress: Progress) -> None:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[None] = loop.create_future()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop_signal, resolve, stopped, None)
    if config.supervised:
        loop.add_reader(sys.stdin, resolve, stopped, None)
        stopped.add_done_callback(lambda _: loop.remove_reader(sys.stdin))
    async with AsyncExitStack() as cleanup:
        # The ports come first, so that a node that cannot listen leaves the disk alone.
        certificate = NodeCertificate(config.tls_dir, clock) if config.tls_dir else None
        shares = open_files.shares()
        sharing = config.sharing
        own_listen = sharing.own_listen if sharing else config.listen
        public = _bind(
            {own_listen, config.listen}, "--listen", shares.clients, sharing, certificate
        )
        probed = config.health_listen and _bind(
            {config.health_listen}, "--health-listen", shares.health, sharing
        )
        config.peer_listen.check_free("--peer-listen")
        if own_http_listen := sharing.own_http_listen if sharing else config.http_listen:
            own_http_listen.check_free("--http-listen")
        disk = DataDirectory(config.data_dir)
        cleanup.callback(disk.close)
        env = Environment(
            str(config.address),
            str(config.peer_address),
            config.zone,
            tuple(map(str, config.join)),
            clock,
            Random(),
            TcpNetwork(certificate),
            disk,
            post,
            config.tuning,
            min_free_bytes=config.min_free_bytes,
            gateway_only=config.gateway_only,
            certificate=certificate,
            service=tuple(map(str, sharing.peer_addresses)) if sharing else (),
        )
        node = Node(env, on_crash=lambda error: reject(stopped, error))
        try:
            await node.formation.refuse_if_unwelcome()
        except FailedPrecondition as refusal:
            if refusal.reason != REMOVED or config.if_removed == "fail":
                raise
            log.warning(refusal.message)
            if config.if_removed == "idle":
                await _idle(public, probed, stopped)
            return
        node.on_removal = lambda: loop.call_later(LINGER_S, resolve, stopped, None)
        port_probe = PortProbe(own_listen, certificate)
        cleanup.push_async_callback(port_probe.close)
        cleanup.callback(node.close)
        gateway, health, calls = Gateway(node, port_probe.probe), Health(node), OpenCalls()
        await grpc_server.add_services(public, gateway, health, calls)
        node.start()
        listener = PeerListener(node.peers, config.peer_listen, certificate)
        await listener.start()
        if certificate is not None:
            node.tasks.spawn(certificate.follow(listener.renew))
        elif config.insecure:
            log.warning("--insecure: whoever reaches this node's ports can do anything")
        cleanup.callback(listener.close)
        await public.start()
        cleanup.push_async_callback(public.stop, None)
        if probed is not None:
            health.add_to(probed)
            await probed.start()
            cleanup.push_async_callback(probed.stop, None)
        http = None
        if config.http_listen is not None:
            api = Endpoint(gateway, calls, config.http_origins)
            hosts = config.address.host, *config.http_hosts
            http = HttpServer(node, gateway, api, hosts, web.mount)
            if sharing and own_http_listen:
                await http.start(own_http_listen, shares.http // 2)
                metrics = ServiceMetrics(sharing.http_listens, config.address.host, certificate)
                await http.share(config.http_listen, shares.http // 2, health, metrics)
            else:
                await http.start(config.http_listen, shares.http)
            cleanup.push_async_callback(http.stop)
        name = node_name(node.identity.node)
        log.info(
            "serving",
            node=name,
            address=env.address,
            max_connections=shares.clients,
            pid=os.getpid(),
        )
        progress.has_served = True
        await stopped
        progress.was_removed = node.identity.is_removed
        await health.stop()
        # From here on clients take new calls elsewhere, while those under way go on.
        closing = asyncio.create_task(public.stop(GRACE_S))
        if http is not None:
            http.drain()
        gateway.workers.end_streams()
        await node.hand_over()
        calls.end_within(LAST_CALLS_S)
        await closing
        log.info("stopping")


async def _idle(
    public: grpc.aio.Server, probed: grpc.aio.Server | None, stopped: asyncio.Future[None]
) -> None:
    """Keeps a removed node alive until it is stopped, answering only on `--health-listen`."""
    # Free the port, so that clients go to another node at once. gRPC frees it only after a start.
    await public.start()
    await public.stop(None)
    if probed is not None:
        await add_never_ready(probed)
        await probed.start()
    await stopped
    if probed is not None:
        await probed.stop(None)


def _bind(
    addresses: set[Address],
    flag: str,
    max_connections: int,
    sharing: Sharing | None,
    certificate: NodeCertificate | None = None,
) -> grpc.aio.Server:
    options = dict(grpc_server.OPTIONS)
    options["grpc.max_allowed_incoming_connections"] = max_connections
    # The kernel spreads connections over a service's processes. Their supervisor has made sure
    # that no other server has the ports.
    options["grpc.so_reuseport"] = int(sharing is not None)
    server = grpc.aio.server(options=[*options.items()])
    for address in addresses:
        if sharing is None:
            address.check_free(flag)  # gRPC does not say why it cannot bind.
        try:
            if certificate is None:
                server.add_insecure_port(str(address))
            else:
                server.add_secure_port(str(address), grpc_server.credentials_of(certificate))
        except RuntimeError as error:
            raise FailedPrecondition(f"{flag}: cannot listen on {address}: {error}") from None
    return server
