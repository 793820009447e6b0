"""The `Transport` interface between a client and one node, which tests can implement."""

from concurrent.futures import Future
from typing import Any, Protocol

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message


class Transport(Protocol):
    """Carries unary calls to one node. Retries and failover are the client's job."""

    def send(self, method: str, request: Message, timeout_s: float, /) -> Future[Any]:
        """Send one request to a method such as "/raftsched.v1.TaskService/GetTask".

        Any thread may call this. The future holds the response or a RaftschedError, which is
        OutcomeUnknown if the node may have got the request but did not answer in time.
        """

    def close(self) -> None:
        """Close the connections. Calls in progress fail."""


def response_type(method: str) -> type[Message]:
    """The class of the messages that a method answers with."""
    name = method.removeprefix("/").replace("/", ".")
    described = descriptor_pool.Default().FindMethodByName(name)
    return message_factory.GetMessageClass(described.output_type)
