"""Gives a node its replica of a split's child when it has missed the split's log entry.

A child's first members have the ids of its parent's members. A replica that gets a checkpoint in
place of that entry has no half to start the child from. So its node starts an empty one under the
same id, which can vote, and is then sent a checkpoint too.
"""

from collections.abc import Iterator, Mapping

from raftsched.consensus import ReplicaId
from raftsched.errors import Unavailable
from raftsched.node.cluster.topology import Topology
from raftsched.node.identity import Identity, serial_of
from raftsched.node.replication.group import Group
from raftsched.node.splits.splitter import last_child_of


class Children:
    def __init__(self, topology: Topology, identity: Identity, groups: Mapping[int, Group]) -> None:
        self._topology = topology
        self._identity = identity
        self._groups = groups
        self._skipped: set[int] = set()  # children whose entry a checkpoint is about to skip

    def inherited_id(self, child: int) -> ReplicaId | None:
        """The id for this node's first replica of a child, if it is to have one and has not yet."""
        identity, cluster_map = self._identity, self._topology.map
        if child not in cluster_map.parents or child in identity.replicas:
            return None
        if child in identity.children_held:
            return None
        replica = identity.replicas.get(cluster_map.parents[child])
        is_placed = identity.node in cluster_map.placements[child].holders
        if replica is None or not is_placed or serial_of(replica) <= identity.outdated_serial:
            return None
        return replica

    def is_awaited(self, child: int) -> bool:
        """Whether the node is yet to inherit a replica of it, through one split or several."""
        parent = self._topology.map.parents.get(child)
        if parent is None or child in self._identity.children_held:
            return False
        return self.inherited_id(child) is not None or self.is_awaited(parent)

    def missed(self) -> Iterator[tuple[int, ReplicaId]]:
        """The children that will not come from dividing their parents here, each with its id."""
        cluster_map = self._topology.map
        for child, parent in cluster_map.parents.items():
            group = self._groups.get(parent)
            if group is not None and (replica := self.inherited_id(child)) is not None:
                is_staying = self._identity.node in cluster_map.placements[parent].holders
                if child in self._skipped or not (is_staying and _is_undivided(group, child)):
                    yield child, replica

    def before_checkpoint(self, group: Group) -> None:
        """Refuses a checkpoint until the children that it would drop have arrived.

        Otherwise their data could be on just one disk, while the parent looked healthy.
        """
        cluster_map = self._topology.map
        children = [
            child
            for child, parent in cluster_map.parents.items()
            if parent == group.id and _is_undivided(group, child)
            if self._identity.node in cluster_map.placements[child].nodes
        ]
        self._skipped.update(children)
        for child in children:
            if child not in self._groups or not self._groups[child].position.index:
                raise Unavailable(f"partition {child}, which was split from it, must arrive first")


def _is_undivided(group: Group, child: int) -> bool:
    """Whether the replica's state still has the child's half."""
    return group.position.index > 0 and last_child_of(group) < child
