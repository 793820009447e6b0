"""Celery's client and worker: `python -m benchmarks.peers.celery_roles PORT client|worker`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from celery import Celery  # type: ignore[import-not-found]

from raftsched.addresses import LOOPBACK
from raftsched.bench.roles import serve_client, serve_worker
from raftsched.bench.runs import recorder
from raftsched.bench.samples import Sample

TASK_NAME = "bench"
THREADS = 8
WORKER_ARGUMENTS = [
    *("--quiet", "worker", "--loglevel=ERROR", "--pool=solo", "--concurrency=2"),
    *("--without-gossip", "--without-mingle", "--without-heartbeat"),
]


class CeleryProducer:
    def __init__(self, app: Celery) -> None:
        self._task = app.tasks[TASK_NAME]
        self._threads = ThreadPoolExecutor(THREADS)

    def submit_one(self, sample: Sample) -> None:
        eta = datetime.fromtimestamp(sample.payload["due_s"], UTC)
        self._task.apply_async(kwargs=sample.payload, eta=eta, task_id=sample.id)

    def submit_now(self, sample: Sample) -> None:
        self._task.apply_async(kwargs=sample.payload, task_id=sample.id)

    def submit_bulk(self, samples: list[Sample]) -> None:
        """Celery has no bulk call. Calls from several threads at least share Redis's syncs."""
        self.submit_concurrently(samples)

    def submit_concurrently(self, samples: list[Sample]) -> None:
        list(self._threads.map(self.submit_one, samples))

    def count_unfinished(self) -> None:
        """Celery keeps no results here, so it cannot tell."""


def main(port: str, role: str) -> None:
    app, record = Celery("bench", broker=f"redis://{LOOPBACK}:{port}/0"), recorder()
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64)
    # A worker starts ten due tasks and then sleeps until Redis answers, by default for a second.
    app.conf.broker_transport_options = {"polling_interval": 0.001}

    def handle(n: int, due_s: float, user: int, order: str, template: str) -> None:
        record(n, due_s)

    app.task(name=TASK_NAME)(handle)
    if role == "worker":
        serve_worker(lambda: app.worker_main(WORKER_ARGUMENTS))
    else:
        serve_client(CeleryProducer(app))


if __name__ == "__main__":
    main(*sys.argv[1:])
