"""Collects the figures of every run, takes their medians, and saves them as each run ends."""

import os
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from benchmarks.targets import Verdict, verdicts
from raftsched.bench.rig import Figures

# These figures are summed over all runs, void ones included, so that no median hides a fault.
FAULTS = ("missing", "early", "repeated", "wrong", "lost_leases", "elections")


@dataclass(frozen=True)
class Run:
    """One measurement of one system. `void` says why its speeds do not count, if they do not."""

    workload: str
    system: str
    number: int
    took_s: float
    figures: Figures
    void: str | None = None


class Results:
    def __init__(self, path: Path, scale: float) -> None:
        self.path = path
        self.scale = scale
        self.runs: list[Run] = []

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f"{self.path.name}.new")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self.document())))
        draft.replace(self.path)

    def document(self) -> dict[str, object]:
        machine = {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
            "python": platform.python_version(),
        }
        return {
            "machine": machine,
            "scale": self.scale,
            "targets": self.verdicts(),
            "medians": self.medians(),
            "runs": self.runs,
        }

    def medians(self) -> dict[str, dict[str, Figures]]:
        """The median figures, by workload and then by system."""
        grouped: dict[str, dict[str, list[Run]]] = {}
        for run in self.runs:
            grouped.setdefault(run.workload, {}).setdefault(run.system, []).append(run)
        return {
            workload: {system: _summary(runs) for system, runs in systems.items()}
            for workload, systems in grouped.items()
        }

    def verdicts(self) -> list[Verdict]:
        return verdicts(self.medians())


def _summary(runs: list[Run]) -> Figures:
    counted = [run.figures for run in runs if run.void is None]
    summary: Figures = {"runs": len(counted), "void": len(runs) - len(counted)}
    for name in dict.fromkeys(name for figures in counted for name in figures):
        summary[name] = statistics.median(each[name] for each in counted if name in each)
    for name in FAULTS:
        if counts := [run.figures[name] for run in runs if name in run.figures]:
            summary[name] = sum(counts)
    return summary
