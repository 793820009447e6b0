"""Runs a node as a process: real clocks, sockets and disk."""

import asyncio
import gc
import logging
import signal
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import grpc
import uvloop

from raftsched.addresses import Address
from raftsched.concurrency import reject, resolve
from raftsched.errors import FailedPrecondition
from raftsched.gateway import grpc_server
from raftsched.gateway.gateway import Gateway
from raftsched.log import log
from raftsched.node.environment import Environment, Tuning
from raftsched.node.identity import node_name
from raftsched.node.node import Node
from raftsched.node.tcp_network import PeerListener, TcpNetwork
from raftsched.storage.data_directory import DataDirectory
from raftsched.timing.clock import Clock


@dataclass(frozen=True)
class ServerConfig:
    data_dir: Path
    listen: Address
    peer_listen: Address
    # Where others reach the two.
    address: Address
    peer_address: Address
    zone: str
    join: tuple[Address, ...] = ()
    # Stop when standard input closes, so as not to outlive the process that started it.
    supervised: bool = False
    tuning: Tuning = field(default_factory=Tuning)


class SystemClock:
    def wall_us(self) -> int:
        return time.time_ns() // 1000

    def monotonic_us(self) -> int:
        return time.monotonic_ns() // 1000


def run(config: ServerConfig, clock: Clock | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)-8s %(message)s")
    # The sync thread needs the interpreter for a moment on each side of an fsync.
    sys.setswitchinterval(0.0005)
    # A batch makes thousands of short-lived objects and no cycles.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(_serve(config, clock or SystemClock()))


async def _serve(config: ServerConfig, clock: Clock) -> None:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[None] = loop.create_future()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop_signal, resolve, stopped, None)
    if config.supervised:
        loop.add_reader(sys.stdin, resolve, stopped, None)
        stopped.add_done_callback(lambda _: loop.remove_reader(sys.stdin))
    async with AsyncExitStack() as cleanup:
        # The ports come first, so that a node that cannot listen leaves the disk alone.
        public = _bind(config.listen)
        config.peer_listen.check_free("--peer-listen")
        disk = DataDirectory(config.data_dir)
        cleanup.callback(disk.close)
        env = Environment(
            str(config.address),
            str(config.peer_address),
            config.zone,
            tuple(map(str, config.join)),
            clock,
            Random(),
            TcpNetwork(),
            disk,
            config.tuning,
        )
        node = Node(env, on_crash=lambda error: reject(stopped, error))
        await node.formation.refuse_other_cluster()
        cleanup.callback(node.close)
        gateway = Gateway(node)
        await grpc_server.add_services(public, gateway)
        node.start()
        listener = PeerListener(node.peers)
        await listener.start(config.peer_listen)
        cleanup.callback(listener.close)
        await public.start()
        cleanup.push_async_callback(public.stop, None)
        log.info("serving", node=node_name(node.identity.node), address=env.address)
        await stopped
        gateway.workers.end_streams()
        await node.hand_over()
        log.info("stopping")


def _bind(address: Address) -> grpc.aio.Server:
    address.check_free("--listen")  # gRPC does not say why it cannot bind.
    server = grpc.aio.server(options=grpc_server.OPTIONS)
    try:
        server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise FailedPrecondition(f"--listen: cannot listen on {address}: {error}") from None
    return server
