"""500,000 running tasks on 1,000 streams, held for two minutes, in which a leader is killed.

In the end every task is reported under the lease that it has, which the cluster would refuse if
that lease had been lost.
"""

import asyncio
import resource
import time
from collections.abc import Callable
from itertools import repeat

import uvloop

from benchmarks.trials.holder import Holder
from benchmarks.trials.trial import Rows, Trial
from raftsched import limits
from raftsched.bench.rig import ClusterRig, Figures
from raftsched.bench.samples import samples
from raftsched.bench.workloads import Measurement

STREAMS = 1000
TASKS_A_STREAM = 500
HOLD_S = 120
LEASE_S = limits.DEFAULT_LEASE_US / limits.SECOND_US
# The hold goes on for this long after the kill, so that a lease left unrenewed would expire.
LEASES_AFTER_KILL = 2
STALL_S = 30


def holding(trial: Trial, lease_s: float = LEASE_S) -> Rows:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    streams = trial.scaled(STREAMS, least=len(trial.cluster.nodes))
    tasks = streams * TASKS_A_STREAM
    with trial.rig() as rig:
        with rig.progress(f"Submitting {tasks:,} tasks", None):
            rig.producer.submit_bulk(samples(0, repeat(time.time(), tasks), random_ids=False))
        trial.wait_until_balanced()
        with rig.progress("Holding", None):
            figures = uvloop.run(_hold(trial, rig, streams, lease_s))
    yield "holding", Measurement({"tasks": tasks, "streams": streams} | figures)


async def _hold(trial: Trial, rig: ClusterRig, streams: int, lease_s: float) -> Figures:
    endpoints = [node.address for node in trial.cluster.nodes]
    holders = [Holder(rig.queue, TASKS_A_STREAM, lease_s) for _ in range(streams)]
    tasks = streams * TASKS_A_STREAM
    after_kill_s = LEASES_AFTER_KILL * lease_s
    before_kill_s = max(1, HOLD_S * trial.scale - after_kill_s)

    async with asyncio.TaskGroup() as group:
        running = []
        for number, holder in enumerate(holders):
            first = number % len(endpoints)
            running.append(group.create_task(holder.run(endpoints[first:] + endpoints[:first])))
        start_s = time.monotonic()
        held = await _reach(tasks, lambda: sum(len(holder.held) for holder in holders))
        figures = {"not_leased": tasks - held, "leasing_s": time.monotonic() - start_s}

        before_s = rig.cpu_s()
        await asyncio.sleep(before_kill_s)
        for name, used_s in rig.cpu_s().items():
            figures[f"cpu_percent_{name}"] = (used_s - before_s[name]) / before_kill_s * 100
        (await asyncio.to_thread(trial.cluster.busiest_leader)).kill()
        await asyncio.sleep(after_kill_s)
        figures |= {"held_s": before_kill_s + after_kill_s} | trial.memory()

        for holder in holders:
            holder.finish()
        completed = await _reach(tasks, lambda: sum(holder.completed for holder in holders))
        for each in running:
            each.cancel()

    lost = len(set().union(*(holder.lost for holder in holders)))
    return figures | {
        "moved_streams": sum(holder.streams > 1 for holder in holders),
        "lost_leases": lost,
        "missing": tasks - completed,
    }


async def _reach(goal: int, count: Callable[[], int]) -> int:
    """Wait until the count reaches the goal or stalls, and return it."""
    highest, deadline_s = -1, 0.0
    while (now := count()) < goal:
        if now > highest:
            highest, deadline_s = now, time.monotonic() + STALL_S
        elif time.monotonic() > deadline_s:
            break
        await asyncio.sleep(0.05)
    return now
