"""Workers whose handlers take time, on a cluster with a real one's delays."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass

from raftsched.core.catalog.settings import (
    Limits,
    QueueSettings,
    Rate,
    TenantSettings,
    TypeSettings,
)
from raftsched.core.catalog.settings_commands import SetQueue, SetTenant, SetType
from raftsched.limits import SECOND_US
from tests.gateway import rig as gateway_rig

FOREVER_S = 10_000
_requests = itertools.count()


def on_cluster(nodes=3, partitions=3):
    return gateway_rig.on_cluster(nodes, partitions, sync_delay_s=lambda: 0.001)


def per_s(count, burst=None):
    return Rate(count, SECOND_US, burst or count)


async def write(rig, command):
    node, deadline = rig.running[0].node, rig.loop.time() + 10
    await node.catalog.write(command, deadline, request_id=f"settings{next(_requests)}")


async def set_queue(rig, name="default", *, max_running=0, rate=None, tenant="default", **more):
    await write(rig, SetQueue((tenant, name), QueueSettings(Limits(max_running, rate), **more)))


async def set_key_limits(rig, max_running=0, rate=None):
    await set_queue(rig, key_limits=Limits(max_running, rate))


async def set_type(rig, name="job", *, max_running=0, rate=None, **more):
    await write(rig, SetType(("default", name), TypeSettings(Limits(max_running, rate), **more)))


async def set_tenant(rig, name="default", *, max_running=0, rate=None, **more):
    await write(rig, SetTenant((name,), TenantSettings(Limits(max_running, rate), **more)))


async def submit(rig, ids, *, tenant="", type="job", key="", due_s=None, **options):
    due = None if due_s is None else rig.after(due_s)
    tasks = [
        {"id": each, "type": type, "key": key, "scheduled_time": due, "options": options}
        for each in ids
    ]
    for start in range(0, len(tasks), 5000):
        answer = await rig.call("SubmitTasks", tenant=tenant, tasks=tasks[start : start + 5000])
        assert [result.error for result in answer.results if result.HasField("error")] == []


def names(count, prefix="t"):
    return [f"{prefix}{number}" for number in range(count)]


@dataclass
class Run:
    task: object
    began_s: float
    ended_s: float = float("inf")

    @property
    def key(self):
        return self.task.id.partition("~")[0]


class Worker(gateway_rig.Worker):
    """Starts every task that it is given at once, so that any prefetch shows."""

    def __init__(self, rig, runs, session, work_s, reserved=0, **more):
        super().__init__(rig, session, **more)
        self._capacity["reserved"] = reserved
        self._runs = runs
        self._work_s = work_s

    async def _receive(self, response):
        loop = self._rig.loop
        for task in response.tasks:
            if (task.id, task.fencing_token) not in self._held:
                self._runs.append(run := Run(task, loop.time()))
                loop.call_later(self._work_s, self._end, run)
        await super()._receive(response)

    def _end(self, run):
        run.ended_s = self._rig.loop.time()
        self.report(run.task, tenant=run.task.tenant)


class Crew:
    def __init__(self, rig, workers=1, **options):
        self.runs = []
        self.workers = []
        self._rig = rig
        self.hire(workers, **options)

    def hire(self, count=1, work_s=0.1, **options):
        for _ in range(count):
            via = self._rig.running[len(self.workers) % len(self._rig.running)]
            session = f"w{id(self)}-{len(self.workers)}"
            self.workers.append(Worker(self._rig, self.runs, session, work_s, via=via, **options))

    async def starts(self, count, within_s=10):
        await self._rig.until(lambda: len(self.runs) >= count, within_s)
        return self.runs[:count]

    async def watch(self, duration_s):
        """The runs that begin in the time to come."""
        before = len(self.runs)
        await asyncio.sleep(duration_s)
        return self.runs[before:]

    @property
    def running(self):
        return [run for run in self.runs if run.ended_s > self._rig.loop.time()]


def peak(runs):
    steps = sorted([(run.began_s, 1) for run in runs] + [(run.ended_s, -1) for run in runs])
    return max(itertools.accumulate(step for _, step in steps))


def burst_of(runs, rate_per_s):
    """The most by which the starts in any span of time exceed the rate."""
    worst = excess = 0
    times = [run.began_s for run in runs]
    for before_s, at_s in itertools.pairwise([times[0], *times]):
        excess = max(excess - (at_s - before_s) * rate_per_s, 0) + 1
        worst = max(worst, excess)
    return worst


def tally(runs, of):
    return Counter(of(run.task) for run in runs)
