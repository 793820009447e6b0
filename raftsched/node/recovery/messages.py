"""The requests that nodes send each other for a backup or a recovery."""

from msgspec import Struct

from raftsched.consensus import ReplicaId
from raftsched.core.backup.restore import Restore
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.core.machine.requests import Request


class SnapshotOpened(Struct, array_like=True):
    node: NodeId
    snapshot: int
    taken_us: int


class OpenSnapshot(Request[SnapshotOpened], tag="snapshot"):
    """Has a leader freeze its state, with every write that was acknowledged before the call."""


class ReadSnapshot(Request[bytes], tag="block"):
    """The next block, or the last one again. Empty after the end."""

    snapshot: int
    number: int


class Survivor(Struct, array_like=True):
    """A replica from which its group could go on."""

    replica: ReplicaId
    voters: tuple[ReplicaId, ...]
    term: int
    log_end: tuple[int, int]  # the last entry's term and index, so the greater is more complete
    complete_until_us: int  # It holds all that its partition committed by then. 0 if unknown.


class Surveyed(Struct, array_like=True):
    cluster_map: ClusterMap
    reaches: list[NodeId]
    survivors: dict[int, Survivor]  # by group
    stopped: list[int]  # groups
    outdated: dict[int, Survivor] = {}  # stopped replicas that are sound but old copies


class Survey(Request[Surveyed], tag="survey"):
    """Asks a node what its replicas hold, and which nodes it reaches."""


class Discard(Request[None], tag="discard"):
    """Has a node delete its replica of the group, if that has stopped."""


class Reseed(Request[None], tag="reseed"):
    """Makes a replica its group's only voter, unless it has moved on since it was surveyed."""

    survivor: Survivor
    term: int
    now_us: int


RecoveryRequest = OpenSnapshot | ReadSnapshot | Restore | Survey | Discard | Reseed
