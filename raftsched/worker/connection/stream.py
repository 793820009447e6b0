"""One Work stream to one node: what the worker sends on it, and when it gives up on the node."""

import threading
import time
from collections.abc import Iterator
from typing import Protocol

from raftsched.client.transport.channels import Credentials
from raftsched.v1.worker_service_pb2 import Capacity, Hello, WorkRequest, WorkResponse
from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub
from raftsched.worker.connection.pending_reports import PendingReports
from raftsched.worker.connection.updates import ResourceMeter, Updates
from raftsched.worker.execution.attempt import Attempt

# A node answers a heartbeat within about a second. After a longer silence, the stream is closed.
SILENCE_TIMEOUT_S = 1.25
# A node that may only be slow gets this share of the lease period instead, up to a limit.
SLOW_NODE_LEASE_SHARE = 1 / 3
SLOW_NODE_TIMEOUT_S = 5.0
# While more tasks wait than reports do, the worker is in no hurry and lets a batch grow this long.
_LINGER_S = 0.005
# Reports are sent this far apart while nothing seems to wait for them. A message and its receipt
# cost the worker more than a small task does.
REPORT_SPACING_S = 0.01


class Source(Protocol):
    """What a stream needs to know of its session."""

    outbox: PendingReports
    resources: ResourceMeter
    reserved: int
    heartbeat_interval_s: float
    heartbeat_numbers: Iterator[int]

    def capacity(self) -> tuple[int, int]:
        """The number of slots, and the number of tasks to prefetch."""

    def backlog(self) -> int:
        """How many tasks wait for a slot."""

    def batch_capacity(self) -> Capacity | None:
        """The fields of its capacity that are about batches, if it has a batch handler."""

    def under_way(self) -> set[Attempt]:
        """The attempts whose notes go with heartbeats: those in slots, and the items of batches."""


class Stream:
    """A bidirectional Work call.

    gRPC's own thread sends, by pulling from `_requests`. The link's thread reads `responses`.
    Until `slow_until_s`, by the monotonic clock, the node is given longer to answer.
    """

    def __init__(
        self,
        credentials: Credentials,
        endpoint: str,
        hello: Hello,
        source: Source,
        slow_until_s: float,
    ) -> None:
        self.fell_silent = False
        self.confirmed_capacity: tuple[int, int] | None = None  # the node is known to have it
        self._source = source
        self._slow_until_s = slow_until_s
        lease_s = hello.worker.lease_duration.ToTimedelta().total_seconds()
        self._slow_timeout_s = min(SLOW_NODE_LEASE_SHARE * lease_s, SLOW_NODE_TIMEOUT_S)
        self._lock = threading.Lock()  # once `_sending` is off, the outbox is left alone
        self._sending = True
        self._capacity: tuple[int, int] | None = None
        self._batch_capacity: Capacity | None = None
        self._heartbeat_due_s = 0.0
        self._unanswered: dict[int, tuple[float, tuple[int, int]]] = {}
        self._silence_s = 0.0
        self._reported_s = 0.0
        self._updates = Updates()
        self._channel = credentials.channel(endpoint)
        self._call = WorkerServiceStub(self._channel).Work(
            self._requests(hello), metadata=credentials.metadata()
        )

    def responses(self) -> Iterator[WorkResponse]:
        """Yield the node's responses. Raises grpc.RpcError when the stream breaks."""
        for response in self._call:
            self._silence_s = 0.0
            yield response

    def note_renewal(self, heartbeat: int) -> float | None:
        """Record a heartbeat's answer. Return when it was sent, or None if the answer is stale."""
        with self._lock:
            answered = self._unanswered.get(heartbeat)
            self._unanswered = {n: each for n, each in self._unanswered.items() if n > heartbeat}
        if answered is None:
            return None
        sent_s, self.confirmed_capacity = answered
        return sent_s

    def beat_now(self) -> None:
        with self._lock:
            self._heartbeat_due_s = 0.0
        self._source.outbox.wakeup.set()

    def tick(self, elapsed_s: float) -> None:
        source = self._source
        if source.capacity() != self._capacity or source.batch_capacity() != self._batch_capacity:
            source.outbox.wakeup.set()
        if self._unanswered:
            self._silence_s += elapsed_s
        is_excused = (
            self._silence_s <= self._slow_timeout_s and time.monotonic() < self._slow_until_s
        )
        if self._silence_s > SILENCE_TIMEOUT_S and not is_excused:
            self.fell_silent = True
            self.cancel()

    def stop_sending(self) -> None:
        """Half-close the call."""
        with self._lock:
            self._sending = False
        self._source.outbox.wakeup.set()

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        """After this, the stream takes no report and delivers no task."""
        self.cancel()
        self.stop_sending()
        self._channel.close()

    def _requests(self, hello: Hello) -> Iterator[WorkRequest]:
        outbox = self._source.outbox
        # The list of held leases can be large, so no report goes with it.
        request = WorkRequest(hello=hello)
        with self._lock:
            self._add_status(request)
        yield request
        while self._sending:
            if not outbox.unsent:
                outbox.wakeup.wait(self._heartbeat_due_s - time.monotonic())
            if (linger_s := self._linger_s()) > 0:
                time.sleep(linger_s)
            with self._lock:
                if not self._sending:
                    return
                outbox.wakeup.clear()
                request = outbox.take()
                has_status = self._add_status(request)
            if request.reports:
                self._reported_s = time.monotonic()
            if has_status or request.reports:
                yield request

    def _linger_s(self) -> float:
        """How long to let the next batch of reports grow."""
        source, outbox = self._source, self._source.outbox
        if not outbox.unsent:
            return 0
        if outbox.unsent < source.backlog():
            return _LINGER_S
        # A report frees capacity, so it does not wait if that is getting short.
        if outbox.may_wait and 2 * len(outbox.held) < sum(source.capacity()):
            return self._reported_s + REPORT_SPACING_S - time.monotonic()
        return 0

    def _add_status(self, request: WorkRequest) -> bool:
        """Add the capacity if it has changed, and a heartbeat if one is due."""
        capacity, batches = self._source.capacity(), self._source.batch_capacity()
        changed = capacity != self._capacity or batches != self._batch_capacity
        if changed:
            self._capacity, self._batch_capacity = capacity, batches
            slots, prefetch = capacity
            reserved = min(self._source.reserved, slots)
            request.capacity.CopyFrom(Capacity(slots=slots, prefetch=prefetch, reserved=reserved))
            if batches is not None:
                request.capacity.MergeFrom(batches)
        now_s = time.monotonic()
        if now_s < self._heartbeat_due_s:
            return changed
        request.heartbeat = next(self._source.heartbeat_numbers)
        if not request.HasField("hello"):
            request.updates.extend(self._updates.changes(self._source.under_way()))
        request.MergeFrom(WorkRequest(resources=self._source.resources.latest))
        self._unanswered[request.heartbeat] = now_s, capacity
        self._heartbeat_due_s = now_s + self._source.heartbeat_interval_s
        return True
