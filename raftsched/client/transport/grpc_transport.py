"""The transport to a real node.

It uses a synchronous channel with futures, because a grpc.aio channel belongs to one event loop.
"""

import os
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from raftsched import errors
from raftsched.client.transport.base import response_type
from raftsched.client.transport.channels import Credentials

# gRPC's messages for a call that was never sent. After any other failure, the node may have got it.
_NEVER_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
_TLS_FAILURES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or is of another authority",
    "Hostname Verification": "its certificate is for other hosts",
    "is not in peer certificate": "its certificate is for other hosts",
    "WRONG_VERSION_NUMBER": "it has no TLS",
}
_UNANSWERED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


class _Connection:
    def __init__(self, endpoint: str, credentials: Credentials) -> None:
        self.authorities = credentials.authorities()
        self.channel = credentials.channel(endpoint)
        self.pid = os.getpid()
        self.is_closed = False
        self._stubs: dict[str, grpc.UnaryUnaryMultiCallable[Message, Message]] = {}

    def stub(self, method: str) -> "grpc.UnaryUnaryMultiCallable[Message, Message]":
        if method not in self._stubs:
            self._stubs[method] = self.channel.unary_unary(
                method,
                lambda request: request.SerializeToString(),
                response_type(method).FromString,
            )
        return self._stubs[method]


class GrpcTransport:
    """A `Transport` over gRPC. It connects on first use, and again in a forked child."""

    def __init__(self, endpoint: str, credentials: Credentials) -> None:
        self._endpoint = endpoint
        self._credentials = credentials
        self._connection: _Connection | None = None

    def send(self, method: str, request: Message, timeout_s: float, /) -> Future[Any]:
        connection = self._connect()
        answer: Future[Any] = Future()
        call = connection.stub(method).future(request, timeout_s, self._credentials.metadata())
        call.add_done_callback(partial(self._deliver, connection, answer))
        return answer

    def call(self, method: str, request: Message, timeout_s: float, /) -> Any:
        """Like `send`, but wait on this thread. For a future, gRPC starts a thread each time."""
        connection = self._connect()
        try:
            return connection.stub(method)(request, timeout_s, self._credentials.metadata())
        except grpc.RpcError as failed:
            raise self._note_failure(connection, failed) from None
        except ValueError:
            if connection.is_closed:  # by another thread, just before the call
                raise errors.Unavailable("the client is closed", "CLOSED") from None
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and connection.pid == os.getpid():
            connection.is_closed = True
            connection.channel.close()

    def _connect(self) -> _Connection:
        connection = self._connection
        if connection is None or connection.pid != os.getpid():
            connection = self._connection = _Connection(self._endpoint, self._credentials)
        return connection

    def _deliver(self, connection: _Connection, answer: Future[Any], call: Any) -> None:
        if call.code() is grpc.StatusCode.OK:
            answer.set_result(call.result())
        else:
            answer.set_exception(self._note_failure(connection, call))

    def _note_failure(self, connection: _Connection, call: Any) -> errors.RaftschedError:
        # Drop the connection after a timeout, since TCP takes many minutes to notice a dead peer.
        is_silent = call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        # Drop it also if the CA certificates have changed, since a channel never reloads them.
        is_outdated = (
            call.code() is grpc.StatusCode.UNAVAILABLE
            and connection.authorities != self._credentials.authorities()
        )
        if (is_silent or is_outdated) and self._connection is connection:
            self._connection = None  # It closes by itself once its other calls have ended.
        return error_of(call, self._endpoint)


def tls_failure_in(details: str) -> str:
    """Translate a TLS failure in gRPC's error text into plain words; empty if there is none."""
    return next((why for sign, why in _TLS_FAILURES.items() if sign in details), "")


def error_of(call: grpc.Call, endpoint: str) -> errors.RaftschedError:
    """Convert a failed gRPC call into a RaftschedError."""
    code, details = call.code(), call.details() or ""
    status = rpc_status.from_call(call)
    info = error_details_pb2.ErrorInfo()
    if status is not None and any(detail.Unpack(info) for detail in status.details):
        retry = error_details_pb2.RetryInfo()
        for detail in status.details:
            detail.Unpack(retry)
        wait_us = retry.retry_delay.ToMicroseconds()
        return errors.error_from(code.value[0], info.reason, details, wait_us)
    if code not in _UNANSWERED:
        # gRPC itself refused, as it does an oversized call, and would refuse again.
        return errors.RaftschedError(f"{endpoint}: {details}", code.name)
    if details.startswith(_NEVER_SENT):
        cause = f": {why}" if (why := tls_failure_in(details)) else ""
        return errors.Unavailable(f"cannot connect to {endpoint}{cause}", "UNREACHABLE")
    return errors.OutcomeUnknown(f"no answer from {endpoint} ({details})")
