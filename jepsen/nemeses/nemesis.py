"""`Nemesis`, a kind of fault, and the object through which it acts on the cluster."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from jepsen.rig.cluster import Cluster, Node
from jepsen.rig.processes import Process
from jepsen.rig.volumes import Volume


class Target(Enum):
    """What a fault acts on. Faults with different targets may overlap."""

    NODES = auto()
    WORKERS = auto()
    NETWORK = auto()
    CLOCKS = auto()
    PARTITIONS = auto()


@dataclass
class Injection:
    """One use of a fault. The nemesis fills in what it did, and what shows that it worked."""

    cluster: Cluster
    random: Random
    detail: str = ""
    evidence: str = ""

    def hold(self, shortest_s: float = 2.5, longest_s: float = 5) -> None:
        time.sleep(self.random.uniform(shortest_s, longest_s))

    def any_node(self) -> Node:
        """Pick a node: half of the time the one that leads the most partitions."""
        fallback = self.random.choice(self.cluster.nodes)
        return self.cluster.leader() if self.random.random() < 0.5 else fallback

    def minority(self) -> list[Node]:
        """Pick the largest number of nodes that leaves a majority."""
        first = self.any_node()
        others = [node for node in self.cluster.nodes if node is not first]
        return [first, *self.random.sample(others, len(self.cluster.nodes) // 2 - 1)]

    def majority(self) -> list[Node]:
        return self.random.sample(self.cluster.nodes, len(self.cluster.nodes) // 2 + 1)


@dataclass(frozen=True)
class Nemesis:
    """A kind of fault. `strike` breaks something, keeps it broken for a while and heals it."""

    kind: str
    target: Target
    strike: Callable[[Injection], None]
    volume: type[Volume] | None = None  # The kind of file system that the nodes' data must be on.

    @property
    def family(self) -> str:
        return self.kind.partition("-")[0]


def names(processes: Iterable[Process]) -> str:
    return ", ".join(sorted(process.name for process in processes))
