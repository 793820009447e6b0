"""Links between nodes, as gRPC streams."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.internal.v1 import peer_service_pb2 as pb
from raftsched.internal.v1 import peer_service_pb2_grpc as rpc
from raftsched.limits import MAX_ENTRY_BYTES
from raftsched.node.environment import Greeting, Outlet
from raftsched.node.peers import Peers
from raftsched.storage.interface import FORMAT_VERSION

CONNECT_S = 2
GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", 8 * MAX_ENTRY_BYTES),
    ("grpc.so_reuseport", 0),
    # Otherwise a new channel inherits the backoff of the last one to that address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


def _to_proto(greeting: Greeting) -> pb.Greeting:
    return pb.Greeting(**greeting._asdict())


def _from_proto(greeting: pb.Greeting) -> Greeting:
    if greeting.format_version > FORMAT_VERSION:
        raise FailedPrecondition(
            f"{greeting.peer_address} speaks format {greeting.format_version}, and its peer knows"
            f" formats up to {FORMAT_VERSION}"
        )
    return Greeting(*(getattr(greeting, name) for name in Greeting._fields))


class GrpcNetwork:
    async def connect(self, peer_address: str, greeting: Greeting) -> Outlet:
        outlet = _Outlet(peer_address)
        try:
            await outlet.greet(greeting)
        except BaseException:
            outlet.close()
            raise
        return outlet


class _Outlet:
    def __init__(self, peer_address: str) -> None:
        self.greeting: Greeting
        self._channel = grpc.aio.insecure_channel(peer_address, GRPC_OPTIONS)
        stub: Any = rpc.PeerServiceStub(self._channel)
        self._call: grpc.aio.StreamStreamCall[pb.LinkRequest, pb.LinkResponse] = stub.Link()

    async def greet(self, greeting: Greeting) -> None:
        try:
            async with asyncio.timeout(CONNECT_S):
                await self._call.write(pb.LinkRequest(greeting=_to_proto(greeting)))
                response = await self._call.read()
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise FailedPrecondition(error.details() or "", "REFUSED_BY_PEER") from error
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                raise FailedPrecondition(
                    "--join names an address that is no node's peer port (its --listen port + 1)"
                ) from error
            raise Unavailable(error.details() or "no answer") from error
        except (TimeoutError, asyncio.InvalidStateError) as error:
            raise Unavailable("no answer") from error
        if not isinstance(response, pb.LinkResponse):
            raise Unavailable("no answer")
        self.greeting = _from_proto(response.greeting)

    async def send(self, frame: bytes) -> None:
        try:
            await self._call.write(pb.LinkRequest(frame=frame))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise Unavailable("the link broke") from error

    def close(self) -> None:
        self._call.cancel()
        self._closing = asyncio.create_task(self._channel.close())


class PeerService(rpc.PeerServiceServicer):
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    async def Link(self, requests: Any, context: Any) -> AsyncIterator[pb.LinkResponse]:
        inlet = None
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                if inlet is None:
                    inlet = self._peers.accept(_from_proto(request.greeting))
                    yield pb.LinkResponse(greeting=_to_proto(self._peers.greeting()))
                else:
                    inlet.receive(request.frame)
        except RaftschedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)
        finally:
            if inlet is not None:
                inlet.close()
