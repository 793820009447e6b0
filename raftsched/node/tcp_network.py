"""Links between nodes: a preamble, then length-prefixed messages over TCP.

A commit takes four messages between nodes, and one costs several times less here than on gRPC.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from raftsched.addresses import Address
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.internal.v1 import peer_pb2 as pb
from raftsched.limits import KIB, MAX_ENTRY_BYTES, MIB
from raftsched.node.environment import Greeting, Outlet
from raftsched.node.peers import Peers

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
class _Outlet:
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
    async def connect(self, peer_address: str, greeting: Greeting) -> Outlet:
        address = Address.parse(peer_address, "a peer's address")
        try:
            async with asyncio.timeout(GREET_S):
                connection = _Connection(*await asyncio.open_connection(*address))
                try:
                    connection.write_greeting(pb.Greeting(**greeting._asdict()))
                    return _Outlet(connection, await connection.read_greeting())
                except BaseException:
                    connection.writer.close()
                    raise
        except _BROKEN as error:
            raise Unavailable(f"no answer from {peer_address}") from error


class PeerListener:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._server: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()

    async def start(self, address: Address) -> None:
        self._server = await asyncio.start_server(self._serve, *address, limit=_READ_AHEAD_BYTES)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for writer in self._writers:
            writer.close()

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
                inlet = self._peers.accept(await connection.read_greeting())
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
                inlet.receive(frame)
        finally:
            inlet.close()
