"""One run on real processes: starts a cluster, injects faults under load, and judges the result."""

import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

from jepsen import history, nemeses, report, workloads
from jepsen.checkers import Finding, Verdict, check, overall
from jepsen.history import Final, Setup
from jepsen.nemeses.nemesis import Nemesis
from jepsen.nemeses.schedule import strike_until
from jepsen.recorder import Recorder, join_parts, now_us
from jepsen.rig.cluster import DISKS, Cluster, client_of
from jepsen.rig.processes import wait_for
from jepsen.rig.volumes import Ext4Volume, Volume, VolumeError
from jepsen.upgrade import upgrade_nodes
from jepsen.workloads import Workload
from jepsen.workloads.load import Load
from raftsched.client.clients import Client
from raftsched.errors import Unavailable
from raftsched.limits import HOUR_US
from raftsched.storage.interface import FORMAT_VERSION

logger = logging.getLogger(__name__)

HISTORY = "history.jsonl"
REPORT = "report.html"
# These checkers may have nothing to judge, unless a workload lists them in `exercises`.
_OCCASIONAL = ("tokens_grow", "stale_refused", "at_most_once", "ledger_exact")
_OF_SUBMITTED_TASKS = (
    *("nothing_lost", "nothing_invented", "never_early", "on_time"),
    *("one_result", "repeats_have_cause", "linearizable", "all_finish"),
)
_READ_BATCH = 2000


@dataclass(frozen=True)
class Plan:
    """What a run is to do."""

    workloads: Sequence[str | Workload] = ("all",)
    faults: Sequence[str] = ("all",)
    nodes: int = 3
    duration_s: float = 60
    seed: int = 0
    workers: int = 2
    concurrency: int = 200  # The slots of each worker.
    settle_s: float = 60  # How long the last tasks have to finish.
    tls: bool = False  # Use TLS and tokens, between the nodes too.
    # A checkout of an earlier release. The nodes start on it, and are upgraded in the first half.
    upgrade_from: Path | None = None


@dataclass(frozen=True)
class Result:
    findings: dict[str, Finding]
    report: Path

    @property
    def verdict(self) -> Verdict:
        return overall(self.findings.values())


def run(plan: Plan, directory: Path) -> Result:
    """Carry out a plan. `directory` gets the history, logs and report, and the disks on failure."""
    loads, faults = workloads.choose(plan.workloads), nemeses.choose(plan.faults)
    if plan.nodes not in (3, 5):
        raise ValueError(f"nodes must be 3 or 5; got {plan.nodes}")
    if not loads or plan.workers < 1:
        raise ValueError("a run needs a workload and a worker")
    if plan.upgrade_from and not (plan.upgrade_from / "jepsen/rig/node_main.py").is_file():
        raise ValueError(f"{plan.upgrade_from} is not a checkout of a release")
    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise ValueError(f"{directory} is not empty; each run needs a directory of its own")
    with ExitStack() as cleanup:
        cleanup.callback(join_parts, directory, directory / HISTORY)
        recorder = cleanup.enter_context(closing(Recorder(directory, "harness")))
        possible, volume = possible_here(faults, directory)
        recorder.record(_setup(plan, loads, faults, possible))
        cluster = Cluster(directory, recorder, cleanup)
        for workload in loads:
            workload.prepare(directory)
        if plan.tls:
            cluster.secrets.make_certificates(directory / DISKS / "certificates")
        cluster.start_nodes(plan.nodes, volume, plan.upgrade_from)
        cluster.start_workers(plan.workers, sorted({each.app for each in loads}), plan.concurrency)
        _exercise(plan, cluster, loads, possible)
        for worker in cluster.workers:
            worker.terminate()
        for event in (event for workload in loads for event in workload.conclude(directory)):
            recorder.record(event)
        cluster.report_logged_errors()
    result = recheck(directory / HISTORY)
    if result.verdict is Verdict.VALID:
        shutil.rmtree(directory / DISKS)
    return result


def recheck(path: Path) -> Result:
    """Judge a history, or the one in a run's directory, and write the report beside it."""
    path = path / HISTORY if path.is_dir() else path
    events = history.read(path)
    result = Result(check(events), path.with_name(REPORT))
    result.report.write_text(report.render(events, result.findings), encoding="utf-8")
    return result


def possible_here(
    faults: list[Nemesis], directory: Path
) -> tuple[list[Nemesis], type[Volume] | None]:
    """The faults that this host allows, and the kind of volume that they need."""
    for volume in (Ext4Volume, Volume):
        if needy := [fault.kind for fault in faults if fault.volume is volume]:
            if not (obstacle := _obstacle_to(volume, directory / DISKS / "probe")):
                return faults, volume
            logger.warning("skipping %s: %s", ", ".join(needy), obstacle)
            faults = [fault for fault in faults if fault.volume is not volume]
    return faults, None


def _obstacle_to(kind: type[Volume], path: Path) -> str:
    if os.geteuid() != 0:
        return "only root can mount a file system"
    path.mkdir(parents=True, exist_ok=True)
    volume = kind(path)
    try:
        volume.mount()
    except VolumeError as error:
        return str(error)
    finally:
        volume.unmount()
    return ""


def _setup(
    plan: Plan, loads: list[Workload], faults: list[Nemesis], possible: list[Nemesis]
) -> Setup:
    title = (
        f"{', '.join(each.name for each in loads)} under faults {', '.join(plan.faults)};"
        f" {plan.nodes} nodes, {plan.duration_s:g} s, seed {plan.seed}{', over TLS' * plan.tls}"
    )
    if plan.upgrade_from:
        title += ", with a rolling upgrade"
    if skipped := [fault.kind for fault in faults if fault not in possible]:
        title += f"; skipped {', '.join(skipped)}"
    exercised = {name for workload in loads for name in workload.exercises}
    optional = [name for name in _OCCASIONAL if name not in exercised]
    if not any(workload.submits_tasks for workload in loads):
        optional += _OF_SUBMITTED_TASKS
    return Setup(title, optional=(*optional, *([] if faults else ["faults_took_effect"])))


def _exercise(plan: Plan, cluster: Cluster, loads: list[Workload], faults: list[Nemesis]) -> None:
    random = Random(plan.seed)
    with closing(Load(cluster, loads, random)) as load, client_of(cluster.nodes, 15) as client:

        def start(workloads: list[Workload]) -> None:
            for event in (event for workload in workloads for event in workload.configure(client)):
                cluster.recorder.record(event)
            load.start(workloads)

        duration_s, rest = plan.duration_s, loads
        if plan.upgrade_from:
            start([each for each in loads if each.format_version < FORMAT_VERSION])
            rest = [each for each in loads if each.format_version == FORMAT_VERSION]
            duration_s /= 2
            upgrade_nodes(duration_s, cluster, faults, random, load.raise_failure)
        start(rest)
        deadline = time.monotonic() + duration_s
        strike_until(deadline, cluster, faults, random, between_rounds=load.raise_failure)
        tasks = load.wind_down()
        try:
            for workload in loads:
                for event in workload.read_back(client, plan.settle_s):
                    cluster.recorder.record(event)
            read_all_finally(client, cluster.recorder, tasks, plan.settle_s)
            for digests in cluster.digests(timeout_s=60):
                cluster.recorder.record(digests)
            for owners in cluster.owners(timeout_s=15):
                cluster.recorder.record(owners)
        except Unavailable as error:
            cluster.recorder.incident(f"the healed cluster cannot be read: {error.message}")
    load.raise_failure()


def read_all_finally(client: Client, recorder: Recorder, known: set[str], settle_s: float) -> None:
    """Record the final state of these tasks, and of all others that the cluster lists.

    A task may make children while it comes to rest, as a broadcast does for new workers. So the
    cluster is listed again until it shows nothing new, or time is up.
    """
    read: set[str] = set()
    deadline = time.monotonic() + settle_s
    while unread := (known | {task.id for task in client.list()}) - read:
        _read_finally(client, recorder, sorted(unread), settle_s)
        read |= unread
        if time.monotonic() > deadline:
            return


def _read_finally(client: Client, recorder: Recorder, tasks: list[str], settle_s: float) -> None:
    """Record each task's final state once it stops changing, or as it is when time is up."""
    moving: dict[str, Final | None] = dict.fromkeys(tasks)

    def all_rest() -> bool:
        unread = list(moving)
        for start in range(0, len(unread), _READ_BATCH):
            batch = unread[start : start + _READ_BATCH]
            found, at_us = client.get_many(batch), now_us()
            for task in batch:
                final = Final.of(found[task], at_us) if task in found else Final(task, at_us, None)
                moving[task], seen = final, final.seen
                if seen is None or seen.state.finished or seen.due_us > at_us + HOUR_US:
                    recorder.record(final)
                    del moving[task]
        return not moving

    wait_for(all_rest, settle_s, 0.25)
    for final in filter(None, moving.values()):
        recorder.record(final)
