"""Real node processes on this machine, for `raftctl dev`, tests, benchmarks and fault injection."""

import random
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from raftsched.addresses import LOOPBACK, PORT_SPACING, Address
from raftsched.client.clients import Client
from raftsched.errors import FailedPrecondition

START_S = 60
STOP_S = 15


def free_port(nodes: int = 1) -> int:
    """Find the first of enough free ports for `nodes` nodes, below the ephemeral port range."""
    while True:
        first = random.SystemRandom().randrange(10_000, 32_000, PORT_SPACING)
        with suppress(OSError), ExitStack() as bound:
            for port in range(first, first + nodes * PORT_SPACING):
                bound.enter_context(socket.create_server((LOOPBACK, port)))
            return first


class LocalNode:
    """One `raftctl serve` process, whose output goes to a log file beside its data directory."""

    def __init__(self, directory: Path, port: int, join: Sequence[str]) -> None:
        self.data_dir = directory
        self.log_path = directory.with_suffix(".log")
        self.address = f"{LOOPBACK}:{port}"
        self.dashboard_url = f"http://{LOOPBACK}:{port + 2}"
        self.command = [sys.executable, "-m", "raftsched", "serve", "--supervised"]
        self.command += ["--data-dir", str(directory), "--listen", self.address]
        self.command += ["--join", ",".join(join), "--processes", "1"]
        self.process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            self.log_path.chmod(0o600)
            self._log_start = log.tell()
            # It gets a session of its own, so that Ctrl-C in a terminal reaches only the parent.
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + START_S
        # Watch the log, because an answer on the port might come from some other process.
        while self.is_running and time.monotonic() < deadline:
            if b" serving " in self._output():
                return
            time.sleep(0.02)
        raise FailedPrecondition(f"the node at {self.address} did not start: {self.last_words()}")

    def last_words(self) -> str:
        last_line = self._output().decode(errors="replace").strip().rpartition("\n")[2]
        return last_line.removeprefix("Error: ")

    def kill(self) -> None:
        """End the node at once, with SIGKILL."""
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_S)
        self.kill()

    def _output(self) -> bytes:
        with self.log_path.open("rb") as log:
            log.seek(self._log_start)
            return log.read()


class LocalCluster:
    """A cluster of local nodes. A `with` block starts and initialises it, and then stops it."""

    def __init__(
        self,
        directory: Path,
        nodes: int = 3,
        *,
        port: int | None = None,
        partitions: int | None = None,
        replicas: int | None = None,
    ) -> None:
        first = port or free_port(nodes)
        ports = range(first, first + nodes * PORT_SPACING, PORT_SPACING)
        join = [f"{LOOPBACK}:{each + 1}" for each in ports]
        self.directory = directory
        self.nodes = [
            LocalNode(directory / f"node{number}", each, join)
            for number, each in enumerate(ports, 1)
        ]
        self.endpoints = ",".join(node.address for node in self.nodes)
        self._ports = ports
        self._partitions = partitions
        self._replicas = replicas or (3 if nodes >= 3 else 1)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check_ports(self, flag: str) -> None:
        """Raise if any port that a node needs is taken. Call this before the first start."""
        for port in self._ports:
            for ports_on in range(3):
                Address(LOOPBACK, port + ports_on).check_free(flag)

    def start(self) -> None:
        # Leave the replica count of an existing cluster alone, since it may have been changed.
        replicas = None if any(self.directory.glob("node*/log")) else self._replicas
        self.start_nodes()
        with Client(self.nodes[0].address, timeout=START_S) as client:
            client.init_cluster(partitions=self._partitions, replicas=replicas)

    def start_nodes(self) -> None:
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            for node in self.nodes:
                if not node.is_running:
                    node.start()
        except OSError as error:
            raise FailedPrecondition(f"cannot use {error.filename}: {error.strerror}") from None
        for node in self.nodes:
            node.wait_until_serving()

    def stop(self) -> None:
        for node in self.nodes:
            if node.process is not None:
                node.process.terminate()
        for node in self.nodes:
            node.stop()

    def busiest_leader(self) -> LocalNode:
        """The node that leads the most partitions."""
        with Client(self.endpoints) as client:
            busiest = max(client.cluster_status().nodes, key=lambda node: node.leaders)
        return next(node for node in self.nodes if node.address == busiest.address)
