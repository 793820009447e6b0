"""How soon after a commit to Postgres a relay stores the task, and how fast it clears a backlog.

A row counts as delivered when the relay has deleted it, which follows the cluster's answer.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import raftsched
from benchmarks.peers.servers import postgres
from benchmarks.trials.trial import SETTLE_S, Rows, Trial
from raftsched.addresses import LOOPBACK
from raftsched.bench.workloads import Measurement
from raftsched.local_cluster import free_port

COMMITS = 500
PAUSE_S = 0.01
BACKLOG = 50_000


def outbox(trial: Trial) -> Rows:
    import psycopg

    app, port = raftsched.App(trial.cluster.endpoints), free_port()
    url = f"postgresql://bench@{LOOPBACK}:{port}/postgres"

    @app.task
    def note(number: int) -> None: ...

    with (
        tempfile.TemporaryDirectory() as directory,
        postgres(Path(directory), port),
        psycopg.connect(url) as writer,
        psycopg.connect(url, autocommit=True) as watcher,
        app.client,
    ):
        raftsched.outbox.create_table(writer)
        with _relay(url, trial.cluster.endpoints):
            note.submit_in(writer, 0)
            _commit_and_wait(writer, watcher, 0.01)  # The relay has now started.
            commits, delays_ms = trial.scaled(COMMITS, 2), []
            for number in range(commits):
                time.sleep(PAUSE_S)
                note.submit_in(writer, number)
                delays_ms.append(1000 * _commit_and_wait(writer, watcher, 0.0005))
            figures = {"p50_ms": statistics.median(delays_ms), "max_ms": max(delays_ms)}
            yield "outbox-latency", Measurement(figures)

            backlog = trial.scaled(BACKLOG)
            for row, keys in (("outbox-backlog", backlog), ("outbox-one-key", 1)):
                for number in range(backlog):
                    note.options(key=number % keys).submit_in(writer, number)
                per_s = backlog / _commit_and_wait(writer, watcher, 0.02)
                yield row, Measurement({"per_s": per_s})
        stored, written = sum(q.pending for q in app.client.queues()), 1 + commits + 2 * backlog
        if stored != written:
            raise raftsched.FailedPrecondition(f"{written} rows made {stored} tasks")


def _commit_and_wait(writer: Any, watcher: Any, poll_s: float) -> float:
    """The seconds from the commit until the table is empty."""
    writer.commit()
    start_s = time.monotonic()
    while watcher.execute("SELECT max(position) FROM raftsched_outbox").fetchone()[0]:
        if time.monotonic() - start_s > SETTLE_S:
            raise raftsched.FailedPrecondition("the relay did not empty the table")
        time.sleep(poll_s)
    return time.monotonic() - start_s


@contextmanager
def _relay(url: str, endpoints: str) -> Iterator[None]:
    command = [sys.executable, "-m", "raftsched", "outbox", "relay", url, "--endpoints", endpoints]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()
