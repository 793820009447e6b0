"""Counts this node's activity since it started, in bounded memory.

A partition's activity is counted by its leader alone.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from raftsched import limits
from raftsched.core.monitoring.activity import Activity, Histogram, QueueName
from raftsched.timing.clock import Clock

Key = TypeVar("Key")

HISTORY_STEP_S = 5
HISTORY_STEPS = 120
RECENT_MINUTES = 5
OTHER = "(other)", "(other)"  # No real name has parentheses.


class NodeActivity(Struct, array_like=True):
    history: dict[int, Activity]  # of one tenant, by the number of the step since 1970
    recent: dict[QueueName, Activity]


class _Spans(Generic[Key]):
    """The activity in each of the latest spans of time."""

    def __init__(self, span_s: int, count: int) -> None:
        self._span_us = span_s * limits.SECOND_US
        self._count = count
        self._spans: deque[tuple[int, dict[Key, Activity]]] = deque(maxlen=count + 1)

    def add(self, now_us: int, key: Key, activity: Activity) -> None:
        if not self._spans or self._spans[-1][0] != now_us // self._span_us:
            self._spans.append((now_us // self._span_us, {}))
        if key in (latest := self._spans[-1][1]) or len(latest) < limits.MAX_WATCHED_QUEUES:
            latest.setdefault(key, Activity()).add(activity)

    def within_reach(self, now_us: int) -> list[tuple[int, dict[Key, Activity]]]:
        return [each for each in self._spans if each[0] >= now_us // self._span_us - self._count]


class Meters:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.totals: dict[QueueName, Activity] = {}
        self.fsync = Histogram()
        self.loop_lag = Histogram()
        self.elections_won = 0
        self._by_tenant: _Spans[str] = _Spans(HISTORY_STEP_S, HISTORY_STEPS)
        self._by_queue: _Spans[QueueName] = _Spans(60, RECENT_MINUTES)

    def add(self, activities: Mapping[QueueName, Activity]) -> None:
        now_us = self.clock.wall_us()
        for name, activity in activities.items():
            self.totals[self.label_of(name)].add(activity)
            self._by_tenant.add(now_us, name[0], activity)
            self._by_queue.add(now_us, name, activity)

    def label_of(self, name: QueueName) -> QueueName:
        """A queue's labels in metrics. Past a limit, further queues share the label `OTHER`."""
        if name not in self.totals:
            name = name if len(self.totals) < limits.MAX_LABELLED_QUEUES else OTHER
            self.totals.setdefault(name, Activity())
        return name

    def activity_of(self, tenant: str) -> NodeActivity:
        """A tenant's recent activity, or that of all tenants if `tenant` is empty."""
        now_us = self.clock.wall_us()
        recent: defaultdict[QueueName, Activity] = defaultdict(Activity)
        for _, span in self._by_queue.within_reach(now_us):
            for name, activity in span.items():
                if tenant in ("", name[0]):
                    recent[name].add(activity)
        spans = self._by_tenant.within_reach(now_us)
        return NodeActivity(
            {step: each[tenant] for step, each in spans if tenant in each}, dict(recent)
        )
