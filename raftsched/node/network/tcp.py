"""Links between nodes: a preamble, then length-prefixed messages over TCP.

A commit takes four messages between nodes, and one costs several times less here than on gRPC.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from cryptography import x509
from google.protobuf.message import DecodeError

from raftsched.addresses import Address
from raftsched.certificates.bundle import Bundle, Holder, holder_of
from raftsched.concurrency import Tasks, reject, resolve
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.internal.v1 import peer_pb2 as pb
from raftsched.limits import KIB, MAX_ENTRY_BYTES, MIB
from raftsched.log import log
from raftsched.node.environment import Greeting, LinkReceiver, LinkSender
from raftsched.node.network.certificate import NodeCertificate
from raftsched.node.network.listener import Listener
from raftsched.node.network.peers import Peers
from raftsched.storage import open_files

GREET_S = 2
MAX_GREETING_BYTES = 4 * KIB
MAX_FRAME_BYTES = 8 * MAX_ENTRY_BYTES
MAX_UNSENT_BYTES = 64 * MIB

_PREAMBLE = b"raftpeer"
_SIZE_BYTES = 4


class _Connection(asyncio.Protocol):
    """Reads a greeting, and then passes each frame to `receiver` as it arrives.

    A stream with a task that reads it would cost each frame a future and a turn of the event loop.
    """

    transport: asyncio.Transport

    def __init__(self, on_open: "Callable[[_Connection], object]" = lambda _: None) -> None:
        loop = asyncio.get_running_loop()
        self.receiver: LinkReceiver | None = None
        self.closed: asyncio.Future[None] = loop.create_future()
        self._on_open = on_open
        self._greeting: asyncio.Future[bytes] = loop.create_future()
        self._unread = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        reject(self._greeting, exc if isinstance(exc, OSError) else ConnectionResetError())
        resolve(self.closed, None)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self.receiver is not None:
            try:
                while not self.transport.is_closing():
                    if (frame := self._take(0, MAX_FRAME_BYTES)) is None:
                        break
                    self.receiver.receive(frame)
            except RaftschedError:
                self.close()
        elif self._greeting.done():  # No frame may come before our answer to the greeting.
            self.close()
        elif len(self._unread) >= len(_PREAMBLE):
            try:
                self._take_greeting()
            except RaftschedError as error:
                reject(self._greeting, error)

    def write(self, message: bytes) -> None:
        self.transport.writelines((len(message).to_bytes(_SIZE_BYTES), message))

    def close(self) -> None:
        # The receiver is told at once, because TLS waits for the other end to close too.
        resolve(self.closed, None)
        self.transport.close()

    def require_node(self) -> None:
        """Refuses a certificate that is not a node's, since the same authority signs operators'."""
        if (tls := self.transport.get_extra_info("ssl_object")) is not None:
            presented = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
            if holder_of(presented) is not Holder.NODE:
                raise FailedPrecondition("a link between nodes takes a node's certificate")

    def write_greeting(self, greeting: pb.Greeting) -> None:
        if not self.transport.is_closing():
            self.transport.write(_PREAMBLE)
        if not self.transport.is_closing():
            self.write(greeting.SerializeToString())

    async def read_greeting(self) -> Greeting:
        try:
            greeting = pb.Greeting.FromString(await self._greeting)
        except DecodeError:
            raise FailedPrecondition("the greeting is malformed") from None
        if greeting.refusal:
            raise FailedPrecondition(greeting.refusal, greeting.refusal_reason)
        return Greeting(*(getattr(greeting, name) for name in Greeting._fields))

    def _take_greeting(self) -> None:
        if not self._unread.startswith(_PREAMBLE):
            raise FailedPrecondition(
                "--join names an address that is no node's peer port (its --listen port + 1)"
            )
        if (greeting := self._take(len(_PREAMBLE), MAX_GREETING_BYTES)) is not None:
            resolve(self._greeting, greeting)

    def _take(self, offset: int, max_bytes: int) -> bytes | None:
        """Removes the message at `offset` and all before it, if the whole of it has arrived."""
        unread, start = self._unread, offset + _SIZE_BYTES
        if len(unread) < start:
            return None
        size = int.from_bytes(unread[offset:start])
        if size > max_bytes:
            raise FailedPrecondition(f"a message of {size} bytes is too long for a link")
        if len(unread) < start + size:
            return None
        message = bytes(memoryview(unread)[start : start + size])
        del unread[: start + size]
        return message


@dataclass
class _Sender:
    connection: _Connection
    greeting: Greeting

    def send(self, frame: bytes) -> None:
        transport = self.connection.transport
        if transport.is_closing() or transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise Unavailable("the link broke, or its peer has stopped reading")
        self.connection.write(frame)

    def close(self) -> None:
        self.connection.transport.abort()


class TcpNetwork:
    def __init__(self, certificate: NodeCertificate | None = None) -> None:
        self._certificate = certificate

    async def connect(self, peer_address: str, greeting: Greeting) -> LinkSender:
        address = Address.parse(peer_address, "a peer's address")
        try:
            async with asyncio.timeout(GREET_S):
                tls = self._certificate.dialling if self._certificate else None
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(_Connection, *address, ssl=tls)
                try:
                    connection.require_node()
                    connection.write_greeting(pb.Greeting(**greeting._asdict()))
                    return _Sender(connection, await connection.read_greeting())
                except BaseException:
                    connection.close()
                    raise
        except ssl.SSLCertVerificationError as error:
            raise FailedPrecondition(
                f"the certificate of {peer_address} is not trusted here: {error.verify_message}"
            ) from None
        except OSError as error:  # A timeout is one too.
            if getattr(error, "reason", "") == "WRONG_VERSION_NUMBER":
                raise FailedPrecondition(f"{peer_address} has no TLS, and this node has") from None
            raise Unavailable(f"no answer from {peer_address}") from error


class PeerListener:
    """Accepts links from other nodes, and passes their frames to `Peers`."""

    def __init__(
        self, peers: Peers, address: Address, certificate: NodeCertificate | None = None
    ) -> None:
        self._address = address
        self._certificate = certificate
        self._peers = peers
        self._listener = Listener(
            lambda: _Connection(self._accept),
            lambda: certificate.accepting if certificate else None,
            open_files.shares().peers,
        )
        self._connections: set[_Connection] = set()
        self._links = Tasks(lambda error: log.error("a link failed", exc_info=error))

    async def start(self) -> None:
        await self._listener.start(self._address)

    async def renew(self, replaced: Bundle) -> None:
        """Keeps links open when the certificate changes, unless an authority was dropped."""
        assert self._certificate is not None
        if not set(replaced.authorities) <= set(self._certificate.bundle.authorities):
            self._close_links()

    def close(self) -> None:
        self._listener.close()
        self._close_links()

    def _close_links(self) -> None:
        for connection in self._connections:
            connection.close()

    def _accept(self, connection: _Connection) -> None:
        self._links.spawn(self._serve(connection))

    async def _serve(self, connection: _Connection) -> None:
        self._connections.add(connection)
        try:
            with suppress(OSError):
                await self._receive(connection)
        finally:
            self._connections.remove(connection)
            connection.close()

    async def _receive(self, connection: _Connection) -> None:
        try:
            async with asyncio.timeout(GREET_S):
                greeting = await connection.read_greeting()
            if connection.closed.done():
                return
            connection.require_node()
            receiver = self._peers.accept(greeting)
        except RaftschedError as refusal:
            connection.write_greeting(
                pb.Greeting(refusal=refusal.message, refusal_reason=refusal.reason)
            )
            return
        try:
            connection.write_greeting(pb.Greeting(**self._peers.greeting()._asdict()))
            connection.receiver = receiver
            await connection.closed
        finally:
            receiver.close()
