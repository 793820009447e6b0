"""The splits that the catalog's leader plans by itself."""

from collections.abc import Collection

from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.limits import SECOND_US, SLOTS
from raftsched.log import log
from raftsched.node.cluster.topology import Topology
from raftsched.node.splits import plans

# A node that joins this soon counts as a founder. A restore forms a cluster with the backup's
# slots, which must not change before it has begun to load.
FOUNDING_US = 3 * SECOND_US


def for_new_nodes(
    before: ClusterMap, after: ClusterMap, reachable: Collection[NodeId], now_us: int
) -> ClusterMap:
    """Gives each node a partition to lead, if the cluster has just grown.

    A cluster that was formed with few partitions keeps them, also when a dead node is replaced.
    """
    if abs(now_us - after.founded_us) < FOUNDING_US:
        return after
    nodes = min(sum(node in reachable for node in after.active_nodes), SLOTS)
    has_grown = nodes > len(before.active_nodes) and not set(after.nodes) <= set(before.nodes)
    partitions = len(after.partitions) + len(after.planned_splits)
    if not (has_grown and nodes > partitions and _is_allowed(after)):
        return after
    log.info("splitting, so that every node can lead", partitions=nodes)
    return plans.split_to(after, nodes)


def for_size(cluster_map: ClusterMap, topology: Topology) -> ClusterMap:
    """Splits the largest partition that is past the size. One at a time spares the disks."""
    if cluster_map.planned_splits or not _is_allowed(cluster_map):
        return cluster_map
    too_large = [
        (load.stored_bytes, partition)
        for _, status in topology.live()
        for partition, load in status.loads.items()
        # A leader's finding holds only for the limit and the slots that it was made with.
        if load.split_above_bytes == cluster_map.policy.size_limit
        and load.last_child == cluster_map.last_children.get(partition, 0)
        and (placement := cluster_map.placements[partition]).end_slot - placement.first_slot > 1
    ]
    if not too_large:
        return cluster_map
    stored_bytes, partition = max(too_large)
    log.info("splitting, for its size", group=partition, stored_bytes=stored_bytes)
    return plans.split_partition(cluster_map, partition)


def _is_allowed(cluster_map: ClusterMap) -> bool:
    return cluster_map.format_version >= 2 and cluster_map.policy.splits_automatically
