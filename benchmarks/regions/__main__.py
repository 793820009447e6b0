"""Runs workloads on three nodes in three regions. The client and the workers are in the first."""

import os
import socket
import statistics
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import click

from benchmarks.regions.network import Region, regions
from benchmarks.report import note_run
from benchmarks.results import Run
from benchmarks.trials.failover import failover
from benchmarks.trials.trial import Rows, Trial
from benchmarks.trials.workflows import run_chain
from raftsched.addresses import LOOPBACK, Address
from raftsched.bench.workloads import WORKLOADS, Load, Measurement
from raftsched.local_cluster import LocalCluster

ADDRESSES = ("10.0.0.1", "10.0.0.2", "10.0.0.3")
# The tasks of each workload, and their rate if it has one.
LOADS = {
    "everyday": Load(200, per_s=10),
    "lateness": Load(500, per_s=50),
    "herd": Load(50_000, workers=2),
}
CHAIN = 30
_ISOLATED = "BENCH_ISOLATED_PID"


class RegionalCluster(LocalCluster):
    def __init__(self, directory: Path, places: list[Region]) -> None:
        super().__init__(directory, len(places))
        for node, place in zip(self.nodes, places, strict=True):
            node.address = node.address.replace(LOOPBACK, place.address)
        addresses = [Address.parse(node.address, "address") for node in self.nodes]
        join = ",".join(f"{host}:{port + 1}" for host, port in addresses)
        for node, place in zip(self.nodes, places, strict=True):
            flags = ["--listen", node.address, "--join", join, "--zone", place.address]
            node.command = [*place.prefix, *node.command, *flags, "--insecure"]
        self.endpoints = ",".join(node.address for node in self.nodes)


def _measure(trial: Trial) -> Rows:
    trial.wait_until_balanced()
    handshakes = {
        f"{node.data_dir.name}_ms": _handshake_ms(node.address) for node in trial.cluster.nodes
    }
    yield "round-trips", Measurement(handshakes)
    terms = trial.terms()
    for name, load in LOADS.items():
        with trial.rig() as rig:
            scaled = Load(trial.scaled(load.tasks, 5), load.workers, load.per_s, lead=trial.lead)
            yield name, WORKLOADS[name][0](rig, scaled)
    with trial.rig() as rig:
        rig.start_workers(1)
        yield "chain", run_chain(rig, trial.scaled(CHAIN, least=3))
    yield "without-faults", Measurement({"elections": trial.terms() - terms})
    yield from failover(trial)


def _handshake_ms(address: str) -> float:
    times_ms = []
    for _ in range(3):
        start_s = time.monotonic()
        with socket.create_connection(Address.parse(address, "address")):
            times_ms.append((time.monotonic() - start_s) * 1000)
    return statistics.median(times_ms)


@click.command(context_settings={"show_default": True})
@click.argument("round_trips_ms", nargs=3, type=click.FloatRange(0))
@click.option("--rounds", type=click.IntRange(0), default=3, help="Of each fault.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Of sizes.")
def main(round_trips_ms: tuple[float, ...], rounds: int, scale: float) -> None:
    """The round trips are between regions 1 and 2, 1 and 3, and 2 and 3."""
    # Start again in a new namespace, so that the host's network is never touched. The process id
    # survives that, and no variable that was inherited from elsewhere can match it.
    if os.environ.get(_ISOLATED) != (pid := str(os.getpid())):
        command = ["unshare", "--map-root-user", "--net", *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {_ISOLATED: pid})
    pairs = map(frozenset, combinations(ADDRESSES, 2))
    round_trips_s = {pair: ms / 1000 for pair, ms in zip(pairs, round_trips_ms, strict=True)}
    with (
        tempfile.TemporaryDirectory(prefix="raftsched-bench-", dir="/var/tmp") as directory,
        regions(ADDRESSES, round_trips_s) as places,
        RegionalCluster(Path(directory), places) as cluster,
    ):
        start_s = time.monotonic()
        for name, measured in _measure(Trial(cluster, scale, rounds)):
            took_s, start_s = time.monotonic() - start_s, time.monotonic()
            note_run(Run(name, "raftsched", 1, took_s, measured.figures, measured.void))


if __name__ == "__main__":
    main()
