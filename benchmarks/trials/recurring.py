"""100,000 schedules on one tick, beside a herd of as many one-off tasks; then five million stored.

The schedules of the herd have no jitter, which would spread it out. The others are daily, at all
the minutes from six to eighteen hours ahead.
"""

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import islice, repeat

from benchmarks.trials.trial import Rows, Trial
from raftsched import NewSchedule
from raftsched.bench.rig import ClusterRig
from raftsched.bench.samples import samples, scattered
from raftsched.bench.sdk_roles import TASK_TYPE
from raftsched.bench.workloads import (
    HOUR_S,
    Load,
    Measurement,
    drain,
    herd,
    judged,
    lateness,
    sleep_until,
)

HERD = 100_000
STORED = 5_000_000
PROBES = 1600
PUT_STEP = 10_000


def recurring(trial: Trial) -> Rows:
    with trial.rig() as rig:
        trial.wait_until_balanced()
        size = trial.scaled(HERD)
        yield "one-off-herd", herd(rig, Load(size, lead=trial.lead))
        yield "schedule-herd", _schedule_herd(trial, rig, size)
        yield "schedules-5m", _stored(trial, rig, trial.scaled(STORED))


def _schedule_herd(trial: Trial, rig: ClusterRig, size: int) -> Measurement:
    sample = max(size // 20, 1)
    per_s = put_schedules(
        rig, rig.expect(sample).numbers, repeat(time.time() + 12 * HOUR_S), jitter=0
    )
    tick_s = int(time.time() + trial.lead * (size / per_s + 0.5)) + 1
    runs, terms = rig.expect(size), trial.terms()
    per_s = put_schedules(rig, runs.numbers, repeat(tick_s), jitter=0)
    slack_s = tick_s - time.time()
    if slack_s < 0:
        return judged({"put_per_s": per_s}, slack_s)
    sleep_until(tick_s - 0.05)
    figures = drain(rig, runs, tick_s, rig.cpu_s())
    return judged(figures | {"put_per_s": per_s, "elections": trial.terms() - terms})


def _stored(trial: Trial, rig: ClusterRig, count: int) -> Measurement:
    terms = trial.terms()
    ticks_s = (s - s % 60 for s in scattered(count, time.time() + 6 * HOUR_S, 12 * HOUR_S))
    with rig.progress(f"Putting {count:,} schedules", count) as advance:
        per_s = put_schedules(rig, rig.expect(count).numbers, ticks_s, advance=advance)
    figures = {"schedules": count, "put_per_s": per_s, "elections": trial.terms() - terms}
    late = lateness(rig, Load(trial.scaled(PROBES, least=20), lead=trial.lead))
    return Measurement(figures | trial.memory() | late.figures, late.void)


def put_schedules(
    rig: ClusterRig,
    numbers: range,
    ticks_s: Iterable[float],
    jitter: float | None = None,
    advance: Callable[[float], None] = lambda done: None,
) -> float:
    """Put daily schedules that next tick at these times. Returns the puts per second."""
    schedules = (
        NewSchedule(
            f"{rig.queue}-{payload['n']}",
            TASK_TYPE,
            payload,
            cron=f"{datetime.fromtimestamp(payload['due_s'], UTC):%S %M %H} * * *",
            jitter=jitter,
            queue=rig.queue,
        )
        for _, payload in samples(numbers.start, islice(ticks_s, len(numbers)), random_ids=False)
    )
    start_s, done = time.monotonic(), 0
    while results := rig.client.put_schedules(islice(schedules, PUT_STEP)):
        for result in results:
            if result.error is not None:
                raise result.error
        advance(done := done + len(results))
    return done / (time.monotonic() - start_s)
