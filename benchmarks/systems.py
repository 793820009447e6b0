"""The systems that are compared, each started afresh at its best settings for a workload."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.peers import servers
from raftsched.bench.rig import ClusterRig, Rig, System
from raftsched.bench.sdk_roles import Options
from raftsched.cli.common.output import progress
from raftsched.client.settings import Settings
from raftsched.errors import FailedPrecondition
from raftsched.local_cluster import LocalCluster, free_port

_PEERS = Path(__file__).resolve().parent / "peers"


@dataclass(frozen=True)
class Setup:
    """How to start a system. `punctual` tunes a peer for low lateness rather than throughput."""

    directory: Path
    punctual: bool = False
    threads: bool = False


@dataclass(frozen=True)
class Contender:
    """A system to compare. A slow one gets only a `share` of a throughput workload's tasks."""

    start: Callable[[Setup], AbstractContextManager[Rig]]
    workers: int = 1
    share: float = 1
    server: str | None = None


def cluster_rig(cluster: LocalCluster, options: Options, directory: Path) -> ClusterRig:
    def nodes() -> dict[str, int]:
        for node in cluster.nodes:
            # Without this check, the other nodes would carry on and be measured with one replica
            # less.
            if node.process and not node.is_running:
                raise FailedPrecondition(f"{node.data_dir.name} has ended: {node.last_words()}")
        return {node.data_dir.name: node.process.pid for node in cluster.nodes if node.process}

    settings = Settings(tuple(node.address for node in cluster.nodes))
    return ClusterRig(settings, options, directory, progress, nodes)


@contextmanager
def _raftsched(nodes: int, setup: Setup) -> Iterator[Rig]:
    with (
        LocalCluster(setup.directory, nodes) as cluster,
        cluster_rig(cluster, Options("bench", threads=setup.threads), setup.directory) as rig,
    ):
        yield rig


@contextmanager
def _pgqueuer(standbys: int, setup: Setup) -> Iterator[Rig]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.peers.pgqueuer_roles", str(port)]
    poll_s = "0.002" if setup.punctual else "0.1"
    with (
        servers.postgres(setup.directory, port, standbys) as pids,
        _peer(setup, pids, command, poll_s) as rig,
    ):
        yield rig


@contextmanager
def _bullmq(setup: Setup) -> Iterator[Rig]:
    port = free_port()
    command = ["node", str(_PEERS / "bullmq_roles.js"), str(port)]
    concurrency = "100" if setup.punctual else "200"
    with (
        servers.redis(setup.directory, port) as pids,
        _peer(setup, pids, command, concurrency) as rig,
    ):
        yield rig


@contextmanager
def _celery(setup: Setup) -> Iterator[Rig]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.peers.celery_roles", str(port)]
    with servers.redis(setup.directory, port) as pids, _peer(setup, pids, command) as rig:
        yield rig


def _peer(
    setup: Setup, server_pids: dict[str, int], command: list[str], *worker_settings: str
) -> Rig:
    variables = {"NODE_PATH": str(servers.BUILD / "node_modules"), "C_FORCE_ROOT": "1"}
    client, worker = [*command, "client"], [*command, "worker", *worker_settings]
    system = System(client, worker, variables, lambda: server_pids)
    return Rig(system, setup.directory, progress)


CONTENDERS = {
    "raftsched": Contender(partial(_raftsched, 3), workers=2),
    "raftsched-1": Contender(partial(_raftsched, 1)),
    "pgqueuer": Contender(partial(_pgqueuer, 0), workers=2, server="postgres"),
    "pgqueuer-3": Contender(partial(_pgqueuer, 2), workers=2, server="postgres"),
    "bullmq": Contender(_bullmq, workers=2, share=0.2, server="redis-server"),
    "celery": Contender(_celery, workers=2, share=0.04, server="redis-server"),
}
