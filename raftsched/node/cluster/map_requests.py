"""Commits a change of the cluster map for a gateway, with compare-and-swap on its version."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from raftsched.core.catalog.cluster_map import ClusterMap, grown_to
from raftsched.core.catalog.members import ReadMap, ReplaceMap
from raftsched.errors import Unavailable
from raftsched.node.cluster.map_changes import Reachable
from raftsched.node.node import Node

Change = Callable[[ClusterMap, Reachable], ClusterMap]


async def change_map(node: Node, change: Change, deadline: float, *, dry_run: bool) -> ClusterMap:
    """Returns the changed map. If another change commits first, this one is computed again."""
    current = await node.catalog.read(ReadMap(), deadline)
    while True:
        # The catalog hears of a split a moment after the nodes do.
        current = grown_to(current, len(node.topology.map.partitions))
        draft = structs.replace(current, version=current.version + 1)
        changed = change(draft, node.topology.able_to_hold())
        if changed == draft:
            return current
        if dry_run:
            return structs.replace(changed, version=current.version)
        if asyncio.get_running_loop().time() > deadline:
            raise Unavailable("the cluster's map kept changing")
        replacement = ReplaceMap(current.version, changed)
        current = await node.catalog.write(replacement, deadline, request_id="")
        if current == changed:
            return current
