"""Links between nodes: a preamble, then length-prefixed messages over TCP.

A commit takes four messages between nodes, and one costs several times less here than on gRPC.
"""

import asyncio
import ssl
from contextlib import suppress
from dataclasses import dataclass

from cryptography import x509
from google.protobuf.message import DecodeError

from raftsched.addresses import Address
from raftsched.certificates.bundle import Bundle, Holder, holder_of
from raftsched.concurrency import Tasks
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.internal.v1 import peer_pb2 as pb
from raftsched.limits import KIB, MAX_ENTRY_BYTES, MIB
from raftsched.log import log
from raftsched.node.environment import Greeting, LinkSender
from raftsched.node.network.certificate import NodeCertificate
from raftsched.node.network.listener import Listener
from raftsched.node.network.peers import Peers
from raftsched.storage import open_files

GREET_S = 2
MAX_GREETING_BYTES = 4 * KIB
MAX_FRAME_BYTES = 8 * MAX_ENTRY_BYTES

_PREAMBLE = b"raftpeer"
_READ_AHEAD_BYTES = MIB
_BROKEN = OSError, EOFError  # A timeout is an OSError too.


@dataclass
class _Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def write(self, message: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.writelines((len(message).to_bytes(4), message))

    async def read(self, max_bytes: int) -> bytes:
        size = int.from_bytes(await self.reader.readexactly(4))
        if size > max_bytes:
            raise FailedPrecondition(f"a message of {size} bytes is too long for a link")
        return await self.reader.readexactly(size)

    def require_node(self) -> None:
        """Refuses a certificate that is not a node's, since the same authority signs operators'."""
        if (tls := self.writer.get_extra_info("ssl_object")) is not None:
            presented = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
            if holder_of(presented) is not Holder.NODE:
                raise FailedPrecondition("a link between nodes takes a node's certificate")

    def write_greeting(self, greeting: pb.Greeting) -> None:
        if not self.writer.is_closing():
            self.writer.write(_PREAMBLE)
        self.write(greeting.SerializeToString())

    async def read_greeting(self) -> Greeting:
        if await self.reader.readexactly(len(_PREAMBLE)) != _PREAMBLE:
            raise FailedPrecondition(
                "--join names an address that is no node's peer port (its --listen port + 1)"
            )
        try:
            greeting = pb.Greeting.FromString(await self.read(MAX_GREETING_BYTES))
        except DecodeError:
            raise FailedPrecondition("the greeting is malformed") from None
        if greeting.refusal:
            raise FailedPrecondition(greeting.refusal, greeting.refusal_reason)
        return Greeting(*(getattr(greeting, name) for name in Greeting._fields))


@dataclass
class _Sender:
    connection: _Connection
    greeting: Greeting

    async def send(self, frame: bytes) -> None:
        try:
            self.connection.write(frame)
            await self.connection.writer.drain()
        except _BROKEN as error:
            raise Unavailable("the link broke") from error

    def close(self) -> None:
        self.connection.writer.transport.abort()


class TcpNetwork:
    def __init__(self, certificate: NodeCertificate | None = None) -> None:
        self._certificate = certificate

    async def connect(self, peer_address: str, greeting: Greeting) -> LinkSender:
        address = Address.parse(peer_address, "a peer's address")
        try:
            async with asyncio.timeout(GREET_S):
                tls = self._certificate.dialling if self._certificate else None
                connection = _Connection(*await asyncio.open_connection(*address, ssl=tls))
                try:
                    connection.require_node()
                    connection.write_greeting(pb.Greeting(**greeting._asdict()))
                    return _Sender(connection, await connection.read_greeting())
                except BaseException:
                    connection.writer.close()
                    raise
        except ssl.SSLCertVerificationError as error:
            raise FailedPrecondition(
                f"the certificate of {peer_address} is not trusted here: {error.verify_message}"
            ) from None
        except _BROKEN as error:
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
            lambda: asyncio.StreamReaderProtocol(
                asyncio.StreamReader(_READ_AHEAD_BYTES), self._accept
            ),
            lambda: certificate.accepting if certificate else None,
            open_files.shares().peers,
        )
        self._writers: set[asyncio.StreamWriter] = set()
        # asyncio's own task for a connection logs an error if the loop's end cancels it.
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
        for writer in self._writers:
            writer.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._links.spawn(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        try:
            with suppress(*_BROKEN, RaftschedError):
                await self._receive(_Connection(reader, writer))
        finally:
            self._writers.remove(writer)
            writer.close()

    async def _receive(self, connection: _Connection) -> None:
        try:
            async with asyncio.timeout(GREET_S):
                greeting = await connection.read_greeting()
            connection.require_node()
            receiver = self._peers.accept(greeting)
        except RaftschedError as refusal:
            connection.write_greeting(
                pb.Greeting(refusal=refusal.message, refusal_reason=refusal.reason)
            )
            return
        try:
            connection.write_greeting(pb.Greeting(**self._peers.greeting()._asdict()))
            while True:
                frame = await connection.read(MAX_FRAME_BYTES)
                if connection.writer.is_closing():
                    return
                receiver.receive(frame)
        finally:
            receiver.close()
