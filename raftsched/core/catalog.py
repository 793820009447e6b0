"""The catalog's state machine, which holds the cluster map."""

from msgspec import msgpack, structs

from raftsched.core.cluster_map import ClusterMap, Member, NodeId
from raftsched.core.commands import Mark, Request
from raftsched.core.machine import Applied, decode_batch, mark_among
from raftsched.storage import keys
from raftsched.storage.interface import Store


class SetMember(Request[None], tag="member"):
    """Update a member, or put a new node in its place."""

    old: NodeId
    new: Member


_decode_command = msgpack.Decoder(Mark | SetMember).decode


def as_changes(cluster_map: ClusterMap) -> dict[bytes, bytes | None]:
    return {keys.CLUSTER_MAP: msgpack.encode(cluster_map)}


def read_map(store: Store) -> ClusterMap | None:
    stored = store.get(keys.CLUSTER_MAP)
    return None if stored is None else msgpack.decode(stored, type=ClusterMap)


def apply(store: Store, data: bytes | memoryview) -> Applied:
    _, encoded = decode_batch(data)
    cluster_map = read_map(store)
    assert cluster_map is not None, "a catalog begins with its founding map or a checkpoint"
    batch = [_decode_command(command) for command in encoded]
    for command in batch:
        if isinstance(command, SetMember):
            cluster_map = _set_member(cluster_map, command)
    return Applied(as_changes(cluster_map), [None] * len(batch), mark_among(batch))


def _set_member(cluster_map: ClusterMap, command: SetMember) -> ClusterMap:
    old, new = command.old, command.new
    if old not in cluster_map.nodes or (new.node != old and new.node in cluster_map.nodes):
        return cluster_map
    return structs.replace(
        cluster_map,
        version=cluster_map.version + 1,
        members=tuple(new if member.node == old else member for member in cluster_map.members),
        placements=tuple(
            structs.replace(each, nodes=tuple(new.node if n == old else n for n in each.nodes))
            for each in cluster_map.placements
        ),
    )
