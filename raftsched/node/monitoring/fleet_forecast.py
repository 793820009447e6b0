"""Caches the forecast of all tenants for the metrics, since a scrape cannot wait for a new one."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from raftsched import limits
from raftsched.core.monitoring.queries import ReadCounters
from raftsched.errors import RaftschedError
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.monitoring.forecast import Forecast
from raftsched.node.node import Node
from raftsched.storage import keys

HORIZONS_MINUTES = 5, 15, 60
FRESH_S = 30
STALE_S = 300  # The last forecast is served this long while a partition is down.
SCRAPE_WAIT_S = 3
TENANT_TIMEOUT_S = 10

Samples = defaultdict[tuple[str, ...], float]  # by tenant, queue and horizon


@dataclass
class SlotsNeeded:
    tasks: Samples = field(default_factory=lambda: defaultdict(float))
    slots: Samples = field(default_factory=lambda: defaultdict(float))


class FleetForecast:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._latest, self._made_at = SlotsNeeded(), -float("inf")
        self._making: asyncio.Task[None] | None = None

    async def latest(self) -> SlotsNeeded | None:
        if _now() - self._made_at >= FRESH_S:
            if self._making is None or self._making.done():
                self._making = self._node.tasks.spawn(self._refresh())
            await asyncio.wait([self._making], timeout=SCRAPE_WAIT_S)
        return self._latest if _now() - self._made_at < STALE_S else None

    async def _refresh(self) -> None:
        needed, began_at = SlotsNeeded(), _now()
        with suppress(RaftschedError):
            for tenant in sorted(await self._tenants())[: limits.MAX_LABELLED_QUEUES]:
                await self._add(needed, tenant)
            self._latest, self._made_at = needed, began_at

    async def _tenants(self) -> set[str]:
        asked, tenants = ReadCounters(keys.HOLDINGS, keys.end_of(keys.HOLDINGS)), set()
        for partition in self._node.topology.map.partitions:
            rows = await self._node.router.ask(partition, asked, _now() + TENANT_TIMEOUT_S)
            tenants |= {key.removeprefix(keys.HOLDINGS).decode() for key, _ in rows}
        return tenants

    async def _add(self, needed: SlotsNeeded, tenant: str) -> None:
        host = self._node.host
        forecast = Forecast(host, tenant, HORIZONS_MINUTES[-1] + 1, _now() + TENANT_TIMEOUT_S)
        await forecast.make()
        policy = DispatchPolicy(host.settings)
        for queue, queue_forecast in forecast.queues.items():
            for horizon in HORIZONS_MINUTES:
                labels = *host.meters.label_of((tenant, queue)), f"{horizon}m"
                within = [
                    each for minute, each in queue_forecast.minutes.items() if minute <= horizon
                ]
                needed.tasks[labels] += round(sum(each.tasks for each in within))
                slots = max((each.slots for each in within), default=0)
                # An autoscaler must not start workers for a queue that would give them nothing.
                needed.slots[labels] += 0 if policy.queue(tenant, queue).paused else slots


def _now() -> float:
    return asyncio.get_running_loop().time()
