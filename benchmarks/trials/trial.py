"""`Trial`, which gives a workload its cluster and helpers to load, inspect and restart it."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.systems import cluster_rig
from raftsched import Client, ClusterStatus, FailedPrecondition, ids
from raftsched.bench.rig import ClusterRig, Figures
from raftsched.bench.sdk_roles import Options
from raftsched.bench.workloads import Measurement
from raftsched.client.cluster.status import GroupStatus
from raftsched.local_cluster import LocalCluster, LocalNode

# A trial yields each of its measurements, with a name, as soon as it is known.
Rows = Iterator[tuple[str, Measurement]]

SETTLE_S = 120


@dataclass(frozen=True)
class Trial:
    """A cluster to measure. `scale` shrinks sizes and durations; faults repeat `rounds` times."""

    cluster: LocalCluster
    scale: float = 1
    rounds: int = 1
    # Stretches the time allowed for submitting. It is generous, because a trial is too long to
    # repeat if submitting overruns a due time.
    lead: float = 2

    def scaled(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def rig(self, work_s: float = 0, retention_s: float | None = None) -> ClusterRig:
        """Make a rig, which is a client and workers, on a new queue."""
        directory = Path(tempfile.mkdtemp(dir=self.cluster.directory))
        options = Options(f"bench-{ids.new_id()}", retention_s, work_s)
        return cluster_rig(self.cluster, options, directory)

    def status(self) -> ClusterStatus:
        with Client(self.cluster.endpoints) as client:
            return client.cluster_status()

    def terms(self) -> int:
        """The sum of all groups' Raft terms. Any election raises it."""
        return sum(group.term for group in _groups(self.status()))

    def wait_until_balanced(self) -> None:
        def is_balanced() -> bool:
            status = self.status()
            leaders = [node.leaders for node in status.nodes]
            return status.available and max(leaders) - min(leaders) <= 1

        wait_until(is_balanced, "the nodes to share the lead")

    def restart(self, node: LocalNode) -> float:
        """Start a dead node, and return the seconds until it serves and has caught up."""

        def has_caught_up() -> bool:
            status = client.cluster_status()
            applied = {
                group.id: replica.applied_index
                for group in _groups(status)
                for replica in group.replicas
                if replica.node_id == status.node_id
            }
            return all(applied.get(group, -1) >= index for group, index in goals.items())

        goals = {
            group.id: max(replica.applied_index for replica in group.replicas)
            for group in _groups(self.status())
        }
        start_s = time.monotonic()
        node.start()
        node.wait_until_serving()
        with Client(node.address) as client:
            wait_until(has_caught_up, "a restarted node to catch up")
        return time.monotonic() - start_s

    def memory(self) -> Figures:
        """The largest resident set among the nodes, both now and at its peak."""
        statuses = [
            Path(f"/proc/{node.process.pid}/status").read_text()
            for node in self.cluster.nodes
            if node.process
        ]

        def largest_mb(field: str) -> float:
            kib = re.findall(rf"{field}:\s*(\d+) kB", "".join(statuses))
            return max(map(int, kib)) * 1024 / 1e6

        return {"rss_mb": largest_mb("VmRSS"), "peak_rss_mb": largest_mb("VmHWM")}


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline_s = time.monotonic() + SETTLE_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise FailedPrecondition(f"waited {SETTLE_S} s in vain for {what}")
        time.sleep(0.02)


def _groups(status: ClusterStatus) -> list[GroupStatus]:
    return [status.catalog, *status.partitions] if status.catalog else status.partitions
