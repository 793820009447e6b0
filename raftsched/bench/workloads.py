"""The workloads that need only a client and workers. All but `reads` suit any system."""

import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat

from raftsched.bench.rig import ClusterRig, Figures, Rig
from raftsched.bench.roles import Mode
from raftsched.bench.runs import Runs, percentiles_ms
from raftsched.bench.samples import at_random, evenly, samples, scattered

HOUR_S = 3600
DAY_S = 24 * HOUR_S
# The time that the rig takes to make one task and hand it to the client, with room to spare.
HANDOVER_S = 8e-6
WARM_UP_TASKS = 20
STEADY_PRODUCERS = 4
BUSY_PRODUCERS = 8


@dataclass(frozen=True)
class Load:
    """The size of a workload.

    `ahead_s` is how far ahead tasks are due in workloads that only submit. `lead` stretches the
    time that is allowed for submitting tasks before they are due.
    """

    tasks: int
    workers: int = 1
    per_s: float = 200
    ahead_s: float = 2 * DAY_S
    lead: float = 1


@dataclass(frozen=True)
class Measurement:
    """A workload's figures. If `void` gives a reason, ignore its speeds, but not its counts."""

    figures: Figures
    void: str | None = None


def everyday(rig: Rig, load: Load) -> Measurement:
    """Four producers each submit one task at a time, due now, at a steady total rate."""
    per_s = load.per_s / STEADY_PRODUCERS
    return _one_at_a_time(
        rig, load, STEADY_PRODUCERS, lambda count, start_s: at_random(count, start_s, per_s)
    )


def everyday_peak(rig: Rig, load: Load) -> Measurement:
    """Like `everyday`, but eight producers submit as fast as they are answered."""
    return _one_at_a_time(rig, load, BUSY_PRODUCERS, lambda count, start_s: repeat(start_s, count))


def herd(rig: Rig, load: Load) -> Measurement:
    """Time tasks that are all due at one instant, until the last handler has begun."""
    due_s = time_to_submit_by(rig, load)
    runs, reply = rig.submit(repeat(due_s, load.tasks))
    sleep_until(due_s - 0.05)
    figures = drain(rig, runs, due_s, rig.cpu_s()) | {"submit_per_s": load.tasks / reply.elapsed_s}
    return judged(figures, slack_s=due_s - reply.end_s)


def scattered_herd(rig: Rig, load: Load) -> Measurement:
    """Time tasks with random ids, due over the past hour, from when the workers start."""
    runs, _ = rig.submit(scattered(load.tasks, time.time() - HOUR_S, HOUR_S), random_ids=True)
    start_s = rig.start_workers(load.workers)
    return judged(drain(rig, runs, start_s, rig.cpu_s()))


def submit(rig: Rig, load: Load) -> Measurement:
    """Time one bulk of tasks with one due time, until the last is acknowledged."""
    return _submit(rig, [time.time() + load.ahead_s] * load.tasks, "bulk")


def scattered_submit(rig: Rig, load: Load) -> Measurement:
    """Like `submit`, but with random ids and with due times scattered over a day."""
    due_times_s = scattered(load.tasks, time.time() + load.ahead_s - DAY_S, DAY_S)
    return _submit(rig, list(due_times_s), "bulk", random_ids=True)


def concurrent_submit(rig: Rig, load: Load) -> Measurement:
    """Submit with one call per task, and a thousand calls under way in one client."""
    return _submit(rig, [time.time() + load.ahead_s] * load.tasks, "concurrent")


def single_submit(rig: Rig, load: Load) -> Measurement:
    """Submit with one call per task, and one call at a time."""
    return _submit(rig, [time.time() + load.ahead_s] * load.tasks, "serial")


def lateness(rig: Rig, load: Load, meanwhile: Callable[[], object] = lambda: None) -> Measurement:
    """Measure how late tasks start when they were submitted earlier and fall due steadily."""
    start_s = time_to_submit_by(rig, load)
    # Random ids, so that the tasks of any moment are spread over all partitions.
    runs, reply = rig.submit(evenly(load.tasks, start_s, load.per_s), random_ids=True)
    sleep_until(start_s - 0.05)
    before_s = rig.cpu_s()
    meanwhile()
    _, after_s = rig.finish(runs)
    figures = runs.counts() | runs.lateness() | cpu_us(before_s, after_s, load.tasks)
    return judged(figures, slack_s=start_s - reply.end_s)


def reads(rig: Rig, load: Load) -> Measurement:
    """Time reading the states of stored tasks in random order."""
    assert isinstance(rig, ClusterRig)
    due_times_s = repeat(time.time() + load.ahead_s, load.tasks)
    tasks = samples(rig.expect(load.tasks).numbers.start, due_times_s, random_ids=False)
    with rig.progress(f"Submitting {load.tasks:,} tasks", None):
        ids = [task.id for task in rig.producer.submit_each(tasks)]
    random.shuffle(ids)
    with rig.progress("Reading", None):
        before_s = rig.cpu_s() | {"client": time.process_time()}
        start_s = time.perf_counter()
        found = len(rig.client.states(ids))
        elapsed_s = time.perf_counter() - start_s
        after_s = {"client": time.process_time()} | rig.cpu_s()
    figures = {"tasks": load.tasks, "missing": load.tasks - found, "per_s": found / elapsed_s}
    return judged(figures | cpu_us(before_s, after_s, load.tasks))


Workload = Callable[[Rig, Load], Measurement]

# Each workload, with its default number of tasks.
WORKLOADS: dict[str, tuple[Workload, int]] = {
    "everyday": (everyday, 1600),
    "everyday-peak": (everyday_peak, 6000),
    "herd": (herd, 100_000),
    "scattered-herd": (scattered_herd, 100_000),
    "submit": (submit, 100_000),
    "scattered-submit": (scattered_submit, 100_000),
    "concurrent-submit": (concurrent_submit, 30_000),
    "single-submit": (single_submit, 300),
    "lateness": (lateness, 1600),
    "reads": (reads, 100_000),
}


def time_to_submit_by(rig: Rig, load: Load) -> float:
    """Warm up the workers, and return a time by which all of the load can have been submitted."""
    rig.start_workers(load.workers)
    rig.finish(rig.submit(repeat(time.time() - 1, WARM_UP_TASKS))[0])
    trial = min(load.tasks, max(1000, load.tasks // 20))
    runs, reply = rig.submit(repeat(time.time() - 1, trial))
    rig.finish(runs)
    needed_s = load.tasks * (1.2 * reply.elapsed_s / trial + HANDOVER_S)
    return round(time.time() + load.lead * (needed_s + 0.5), 3)


def sleep_until(time_s: float) -> None:
    time.sleep(max(0, time_s - time.time()))


def cpu_us(before_s: Figures, after_s: Figures, tasks: int) -> Figures:
    """Each process's CPU time per task."""
    return {
        f"cpu_us_{name}": (after_s[name] - used_s) / tasks * 1e6
        for name, used_s in before_s.items()
        if name in after_s
    }


def judged(figures: Figures, slack_s: float = 0) -> Measurement:
    """Wrap figures in a measurement, which is void if tasks are missing or submitting overran."""
    if missing := figures.get("missing"):
        return Measurement(figures, f"{missing:,.0f} tasks are missing")
    if slack_s < 0:
        return Measurement(figures, f"submitting overran the due time by {-slack_s:.2f} s")
    return Measurement(figures)


def drain(rig: Rig, runs: Runs, start_s: float, before_s: Figures) -> Figures:
    durable_s, after_s = rig.finish(runs)
    figures, done = runs.counts(), len(runs.ran_s)
    if done:
        figures["per_s"] = done / (max(runs.ran_s) - start_s)
    if durable_s is not None:
        figures["durable_per_s"] = done / (durable_s - start_s)
    return figures | cpu_us(before_s, after_s, len(runs.numbers))


def _one_at_a_time(
    rig: Rig, load: Load, producers: int, times_s: Callable[[int, float], Iterable[float]]
) -> Measurement:
    """`times_s` gives the times at which one producer submits, from their count and the start."""
    rig.start_producers(producers)
    rig.start_workers(load.workers)
    rig.finish(rig.submit_paced([[0] * WARM_UP_TASKS] * producers)[0])
    shares = [len(range(first, load.tasks, producers)) for first in range(producers)]
    before_s = rig.cpu_s() | {"producers": 0}
    start_s = time.time() + 0.1 + 2 * HANDOVER_S * load.tasks
    runs, replies = rig.submit_paced([times_s(share, start_s) for share in shares])
    _, after_s = rig.finish(runs)
    after_s["producers"] = sum(reply.cpu_s for reply in replies)
    called_s = [each for reply in replies for each in reply.called_s]
    first = runs.numbers.start
    starts_s = [ran_s - called_s[n - first] for n, ran_s in zip(runs.ran, runs.ran_s, strict=True)]
    figures, used_us = runs.counts(), cpu_us(before_s, after_s, load.tasks)
    if starts_s:
        figures["per_s"] = len(starts_s) / (max(runs.ran_s) - min(called_s))
    figures |= percentiles_ms("call", [each for reply in replies for each in reply.calls_s])
    figures |= percentiles_ms("start", starts_s)
    return judged(figures | {"cpu_us_all": sum(used_us.values())} | used_us)


def _submit(
    rig: Rig, due_times_s: list[float], mode: Mode, *, random_ids: bool = False
) -> Measurement:
    rig.submit(due_times_s[:WARM_UP_TASKS], "serial")
    before_s = rig.cpu_s() | {"client": 0}
    runs, reply = rig.submit(due_times_s, mode, random_ids=random_ids)
    after_s = rig.cpu_s() | {"client": reply.cpu_s}
    count = len(runs.numbers)
    figures = {"tasks": count, "per_s": count / reply.elapsed_s}
    figures |= percentiles_ms("call", reply.calls_s) | cpu_us(before_s, after_s, count)
    return Measurement(figures)
