"""The cluster map, as the catalog holds and changes it."""

from msgspec import msgpack, structs

from raftsched.core.catalog.records import CatalogCommand, Edit, Reader
from raftsched.core.cluster_map import ClusterMap, Member, NodeId
from raftsched.storage import keys
from raftsched.storage.interface import Store


def read_map(store: Store) -> ClusterMap | None:
    """None in a replica that has yet to be sent a checkpoint."""
    stored = store.get(keys.CLUSTER_MAP)
    return None if stored is None else msgpack.decode(stored, type=ClusterMap)


def current_map(reader: Reader) -> ClusterMap:
    stored = reader.get_key(keys.CLUSTER_MAP)
    assert stored is not None, "a catalog begins with its founding map or a checkpoint"
    return msgpack.decode(stored, type=ClusterMap)


def write_map(edit: Edit, cluster_map: ClusterMap) -> None:
    edit.put_key(keys.CLUSTER_MAP, msgpack.encode(cluster_map))


class SetMember(CatalogCommand[None], tag="member"):
    """Update a member, or put a new node in its place."""

    old: NodeId
    new: Member

    def apply(self, edit: Edit) -> None:
        cluster_map, old, new = current_map(edit), self.old, self.new
        if old not in cluster_map.nodes or (new.node != old and new.node in cluster_map.nodes):
            return
        changed = structs.replace(
            cluster_map,
            version=cluster_map.version + 1,
            members=tuple(new if member.node == old else member for member in cluster_map.members),
            placements=tuple(
                structs.replace(each, nodes=tuple(new.node if n == old else n for n in each.nodes))
                for each in cluster_map.placements
            ),
        )
        write_map(edit, changed)
