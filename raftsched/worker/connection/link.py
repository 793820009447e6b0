"""Keeps one stream open to some node of the cluster."""

import itertools
import logging
import random
import threading
import time
from typing import Protocol

import grpc

from raftsched.client.settings import Settings
from raftsched.client.transport.channels import Credentials
from raftsched.client.transport.grpc_transport import tls_failure_in
from raftsched.errors import error_from
from raftsched.v1.worker_service_pb2 import HeldItems, Hello, Lease, Worker, WorkResponse
from raftsched.worker.connection.stream import Source, Stream
from raftsched.worker.execution.attempt import LeaseKey

logger = logging.getLogger("raftsched.worker.link")

# These errors end the worker, since no other node would answer differently.
_FATAL = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
}
# The backoff after every node has failed in turn.
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.5
# A stream that lasted this long has shown that the cluster is up.
_HEALTHY_S = 1.0
# A worker that comes back this soon to a node that fell silent has found no better one, so it gives
# the node longer. Each new stream repeats the open reports, which makes a slow cluster slower.
_SLOW_NODE_MEMORY_S = 30.0
_CLOSE_WAIT_S = 0.25
_REPEAT_LOG_S = 60


class Receiver(Source, Protocol):
    """The session as the link sees it: it feeds a stream and takes the responses."""

    def receive(self, stream: Stream, response: WorkResponse) -> None: ...

    def held_items(self) -> dict[tuple[str, str], set[LeaseKey]]:
        """The unreported items of batch handlers, by queue and type."""


class Link:
    """Connects to one node after another, on a thread of its own.

    That one thread both opens and reads each stream. So no task from an old stream can arrive after
    the held leases have been listed in the next stream's Hello.
    """

    def __init__(self, settings: Settings, worker: Worker, receiver: Receiver) -> None:
        self.stream: Stream | None = None
        self.failure: BaseException | None = None
        self._settings = settings
        self._credentials = Credentials(settings)
        self._worker = worker
        self._receiver = receiver
        # By endpoint: what was wrong with its TLS, if anything, and when that was logged.
        self._logged_failures: dict[str, tuple[str, float]] = {}
        self._slow_until_s: dict[str, float] = {}  # by endpoint
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raftsched-link", daemon=True)

    def open(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            stream = self.stream
        if stream is not None:
            stream.stop_sending()
            self._thread.join(_CLOSE_WAIT_S)
            stream.cancel()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._reconnect_until_closed()
        except BaseException as error:
            self.failure = error

    def _reconnect_until_closed(self) -> None:
        # Each worker has its own order, which spreads workers over the nodes.
        endpoints = random.sample(self._settings.endpoints, len(self._settings.endpoints))
        failures = 0
        pause_s = _FIRST_PAUSE_S
        for number, endpoint in enumerate(itertools.cycle(endpoints), start=1):
            opened_s = time.monotonic()
            if self._use_stream(endpoint, number) and time.monotonic() - opened_s > _HEALTHY_S:
                failures, pause_s = 0, _FIRST_PAUSE_S
            failures += 1
            if failures % len(endpoints) == 0:
                self._closing.wait(pause_s * random.uniform(0.5, 1))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            if self._closing.is_set():
                return

    def _use_stream(self, endpoint: str, number: int) -> bool:
        """Open a stream and read it until it ends. Return whether the node ever answered."""
        outbox = self._receiver.outbox
        outbox.rewind()
        # A worker with one tenant omits its name, so that the most leases it may hold fit in a
        # call.
        is_shared = bool(self._worker.tenants)

        def leases(keys: set[LeaseKey]) -> list[Lease]:
            return [
                Lease(task_id=task_id, fencing_token=token, tenant=tenant if is_shared else "")
                for task_id, token, tenant in keys
            ]

        items = self._receiver.held_items()
        hello = Hello(
            worker=self._worker,
            stream_number=number,
            held=leases(outbox.held.difference(*items.values())),
            held_items=[
                HeldItems(queue=queue, type=task_type, leases=leases(keys))
                for (queue, task_type), keys in items.items()
            ],
        )
        with self._lock:
            if self._closing.is_set():
                return False
            slow_until_s = self._slow_until_s.get(endpoint, 0.0)
            stream = Stream(self._credentials, endpoint, hello, self._receiver, slow_until_s)
            self.stream = stream
        answered = False
        cause = "the node ended the stream"
        try:
            for response in stream.responses():
                if not answered:
                    answered = True
                    self._logged_failures.pop(endpoint, None)
                    logger.info("worker %s connected to %s", self._worker.name, endpoint)
                self._receiver.receive(stream, response)
        except grpc.RpcError as error:
            if error.code() in _FATAL:
                message = f"{endpoint} refused the worker: {error.details()}"
                raise error_from(error.code().value[0], error.code().name, message) from None
            cause = "it does not answer" if stream.fell_silent else str(error.details())
        finally:
            self.stream = None
            stream.close()
        if answered and stream.fell_silent:
            self._slow_until_s[endpoint] = time.monotonic() + _SLOW_NODE_MEMORY_S
        if not self._closing.is_set():
            self._log_disconnect(endpoint, cause)
        return answered

    def _log_disconnect(self, endpoint: str, cause: str) -> None:
        """Log a failed connection, at most once a minute for each node unless TLS fails anew."""
        tls_failure, now_s = tls_failure_in(cause), time.monotonic()
        if endpoint in self._logged_failures:
            logged, logged_s = self._logged_failures[endpoint]
            if tls_failure in ("", logged) and now_s - logged_s < _REPEAT_LOG_S:
                return
        self._logged_failures[endpoint] = tls_failure, now_s
        level = logging.ERROR if tls_failure else logging.WARNING
        message = "no stream to %s (%s); still trying every endpoint"
        logger.log(level, message, endpoint, tls_failure or cause)
