"""Starts a system's servers and apps, and measures a step, a signal and the peak rate."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.durable.apps import STEPS, Reply, Request
from benchmarks.peers import servers
from benchmarks.peers.restate_servers import restate
from benchmarks.trials.trial import Rows, Trial
from raftsched.bench.processes import BenchProcess, cpu_s
from raftsched.bench.rig import Figures
from raftsched.bench.runs import percentiles_ms
from raftsched.bench.workloads import Measurement, cpu_us
from raftsched.local_cluster import LocalCluster, free_port

APPS = 2
CALLERS = 256, 1000
WARM_UP_CALLERS = 16
WARM_UP_S = 0.5
STEP_S = 1.5
SIGNAL_S = 2
PEAK_S = 3

_RUN = sys.executable, "-m"


@dataclass(frozen=True)
class Servers:
    """Running servers. `app` is the command for an app that uses them, but for its number."""

    pids: dict[str, int]
    app: Sequence[str]


@dataclass(frozen=True)
class Engine:
    """A system that runs durable functions. `server` is a program that it needs."""

    start: Callable[[Path], AbstractContextManager[Servers]]
    server: str | None = None


def durable(running: Servers, directory: Path, scale: float) -> Rows:
    apps: list[BenchProcess] = []

    def add_app() -> None:
        number = len(apps) + 1
        command = [*running.app, str(number)]
        apps.append(BenchProcess(f"app{number}", command, {}, directory))
        stack.callback(apps[-1].kill)
        apps[-1].read_line()

    def warm_up_and_run(request: Request) -> tuple[Reply, Figures]:
        few = min(request.callers, WARM_UP_CALLERS)
        warm = _ask(apps, Request(request.function, few, WARM_UP_S * scale))
        pids = running.pids | {app.name: app.pid for app in apps}
        before_s, start_s = {name: cpu_s(pid) for name, pid in pids.items()}, time.monotonic()
        reply = _ask(apps, request)
        elapsed_s, count = time.monotonic() - start_s, len(reply.functions_s)
        used_us = cpu_us(before_s, {name: cpu_s(pid) for name, pid in pids.items()}, count * STEPS)
        figures: Figures = {"functions": count, "wrong": warm.wrong + reply.wrong}
        if request.function == "approval":
            return reply, figures
        rates = {"per_s": count / elapsed_s, "cpu_us_all": sum(used_us.values())}
        return reply, figures | percentiles_ms("function", reply.functions_s) | rates | used_us

    with ExitStack() as stack:
        add_app()
        reply, figures = warm_up_and_run(Request("chain", 1, STEP_S * scale))
        yield "durable-step", _judged(percentiles_ms("step", reply.steps_s) | figures)
        reply, figures = warm_up_and_run(Request("approval", 1, SIGNAL_S * scale))
        yield "durable-signal", _judged(percentiles_ms("signal", reply.signals_s) | figures)
        while len(apps) < APPS:
            add_app()
        for callers in CALLERS:
            each = max(2, round(callers * min(scale, 1) / APPS))
            _, figures = warm_up_and_run(Request("chain", each, PEAK_S * scale))
            yield f"durable-{callers}", _judged(figures)


def _ask(apps: list[BenchProcess], request: Request) -> Reply:
    """Have all the apps do the same at once, and add up their replies."""
    for app in apps:
        app.write_line(msgspec.json.encode(request))
    total, *others = [msgspec.json.decode(app.read_line(), type=Reply) for app in apps]
    for reply in others:
        total.wrong += reply.wrong
        total.functions_s += reply.functions_s
    return total


def _judged(figures: Figures) -> Measurement:
    wrong = figures["wrong"]
    return Measurement(figures, f"{wrong:,.0f} results were wrong" if wrong else None)


def raftsched_servers(cluster: LocalCluster, style: str) -> Servers:
    pids = {node.data_dir.name: node.process.pid for node in cluster.nodes if node.process}
    return Servers(pids, [*_RUN, "benchmarks.durable.raftsched_app", cluster.endpoints, style])


@contextmanager
def _raftsched(style: str, directory: Path) -> Iterator[Servers]:
    with LocalCluster(directory) as cluster:
        Trial(cluster).wait_until_balanced()
        yield raftsched_servers(cluster, style)


@contextmanager
def _dbos(directory: Path) -> Iterator[Servers]:
    port = free_port()
    with servers.postgres(directory, port, standbys=1) as pids:
        yield Servers(pids, [*_RUN, "benchmarks.peers.dbos_app", str(port)])


@contextmanager
def _restate(directory: Path) -> Iterator[Servers]:
    with restate(directory) as (pids, prefix):
        yield Servers(pids, [*prefix, *_RUN, "benchmarks.peers.restate_app"])


ENGINES = {
    "raftsched": Engine(partial(_raftsched, "async")),
    "raftsched-def": Engine(partial(_raftsched, "def")),
    "dbos": Engine(_dbos, "postgres"),
    "restate": Engine(_restate, "restate-server"),
}
