"""A TCP port that holds a bounded number of connections.

asyncio's own servers accept without limit, and show a connection to their user only after its TLS
handshake. Until then it takes a file descriptor that nobody counts.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from raftsched.addresses import Address
from raftsched.concurrency import Tasks
from raftsched.log import log

HANDSHAKE_S = 2
_BACKLOG = 1024
_RETRY_S = 0.1
_NO_IPV6 = errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL


class Listener:
    """When full, it refuses a new connection, or with `drops_oldest` closes the oldest one.

    `tls` is called for each connection, so that a renewed certificate is used at once.
    """

    def __init__(
        self,
        protocol: Callable[[], asyncio.BaseProtocol],
        tls: Callable[[], ssl.SSLContext | None],
        max_connections: int,
        *,
        drops_oldest: bool = False,
    ) -> None:
        self._protocol = protocol
        self._tls = tls
        self._max_connections = max_connections
        self._drops_oldest = drops_oldest
        self._connections: list[socket.socket] = []  # oldest first; some may have been closed
        self._tasks = Tasks(lambda error: log.error("a port failed", exc_info=error))

    async def start(self, address: Address, *, shared: bool = False) -> None:
        """With `shared`, other processes may listen at the same address."""
        loop = asyncio.get_running_loop()
        bind_addresses = set(await loop.getaddrinfo(*address, type=socket.SOCK_STREAM))
        has_ipv4 = any(family == socket.AF_INET for family, *_ in bind_addresses)
        for family, *_, bind_address in bind_addresses:
            try:
                port = socket.create_server(
                    bind_address, family=family, backlog=_BACKLOG, reuse_port=shared
                )
            except OSError as error:
                # localhost stands for ::1 too, even where IPv6 is turned off.
                if has_ipv4 and family == socket.AF_INET6 and error.errno in _NO_IPV6:
                    continue
                raise
            port.setblocking(False)
            self._tasks.spawn(self._accept(port)).add_done_callback(
                lambda _, port=port: port.close()  # type: ignore[misc]
            )

    def close(self) -> None:
        """Stops accepting. Connections that are established stay open."""
        self._tasks.cancel()

    async def _accept(self, port: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(port)
            except OSError:  # The caller has gone, or the system is short of something.
                await asyncio.sleep(_RETRY_S)
                continue
            if self._make_room():
                self._connections.append(connection)
                self._tasks.spawn(self._establish(connection))
            else:
                connection.close()
            await asyncio.sleep(0)  # A flood must leave the event loop time for other work.

    def _make_room(self) -> bool:
        if len(self._connections) >= self._max_connections:
            self._connections = [each for each in self._connections if each.fileno() != -1]
        if len(self._connections) < self._max_connections:
            return True
        if self._drops_oldest:
            with suppress(OSError):  # Its transport sees the end, and closes it.
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        return self._drops_oldest

    async def _establish(self, connection: socket.socket) -> None:
        tls = self._tls()
        with suppress(OSError):  # The handshake failed, and the transport has closed the socket.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                self._protocol,
                connection,
                ssl=tls,
                ssl_handshake_timeout=HANDSHAKE_S if tls else None,
            )
