"""Which workloads run on which systems, and in what order."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.durable.workloads import ENGINES, Engine, durable
from benchmarks.results import Run
from benchmarks.systems import CONTENDERS, Contender, Setup
from benchmarks.trials.batching import batching
from benchmarks.trials.capacity import idle, idle_partitions, scaling
from benchmarks.trials.distant import DistantCluster, distant
from benchmarks.trials.failover import failover
from benchmarks.trials.finding import finding
from benchmarks.trials.growth import growth
from benchmarks.trials.holding import holding
from benchmarks.trials.levelling import levelling
from benchmarks.trials.maintenance import catch_up, rolling_restart
from benchmarks.trials.nodes import NODE_COUNTS, nodes
from benchmarks.trials.ordering import ordered, ordered_memory, unordered_memory
from benchmarks.trials.outbox import outbox
from benchmarks.trials.overload import overload
from benchmarks.trials.recurring import recurring
from benchmarks.trials.sharing import limits, many_keys
from benchmarks.trials.sleeping import pending, replay, sleeping
from benchmarks.trials.soak import soak
from benchmarks.trials.splitting import splitting
from benchmarks.trials.trial import Rows, Trial
from benchmarks.trials.workflows import chain, workflows
from raftsched.bench.workloads import WORKLOADS, Load, Measurement
from raftsched.errors import RaftschedError
from raftsched.local_cluster import LocalCluster

# The systems that each workload runs on, unless others are chosen.
COMPARISONS = {
    "everyday": ("raftsched", "pgqueuer-3"),
    "everyday-peak": ("raftsched", "pgqueuer-3"),
    "herd": ("raftsched", "raftsched-1", "pgqueuer", "bullmq", "celery"),
    "submit": ("raftsched", "pgqueuer", "bullmq", "celery"),
    "scattered-herd": ("raftsched", "pgqueuer"),
    "scattered-submit": ("raftsched", "pgqueuer"),
    "concurrent-submit": ("raftsched",),
    "single-submit": ("raftsched", "pgqueuer"),
    "lateness": ("raftsched", "bullmq", "celery"),
    "reads": ("raftsched",),
    "durable": ("raftsched", "dbos", "raftsched-def", "restate"),
}
# The workloads for raftsched alone. The longest come last.
TRIALS: dict[str, Callable[[Trial], Rows]] = {
    "idle": idle,
    "idle-256": idle_partitions,
    "chain": chain,
    "replay": replay,
    "batching": batching,
    "scaling": scaling,
    **{f"nodes-{count}": nodes for count in NODE_COUNTS},
    "failover": failover,
    "rolling-restart": rolling_restart,
    "distant": distant,
    "limits": limits,
    "ordered": ordered,
    "outbox": outbox,
    "overload": overload,
    "keys": many_keys,
    "ordered-memory": ordered_memory,
    "unordered-memory": unordered_memory,
    "catch-up": catch_up,
    "splitting": splitting,
    "holding": holding,
    "soak": soak,
    "levelling": levelling,
    "workflows": workflows,
    "finding": finding,
    "pending": pending,
    "sleeping": sleeping,
    "growth": growth,
    "recurring": recurring,
}
# The trials that need something other than three nodes with the default partitions.
_CLUSTERS: dict[str, Callable[[Path], LocalCluster]] = {
    "distant": DistantCluster,
    "idle-256": partial(LocalCluster, partitions=256),
    **{f"nodes-{n}": partial(LocalCluster, nodes=n, partitions=2 * n) for n in NODE_COUNTS},
}
_EVERYDAY = ("everyday", "everyday-peak")
_FULL_SIZE = (*_EVERYDAY, "lateness", "single-submit")  # even for a slow system


def _systems_for(workload: str) -> Mapping[str, Contender | Engine]:
    return ENGINES if workload == "durable" else CONTENDERS


@dataclass(frozen=True)
class Suite:
    """One invocation of the benchmarks, with the choices from the command line."""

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
            if system in _systems_for(workload)
            and (workload != "reads" or CONTENDERS[system].server is None)
        ]

    def servers(self) -> set[str]:
        """The other systems' programs that the comparisons need."""
        needed = (_systems_for(workload)[system].server for workload, system in self.pairs())
        return set(filter(None, needed))

    def run(self) -> Iterator[Run]:
        runs_so_far: Counter[tuple[str, str]] = Counter()
        start_s = time.monotonic()
        for system, row, measured in self._measurements():
            runs_so_far[row, system] += 1
            took_s = time.monotonic() - start_s
            yield Run(
                row, system, runs_so_far[row, system], took_s, measured.figures, measured.void
            )
            start_s = time.monotonic()

    def _measurements(self) -> Iterator[tuple[str, str, Measurement]]:
        for round in range(self.rounds):
            # Every other round goes backwards, so that no system always follows the same one.
            for workload, system in self.pairs()[:: -1 if round % 2 else 1]:
                # A void run gets a second try, with more time to submit.
                for lead in (1, 2):
                    compare = partial(self._compare, workload, system, lead)
                    rows = list(self._attempt(workload, compare))
                    yield from ((system, row, measured) for row, measured in rows)
                    if all(measured.void is None for _, measured in rows):
                        break
        for workload in self.workloads:
            if workload in TRIALS:
                for row, measured in self._attempt(workload, partial(self._try, workload)):
                    yield "raftsched", row, measured

    def _compare(self, workload: str, system: str, lead: float, directory: Path) -> Rows:
        if workload == "durable":
            with ENGINES[system].start(directory) as running:
                yield from durable(running, directory, self.scale)
            return
        (measure, usual_tasks), contender = WORKLOADS[workload], CONTENDERS[system]
        share = 1 if workload in _FULL_SIZE else contender.share
        tasks = self.tasks or max(1, round(usual_tasks * share * self.scale))
        punctual, everyday = workload == "lateness", workload in _EVERYDAY
        workers = 1 if punctual or everyday else contender.workers
        if contender.server is None:
            workers = self.workers or workers
        # Most handlers are plain functions, which cost raftsched a hand-off to a thread.
        with contender.start(Setup(directory, punctual, self.threads or everyday)) as rig:
            yield workload, measure(rig, Load(tasks, workers, lead=lead))

    def _try(self, workload: str, directory: Path) -> Rows:
        with _CLUSTERS.get(workload, LocalCluster)(directory) as cluster:
            yield from TRIALS[workload](Trial(cluster, self.scale, self.rounds))

    def _attempt(self, workload: str, measure: Callable[[Path], Rows]) -> Rows:
        """Measure in a fresh directory. A failure becomes a void run, so that the suite goes on."""
        with tempfile.TemporaryDirectory(prefix="raftsched-bench-", dir=self.scratch) as directory:
            try:
                yield from measure(Path(directory))
            except RaftschedError as error:
                yield workload, Measurement({}, f"it failed: {error}")
