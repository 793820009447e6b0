"""Exports a node's Prometheus metrics. Queue metrics cover only the partitions that it leads."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

from msgspec import msgpack
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from raftsched import limits
from raftsched.buckets import BOUNDS_S
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.monitoring.activity import Histogram, QueueName
from raftsched.core.monitoring.queue_scans import Backlog, ReadBacklogs, ReadDeadLetters
from raftsched.core.ordering.queries import OrderSummary, ReadOrderSummaries
from raftsched.core.tasks.records import State
from raftsched.errors import RaftschedError
from raftsched.limits import SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.identity import node_name, node_of
from raftsched.node.monitoring.cluster_reader import (
    ClusterReader,
    Findings,
    total_backlogs,
    total_order_summaries,
)
from raftsched.node.monitoring.fleet_forecast import FleetForecast, SlotsNeeded
from raftsched.node.monitoring.meters import OTHER
from raftsched.node.node import Node
from raftsched.storage import keys

_QUEUE = "tenant", "queue"
_COUNTERS = {
    "submitted": ("tasks_submitted", "Tasks made."),
    "late": ("late_starts", "Attempts leased later than their queue's lateness budget."),
    "lost_leases": ("lost_leases", "Leases that expired."),
    "dead_letters": ("dead_letters", "Arrivals in the dead-letter queue."),
    "skipped_ticks": ("skipped_ticks", "Ticks of schedules that did not run."),
}


class Metrics:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._meters = node.host.meters
        self._reader = ClusterReader(node.host)
        self._forecast = FleetForecast(node)
        self._slots_needed: SlotsNeeded | None = None
        self._backlogs: dict[QueueName, Backlog] = {}
        self._dead_letters: dict[int, Findings] = {}
        self._orders: dict[QueueName, OrderSummary] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def exposition(self) -> bytes:
        led = {each.id for each in self._node.replicas.groups.values() if each.duties}
        needed = await self._forecast.latest() if CATALOG in led else None
        backlogs, self._dead_letters, orders = await asyncio.gather(
            self._reader.from_partitions(ReadBacklogs(), sorted(led - {CATALOG})),
            self._reader.from_partitions(ReadDeadLetters(), sorted(led - {CATALOG})),
            self._reader.from_partitions(ReadOrderSummaries(), sorted(led - {CATALOG})),
        )
        self._orders = total_order_summaries(orders)
        self._slots_needed, self._backlogs = needed, total_backlogs(backlogs)
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        of_queues = [
            *self._activity(),
            *self._depths(),
            self._last_dead_letters(),
            *self._forecasts(),
        ]
        return [*of_queues, *self._raft(), *self._partitions(), *self._health()]

    def _activity(self) -> Iterator[Metric]:
        totals = self._meters.totals
        for field, (name, help) in _COUNTERS.items():
            yield _counter(name, help, {q: getattr(a, field) for q, a in totals.items()}, *_QUEUE)
        ended = {(*q, o): getattr(a, o) for q, a in totals.items() for o in ("succeeded", "failed")}
        yield _counter("attempts", "Attempts that ended, by outcome.", ended, *_QUEUE, "outcome")
        lateness = {name: each.lateness or Histogram() for name, each in totals.items()}
        yield _histogram("lateness_seconds", "From due to leased.", lateness, *_QUEUE)

    def _depths(self) -> Iterator[Metric]:
        label_of = self._meters.label_of
        counts: Counter[tuple[str, ...]] = Counter()
        backlogs: defaultdict[QueueName, Backlog] = defaultdict(Backlog)
        for group in self._node.replicas.groups.values():
            if group.duties is None or group.id == CATALOG:
                continue
            rows = group.store.scan(keys.COUNTS, keys.end_of(keys.COUNTS))
            for key, stored in islice(rows, limits.MAX_WATCHED_QUEUES):
                name, by_state = label_of(keys.tenant_and_queue(key)), msgpack.decode(stored)
                backlogs[name].add(Backlog())
                for state in State.WAITING, State.RUNNING, State.PAUSED, State.FAILED:
                    counts[*name, state.name.lower()] += by_state[state]
                counts[*name, "scheduled"] += by_state[State.SCHEDULED] + by_state[State.RETRYING]
        for name, backlog in self._backlogs.items():
            if (label := label_of(name)) == OTHER and self._is_paused(name):
                # An alert rule cannot tell that this queue is paused, since it shares its label. So
                # its age is left out, or it would look stuck.
                backlog = Backlog(backlog.queued)
            backlogs[label].add(backlog)
        held: Counter[QueueName] = Counter()
        for name, summary in self._orders.items():
            backlogs[label_of(name)].add(Backlog(summary.behind))
            held[label_of(name)] += summary.held_keys
        yield _gauge("held_keys", "Keys of an ordered queue that dead letters hold.", held, *_QUEUE)
        for name, backlog in backlogs.items():
            counts[*name, "queued"] = backlog.queued
            # The two were read a moment apart.
            counts[*name, "scheduled"] = max(counts[*name, "scheduled"] - backlog.queued, 0)
        yield _gauge("tasks", "Tasks that are unfinished or dead.", counts, *_QUEUE, "state")
        ages = {name: each.oldest_age_us / SECOND_US for name, each in backlogs.items()}
        yield _gauge(
            "oldest_age_seconds", "How long the oldest due task has waited.", ages, *_QUEUE
        )
        paused = {name: self._is_paused(name) for name in backlogs}
        yield _gauge("queue_paused", "1 if the queue is paused.", paused, *_QUEUE)

    def _is_paused(self, name: QueueName) -> bool:
        settings = self._node.settings
        return settings.is_loaded and DispatchPolicy(settings).queue(*name).paused

    def _last_dead_letters(self) -> Metric:
        """Reads the times from the replicated state, so unlike a counter they survive a restart."""
        times: defaultdict[QueueName, float] = defaultdict(float)
        for found in self._dead_letters.values():
            for name, dead_letters in found:
                label = self._meters.label_of(name)
                times[label] = max(times[label], dead_letters.last_us / SECOND_US)
        help = "When the queue last got a dead letter, while it has any."
        return _gauge("last_dead_letter_timestamp_seconds", help, times, *_QUEUE)

    def _raft(self) -> Iterator[Metric]:
        groups = self._node.replicas.groups.values()
        leading = {(str(each.id),): each.duties is not None for each in groups}
        yield _gauge(
            "leader", "1 if this node leads the group. Group 0 is the catalog.", leading, "group"
        )
        yield _counter(
            "elections_won", "Times that it became a leader.", {(): self._meters.elections_won}
        )
        lags = {
            (str(each.id), node_name(node_of(voter))): max(
                each.replica.commit_index - each.replica.match_index(voter), 0
            )
            for each in groups
            for voter in (each.replica.membership.voters if each.duties else ())
            if voter != each.replica.me
        }
        yield _gauge(
            "replication_lag_entries",
            "Committed entries that a follower lacks.",
            lags,
            "group",
            "follower",
        )
        yield _histogram("fsync_seconds", "One sync of the Raft log.", {(): self._meters.fsync})

    def _partitions(self) -> Iterator[Metric]:
        topology, cluster_map = self._node.topology, self._node.identity.cluster_map
        if cluster_map is None:
            return
        yield _gauge("partitions", "How many the cluster has.", {(): len(cluster_map.partitions)})
        planned = {(): len(cluster_map.planned_splits)}
        yield _gauge("pending_splits", "Splits that are planned or under way.", planned)
        loads = {
            (str(group),): each for group, each in topology.statuses[topology.me].loads.items()
        }
        sizes = {group: each.stored_bytes for group, each in loads.items()}
        yield _gauge("partition_stored_bytes", "Of a partition that it leads.", sizes, "group")
        shares = {
            (*group, of): found.percent / 100
            for group, each in loads.items()
            for of, found in (("writes", each.hot_key), ("bytes", each.large_key))
            if found is not None
        }
        help = "The share of one key, in a partition that is hot or large because of it."
        yield _gauge("dominant_key_ratio", help, shares, "group", "of")

    def _health(self) -> Iterator[Metric]:
        node, topology = self._node, self._node.topology
        status, cluster_map = topology.statuses[topology.me], node.identity.cluster_map
        yield _gauge("ready", "1 if it is fit to take calls.", {(): status.is_ready})
        slow = {(): bool(status.slowness)}
        yield _gauge(
            "node_slow", "1 if it is so much slower than others that it leads nothing.", slow
        )
        damaged = {(): sum(each.is_damaged for each in status.replicas.values())}
        yield _gauge("damaged_replicas", "Its replicas that wait to be rebuilt.", damaged)
        lost = sum(
            not node.peers.is_reachable(n) for n in (cluster_map.nodes if cluster_map else ())
        )
        yield _gauge("unreachable_nodes", "Members that it cannot reach.", {(): lost})
        ahead = {(node_name(n),): us / SECOND_US for n, us in status.clocks_ahead_us.items()}
        yield _gauge(
            "clock_skew_seconds", "A peer's clock is at least this far ahead.", ahead, "peer"
        )
        yield _gauge(
            "clock_alarm",
            "1 if its clock is off, or has jumped.",
            {(): status.clock_skewed or status.clock_jumped},
        )
        yield _histogram(
            "event_loop_lag_seconds", "How late its heartbeat came.", {(): self._meters.loop_lag}
        )
        with suppress(RaftschedError):
            free, size = node.env.disk.space()
            yield _gauge("disk_free_bytes", "On the data directory's disk.", {(): free})
            yield _gauge("disk_size_bytes", "Of the data directory's disk.", {(): size})
        yield _gauge(
            "disk_nearly_full", "1 if it refuses new work for that.", {(): status.disk_nearly_full}
        )

    def _forecasts(self) -> Iterator[Metric]:
        if needed := self._slots_needed:
            labels = *_QUEUE, "horizon"
            help = "Tasks that fall due within the horizon."
            yield _gauge("forecast_tasks", help, needed.tasks, *labels)
            yield _gauge(
                "forecast_slots", "Slots that keep them within budget.", needed.slots, *labels
            )


def _gauge(name: str, help: str, samples: Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"raftsched_{name}", help, labels=labels)
    for values, number in samples.items():
        family.add_metric(values, number)
    return family


def _counter(name: str, help: str, samples: Mapping[Any, float], *labels: str) -> Metric:
    family = CounterMetricFamily(f"raftsched_{name}", help, labels=labels)
    for values, number in samples.items():
        family.add_metric(values, number)
    return family


def _histogram(name: str, help: str, samples: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"raftsched_{name}", help, labels=labels)
    bounds = [*(str(float(bound_s)) for bound_s in BOUNDS_S), "+Inf"]
    for values, each in samples.items():
        counts = [0] * len(bounds)
        for duration_ms, count in each.counts.items():
            counts[bisect_left(BOUNDS_S, duration_ms / 1000)] += count
        buckets = list(zip(bounds, accumulate(counts), strict=True))
        family.add_metric(values, buckets, each.total_us / SECOND_US)
    return family
