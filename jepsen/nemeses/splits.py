"""Splits a partition. It overlaps with any other fault, and cannot be undone."""

from contextlib import suppress

from jepsen.nemeses.nemesis import Injection, Nemesis, Target
from jepsen.rig.cluster import HEAL_S, client_of
from jepsen.rig.processes import wait_for
from raftsched.client.cluster.status import Split
from raftsched.errors import Unavailable

# Every node holds every partition, so a long run must not split for ever.
MOST_PARTITIONS = 32
_PATIENCE_S = 3


def _ask(injection: Injection) -> Split | None:
    def ask() -> list[Split] | None:
        with suppress(Unavailable), client_of(injection.cluster.nodes, _PATIENCE_S) as client:
            partitions = client.cluster_status().partitions
            if len(partitions) >= MOST_PARTITIONS:
                return []
            widest = sorted(partitions, key=lambda each: each.first_slot - each.last_slot)[:3]
            return client.split_partition(injection.random.choice(widest).id).splits
        return None

    if not (splits := wait_for(ask, HEAL_S, 0.3)):
        return None
    injection.detail = f"partition {splits[-1].partition}"
    return splits[-1]


def _wait_for(injection: Injection, split: Split) -> None:
    def is_done() -> bool:
        statuses = filter(None, (node.status() for node in injection.cluster.nodes))
        return any(len(each.partitions) >= split.new_partition for each in statuses)

    # Another fault may hold it up. The cluster is not whole again until it has finished.
    if wait_for(is_done, HEAL_S, 0.2):
        injection.evidence = f"partition {split.new_partition} has slot {split.first_slot}"


def _split(injection: Injection) -> None:
    injection.hold(0, 2)  # Let a fault of the same round strike first.
    if split := _ask(injection):
        _wait_for(injection, split)


def _split_and_kill(injection: Injection) -> None:
    if split := _ask(injection):
        injection.hold(0, 0.8)  # A small partition is copied, sealed and cut in about this time.
        victims = injection.random.choice([[injection.any_node()], injection.cluster.nodes])
        injection.detail += f"; {len(victims)} nodes killed meanwhile"
        for node in victims:
            node.kill()
        injection.hold(0, 1.5)
        injection.cluster.start(victims)
        _wait_for(injection, split)


NEMESES = [
    Nemesis("split-partition", Target.PARTITIONS, _split),
    Nemesis("split-kill", Target.NODES, _split_and_kill),
]
