"""Lateness while a cluster's only partition splits, with few pending tasks and with a million.

The latest task measures the pause, which should be the same at both sizes.
"""

import time
from dataclasses import replace

from benchmarks.trials.maintenance import under_load
from benchmarks.trials.trial import SETTLE_S, Rows, Trial
from raftsched import Client, FailedPrecondition
from raftsched.bench.rig import Figures
from raftsched.bench.samples import evenly, samples
from raftsched.bench.workloads import DAY_S, Measurement
from raftsched.local_cluster import LocalCluster

# The pending tasks, and the seconds of load within which their split must finish.
SIZES = {"split-10k": (10_000, 30), "split-1m": (1_000_000, 360)}


def splitting(trial: Trial) -> Rows:
    for round in range(trial.rounds):
        for name, (pending, seconds) in SIZES.items():
            with LocalCluster(trial.cluster.directory / f"{name}-{round}", partitions=1) as cluster:
                own = replace(trial, cluster=cluster)
                fill(own, trial.scaled(pending))
                yield name, split_under_load(own, seconds)


def fill(trial: Trial, count: int) -> None:
    with trial.rig() as rig, rig.progress(f"Submitting {count:,} tasks", None):
        due_times_s = evenly(count, time.time() + DAY_S, 10)
        rig.producer.submit_bulk(samples(0, due_times_s, random_ids=False))


def split_under_load(trial: Trial, seconds: int) -> Measurement:
    with Client(trial.cluster.endpoints) as client:
        before = {queue.name: queue.pending for queue in client.queues() if queue.pending}

        def split() -> Figures:
            try:
                client.wait_for_plan(client.split_partition(1), seconds + SETTLE_S)
            except TimeoutError as error:
                raise FailedPrecondition(str(error)) from None
            return trial.memory()

        measured = under_load(trial, seconds, split)
        after = sum(queue.pending for queue in client.queues() if queue.name in before)
    pending = sum(before.values())
    counts = {"pending": pending, "pending_changed": abs(after - pending)}
    return Measurement(counts | measured.figures, measured.void)
