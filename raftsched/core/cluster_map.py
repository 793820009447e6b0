"""Who belongs to the cluster, which partition owns which slots, and where the replicas live."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, zip_longest

from msgspec import Struct

from raftsched.limits import SLOTS

CATALOG = 0

NodeId = int


class Member(Struct, frozen=True):
    node: NodeId
    zone: str
    # Where it was last heard from, to know it again if its disk is wiped. Never dialled.
    peer_address: str


class Placement(Struct, frozen=True):
    group: int
    nodes: tuple[NodeId, ...]  # The first is the preferred leader.
    first_slot: int = 0
    end_slot: int = 0


class ClusterMap(Struct, dict=True):
    cluster_id: str
    version: int
    founded_us: int
    members: tuple[Member, ...]
    placements: tuple[Placement, ...]  # by group

    @property
    def partitions(self) -> range:
        return range(CATALOG + 1, len(self.placements))

    @cached_property
    def nodes(self) -> tuple[NodeId, ...]:
        return tuple(member.node for member in self.members)

    @cached_property
    def partition_of_slot(self) -> list[int]:
        owners = [0] * SLOTS
        for each in self.placements:
            owners[each.first_slot : each.end_slot] = [each.group] * (
                each.end_slot - each.first_slot
            )
        return owners


def found_cluster(
    cluster_id: str, now_us: int, members: Sequence[Member], partitions: int, replicas: int
) -> ClusterMap:
    """Deal groups round the nodes, so that replicas and leaders are spread evenly."""
    by_zone = sorted(members, key=lambda member: (member.zone, member.peer_address))
    zones = [list(zone) for _, zone in groupby(by_zone, key=lambda member: member.zone)]
    ring = [member for row in zip_longest(*zones) for member in row if member is not None]
    placements = [Placement(CATALOG, _choose(ring, partitions, replicas))]
    for place in range(partitions):
        slots = SLOTS * place // partitions, SLOTS * (place + 1) // partitions
        placements.append(Placement(place + 1, _choose(ring, place, replicas), *slots))
    return ClusterMap(cluster_id, 1, now_us, tuple(ring), tuple(placements))


def _choose(ring: list[Member], turn: int, replicas: int) -> tuple[NodeId, ...]:
    start = turn % len(ring)
    candidates = ring[start:] + ring[:start]
    chosen: list[Member] = []
    while len(chosen) < replicas:
        zones = [member.zone for member in chosen]
        best = min(candidates, key=lambda member: zones.count(member.zone))
        candidates.remove(best)
        chosen.append(best)
    return tuple(member.node for member in chosen)
