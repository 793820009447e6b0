"""Starts three Restate nodes, which commit a record once two of them have synced it.

Even with telemetry off, a node asks GitHub for the latest release as it starts, and no setting
prevents that. So the nodes, and their apps, run in a network namespace that has only loopback.
"""

import json
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import servers
from benchmarks.trials.trial import wait_until
from raftsched import limits
from raftsched.addresses import LOOPBACK
from raftsched.errors import FailedPrecondition

# Each node's port for the others. Its ingress and its admin API have the next two.
_PORTS = {"node1": 10_010, "node2": 10_020, "node3": 10_030}
ADMIN_URL = f"http://{LOOPBACK}:{_PORTS['node1'] + 2}"
INGRESS_URLS = [f"http://{LOOPBACK}:{port + 1}" for port in _PORTS.values()]


class Restate(NamedTuple):
    pids: dict[str, int]
    prefix: list[str]  # runs a command in the nodes' network


@contextmanager
def restate(directory: Path) -> Iterator[Restate]:
    program = str(servers.locate("restate-server"))
    logs = {name: directory / f"{name}.log" for name in _PORTS}
    with _private_network() as prefix, ExitStack() as running:
        pids = {}
        for name, log in logs.items():
            (config := log.with_suffix(".toml")).write_text(_config(name))
            command = [*prefix, program, "--no-logo", "--config-file", str(config)]
            pids[name] = running.enter_context(servers.server(command, log, signal.SIGKILL))
        wait_until(
            lambda: all("became leader" in log.read_text() for log in logs.values()),
            "each of Restate's nodes to lead a partition",
        )
        yield Restate(pids, prefix)


def _config(name: str) -> str:
    port = _PORTS[name]
    settings = {
        "node-name": name,
        "auto-provision": name == "node1",
        "metadata-client.addresses": [f"http://{LOOPBACK}:{each}" for each in _PORTS.values()],
        "default-replication": 2,
        "disable-telemetry": True,
        "listen-mode": "tcp",
        "bind-ip": LOOPBACK,
        "advertised-host": LOOPBACK,
        "bind-port": port,
        "ingress.bind-port": port + 1,
        "admin.bind-port": port + 2,
        "log-format": "compact",
        "log-disable-ansi-codes": True,
        # The rest save CPU. By default it has 24 partitions, and logs each invocation.
        "default-num-partitions": limits.DEFAULT_PARTITIONS,
        "log-filter": "warn,restate_ingress_http::server=info,restate_worker::partition=info",
        "rocksdb-perf-level": "disable",
        "worker.storage.rocksdb-disable-statistics": True,
        "log-server.rocksdb-disable-statistics": True,
        "networking.disable-compression": True,
    }
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


@contextmanager
def _private_network() -> Iterator[list[str]]:
    hold = "ip link set lo up && echo ready && exec cat"
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", hold],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        assert holder.stdout is not None
        if (said := holder.stdout.readline().strip()) != "ready":
            raise FailedPrecondition(f"cannot make a network namespace for Restate: {said}")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
