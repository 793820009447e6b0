"""A chain of 1,000 steps; and 100,000 workflows registered, then fan-outs of 10,000 with a join.

A fan-out is either one step in 10,000 shards, or 10,000 steps. Each is run over and over while
other tasks, with a queue and a worker of their own, fall due at a steady rate.
"""

import statistics
import time
from itertools import islice, repeat
from typing import Any

from benchmarks.trials.trial import SETTLE_S, Rows, Trial
from raftsched import NewWorkflow, Step
from raftsched.bench.rig import ClusterRig
from raftsched.bench.samples import samples
from raftsched.bench.sdk_roles import TASK_TYPE
from raftsched.bench.workloads import Load, Measurement, judged, lateness

REGISTERED = 100_000
CHAIN = 1000
WIDTH = 10_000
PROBES = 1600
PUT_STEP = 10_000


def chain(trial: Trial) -> Rows:
    with trial.rig() as rig:
        trial.wait_until_balanced()
        rig.start_workers(1)
        yield "chain", run_chain(rig, trial.scaled(CHAIN, least=3))


def workflows(trial: Trial) -> Rows:
    with trial.rig() as rig, trial.rig() as others:
        trial.wait_until_balanced()
        rig.start_workers(1)
        yield "workflows-100k", _registered(trial, rig, trial.scaled(REGISTERED))
        width = trial.scaled(WIDTH, least=4)
        [first, wide, join] = _payloads(rig, 3)
        start = _step(rig, "start", first)
        shards = [_step(rig, "wide", wide, depends_on=start, shards=width)]
        # The payload is small because a workflow's size limit leaves each step about 200 bytes. The
        # limit on steps includes the first and the last.
        small = {
            "n": rig.expect(1).numbers.start,
            "due_s": 0,
            "user": 0,
            "order": "",
            "template": "",
        }
        steps = [_step(rig, f"s{n}", small, depends_on=start) for n in range(width - 2)]
        for row, middle in ("fan-out-shards", shards), ("fan-out-steps", steps):
            graph = [start, *middle, _step(rig, "join", join, depends_on=middle)]
            rig.client.put_workflow(row, graph)
            yield row, _fan_out(trial, rig, others, row, width)


def _registered(trial: Trial, rig: ClusterRig, count: int) -> Measurement:
    [payload], terms, before = _payloads(rig, 1), trial.terms(), trial.memory()
    steps = [
        extract := _step(rig, "extract", payload),
        charge := _step(rig, "charge", payload, depends_on=extract, shards=16),
        _step(rig, "report", payload, depends_on=charge),
    ]
    wanted = (NewWorkflow(f"billing-{number}", steps) for number in range(count))
    start_s = time.monotonic()
    while results := rig.client.put_workflows(islice(wanted, PUT_STEP)):
        for result in results:
            if result.error is not None:
                raise result.error
    figures = {"workflows": count, "put_per_s": count / (time.monotonic() - start_s)}
    runs_s = [_run(rig, f"billing-{number}") for number in range(0, count, count // 20 or 1)]
    figures |= {"run_p50_ms": 1000 * statistics.median(runs_s), "elections": trial.terms() - terms}
    return Measurement(figures | trial.memory() | {"rss_before_mb": before["rss_mb"]})


def run_chain(rig: ClusterRig, length: int) -> Measurement:
    runs = rig.expect(length)
    payloads = samples(runs.numbers.start, repeat(0.0, length), random_ids=False)
    steps = [
        _step(rig, f"s{place}", payload, depends_on=[f"s{place - 1}"] if place else [])
        for place, (_, payload) in enumerate(payloads)
    ]
    rig.client.put_workflow("chain", steps)
    took_s = _run(rig, "chain")
    rig.finish(runs)
    return judged(runs.counts() | {"step_ms": 1000 * took_s / length})


def _fan_out(
    trial: Trial, rig: ClusterRig, others: ClusterRig, name: str, width: int
) -> Measurement:
    load, terms = Load(trial.scaled(PROBES, least=20), lead=trial.lead), trial.terms()
    runs_s: list[float] = []

    def keep_running() -> None:
        while sum(runs_s) < load.tasks / load.per_s:
            runs_s.append(_run(rig, name))

    late = lateness(others, load, keep_running)
    figures = {
        "width": width,
        "run_s": statistics.median(runs_s),
        "elections": trial.terms() - terms,
    }
    return Measurement(figures | late.figures, late.void)


def _run(rig: ClusterRig, name: str) -> float:
    """Run a workflow, and return the seconds from starting it until it is seen to succeed."""
    start_s = time.monotonic()
    rig.client.wait(rig.client.run_workflow(name).id, SETTLE_S).raise_unless_succeeded()
    return time.monotonic() - start_s


def _step(rig: ClusterRig, name: str, payload: object, **options: Any) -> Step:
    return Step(name, TASK_TYPE, payload, queue=rig.queue, **options)


def _payloads(rig: ClusterRig, count: int) -> list[object]:
    drawn = samples(rig.expect(count).numbers.start, repeat(0.0, count), random_ids=False)
    return [payload for _, payload in drawn]
