"""Reading and replacing the cluster map that the catalog stores."""

from msgspec import msgpack

from raftsched.core.catalog.cluster_map import ClusterMap
from raftsched.core.catalog.records import CatalogCommand, CatalogQuery, Edit, Reader
from raftsched.storage import keys
from raftsched.storage.interface import Store


def read_map(store: Store) -> ClusterMap | None:
    """The stored map, or None in a new replica that has not received a checkpoint yet."""
    stored = store.get(keys.CLUSTER_MAP)
    return None if stored is None else msgpack.decode(stored, type=ClusterMap)


def current_map(reader: Reader) -> ClusterMap:
    stored = reader.get_key(keys.CLUSTER_MAP)
    assert stored is not None, "a catalog begins with its founding map or a checkpoint"
    return msgpack.decode(stored, type=ClusterMap)


class ReadMap(CatalogQuery[ClusterMap], tag="map.read"):
    def answer(self, reader: Reader) -> ClusterMap:
        return current_map(reader)


class ReplaceMap(CatalogCommand[ClusterMap], tag="map.replace"):
    """Takes effect if the map still has the expected version. Answers with the map in force.

    The whole map is in the command, so that releases may differ in how they place replicas.
    """

    expected_version: int
    cluster_map: ClusterMap

    def apply(self, edit: Edit) -> ClusterMap:
        current = current_map(edit)
        if not current.version == self.expected_version < self.cluster_map.version:
            return current
        edit.put_key(keys.CLUSTER_MAP, msgpack.encode(self.cluster_map))
        return self.cluster_map
