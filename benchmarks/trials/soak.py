"""Five minutes of submitting and running tasks, at half of the cluster's measured top rate.

Due times are fixed beforehand, and each task is submitted a second before its own. So a producer
that is held up makes tasks late; it does not ease the load.
"""

import time
from itertools import islice, repeat

from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.rig import ClusterRig, Figures
from raftsched.bench.runs import Runs
from raftsched.bench.samples import evenly, samples
from raftsched.bench.workloads import WARM_UP_TASKS, cpu_us, judged, sleep_until

DURATION_S = 300
FULL_RATE_TASKS = 100_000
NOTICE_S = 1.0
TICK_S = 0.05
# Drift compares the last of this many equal parts with the first.
PARTS = 5


def soak(trial: Trial) -> Rows:
    duration_s = trial.scaled(DURATION_S)
    with trial.rig() as rig:
        rig.start_workers(1)
        rig.finish(rig.submit(repeat(time.time() - 1, WARM_UP_TASKS))[0])
        trial.wait_until_balanced()
        full_per_s = _full_rate(rig, trial.scaled(FULL_RATE_TASKS, least=500))
        per_s = full_per_s / 2
        runs = rig.expect(round(per_s * duration_s))
        terms, before_s = trial.terms(), rig.cpu_s() | {"client": time.process_time()}
        start_s = time.time()
        behind_s = submit_steadily(rig, runs, start_s, per_s)
        client_s = time.process_time()
        after_s = rig.finish(runs)[1] | {"client": client_s}
    figures = runs.counts() | runs.lateness() | _drift(runs, start_s + NOTICE_S, duration_s)
    figures |= {"full_per_s": full_per_s, "per_s": per_s, "submit_behind_max_ms": behind_s * 1000}
    figures |= {"elections": trial.terms() - terms} | trial.memory()
    yield "soak", judged(figures | cpu_us(before_s, after_s, len(runs.numbers)))


def _full_rate(rig: ClusterRig, count: int) -> float:
    """Measure how many tasks a second go all the way from submission to a durable result."""
    runs, reply = rig.submit(repeat(time.time() - 1, count))
    durable_s, _ = rig.finish(runs)
    return count / ((durable_s or time.time()) - (reply.end_s - reply.elapsed_s))


def submit_steadily(rig: ClusterRig, runs: Runs, start_s: float, per_s: float) -> float:
    """Submit at a fixed rate. Returns the longest time from a task's planned send to its ack."""
    count, sent, behind_s = len(runs.numbers), 0, 0.0
    tasks = samples(runs.numbers.start, evenly(count, start_s + NOTICE_S, per_s), random_ids=False)
    with rig.progress("Soaking", count) as advance:
        while sent < count:
            turn_s = start_s + sent / per_s
            sleep_until(turn_s + TICK_S)
            ripe = min(count, int((time.time() - start_s) * per_s) + 1)
            rig.producer.submit_bulk(islice(tasks, ripe - sent))
            behind_s = max(behind_s, time.time() - turn_s)
            advance(sent := ripe)
    return behind_s


def _drift(runs: Runs, start_s: float, duration_s: float) -> Figures:
    part_s = duration_s / PARTS

    def rate(part: int) -> float:
        from_s = start_s + part * part_s
        return sum(from_s <= ran_s < from_s + part_s for ran_s in runs.ran_s) / part_s

    return {"first_per_s": rate(0), "last_per_s": rate(PARTS - 1)}
