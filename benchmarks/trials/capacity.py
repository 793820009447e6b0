"""What a node costs with no work, and how capacity grows with workers."""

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
    """The busiest node's share of a core."""
    duration_s = trial.scaled(IDLE_S)
    pids = [node.process.pid for node in trial.cluster.nodes if node.process]
    trial.wait_until_balanced()
    before_s = [cpu_s(pid) for pid in pids]
    time.sleep(duration_s)
    used_s = max(cpu_s(pid) - earlier_s for pid, earlier_s in zip(pids, before_s, strict=True))
    yield "idle", Measurement({"cpu_percent": used_s / duration_s * 100} | trial.memory())


def scaling(trial: Trial, worker_counts: Sequence[int] = WORKER_COUNTS) -> Rows:
    """A herd for ever more workers, whose handlers take 50 ms in each of the default 16 slots."""
    with trial.rig(WORK_S) as rig:
        for workers in worker_counts:
            tasks = workers * trial.scaled(TASKS_A_WORKER, least=4)
            yield f"workers-{workers}", herd(rig, Load(tasks, workers, lead=trial.lead))
