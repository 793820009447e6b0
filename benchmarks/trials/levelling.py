"""Steady load with a short retention: disk and memory must stop growing.

Compaction makes the disk's use a sawtooth, so this compares the peaks of the last two thirds.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.trials.growth import allocated_bytes
from benchmarks.trials.soak import submit_steadily
from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.workloads import judged

DURATION_S = 300
PER_S = 4000
RETENTION_S = 20
SAMPLES = 300


def levelling(trial: Trial) -> Rows:
    duration_s = trial.scaled(DURATION_S)
    disk_mb, rss_mb = [], []
    with trial.rig(retention_s=trial.scaled(RETENTION_S)) as rig, ThreadPoolExecutor(1) as thread:
        rig.start_workers(1)
        runs = rig.expect(PER_S * duration_s)
        submitting = thread.submit(submit_steadily, rig, runs, time.time(), PER_S)
        while wait([submitting], duration_s / SAMPLES).not_done:
            disk_mb.append(max(allocated_bytes(n.data_dir) for n in trial.cluster.nodes) / 1e6)
            rss_mb.append(trial.memory()["rss_mb"])
        submitting.result()
        kept = sum(queue.succeeded for queue in rig.client.queues() if queue.name == rig.queue)
        rig.finish(runs)
    figures = runs.counts() | {"history_kept": kept}
    for name, values in (("disk_mb", disk_mb), ("rss_mb", rss_mb)):
        third = max(len(values) // 3, 1)
        figures[f"middle_{name}"] = max(values[-2 * third :][:third])
        figures[f"last_{name}"] = max(values[-third:])
    yield "levelling", judged(figures)
