"""One cluster, grown from one million pending tasks to ten million.

Five million of them are due, in a queue with no worker. The others fall due from tomorrow on. All
have generated ids. Lateness and failover are measured on another queue.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from benchmarks.trials.dashboard import browsing
from benchmarks.trials.failover import after_kill
from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.rig import ClusterRig, Figures
from raftsched.bench.samples import evenly, samples
from raftsched.bench.workloads import DAY_S, Load, Measurement, lateness

FIRST = 1_000_000
BACKLOG = 5_000_000
LAST = 4_000_000
PROBES = 1600


def growth(trial: Trial) -> Rows:
    first, backlog, last = map(trial.scaled, (FIRST, BACKLOG, LAST))
    with trial.rig() as future, trial.rig() as overdue, trial.rig() as probe:

        def probed() -> Measurement:
            return lateness(probe, Load(trial.scaled(PROBES, least=20), lead=trial.lead))

        def survey(loading: Figures) -> Measurement:
            pending = sum(rig.producer.count_unfinished() for rig in (future, overdue))
            late = probed()
            figures = {"pending": pending} | loading | trial.memory() | _disk(trial, pending)
            return Measurement(figures | late.figures, late.void)

        def kills(name: str) -> Rows:
            return ((name, after_kill(trial, probe)) for _ in range(trial.rounds))

        now_s = time.time()
        yield "pending-1m", survey(_load(trial, future, first, evenly(first, now_s + DAY_S, 10)))
        yield from kills("kill-1m")
        due_times_s = evenly(backlog, now_s - DAY_S, backlog / DAY_S)
        yield "backlog-5m", survey(_load(trial, overdue, backlog, due_times_s))
        due_times_s = evenly(last, now_s + DAY_S + first / 10, 10)
        yield "pending-10m", survey(_load(trial, future, last, due_times_s))
        with browsing(trial) as pages:
            late = probed()
        slowest = {"slowest_page_ms": max(pages.values())}
        yield "dashboard-10m", Measurement(pages | slowest | late.figures, late.void)
        yield from kills("kill-10m")


def _load(trial: Trial, rig: ClusterRig, count: int, due_times_s: Iterable[float]) -> Figures:
    trial.wait_until_balanced()
    terms, start_s = trial.terms(), time.monotonic()
    tasks = samples(rig.expect(count).numbers.start, due_times_s, random_ids=False)
    with rig.progress(f"Submitting {count:,} tasks", count) as advance:
        for done, _ in enumerate(rig.producer.submit_each(tasks)):
            if done % 10_000 == 0:
                advance(done)
    per_s = count / (time.monotonic() - start_s)
    return {"submit_per_s": per_s, "elections": trial.terms() - terms}


def _disk(trial: Trial, pending: int) -> Figures:
    """Disk bytes per task on the fullest node, with and without the Raft log."""
    directories = [node.data_dir for node in trial.cluster.nodes]
    return {
        "disk_bytes_a_task": max(map(allocated_bytes, directories)) / pending,
        "state_bytes_a_task": max(allocated_bytes(d / "state") for d in directories) / pending,
    }


def allocated_bytes(directory: Path) -> int:
    by_inode = {}  # Checkpoints are hard links.
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # A compaction may delete the file meanwhile.
                stat = Path(parent, name).stat()
                by_inode[stat.st_ino] = stat.st_blocks * 512
    return sum(by_inode.values())
