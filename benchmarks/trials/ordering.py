"""An ordered queue: its rate with many keys and with one, and its memory with a million keys.

A rate is that of two workers which empty a backlog. Each backlog is also run in a queue that is
not ordered.
"""

import time
from itertools import repeat

from benchmarks.trials.trial import Rows, Trial
from raftsched import NewTask, Refusal
from raftsched.bench.rig import ClusterRig
from raftsched.bench.runs import Runs
from raftsched.bench.samples import samples
from raftsched.bench.sdk_roles import TASK_TYPE
from raftsched.bench.workloads import Measurement, judged

TASKS = 60_000
KEYS = 6000
ONE_KEY_TASKS = 2000
STORED_KEYS = 1_000_000
WORKERS = 2


def ordered(trial: Trial) -> Rows:
    trial.wait_until_balanced()
    tasks, keys = trial.scaled(TASKS, least=20), trial.scaled(KEYS, least=2)
    yield "unordered", _emptied(trial, tasks, keys, is_ordered=False)
    yield "ordered", _emptied(trial, tasks, keys, is_ordered=True)
    yield "ordered-one-key", _emptied(trial, trial.scaled(ONE_KEY_TASKS, 20), 1, is_ordered=True)


def ordered_memory(trial: Trial) -> Rows:
    yield "ordered-memory", _stored(trial, is_ordered=True)


def unordered_memory(trial: Trial) -> Rows:
    yield "unordered-memory", _stored(trial, is_ordered=False)


def _emptied(trial: Trial, tasks: int, keys: int, *, is_ordered: bool) -> Measurement:
    with trial.rig() as rig:
        runs, submit_s = _submit(rig, tasks, keys, is_ordered)
        commits = _commits(trial)
        start_s = rig.start_workers(WORKERS)
        end_s, _ = rig.finish(runs)
        figures = runs.counts() | {
            "keys": keys,
            "submit_per_s": tasks / submit_s,
            "per_s": tasks / ((end_s or time.time()) - start_s),
            "commits_a_task": (_commits(trial) - commits) / tasks,
        }
    measured, latest, overtaken = judged(figures), [-1] * keys, 0
    for number in runs.ran:
        overtaken += number < latest[number % keys]
        latest[number % keys] = number
    if is_ordered and overtaken:
        return Measurement(figures, f"{overtaken} tasks ran out of order")
    return measured


def _stored(trial: Trial, *, is_ordered: bool) -> Measurement:
    """Gives each of a million keys one task that is due, with no worker to take it."""
    with trial.rig() as rig:
        trial.wait_until_balanced()
        keys, before = trial.scaled(STORED_KEYS), trial.memory()
        _, submit_s = _submit(rig, keys, keys, is_ordered)
        figures = {"keys": keys, "submit_per_s": keys / submit_s, "rss_before_mb": before["rss_mb"]}
        return Measurement(figures | trial.memory())


def _submit(rig: ClusterRig, tasks: int, keys: int, is_ordered: bool) -> tuple[Runs, float]:
    """Deals the tasks out to the keys in turn. Also returns the seconds that this took."""
    rig.client.set_queue(rig.queue, ordered=is_ordered)
    runs, start_s = rig.expect(tasks), time.monotonic()
    drawn = samples(runs.numbers.start, repeat(0.0, tasks), random_ids=False)
    new = (NewTask(TASK_TYPE, p, key=f"key{p['n'] % keys}", queue=rig.queue) for _, p in drawn)
    for outcome in rig.client.submit_each(new):
        if isinstance(outcome, Refusal):
            raise outcome.error
    return runs, time.monotonic() - start_s


def _commits(trial: Trial) -> int:
    partitions = trial.status().partitions
    return sum(max(replica.applied_index for replica in each.replicas) for each in partitions)
