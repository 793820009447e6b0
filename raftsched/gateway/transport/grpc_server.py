"""Serves a gateway over gRPC, with health checks and reflection."""

import logging
from collections import defaultdict
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import message_factory
from google.protobuf.message import DecodeError, Message
from google.rpc import status_pb2
from grpc._cython.cygrpc import ExecuteBatchError  # type: ignore[import-not-found]
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from raftsched.certificates import files
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.gateway.call import Call, credential_in
from raftsched.gateway.gateway import Gateway, Method
from raftsched.gateway.overload.admission import NEW_WORK
from raftsched.gateway.overload.unread_answers import UnreadAnswers
from raftsched.gateway.transport.failures import details_of, for_caller
from raftsched.gateway.transport.health import Health
from raftsched.gateway.transport.open_calls import OpenCalls
from raftsched.limits import MAX_CALL_BYTES, MAX_UNTAKEN_US, SECOND_US
from raftsched.node.network.certificate import NodeCertificate

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_CALL_BYTES),
    ("grpc.server_max_unrequested_time_in_server", MAX_UNTAKEN_US // SECOND_US),
    ("grpc.so_reuseport", 0),
    # Clients ping to notice a node that has gone silent.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
]


def ignore_lost_answers() -> None:
    """Silences the error that grpcio logs when it sends an answer to a caller that has just gone.

    That error is an `ExecuteBatchError`. grpcio's other errors are still logged.
    """
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], ExecuteBatchError))
    )


def credentials_of(certificate: NodeCertificate) -> grpc.ServerCredentials:
    """TLS credentials that give each new connection the node's latest certificate."""
    served = certificate.bundle

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = files.encode_key(served.key), files.encode_certificates(served.chain)
        return grpc.ssl_server_certificate_configuration([pair])

    def renewed() -> Any:
        nonlocal served
        if served is certificate.bundle:
            return None
        served = certificate.bundle
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed)


async def add_services(
    server: grpc.aio.Server, gateway: Gateway, health: Health, calls: OpenCalls
) -> None:
    handlers: dict[str, dict[str, Any]] = defaultdict(dict)
    unread = UnreadAnswers()
    for method in gateway.methods.values():
        described = method.descriptor
        handler = _handler(method, calls, unread)
        handlers[described.containing_service.full_name][described.name] = handler
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in handlers.items()]
    )
    # A registered method has its own queue inside gRPC, so its flood delays no other call.
    for service, methods in handlers.items():
        floodable = {name: handler for name, handler in methods.items() if name in NEW_WORK}
        server.add_registered_method_handlers(service, floodable)
    health.add_to(server)
    await health.start(handlers)
    names = [*handlers, HEALTH_SERVICE, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)


def _handler(method: Method, calls: OpenCalls, unread: UnreadAnswers) -> Any:
    request_type = message_factory.GetMessageClass(method.descriptor.input_type)

    def parse(encoded: bytes) -> Message:
        try:
            return request_type.FromString(encoded)
        except DecodeError:
            raise InvalidArgument(f"the request is not a {request_type.__name__}") from None

    async def unary(encoded: bytes, context: Any) -> bytes:
        try:
            unread.require_room(connection := context.peer())
            method.require_room(len(encoded))  # Parsing a batch would cost more than refusing it.
            call = _begin(connection, context)
            response: Message = await calls.run(method.serve(parse(encoded), call))
        except Exception as error:
            _fail(context, error)
            return b""
        unread.count(connection, answer := response.SerializeToString())
        return answer

    async def stream(_: object, context: Any) -> None:
        async def receive() -> Message | None:
            encoded = await context.read()
            return parse(encoded) if isinstance(encoded, bytes) else None

        async def send(response: bytes) -> None:
            try:
                await context.write(response)
            except ExecuteBatchError:
                raise Unavailable("the caller has gone") from None

        try:
            await method.serve(receive, send, _begin(context.peer(), context))
        except Exception as error:
            _fail(context, error)

    if method.descriptor.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)


def _begin(connection: str, context: Any) -> Call:
    credential = ""
    for name, value in context.invocation_metadata():
        if name == "authorization":
            credential = credential_in(value)
            break
    return Call.begin(_host_of(connection), context.time_remaining(), credential)


@lru_cache(1024)
def _host_of(connection: str) -> str:
    """The host in gRPC's name for a connection, such as `ipv4:10.0.0.1:50312`."""
    return unquote(connection).partition(":")[2].rpartition(":")[0]


def _fail(context: Any, error: Exception) -> None:
    """Sets the call's status from an error.

    It avoids `context.abort`, whose exception keeps the request alive until a garbage collection.
    """
    error = for_caller(error)
    if context.done():
        return
    status = status_pb2.Status(code=error.code, message=error.message)
    for detail in details_of(error):
        status.details.add().Pack(detail)
    ending = rpc_status.to_status(status)
    context.set_code(ending.code)
    context.set_details(ending.details)
    context.set_trailing_metadata(ending.trailing_metadata)
