"""Measures what an idle node costs, and how throughput grows with the number of workers."""

import asyncio
import time
from collections.abc import Sequence
from itertools import cycle, islice

import psutil

from benchmarks.trials.holder import Holder
from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.processes import cpu_s
from raftsched.bench.workloads import Load, Measurement, herd
from raftsched.limits import SECOND_US
from raftsched.node.replication.compaction import FLUSH_INTERVAL_US

IDLE_S = 10
IDLE_WORKERS = 30
SETTLE_S = 6
WORKER_COUNTS = (1, 2, 4, 8)
WORK_S = 0.05
TASKS_A_WORKER = 1000


def idle(trial: Trial) -> Rows:
    """Measure the share of a core that the busiest node uses when there is no work."""
    trial.wait_until_balanced()
    yield "idle", Measurement({"cpu_percent": _cpu_percent(trial)} | trial.memory())


def idle_partitions(trial: Trial) -> Rows:
    """Like `idle`, for a cluster of many partitions, and then with idle workers too."""

    async def with_workers() -> float:
        addresses = [node.address for node in trial.cluster.nodes]
        streams = [
            asyncio.create_task(Holder("idle", slots=16, lease_s=4).run([address]))
            for address in islice(cycle(addresses), IDLE_WORKERS)
        ]
        await asyncio.sleep(trial.scale * SETTLE_S)
        percent = await asyncio.to_thread(_cpu_percent, trial)
        for stream in streams:
            if not stream.cancel():
                stream.result()
        return percent

    trial.wait_until_balanced()
    # Each replica flushes what `init` wrote, once, which is no part of being idle.
    time.sleep(trial.scale * (FLUSH_INTERVAL_US / SECOND_US + SETTLE_S))
    files = max(psutil.Process(pid).num_fds() for pid in _pids(trial))
    figures = {"cpu_percent": _cpu_percent(trial), "open_files": files} | trial.memory()
    figures["with_workers_cpu_percent"] = asyncio.run(with_workers())
    yield "idle-256", Measurement(figures)


def _pids(trial: Trial) -> list[int]:
    return [node.process.pid for node in trial.cluster.nodes if node.process]


def _cpu_percent(trial: Trial) -> float:
    duration_s, pids = trial.scaled(IDLE_S), _pids(trial)
    before_s = [cpu_s(pid) for pid in pids]
    time.sleep(duration_s)
    used_s = max(cpu_s(pid) - earlier_s for pid, earlier_s in zip(pids, before_s, strict=True))
    return used_s / duration_s * 100


def scaling(trial: Trial, worker_counts: Sequence[int] = WORKER_COUNTS) -> Rows:
    """Run a herd on more and more workers, each with 16 slots and a handler that takes 50 ms."""
    with trial.rig(WORK_S) as rig:
        for workers in worker_counts:
            tasks = workers * trial.scaled(TASKS_A_WORKER, least=4)
            yield f"workers-{workers}", herd(rig, Load(tasks, workers, lead=trial.lead))
