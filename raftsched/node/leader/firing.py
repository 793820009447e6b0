"""Fires timers: moves scheduled tasks into their ready lanes as they fall due.

Timers are stored in buckets of time. Only the nearest are loaded into a timing wheel, so memory
does not grow with the number of scheduled tasks.
"""

import asyncio
from itertools import islice

from raftsched.concurrency import Wakeup
from raftsched.core.machine.entry import Applied
from raftsched.core.machine.segments import read_head
from raftsched.core.tasks.commands import Fire
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys
from raftsched.timing.wheel import TimingWheel

NEAR_BUCKETS = 2
LEADS_AHEAD = 10
LOAD_STEP = 1000
FIRE_STEP = 500
# Cluster time can leap, as when a slow clock is set right, so no sleep is longer than this.
LONGEST_WAIT_MS = 500
# Until a timer is this near, the node's ticker watches the clocks instead, which costs far less.
NEAR_MS = 2000


class Firing:
    def __init__(self, group: Group, proposals: Proposals, time: LeaderTime) -> None:
        self._group = group
        self._proposals = proposals
        self._time = time
        self._budget = group.host.env.tuning.wheel_timers
        # Firing only moves timers to their lanes, so it can run well ahead in few entries.
        self._ahead_ms = LEADS_AHEAD * time.lead_us // 1000
        self._wheel: TimingWheel | None = None
        self._cursor = b""  # Every timer below this key is in the wheel.
        self._wakeup = Wakeup()

    def observe(self, applied: Applied) -> None:
        if self._wheel is None or keys.TIMERS not in applied.heads:
            return
        for key in applied.new_segments:
            if key < self._cursor and key.startswith(keys.TIMERS):
                self._wheel.add(keys.time_ms_of(key), key)
                self._wakeup.notify()
        if len(self._wheel) > 2 * self._budget:
            self._wheel = None  # The wheel is too large, so `run` reloads the nearest timers.

    async def run(self) -> None:
        while True:
            if (cluster_us := self._time.cluster_us()) is None:
                await asyncio.sleep(self._group.host.env.tuning.timeouts.heartbeat_s)
                continue
            horizon_ms = self._time.horizon_ms(cluster_us) + self._ahead_ms
            if self._wheel is None:
                self._wheel = TimingWheel(horizon_ms, NEAR_BUCKETS * keys.BUCKET_MS // 1000)
                self._cursor = b""
            self._wheel.advance(horizon_ms)
            more_to_load = self._load(self._wheel, horizon_ms)
            # Firing waits out half its head start, so that later timers share the same entry.
            next_ms, wait_ms = self._wheel.next_due_ms(), LONGEST_WAIT_MS
            if next_ms is not None:
                wait_ms = min(wait_ms, next_ms + self._ahead_ms // 2 - horizon_ms)
            if wait_ms <= 0:
                await self._proposals.commit(Fire(self._wheel.pop_due(horizon_ms, FIRE_STEP)))
            elif more_to_load:
                await self._wakeup.wait(0)
            else:
                await self._sleep(wait_ms, horizon_ms, next_ms)

    async def _sleep(self, wait_ms: int, horizon_ms: int, next_ms: int | None) -> None:
        """Waits `wait_ms`, or longer while no clock is near the next timer or the next load."""
        ticker, load_ms = self._group.host.ticker, horizon_ms + keys.BUCKET_MS // 10
        near_us = (min(next_ms or load_ms, load_ms) - self._ahead_ms - NEAR_MS) * 1000
        if (next_ms is not None and next_ms - horizon_ms < NEAR_MS) or ticker.latest_us >= near_us:
            await self._wakeup.wait(wait_ms / 1000)
        else:
            await ticker.until_time(near_us, self._wakeup)

    def _load(self, wheel: TimingWheel, horizon_ms: int) -> bool:
        """Adds the next stored timers to the wheel. Returns whether there may be more to load."""
        end_ms = (horizon_ms // keys.BUCKET_MS + NEAR_BUCKETS) * keys.BUCKET_MS
        end = keys.segment(keys.TIMERS, end_ms)
        if self._cursor >= end or len(wheel) >= self._budget:
            return False
        store = self._group.store
        start = min(max(self._cursor, read_head(store, keys.TIMERS).floor), end)
        loaded = [key for key, _ in islice(store.scan(start, end), min(LOAD_STEP, self._budget))]
        for key in loaded:
            wheel.add(keys.time_ms_of(key), key)
        self._cursor = loaded[-1] + b"\0" if loaded else end
        return bool(loaded)
