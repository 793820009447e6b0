"""Forecasts a tenant's load: the tasks due in each queue and minute, and the slots they need.

It reads the partitions' counters and not their tasks, and yields to the event loop often.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from operator import add

from msgspec import msgpack

from raftsched import limits
from raftsched.core.monitoring.forecast_counters import Recurrence, RunTimes
from raftsched.core.monitoring.queries import ReadCounters
from raftsched.core.monitoring.queue_scans import ReadBacklogs
from raftsched.limits import MINUTE_US, SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.monitoring.capacity_planning import slots_by_minute
from raftsched.node.monitoring.cluster_reader import survey
from raftsched.node.monitoring.projection import project
from raftsched.node.network.router import Router
from raftsched.node.replication.host import Host
from raftsched.storage import keys

ASSUMED_RUN_US = SECOND_US
SHORTEST_RUN_US = 100
STEPS_A_TURN = 50
MOST_QUEUE_MINUTES = 50_000  # about 30 MB
MOST_PROJECTED_MINUTES = 200_000


@dataclass(slots=True)
class Minute:
    tasks: float = 0
    recurring: float = 0
    slots: int = 0


@dataclass
class QueueForecast:
    """The forecast for one queue. Minutes count from the present one."""

    run_times: RunTimes = field(default_factory=RunTimes)
    seconds: dict[int, list[float]] = field(default_factory=dict)  # by minute
    minutes: defaultdict[int, Minute] = field(default_factory=lambda: defaultdict(Minute))

    @property
    def run_us(self) -> int | None:
        return self.run_times.run_us // self.run_times.attempts if self.run_times.attempts else None


class Forecast:
    def __init__(
        self, host: Host, tenant: str, minutes: int, deadline: float, queue: str = ""
    ) -> None:
        self._host = host
        self._router = Router(host.topology, host.calls)
        self._policy = DispatchPolicy(host.settings)
        self._tenant = tenant
        self._only_queue = queue
        self._deadline = deadline
        self._now_us = host.env.clock.wall_us()
        self._minutes = minutes
        self._steps = self._queue_minutes = 0
        self.first_minute = self._now_us // MINUTE_US
        self.queues: defaultdict[str, QueueForecast] = defaultdict(QueueForecast)
        self.is_partial = False

    async def make(self) -> None:
        await self._add_backlogs()
        await self._add_timers()
        await self._add_schedules()
        async for key, stored in self._rows(keys.of_tenant(keys.RUN_TIMES, self._tenant)):
            if queue_forecast := self.queues.get(keys.tenant_and_queue(key)[1]):
                times = msgpack.decode(stored, type=RunTimes)
                queue_forecast.run_times.attempts += times.attempts
                queue_forecast.run_times.run_us += times.run_us
        for queue, queue_forecast in self.queues.items():
            await self._plan_capacity(queue, queue_forecast)

    async def _add_backlogs(self) -> None:
        for partition in self._host.topology.map.partitions:
            left_s = self._deadline - asyncio.get_running_loop().time()
            backlogs = await survey(self._router, partition, ReadBacklogs(self._tenant), left_s)
            for (_, queue), backlog in backlogs:
                if backlog.queued and (seconds := self._seconds(queue, self.first_minute)):
                    seconds[self._now_us // SECOND_US % 60] += backlog.queued

    async def _add_timers(self) -> None:
        start = keys.due(self._tenant, self.first_minute)
        async for key, stored in self._rows(
            start, keys.due(self._tenant, self.first_minute + self._minutes)
        ):
            minute, queue = keys.minute_and_queue(key)
            if seconds := self._seconds(queue, minute):
                seconds[:] = map(add, seconds, msgpack.decode(stored))

    async def _add_schedules(self) -> None:
        counts: Counter[bytes] = Counter()
        async for key, stored in self._rows(prefix := keys.of_tenant(keys.RULES, self._tenant)):
            if len(counts) == limits.MAX_FORECAST_RULES and key not in counts:
                self.is_partial = True
                break
            counts[key] += msgpack.decode(stored)
        end_us, last_step = (
            (self.first_minute + self._minutes) * MINUTE_US,
            self._steps + MOST_PROJECTED_MINUTES,
        )
        for key, count in counts.most_common():
            each = msgpack.decode(key.removeprefix(prefix), type=Recurrence)
            if self._only_queue not in ("", each.queue):
                continue
            if self._steps > last_step:
                self.is_partial = True
                return
            queue_jitter_us = self._policy.queue(self._tenant, each.queue).defaults.jitter_us
            jitter_us = queue_jitter_us if each.jitter_us is None else each.jitter_us
            await self._step()
            for first_s, seconds, ticks in project(each, jitter_us, self._now_us, end_us):
                await self._spread(each.queue, first_s, seconds, ticks * count * each.tasks)

    async def _spread(self, queue: str, first_s: int, length_s: int, tasks: float) -> None:
        share, end_s = (
            tasks / length_s,
            min(first_s + length_s, (self.first_minute + self._minutes) * 60),
        )
        for minute in range(first_s // 60, (end_s - 1) // 60 + 1):
            if seconds := self._seconds(queue, minute):
                start, stop = max(first_s - 60 * minute, 0), min(end_s - 60 * minute, 60)
                seconds[start:stop] = [each + share for each in seconds[start:stop]]
                self.queues[queue].minutes[minute - self.first_minute].recurring += share * (
                    stop - start
                )
            await self._step()

    async def _plan_capacity(self, queue: str, queue_forecast: QueueForecast) -> None:
        run_us = (
            ASSUMED_RUN_US
            if queue_forecast.run_us is None
            else max(queue_forecast.run_us, SHORTEST_RUN_US)
        )
        budget_s = self._policy.lateness_budget_us(self._tenant, queue) / SECOND_US
        for minute, slots in slots_by_minute(
            queue_forecast.seconds, self._minutes, run_us / SECOND_US, budget_s
        ):
            queue_forecast.minutes[minute].tasks = sum(queue_forecast.seconds[minute])
            queue_forecast.minutes[minute].slots = slots
            await self._step()

    def _seconds(self, queue: str, minute: int) -> list[float] | None:
        """A minute's counts by second, to add to.

        None if the queue is unwanted or memory is used up.
        """
        if self._only_queue not in ("", queue):
            return None
        minute -= self.first_minute
        if queue not in self.queues or minute not in self.queues[queue].seconds:
            if self._queue_minutes == MOST_QUEUE_MINUTES:
                self.is_partial = True
                return None
            self._queue_minutes += 1
            self.queues[queue].seconds[minute] = [0] * 60
        return self.queues[queue].seconds[minute]

    async def _rows(self, start: bytes, end: bytes = b"") -> AsyncIterator[tuple[bytes, bytes]]:
        for partition in self._host.topology.map.partitions:
            asked = ReadCounters(start, end or keys.end_of(start))
            while page := await self._router.ask(partition, asked, self._deadline):
                for row in page:
                    yield row
                    await self._step()
                asked = ReadCounters(page[-1][0] + b"\0", asked.end)

    async def _step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_A_TURN == 0:
            await asyncio.sleep(0)
