"""Nodes with a round trip of 80 ms between them, and a client and a worker that are near all.

It measures the lateness of tasks that were submitted ahead and of schedules' runs, and the time
that a step of a chain takes.
"""

import time
from dataclasses import replace
from pathlib import Path

from benchmarks.trials import distant_node
from benchmarks.trials.recurring import put_schedules
from benchmarks.trials.trial import Rows, Trial
from benchmarks.trials.workflows import run_chain
from raftsched.bench.rig import ClusterRig
from raftsched.bench.samples import evenly
from raftsched.bench.workloads import Load, Measurement, judged, lateness
from raftsched.local_cluster import LocalCluster

TASKS = 250
TASKS_PER_S = 50
TICKS = 20
TICKS_PER_S = 4
TICK_LEAD_S = 1.5
CHAIN = 20


class DistantCluster(LocalCluster):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        for node in self.nodes:
            node.command[node.command.index("-m") + 1] = distant_node.__name__


def distant(trial: Trial) -> Rows:
    def with_round_trip(measured: Measurement) -> Measurement:
        figures = measured.figures | {"round_trip_ms": 2000 * distant_node.DELAY_S}
        return replace(measured, figures=figures)

    with trial.rig() as rig:
        trial.wait_until_balanced()
        load = Load(trial.scaled(TASKS, least=5), per_s=TASKS_PER_S, lead=trial.lead)
        yield "distant-lateness", with_round_trip(lateness(rig, load))
        yield "distant-ticks", with_round_trip(_ticks(trial, rig))
        yield "distant-chain", with_round_trip(run_chain(rig, trial.scaled(CHAIN, least=3)))


def _ticks(trial: Trial, rig: ClusterRig) -> Measurement:
    runs = rig.expect(trial.scaled(TICKS, least=2))
    start_s = int(time.time() + trial.lead * TICK_LEAD_S) + 1
    # A rule names whole seconds.
    ticks_s = map(int, evenly(len(runs.numbers), start_s, TICKS_PER_S))
    put_schedules(rig, runs.numbers, ticks_s, jitter=0)
    if (slack_s := start_s - time.time()) < 0:
        return judged({}, slack_s)
    rig.finish(runs)
    return judged(runs.counts() | runs.lateness())
