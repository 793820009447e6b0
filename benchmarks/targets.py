"""raftsched's performance targets, and the check of measured medians against them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raftsched.bench.rig import Figures

Medians = Mapping[str, Mapping[str, Figures]]

_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Figure(NamedTuple):
    """Names one measured number."""

    workload: str
    name: str
    system: str = "raftsched"

    def among(self, medians: Medians) -> float | None:
        return medians.get(self.workload, {}).get(self.system, {}).get(self.name)


@dataclass(frozen=True)
class Verdict:
    target: str
    value: float | None
    base: float | None
    ratio: float | None
    wanted: str
    outcome: Literal["met", "missed", "not measured"]


@dataclass(frozen=True)
class Target:
    """A bound on a figure or, if there is a `base`, on the ratio of the figure to the base."""

    name: str
    figure: Figure
    relation: str
    bound: float
    base: Figure | None = None

    def applies(self, medians: Medians) -> bool:
        return self.figure.system in medians.get(self.figure.workload, {})

    def judge(self, medians: Medians) -> Verdict:
        value = self.figure.among(medians)
        base = self.base.among(medians) if self.base else None
        ratio = value / base if value is not None and base else None
        wanted = f"{self.relation} {self.bound:,g}{' x' if self.base else ''}"
        if (judged := ratio if self.base else value) is None:
            return Verdict(self.name, value, base, ratio, wanted, "not measured")
        met = _RELATIONS[self.relation](judged, self.bound)
        return Verdict(self.name, value, base, ratio, wanted, "met" if met else "missed")


def _against(peer: str, name: str, figure: Figure, relation: str, bound: float) -> Target:
    return Target(f"{name}, to {peer}", figure, relation, bound, figure._replace(system=peer))


def _beside(row: str, name: str, figure: Figure, relation: str, bound: float) -> Target:
    return Target(f"{name}, to {row}", figure, relation, bound, figure._replace(workload=row))


def verdicts(medians: Medians) -> list[Verdict]:
    """Judge the targets whose workloads ran. Check that no task was early, missing or wrong."""
    judged = [target.judge(medians) for target in TARGETS if target.applies(medians)]
    ours = [
        figures
        for systems in medians.values()
        for system, figures in systems.items()
        if system.startswith("raftsched")
    ]
    for fault in ("early", "missing", "wrong"):
        if counts := [figures[fault] for figures in ours if fault in figures]:
            name, total = f"{fault} tasks in all runs", sum(counts)
            judged.append(Verdict(name, total, None, None, "<= 0", "missed" if total else "met"))
    return judged


TARGETS = [
    *(
        _against("pgqueuer-3", f"everyday {what}", Figure(workload, figure), relation, bound)
        for what, workload, figure, relation, bound in (
            ("submit, p50 ms", "everyday", "call_p50_ms", "<=", 1.5),
            ("start, p50 ms", "everyday", "start_p50_ms", "<=", 1),
            ("start, p99 ms", "everyday", "start_p99_ms", "<=", 1.25),
            ("CPU, µs a task", "everyday", "cpu_us_all", "<=", 1),
            ("peak /s", "everyday-peak", "per_s", ">=", 1),
        )
    ),
    _against("pgqueuer", "herd /s", Figure("herd", "per_s"), ">=", 1.5),
    _against("pgqueuer", "herd on one node /s", Figure("herd", "per_s", "raftsched-1"), ">=", 2.5),
    _against("pgqueuer", "bulk submit /s", Figure("submit", "per_s"), ">=", 2),
    _against("pgqueuer", "scattered herd /s", Figure("scattered-herd", "per_s"), ">=", 1),
    _against("pgqueuer", "scattered submit /s", Figure("scattered-submit", "per_s"), ">=", 1),
    Target(
        "concurrent submits /s, to celery's bulk",
        Figure("concurrent-submit", "per_s"),
        ">=",
        7,
        Figure("submit", "per_s", "celery"),
    ),
    _against("pgqueuer", "one submit, p50 ms", Figure("single-submit", "call_p50_ms"), "<=", 3),
    _against("bullmq", "lateness, p99 ms", Figure("lateness", "late_p99_ms"), "<=", 1),
    *(
        _against("dbos", f"{what} ({style})", Figure(row, figure, system), relation, bound)
        for system, style in (("raftsched", "async def"), ("raftsched-def", "def"))
        for what, row, figure, relation, bound in (
            ("functions /s, 256 at once", "durable-256", "per_s", ">=", 2),
            ("functions /s, 1,000 at once", "durable-1000", "per_s", ">=", 2),
            ("a step, p50 ms", "durable-step", "step_p50_ms", "<=", 1.5),
        )
    ),
    Target("replay of 1,000 steps, reads", Figure("replay", "reads"), "<=", 1),
    Target("replay, steps run again", Figure("replay", "repeated"), "<=", 0),
    *(
        _beside("pending", f"1m sleeping, {what}", Figure("sleeping", figure), "<=", 1)
        for what, figure in (("MB", "rss_100%_mb"), ("MB after a restart", "restarted_rss_mb"))
    ),
    Target("state reads /s", Figure("reads", "per_s"), ">=", 50_000),
    Target("idle node, % of a core", Figure("idle", "cpu_percent"), "<", 5),
    Target("256 idle partitions, % of a core", Figure("idle-256", "cpu_percent"), "<=", 3),
    _beside("nodes-3", "9 nodes' busiest CPU", Figure("nodes-9", "busiest_cpu_us"), "<=", 1 / 2.25),
    _beside("nodes-3-throttled", "9 nodes /s", Figure("nodes-9-throttled", "per_s"), ">=", 2.25),
    _beside("workers-1", "8 workers /s", Figure("workers-8", "per_s"), ">=", 8 * 0.9),
    _beside("unordered", "ordered queue /s", Figure("ordered", "per_s"), ">=", 0.5),
    Target(
        "one ordered key, commits a task", Figure("ordered-one-key", "commits_a_task"), "<", 1.05
    ),
    _beside("unordered-memory", "ordered keys, MB", Figure("ordered-memory", "rss_mb"), "<=", 1.1),
    Target("gap after kill -9, s", Figure("kill", "gap_s"), "<", 1),
    Target("gap after a silent cut, s", Figure("silent-cut", "gap_s"), "<", 3),
    Target("rolling restart, latest ms", Figure("rolling-restart", "late_max_ms"), "<", 1000),
    Target("rolling restart, repeats", Figure("rolling-restart", "repeated"), "<=", 0),
    Target("1 GB catch-up, latest ms", Figure("catch-up", "late_max_ms"), "<", 1000),
    Target("split of a million, latest ms", Figure("split-1m", "late_max_ms"), "<=", 500),
    Target("split of a million, repeats", Figure("split-1m", "repeated"), "<=", 0),
    Target("split of a million, miscounted", Figure("split-1m", "pending_changed"), "<=", 0),
    _beside("split-10k", "split's pause, ms", Figure("split-1m", "late_max_ms"), "<=", 2),
    Target("holding, tasks never leased", Figure("holding", "not_leased"), "<=", 0),
    Target("holding, lost leases", Figure("holding", "lost_leases"), "<=", 0),
    Target("soak, p99.9 ms", Figure("soak", "late_p999_ms"), "<", 1000),
    Target("soak, elections", Figure("soak", "elections"), "<=", 0),
    Target(
        "soak, last fifth /s, to the first",
        Figure("soak", "last_per_s"),
        ">=",
        0.98,
        Figure("soak", "first_per_s"),
    ),
    Target("10m pending, peak MB", Figure("pending-10m", "peak_rss_mb"), "<", 400),
    _beside("pending-1m", "10m pending, MB", Figure("pending-10m", "rss_mb"), "<=", 1.25),
    _beside("pending-1m", "10m pending, p99 ms", Figure("pending-10m", "late_p99_ms"), "<=", 1.5),
    _beside("kill-1m", "10m pending, restart s", Figure("kill-10m", "restart_s"), "<=", 1.5),
    _beside("kill-1m", "10m pending, gap s", Figure("kill-10m", "gap_s"), "<=", 1.5),
    Target("10m pending, disk bytes a task", Figure("pending-10m", "disk_bytes_a_task"), "<=", 200),
    Target("10m pending, slowest page ms", Figure("dashboard-10m", "slowest_page_ms"), "<", 1000),
    Target("dashboard open, p99 ms", Figure("dashboard-10m", "late_p99_ms"), "<", 1000),
    Target("5m backlog, peak MB", Figure("backlog-5m", "peak_rss_mb"), "<", 400),
    _beside("pending-1m", "5m backlog, MB", Figure("backlog-5m", "rss_mb"), "<=", 1.25),
    _beside("pending-1m", "5m backlog, p99 ms", Figure("backlog-5m", "late_p99_ms"), "<=", 1.5),
    _beside("one-off-herd", "schedule herd /s", Figure("schedule-herd", "per_s"), ">=", 0.5),
    Target("schedule herd, elections", Figure("schedule-herd", "elections"), "<=", 0),
    *(
        Target(f"{row}, % used", Figure(row, "use_percent"), ">=", 90)
        for limit in ("running-1", "running-50", "rate")
        for row in (f"{limit}-one-partition", f"{limit}-spread")
    ),
    Target("chain, ms a step", Figure("chain", "step_ms"), "<", 25),
    Target(
        "distant, p50 ms late, to a round trip",
        Figure("distant-lateness", "late_p50_ms"),
        "<=",
        1,
        Figure("distant-lateness", "round_trip_ms"),
    ),
    *(
        Target(f"{row}, other tasks' p99 ms", Figure(row, "late_p99_ms"), "<", 1000)
        for row in ("fan-out-shards", "fan-out-steps")
    ),
    Target("overload, elections", Figure("overload", "elections"), "<=", 0),
    Target("overload, failed tasks", Figure("overload", "failed"), "<=", 0),
    Target("overload, refusal p50 ms", Figure("overload", "refusal_p50_ms"), "<=", 100),
    Target("overload, other tasks' p99 ms", Figure("overload", "late_p99_ms"), "<=", 500),
    *(
        Target(
            f"levelling, last third's {what}, to the middle's",
            Figure("levelling", f"last_{figure}"),
            "<=",
            1.1,
            Figure("levelling", f"middle_{figure}"),
        )
        for what, figure in (("disk", "disk_mb"), ("memory", "rss_mb"))
    ),
    Target("finding, a customer's failures, ms", Figure("finding", "customer_max_ms"), "<", 1000),
    Target("finding, wrong answers", Figure("finding", "wrong_answers"), "<=", 0),
    Target("1m keys, peak MB", Figure("keys-1m", "peak_rss_mb"), "<", 400),
    Target("5m schedules, peak MB", Figure("schedules-5m", "peak_rss_mb"), "<", 400),
    _beside("pending-1m", "5m schedules, MB", Figure("schedules-5m", "rss_mb"), "<=", 1.25),
]
