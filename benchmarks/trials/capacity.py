"""Measures what an idle node costs, and how throughput grows with the number of workers."""

import time
from collections.abc import Sequence

from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.processes import cpu_s
from raftsched.bench.workloads import Load, Measurement, herd

IDLE_S = 10
WORKER_COUNTS = (1, 2, 4, 8)
WORK_S = 0.05
TASKS_A_WORKER = 1000


def idle(trial: Trial) -> Rows:
    """Measure the share of a core that the busiest node uses when there is no work."""
    duration_s = trial.scaled(IDLE_S)
    pids = [node.process.pid for node in trial.cluster.nodes if node.process]
    trial.wait_until_balanced()
    before_s = [cpu_s(pid) for pid in pids]
    time.sleep(duration_s)
    used_s = max(cpu_s(pid) - earlier_s for pid, earlier_s in zip(pids, before_s, strict=True))
    yield "idle", Measurement({"cpu_percent": used_s / duration_s * 100} | trial.memory())


def scaling(trial: Trial, worker_counts: Sequence[int] = WORKER_COUNTS) -> Rows:
    """Run a herd on more and more workers, each with 16 slots and a handler that takes 50 ms."""
    with trial.rig(WORK_S) as rig:
        for workers in worker_counts:
            tasks = workers * trial.scaled(TASKS_A_WORKER, least=4)
            yield f"workers-{workers}", herd(rig, Load(tasks, workers, lead=trial.lead))
