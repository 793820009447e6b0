"""The gap in firing when a leader is lost: the worst lateness of tasks due a millisecond apart.

The victim leads its share of the partitions and also holds the worker's stream. The silent cut is a
SIGSTOP: as behind a cut cable, its connections stay open and nothing answers on them.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.trials.trial import Rows, Trial, wait_until
from raftsched.bench.rig import ClusterRig
from raftsched.bench.workloads import Load, Measurement, lateness
from raftsched.local_cluster import LocalNode

PER_S = 1000
TASKS = 2000


def failover(trial: Trial) -> Rows:
    with trial.rig() as rig:
        for _ in range(trial.rounds):
            yield "kill", after_kill(trial, rig)
            yield "silent-cut", _after_silent_cut(trial, rig)


def after_kill(trial: Trial, rig: ClusterRig) -> Measurement:
    """Measure the gap after a SIGKILL. Then restart the killed node, and time that too."""
    victim = _victim(trial, rig)
    measured = _gap(trial, rig, victim.kill)
    return replace(measured, figures=measured.figures | {"restart_s": trial.restart(victim)})


def _after_silent_cut(trial: Trial, rig: ClusterRig) -> Measurement:
    process = _victim(trial, rig).process
    assert process is not None
    try:
        return _gap(trial, rig, lambda: process.send_signal(signal.SIGSTOP))
    finally:
        process.send_signal(signal.SIGCONT)


def _victim(trial: Trial, rig: ClusterRig) -> LocalNode:
    def gateways() -> set[str]:
        return {worker.node for worker in rig.client.workers() if rig.queue in worker.queues}

    rig.start_workers(1)
    trial.wait_until_balanced()
    wait_until(lambda: len(gateways()) == 1, "the worker to connect")
    (address,) = gateways()
    return next(node for node in trial.cluster.nodes if node.address == address)


def _gap(trial: Trial, rig: ClusterRig, fault: Callable[[], None]) -> Measurement:
    def strike() -> None:
        time.sleep(tasks / PER_S / 4)
        fault()

    tasks = trial.scaled(TASKS, least=300)
    measured = lateness(rig, Load(tasks, per_s=PER_S, lead=trial.lead), strike)
    figures = {name: measured.figures[name] for name in ("tasks", "missing", "early", "repeated")}
    if measured.void is None:
        figures["gap_s"] = measured.figures["late_max_ms"] / 1000
    return replace(measured, figures=figures)
