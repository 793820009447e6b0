"""Which workloads run on which systems, and in what order."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.results import Run
from bench.systems import CONTENDERS, Setup
from raftsched.bench.workloads import WORKLOADS, Load, Measurement
from raftsched.errors import RaftschedError

# The systems that each workload runs on, unless others are chosen.
COMPARISONS = {
    "herd": tuple(CONTENDERS),
    "submit": ("raftsched", "pgqueuer", "bullmq", "celery"),
    "scattered-herd": ("raftsched", "pgqueuer"),
    "scattered-submit": ("raftsched", "pgqueuer"),
    "concurrent-submit": ("raftsched",),
    "single-submit": ("raftsched", "pgqueuer"),
    "lateness": ("raftsched", "pgqueuer", "bullmq", "celery"),
    "reads": ("raftsched",),
}
_LATENCIES = ("lateness", "single-submit")


@dataclass(frozen=True)
class Suite:
    workloads: Sequence[str]
    scratch: Path
    systems: Sequence[str] = ()
    rounds: int = 1
    scale: float = 1
    tasks: int | None = None
    workers: int | None = None
    threads: bool = False

    def pairs(self) -> list[tuple[str, str]]:
        """The workload and system of each comparison in a round."""
        return [
            (workload, system)
            for workload in self.workloads
            if workload in COMPARISONS
            for system in self.systems or COMPARISONS[workload]
            if workload != "reads" or CONTENDERS[system].server is None
        ]

    def run(self) -> Iterator[Run]:
        for round in range(1, self.rounds + 1):
            # Every other round goes backwards, so that no system always follows the same one.
            for workload, system in self.pairs()[:: 1 if round % 2 else -1]:
                # A void run gets a second try, with more time to submit.
                for lead in (1, 2):
                    compare = partial(self._compare, workload, system, lead)
                    yield (run := self._attempt(workload, system, round, compare))
                    if run.void is None:
                        break

    def _compare(self, workload: str, system: str, lead: float, directory: Path) -> Measurement:
        (measure, usual_tasks), contender = WORKLOADS[workload], CONTENDERS[system]
        share = 1 if workload in _LATENCIES else contender.share
        tasks = self.tasks or max(1, round(usual_tasks * share * self.scale))
        punctual = workload == "lateness"
        workers = 1 if punctual else contender.workers
        if contender.server is None:
            workers = self.workers or workers
        with contender.start(Setup(directory, punctual, self.threads)) as rig:
            return measure(rig, Load(tasks, workers, lead=lead))

    def _attempt(
        self, workload: str, system: str, round: int, measure: Callable[[Path], Measurement]
    ) -> Run:
        start_s = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="raftsched-bench-", dir=self.scratch) as directory:
            try:
                measured = measure(Path(directory))
            except RaftschedError as error:
                measured = Measurement({}, f"it failed: {error}")
        took_s = time.monotonic() - start_s
        return Run(workload, system, round, took_s, measured.figures, measured.void)
