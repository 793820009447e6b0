"""The changes to the cluster map that plan splits. Each is the same if it is made twice."""

import heapq

from msgspec import structs

from raftsched.core.catalog.cluster_map import ClusterMap, Split, grown_to
from raftsched.errors import FailedPrecondition, NotFound
from raftsched.limits import SLOTS


def split_partition(cluster_map: ClusterMap, partition: int) -> ClusterMap:
    """Plans to halve a partition's slots, unless a split of it is planned already."""
    if partition not in cluster_map.partitions:
        raise NotFound(f"there is no partition {partition}")
    if any(each.parent == partition for each in cluster_map.planned_splits):
        return cluster_map
    placement, child = cluster_map.placements[partition], _planned_count(cluster_map) + 1
    if placement.end_slot - placement.first_slot == 1:
        raise FailedPrecondition(
            f"partition {partition} has only one slot, so it cannot be split", "ONE_SLOT"
        )
    return _with(
        cluster_map, [_halving(partition, child, placement.first_slot, placement.end_slot)]
    )


def split_to(cluster_map: ClusterMap, partitions: int) -> ClusterMap:
    """Plans to halve the widest partitions until there are this many."""
    planned = grown_to(cluster_map, SLOTS).placements[1:]
    if partitions < len(planned):
        raise FailedPrecondition(
            f"the cluster has {len(planned)} partitions, counting the splits under way, and"
            " partitions cannot be merged",
            "CANNOT_MERGE",
        )
    # The width is negated, so that the heap gives the widest first.
    widest = [(each.first_slot - each.end_slot, each.group, each.first_slot) for each in planned]
    heapq.heapify(widest)
    splits = []
    for child in range(len(planned) + 1, partitions + 1):
        less_width, parent, first = heapq.heappop(widest)
        splits.append(split := _halving(parent, child, first, first - less_width))
        heapq.heappush(widest, (first - split.middle_slot, parent, first))
        heapq.heappush(widest, (split.middle_slot - split.end_slot, child, split.middle_slot))
    return _with(cluster_map, splits) if splits else cluster_map


def _planned_count(cluster_map: ClusterMap) -> int:
    return len(cluster_map.partitions) + len(cluster_map.planned_splits)


def _halving(parent: int, child: int, first_slot: int, end_slot: int) -> Split:
    return Split(parent, child, first_slot, (first_slot + end_slot) // 2, end_slot)


def _with(cluster_map: ClusterMap, splits: list[Split]) -> ClusterMap:
    if cluster_map.format_version < 2:
        raise FailedPrecondition(
            "partitions can be split once every node runs a release that knows format 2",
            "UPGRADE_PENDING",
        )
    return structs.replace(cluster_map, splits=(*(cluster_map.splits or ()), *splits))
