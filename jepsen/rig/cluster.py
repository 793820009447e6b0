"""Starts the nodes and workers of a run, checks their health, and cleans up after them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from jepsen.history import Digests, Owners
from jepsen.recorder import Recorder
from jepsen.rig.arguments import DIRECTORY_VARIABLE, NodeArguments, WorkerArguments
from jepsen.rig.controls import Controls
from jepsen.rig.processes import START_S, Process, wait_for
from jepsen.rig.proxies import Proxies
from jepsen.rig.secrets import Secrets
from jepsen.rig.volumes import Volume
from raftsched.addresses import LOOPBACK, PORT_SPACING
from raftsched.client.clients import Client
from raftsched.client.cluster.status import ClusterStatus
from raftsched.errors import Unavailable
from raftsched.limits import DEFAULT_TENANT
from raftsched.local_cluster import free_port

DISKS = "disks"
WORKERS = "workers"  # The name of the workers' end in a proxy's pair.
PARTITIONS = 3
HEAL_S = 60


class StartError(Exception):
    pass


def client_of(nodes: Sequence["Node"], timeout_s: float) -> Client:
    secrets = nodes[0].secrets
    return Client(
        [node.address for node in nodes],
        tenant=DEFAULT_TENANT,
        token=secrets.token,
        tls_ca=secrets.tls_ca,
        operator_cert=secrets.operator_cert,
        timeout=timeout_s,
    )


class Node(Process):
    """A node's process, with its data directory and the controls for its faults."""

    def __init__(
        self, arguments: NodeArguments, directory: Path, recorder: Recorder, secrets: Secrets
    ) -> None:
        super().__init__("jepsen.rig.node_main", arguments, directory, recorder, {})
        self.address = arguments.address
        self.data_dir = Path(arguments.data_dir)
        self.controls = Controls(Path(arguments.controls))
        self.volume: Volume | None = None
        # The byte ranges of its log in which reports of damage are expected.
        self.damaged_spans: list[range] = []
        self.secrets = secrets

    @cached_property
    def client(self) -> Client:
        return client_of([self], timeout_s=0.5)

    def status(self) -> ClusterStatus | None:
        with suppress(Unavailable):
            return self.client.cluster_status()
        return None

    def wipe(self) -> None:
        shutil.rmtree(self.data_dir)


class Cluster:
    """The nodes, workers and proxies of a run.

    Every node holds every group, so a minority of the nodes is a minority of each group.
    """

    def __init__(self, directory: Path, recorder: Recorder, cleanup: ExitStack) -> None:
        self.recorder = recorder
        self.nodes: list[Node] = []
        self.spare: Node  # An extra node, which runs only while a fault has moved replicas to it.
        self.workers: list[Process] = []
        self.proxies = Proxies()
        self.secrets = Secrets()
        self._directory = directory
        self._cleanup = cleanup
        self._ports: dict[str, int] = {}
        cleanup.callback(self.proxies.close)

    def start_nodes(self, count: int, volume: type[Volume] | None, release: Path | None) -> None:
        first = free_port(count + 1)
        self._ports = {f"node{n + 1}": first + n * PORT_SPACING for n in range(count)}
        join = [f"{LOOPBACK}:{port + 1}" for port in self._ports.values()]
        ports = self._ports | {"spare": first + count * PORT_SPACING}
        for name, port in ports.items():
            disk = self._directory / DISKS / name
            disk.mkdir(parents=True)
            proxies = {
                f"{LOOPBACK}:{far + 1}": (
                    f"{LOOPBACK}:{far + 1}"
                    if other == name
                    else self.proxies.add((name, other), far + 1)
                )
                for other, far in ports.items()
            }
            paths = str(disk / "data"), str(disk.with_suffix(".controls"))
            addresses = f"{LOOPBACK}:{port}", f"{LOOPBACK}:{port + 1}"
            arguments = NodeArguments(name, *paths, *addresses, join, proxies, self.secrets.tls_dir)
            node = Node(arguments, self._directory, self.recorder, self.secrets)
            if volume is not None and name in self._ports:
                node.volume = volume(disk)
                self._cleanup.callback(node.volume.unmount)
                node.volume.mount()
            self._cleanup.callback(node.kill)
            self.nodes.append(node)
        self.spare = self.nodes.pop()
        for node in self.nodes:
            node.release = release
        self._start_or_fail(self.nodes)
        with client_of(self.nodes[:1], START_S) as client:
            client.init_cluster(partitions=PARTITIONS, replicas=count)
            if self.secrets.tls_dir:
                self.secrets.make_token(client)
        for node in (*self.nodes, self.spare):
            self._cleanup.callback(node.client.close)

    def start_workers(self, count: int, apps: list[str], concurrency: int) -> None:
        endpoints = [self.proxies.add((WORKERS, name), port) for name, port in self._ports.items()]
        for number in range(count):
            turn = number % len(endpoints)
            variables = {
                "RAFTSCHED_ENDPOINTS": ",".join(endpoints[turn:] + endpoints[:turn]),
                "RAFTSCHED_TLS_CA": self.secrets.tls_ca or "",
                "RAFTSCHED_TOKEN": self.secrets.token or "",
                DIRECTORY_VARIABLE: str(self._directory),
            }
            arguments = WorkerArguments(f"worker{number + 1}", apps, concurrency)
            module = "jepsen.rig.worker_main"
            worker = Process(module, arguments, self._directory, self.recorder, variables)
            self._cleanup.callback(worker.kill)
            self.workers.append(worker)
        self._start_or_fail(self.workers)
        with client_of(self.nodes, START_S) as client:
            if not wait_for(lambda: len(client.workers()) == count, START_S):
                raise StartError("the workers did not connect")

    def start(self, processes: Sequence[Process]) -> list[Process]:
        """Start the processes that are not running, and return those that failed to start."""
        for process in processes:
            process.start()
        return [process for process in processes if not process.wait_until_serving()]

    def leader(self) -> Node:
        """The node that leads the most partitions, going by each node's own status."""

        def leaderships(node: Node) -> int:
            status = node.status()
            own = (each for each in status.nodes if each.id == status.node_id) if status else ()
            return sum(each.leaders for each in own)

        return max(self.nodes, key=leaderships)

    def health_problem(self) -> str:
        """Describe what is unhealthy, or return "" if every node sees every replica voting."""
        for node in self.nodes:
            if (status := node.status()) is None or status.catalog is None:
                return f"{node.name} does not answer as a member"
            if status.moves or len(status.nodes) != len(self.nodes):
                return f"{node.name} sees {len(status.nodes)} nodes and {len(status.moves)} moves"
            if status.splits:
                return f"{node.name} sees {len(status.splits)} unfinished splits"
            for group in (status.catalog, *status.partitions):
                roles = sorted(replica.role for replica in group.replicas)
                if roles != ["follower"] * (len(self.nodes) - 1) + ["leader"]:
                    return f"{node.name} sees group {group.id} as {', '.join(roles)}"
        return ""

    def wait_until_whole(self, processes: Sequence[Process]) -> bool:
        """Restart any of these processes that has died, and wait for the cluster to be healthy."""
        self.start(processes)
        if wait_for(lambda: not self.health_problem(), HEAL_S, 0.2):
            return True
        self.recorder.incident(f"not whole {HEAL_S} s after healing: {self.health_problem()}")
        return False

    def digests(self, timeout_s: float) -> list[Digests]:
        with client_of(self.nodes, timeout_s) as client:
            groups = client.verify_cluster(timeout_s).groups
        return [
            Digests(each.id, each.index, {node: it or "" for node, it in each.digests.items()})
            for each in groups
        ]

    def owners(self, timeout_s: float) -> Iterator[Owners]:
        """The partitions' slots by each node's map, and the tasks that it lists from them."""
        for node in self.nodes:
            with client_of([node], timeout_s) as client:
                partitions = client.cluster_status().partitions
                slots = tuple((each.id, each.first_slot, each.last_slot + 1) for each in partitions)
                yield Owners(node.name, slots, tuple(task.id for task in client.list()))

    def report_logged_errors(self) -> None:
        """Record an incident for each logged traceback, and each undamaged replica that stopped."""
        for node in (*self.nodes, self.spare):
            for offset, line in node.lines():
                is_damaged = any(offset in span for span in node.damaged_spans)
                if line.startswith("Traceback") or (" CRITICAL " in line and not is_damaged):
                    self.recorder.incident(f"{node.log_path.name}, byte {offset}: {line}")

    def _start_or_fail(self, processes: Sequence[Process]) -> None:
        for process in self.start(processes):
            raise StartError(f"{process.name} did not start: {process.last_words()}")
