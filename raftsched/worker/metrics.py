"""Serves a worker's Prometheus metrics and health probes over HTTP."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from raftsched.addresses import Address
from raftsched.buckets import BOUNDS_S
from raftsched.v1.task_pb2 import OUTCOME_SUCCEEDED, Outcome
from raftsched.worker.execution.attempt import Attempt
from raftsched.worker.execution.invoke import Ending

_GAUGES = {
    "slots": "Handlers that it can run at once.",
    "running": "Handlers that are running.",
    "waiting": "Tasks that wait in it for a slot.",
    "ready": "1 if it has a stream and is not draining.",
}
_BATCH_SIZES = 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000


class WorkerMetrics:
    """The worker's metrics. Labels are its own types and queues, so the series are bounded."""

    def __init__(self, readings: Callable[[], Mapping[str, float]]) -> None:
        self._readings = readings
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._gauges = {
            name: Gauge(f"raftsched_worker_{name}", help, registry=registry)
            for name, help in _GAUGES.items()
        }
        self._attempts = Counter(
            "raftsched_worker_attempts",
            "Attempts that ended.",
            ["type", "outcome"],
            registry=registry,
        )
        self._run = Histogram(
            "raftsched_worker_run_seconds",
            "Handlers' run times.",
            ["type"],
            registry=registry,
            buckets=BOUNDS_S,
        )
        self._lateness = Histogram(
            "raftsched_worker_lateness_seconds",
            "From due to started.",
            ["queue"],
            registry=registry,
            buckets=BOUNDS_S,
        )
        self._batch_size = Histogram(
            "raftsched_worker_batch_size",
            "Items in each call of a batch handler.",
            ["type"],
            registry=registry,
            buckets=_BATCH_SIZES,
        )

    def observe_batch(self, task_type: str, size: int) -> None:
        self._batch_size.labels(task_type).observe(size)

    def observe(self, attempt: Attempt, ending: Ending) -> None:
        outcome = OUTCOME_SUCCEEDED if isinstance(ending, bytes) else ending.outcome
        self._attempts.labels(
            attempt.type, Outcome.Name(outcome).removeprefix("OUTCOME_").lower()
        ).inc()
        if attempt.started:
            self._run.labels(attempt.type).observe(ran_s := time.monotonic() - attempt.started_s)
            late_s = time.time() - ran_s - attempt.due_time.timestamp()
            self._lateness.labels(attempt.queue).observe(max(late_s, 0))

    @contextlib.contextmanager
    def served_at(self, address: Address) -> Iterator[None]:
        answer_to = self._answer_to

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, body = answer_to(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_LATEST)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                """Do not log scrapes and probes."""

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

        address.check_free("--metrics-listen")
        with Server(address, Handler) as server:
            threading.Thread(
                target=server.serve_forever, name="raftsched-http", daemon=True
            ).start()
            try:
                yield
            finally:
                server.shutdown()

    def _answer_to(self, path: str) -> tuple[int, bytes]:
        match path:
            case "/metrics":
                for name, value in self._readings().items():
                    self._gauges[name].set(value)
                return 200, generate_latest(self._registry)
            case "/healthz":
                return 200, b"ok\n"
            case "/readyz":
                return (200, b"ready\n") if self._readings()["ready"] else (503, b"not ready\n")
        return 404, b"There are /metrics, /healthz and /readyz.\n"
