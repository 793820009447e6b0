"""Retries a call at one node after another until it is answered or its time is up."""

import random
import time
from collections.abc import Sequence
from typing import Any, Self, cast

from google.protobuf.message import Message

from raftsched.client.transport.base import Transport
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.client.transport.routes import Routes
from raftsched.client.transport.steps import Steps, result_of
from raftsched.client.transport.window import BulkWindow
from raftsched.errors import OutcomeUnknown, RaftschedError, Unavailable

FIRST_SEND_TIMEOUT_S = 2.0
FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 0.5
# With less time than this a send could only turn a clear failure into an unknown outcome.
SHORTEST_SEND_S = 0.1


class Nodes:
    """The nodes that a client knows.

    A call goes to its task's leader if `routes` knows it. The others keep going to the same node
    until it fails.
    """

    def __init__(self, transports: Sequence[Transport], timeout_s: float) -> None:
        self.transports = transports
        self.timeout_s = timeout_s
        self.routes = Routes(transports)
        self.bulk_window = BulkWindow(timeout_s)
        self.current = 0
        self.closed = False

    def read(self, method: str, request: Message, tries: "Tries | None" = None) -> Steps[Any]:
        """Make a call that changes nothing, with retries."""
        try:
            # A read is retried like a write, but it has no outcome that could be unknown.
            return (yield from self.write(method, request, tries))
        except OutcomeUnknown as error:
            raise Unavailable(error.message) from None

    def write(self, method: str, request: Message, tries: "Tries | None" = None) -> Steps[Any]:
        """Make a call with retries. The request must be safe to repeat."""
        tries = tries or Tries(self)
        in_doubt = False
        while True:
            try:
                return (yield from tries.send(method, request))
            except RaftschedError as error:
                if not error.retryable:
                    raise
                in_doubt |= isinstance(error, OutcomeUnknown)
                if not (yield from tries.prepare_next()):
                    raise given_up(error, in_doubt) from None

    def close(self) -> None:
        self.closed = True
        for transport in self.transports:
            transport.close()


class Tries:
    """The retry state of one call: its deadline, its backoff and the next node to try.

    `hold_s` is how long a healthy node may take to answer, as in a long poll. With `blocking`, a
    send over gRPC waits on the calling thread, which saves a thread and two hand-offs.
    """

    def __init__(
        self,
        nodes: Nodes,
        timeout_s: float | None = None,
        hold_s: float = 0,
        *,
        blocking: bool = False,
    ) -> None:
        timeout_s = timeout_s or nodes.timeout_s
        self.blocking = blocking and isinstance(nodes.transports[0], GrpcTransport)
        self.routes = nodes.routes
        self._nodes = nodes
        self._deadline = time.monotonic() + timeout_s
        self._hold_s = hold_s
        # A silent node gets only its share of the time, so that the others are tried too.
        self._send_timeout_s = min(FIRST_SEND_TIMEOUT_S, timeout_s / len(nodes.transports))
        self._pause_s = FIRST_PAUSE_S
        self._node = nodes.current
        self._failures = 0
        self._leader: int | None = None

    def prefer_leader(self, tenant: str, task_id: str) -> Self:
        """Make the first send go to the task's leader, if that is known."""
        self._leader = self.routes.leader_of(tenant, task_id)
        return self

    @property
    def remaining_s(self) -> float:
        return self._deadline - time.monotonic()

    def send(self, method: str, request: Message) -> Steps[Any]:
        if self._nodes.closed:
            raise Unavailable("the client is closed", "CLOSED")
        if self.remaining_s <= 0:
            raise Unavailable("the time ran out before the call could be sent")
        if not self._failures:
            self._node = self._nodes.current if self._leader is None else self._leader
        timeout_s = min(self._hold_s + self._send_timeout_s, self.remaining_s)
        transport = self._nodes.transports[self._node]
        if self.blocking:
            return cast(GrpcTransport, transport).call(method, request, timeout_s)
        return (yield from result_of(transport.send(method, request, timeout_s)))

    def leave_node(self) -> None:
        """Steer the client's other calls away from the node that failed this one."""
        self.routes.forget(self._node)
        if self._nodes.current == self._node:
            self._nodes.current = (self._node + 1) % len(self._nodes.transports)

    def prepare_next(self) -> Steps[bool]:
        """After a failure, pick the next node and back off. Return False if time has run out."""
        self.leave_node()
        if self._leader is not None:
            # Go on as if there had been no hint, from the node that is known to work.
            self._leader = None
            return not self._nodes.closed and self.remaining_s >= SHORTEST_SEND_S
        self._node = (self._node + 1) % len(self._nodes.transports)
        self._failures += 1
        pause_s = 0.0
        if self._failures % len(self._nodes.transports) == 0:
            # Every node has failed, so the cluster is electing or overloaded. Back off.
            pause_s = self._pause_s * random.uniform(0.5, 1)
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
            self._send_timeout_s = min(2 * self._send_timeout_s, self._longest_send_timeout_s)
        if self._nodes.closed or self.remaining_s < pause_s + SHORTEST_SEND_S:
            return False
        if pause_s:
            yield pause_s
        return True

    @property
    def _longest_send_timeout_s(self) -> float:
        return max(self._send_timeout_s, self.remaining_s / (len(self._nodes.transports) + 1))


def given_up(last: RaftschedError, in_doubt: bool) -> Unavailable:
    """The error for a call that ran out of time: OutcomeUnknown if any send may have succeeded."""
    if in_doubt:
        return OutcomeUnknown(last.message)
    return Unavailable(last.message, last.reason, last.retry_after_us)
