"""What raftsched is to achieve, and whether it has."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raftsched.bench.rig import Figures

Medians = Mapping[str, Mapping[str, Figures]]

_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Figure(NamedTuple):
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
    """With a `base`, the bound is on the ratio of the figure to it."""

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


TARGETS = [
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
    Target("lateness, early runs", Figure("lateness", "early"), "<=", 0),
    Target("state reads /s", Figure("reads", "per_s"), ">=", 50_000),
]
