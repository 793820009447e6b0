"""Who belongs to the cluster, which partition owns which slots, and where the replicas live."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property
from itertools import groupby, pairwise, zip_longest

from msgspec import UNSET, Struct, UnsetType, structs

from raftsched.limits import (
    DEFAULT_MOVE_BYTES_PER_S,
    DEFAULT_REPLICAS,
    DEFAULT_SPLIT_ABOVE_BYTES,
    SLOTS,
)

CATALOG = 0

NodeId = int


class MemberState(Enum):
    """Whether a node can be given replicas. Only an active one can."""

    ACTIVE = "active"
    DRAINING = "draining"
    DEAD = "dead"  # Silent for too long. It is active again when it is heard.
    REMOVING = "removing"  # It is removed as soon as it holds nothing.


class Member(Struct, frozen=True):
    node: NodeId
    zone: str
    # Its last known address. It is only used to recognise the node after its disk is wiped.
    peer_address: str
    standing: MemberState = MemberState.ACTIVE

    @property
    def host(self) -> tuple[str, str]:
        """Equal for nodes on one machine: they have the same zone and advertise the same host."""
        return self.zone, self.peer_address.rsplit(":", 1)[0]


class Placement(Struct, frozen=True):
    """The nodes that should hold a group's replicas. The group's leader moves them there."""

    group: int
    nodes: tuple[NodeId, ...]  # The first is the preferred leader.
    first_slot: int = 0
    end_slot: int = 0
    # Where they belonged before, until the group has committed the move.
    former: tuple[NodeId, ...] = ()
    version: int = 0  # of the map in which the move began

    @property
    def holders(self) -> tuple[NodeId, ...]:
        """The nodes that may hold a member of the group. A replica elsewhere may be deleted."""
        return tuple(dict.fromkeys((*self.nodes, *self.former)))

    def moved_to(self, nodes: Sequence[NodeId], version: int) -> "Placement":
        if set(nodes) == set(self.nodes):
            return structs.replace(self, nodes=tuple(nodes))
        return structs.replace(self, nodes=tuple(nodes), former=self.holders, version=version)

    def may_have_quorum(self, is_reachable: Callable[[NodeId], bool]) -> bool:
        return any(
            2 * sum(map(is_reachable, each)) > len(each) for each in (self.nodes, self.former)
        )


class Split(Struct, frozen=True, array_like=True):
    """The division of a partition's slots. The parent keeps those below `middle_slot`."""

    parent: int
    child: int
    first_slot: int
    middle_slot: int
    end_slot: int


class ClusterPolicy(Struct, frozen=True):
    """The operator's settings for placing and moving replicas."""

    replicas: int = DEFAULT_REPLICAS
    auto_rebalance: bool = True
    replace_dead_after_us: int = 0  # Zero means never.
    move_bytes_per_s: int = DEFAULT_MOVE_BYTES_PER_S  # for each node
    # Format 1 lacks these two. They are unset, and so not encoded, until an operator sets them.
    auto_split: bool | UnsetType = UNSET
    split_above_bytes: int | UnsetType = UNSET

    @property
    def splits_automatically(self) -> bool:
        return self.auto_split is not False

    @property
    def size_limit(self) -> int:
        return self.split_above_bytes or DEFAULT_SPLIT_ABOVE_BYTES


class ClusterMap(Struct, dict=True):
    """The cluster's members and each group's placement. Every change gets a higher version."""

    cluster_id: str
    version: int
    founded_us: int
    members: tuple[Member, ...]
    placements: tuple[Placement, ...]  # by group
    policy: ClusterPolicy = ClusterPolicy()
    removed: tuple[NodeId, ...] = ()  # These nodes may never rejoin.
    format_version: int = 1  # the storage format in use, which every node supports
    # Every split, done or planned, in the order of their children. Format 1 lacks the field, and
    # an unset one is not encoded.
    splits: tuple[Split, ...] | UnsetType = UNSET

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

    @cached_property
    def groups_by_holder(self) -> dict[NodeId, set[int]]:
        groups: dict[NodeId, set[int]] = {}
        for each in self.placements:
            for node in each.holders:
                groups.setdefault(node, set()).add(each.group)
        return groups

    @cached_property
    def planned_splits(self) -> tuple[Split, ...]:
        """The splits that are yet to happen. They happen one at a time, in this order."""
        return tuple(each for each in self.splits or () if each.child >= len(self.placements))

    @cached_property
    def parents(self) -> dict[int, int]:
        """For each partition that a split has made, the one that it came from."""
        done = (each for each in self.splits or () if each.child < len(self.placements))
        return {each.child: each.parent for each in done}

    @cached_property
    def last_children(self) -> dict[int, int]:
        """For each partition that has split, its latest child. That tells its present slots."""
        return {parent: child for child, parent in self.parents.items()}


def grown_to(cluster_map: ClusterMap, partitions: int) -> ClusterMap:
    """The map after as many of its planned splits as give it this number of partitions.

    The version stays, since each node takes this step by itself as soon as it hears of a split.
    """
    placements = list(cluster_map.placements)
    for split in cluster_map.planned_splits:
        if split.child <= partitions:
            parent = placements[split.parent]
            placements[split.parent] = structs.replace(parent, end_slot=split.middle_slot)
            # The child starts with its parent's members, so it also inherits a move under way.
            placements.append(
                structs.replace(parent, group=split.child, first_slot=split.middle_slot)
            )
    if len(placements) == len(cluster_map.placements):
        return cluster_map
    return structs.replace(cluster_map, placements=tuple(placements))


def with_first_slots(cluster_map: ClusterMap, first_slots: Sequence[int]) -> ClusterMap:
    """A new cluster's map, with its partitions beginning at these slots, as a backup's do."""
    ends = dict(pairwise([*sorted(first_slots), SLOTS]))
    catalog, *partitions = cluster_map.placements
    placements = (
        structs.replace(each, first_slot=first, end_slot=ends[first])
        for each, first in zip(partitions, first_slots, strict=True)
    )
    return structs.replace(cluster_map, placements=(catalog, *placements))


def found_cluster(
    cluster_id: str, now_us: int, members: Sequence[Member], partitions: int, replicas: int
) -> ClusterMap:
    """The first map of a new cluster, with replicas and leaders spread over nodes and zones."""
    by_zone = sorted(members, key=lambda member: (member.zone, member.peer_address))
    zones = [list(zone) for _, zone in groupby(by_zone, key=lambda member: member.zone)]
    ring = [member for row in zip_longest(*zones) for member in row if member is not None]
    placements = [Placement(CATALOG, _choose(ring, partitions, replicas))]
    for position in range(partitions):
        slots = SLOTS * position // partitions, SLOTS * (position + 1) // partitions
        placements.append(Placement(position + 1, _choose(ring, position, replicas), *slots))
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
    """Pick nodes for one group, starting at its turn in the ring and preferring unused zones."""
    start = turn % len(ring)
    candidates = ring[start:] + ring[:start]
    chosen: list[Member] = []
    while len(chosen) < replicas:
        zones = [member.zone for member in chosen]
        best = min(candidates, key=lambda member: zones.count(member.zone))
        candidates.remove(best)
        chosen.append(best)
    return tuple(member.node for member in chosen)
