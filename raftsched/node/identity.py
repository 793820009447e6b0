"""A node's id, its replicas' ids and its copy of the cluster map, as kept in identity.json.

The file is in the data directory, so a node whose directory is emptied becomes a new node.
"""

import zlib
from random import Random

from msgspec import MsgspecError, Raw, Struct, json

from raftsched.consensus import ReplicaId
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.errors import FailedPrecondition
from raftsched.storage.interface import KNOWN_FORMATS, Disk

_NODE_BITS = 40
_SERIAL_BITS = 23
FOUNDING_SERIAL = 0
REMOVED = "REMOVED"
DUPLICATE = "DUPLICATE_NODE"


def replica_id(node: NodeId, serial: int) -> ReplicaId:
    """A rebuilt replica gets a new serial, so Raft never mistakes it for the one before."""
    return node << _SERIAL_BITS | serial


def node_of(replica: ReplicaId) -> NodeId:
    return replica >> _SERIAL_BITS


def serial_of(replica: ReplicaId) -> int:
    return replica & ((1 << _SERIAL_BITS) - 1)


def node_name(node: NodeId) -> str:
    return f"{node:010x}"


def removal_of(node: NodeId) -> FailedPrecondition:
    return FailedPrecondition(
        f"node {node_name(node)} has been removed from its cluster; with an empty data directory"
        " it can join as a new member",
        REMOVED,
    )


class Identity(Struct):
    node: NodeId
    # The map is copied here so that the node can start and route while the catalog has no leader.
    cluster_map: ClusterMap | None = None
    replicas: dict[int, ReplicaId] = {}  # by group
    last_serial: int = FOUNDING_SERIAL
    is_removed: bool = False
    # Replicas with serials up to this one came in an old copy of the directory, and never run.
    outdated_serial: int = -1
    # The partitions made by splits of which this node has ever had a replica. Only the first may
    # take the id of the parent's replica, since a later one would have forgotten its votes.
    children_held: list[int] = []

    @property
    def cluster_id(self) -> str:
        return self.cluster_map.cluster_id if self.cluster_map else ""

    def save(self, disk: Disk) -> None:
        content = json.encode(self)
        # The file names the format that the cluster uses, and not this release's newest, so that
        # the node can be rolled back until the cluster has upgraded.
        in_use = self.cluster_map.format_version if self.cluster_map else KNOWN_FORMATS[0]
        disk.write_identity(json.encode(_File(in_use, zlib.crc32(content), Raw(content))))


class _File(Struct):
    format_version: int
    checksum: int = 0
    identity: Raw = Raw()


def load_identity(disk: Disk, random: Random, formats: range = KNOWN_FORMATS) -> Identity:
    stored = disk.read_identity()
    if stored is None:
        identity = Identity(random.randrange(1, 1 << _NODE_BITS))
        identity.save(disk)
        return identity
    try:
        file = json.decode(stored, type=_File)
    except (MsgspecError, UnicodeDecodeError):
        file = None
    if file and file.format_version > formats[-1]:
        raise FailedPrecondition(
            f"the data directory has format {file.format_version}, and this release knows formats"
            f" up to {formats[-1]}; run a newer release",
            "NEWER_FORMAT",
        )
    if file is None or zlib.crc32(memoryview(file.identity)) != file.checksum:
        raise FailedPrecondition(
            "identity.json in the data directory is damaged; if the rest of the cluster is well,"
            " empty the directory to have the node rejoin as a new member",
            "DAMAGED_IDENTITY",
        )
    identity = json.decode(file.identity, type=Identity)
    if identity.cluster_map and file.format_version < formats[0]:
        raise FailedPrecondition(
            f"the data directory has format {file.format_version}, and this release knows formats"
            f" from {formats[0]} on; upgrade the cluster to a release in between first",
            "OLDER_FORMAT",
        )
    return identity
