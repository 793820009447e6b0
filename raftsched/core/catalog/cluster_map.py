"""Who belongs to the cluster, which partition owns which slots, and where the replicas live."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property
from itertools import groupby, zip_longest

from msgspec import Struct, structs

from raftsched.limits import DEFAULT_MOVE_BYTES_PER_S, DEFAULT_REPLICAS, SLOTS

CATALOG = 0

NodeId = int


class MemberState(Enum):
    """Replicas are placed on active members alone."""

    ACTIVE = "active"
    DRAINING = "draining"
    DEAD = "dead"  # Silent for too long. It is active again when it is heard.
    REMOVING = "removing"  # It is removed as soon as it holds nothing.


class Member(Struct, frozen=True):
    node: NodeId
    zone: str
    # Where it was last heard from, to know it again if its disk is wiped. Never dialled.
    peer_address: str
    standing: MemberState = MemberState.ACTIVE


class Placement(Struct, frozen=True):
    """Where a group's replicas belong. Its leader moves them there."""

    group: int
    nodes: tuple[NodeId, ...]  # The first is the preferred leader.
    first_slot: int = 0
    end_slot: int = 0
    # Where they belonged before, until the group has committed the move.
    former: tuple[NodeId, ...] = ()
    version: int = 0  # of the map in which the move began

    @property
    def holders(self) -> tuple[NodeId, ...]:
        """No other node's replica is a member of the group, so any other may be deleted."""
        return tuple(dict.fromkeys((*self.nodes, *self.former)))

    def moved_to(self, nodes: Sequence[NodeId], version: int) -> "Placement":
        if set(nodes) == set(self.nodes):
            return structs.replace(self, nodes=tuple(nodes))
        return structs.replace(self, nodes=tuple(nodes), former=self.holders, version=version)

    def may_have_quorum(self, is_reachable: Callable[[NodeId], bool]) -> bool:
        return any(
            2 * sum(map(is_reachable, each)) > len(each) for each in (self.nodes, self.former)
        )


class ClusterPolicy(Struct, frozen=True):
    """What the operator has asked for."""

    replicas: int = DEFAULT_REPLICAS
    auto_rebalance: bool = True
    replace_dead_after_us: int = 0  # Zero means never.
    move_bytes_per_s: int = DEFAULT_MOVE_BYTES_PER_S  # for each node


class ClusterMap(Struct, dict=True):
    cluster_id: str
    version: int
    founded_us: int
    members: tuple[Member, ...]
    placements: tuple[Placement, ...]  # by group
    policy: ClusterPolicy = ClusterPolicy()
    removed: tuple[NodeId, ...] = ()  # They are refused for good.
    format_version: int = 1  # The one in use, which every node knows.

    @property
    def partitions(self) -> range:
        return range(CATALOG + 1, len(self.placements))

    @cached_property
    def nodes(self) -> tuple[NodeId, ...]:
        return tuple(member.node for member in self.members)

    @cached_property
    def active_nodes(self) -> tuple[NodeId, ...]:
        return tuple(each.node for each in self.members if each.standing is MemberState.ACTIVE)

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
    return ClusterMap(
        cluster_id, 1, now_us, tuple(ring), tuple(placements), ClusterPolicy(replicas)
    )


def without(cluster_map: ClusterMap, nodes: Collection[NodeId]) -> ClusterMap:
    """The map in which these nodes have been removed."""

    def others(some: tuple[NodeId, ...]) -> tuple[NodeId, ...]:
        return tuple(node for node in some if node not in nodes)

    return structs.replace(
        cluster_map,
        members=tuple(member for member in cluster_map.members if member.node not in nodes),
        placements=tuple(
            structs.replace(each, nodes=others(each.nodes), former=others(each.former))
            for each in cluster_map.placements
        ),
        removed=(*others(cluster_map.removed), *sorted(nodes)),
    )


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
