"""Lateness while a node catches up from a large checkpoint, and during a rolling restart."""

import os
import shutil
import time
from collections.abc import Callable
from datetime import timedelta

from benchmarks.trials.trial import SETTLE_S, Rows, Trial
from raftsched import Client, FailedPrecondition, NewTask, ids, limits
from raftsched.bench.rig import Figures
from raftsched.bench.workloads import Load, Measurement, lateness

CHECKPOINT_BYTES = 1024 * limits.MIB
PER_S = 1000
CATCH_UP_S = 45
RESTARTS_S = 15


def catch_up(trial: Trial) -> Rows:
    """Fill one partition, then wipe a node and let it be rebuilt at the default transfer rate."""
    count = trial.scaled(CHECKPOINT_BYTES // limits.MAX_PAYLOAD_BYTES)
    key, victim = ids.new_id(), trial.cluster.nodes[-1]
    ballast = (
        NewTask("ballast", os.urandom(limits.MAX_PAYLOAD_BYTES), key=key, delay=timedelta(days=1))
        for _ in range(count)
    )
    with Client(trial.cluster.endpoints, timeout=SETTLE_S) as client:
        for outcome in client.submit_each(ballast):
            if error := getattr(outcome, "error", None):
                raise error
    victim.stop()
    shutil.rmtree(victim.data_dir)

    def rebuild() -> Figures:
        victim.start()
        _settle(trial)
        stored = sum(file.stat().st_size for file in victim.data_dir.glob("state/*/*.sst"))
        return {"state_mb": stored / 1e6} | trial.memory()

    yield "catch-up", under_load(trial, CATCH_UP_S, rebuild)


def rolling_restart(trial: Trial) -> Rows:
    def restart_each() -> Figures:
        for node in trial.cluster.nodes:
            node.stop()
            node.start()
            node.wait_until_serving()
            _settle(trial)
        return {}

    for _ in range(trial.rounds):
        trial.wait_until_balanced()
        yield "rolling-restart", under_load(trial, RESTARTS_S, restart_each)


def _settle(trial: Trial) -> None:
    with Client(trial.cluster.endpoints) as client:
        try:
            client.wait_until_settled(SETTLE_S, nodes=len(trial.cluster.nodes))
        except TimeoutError as error:
            raise FailedPrecondition(str(error)) from None


def under_load(trial: Trial, seconds: int, work: Callable[[], Figures]) -> Measurement:
    figures: Figures = {}

    def timed_work() -> None:
        start_s = time.monotonic()
        figures.update(work(), took_s=time.monotonic() - start_s)

    tasks = trial.scaled(seconds * PER_S, least=300)
    with trial.rig() as rig:
        late = lateness(rig, Load(tasks, per_s=PER_S, lead=trial.lead), timed_work)
    # Nodes were restarted, so their CPU times before and after cannot be compared.
    figures |= {name: value for name, value in late.figures.items() if "cpu" not in name}
    overrun_s = figures["took_s"] - tasks / PER_S
    void = f"the work overran the load by {overrun_s:.1f} s" if overrun_s > 0 else None
    return Measurement(figures, late.void or void)
