"""A copy of a running node's disk, from which it can be started later."""

from msgspec import msgpack

from raftsched.node.replication.group import PeerWatermarks
from raftsched.storage.memory import LOG
from raftsched.storage.raft_log import RaftLog
from raftsched.testing.virtual_cluster import Machine


class Snapshot:
    def __init__(self, machine: Machine) -> None:
        assert machine.node is not None
        self.machine = machine
        self.disk = machine.disk.copy()
        self._node = machine.node.identity.node
        # Each replica's id and watermark. The copy holds nothing newer.
        self.held = {
            group.id: (group.replica.me, group.replica.watermark)
            for group in machine.node.replicas.groups.values()
        }

    @property
    def is_of_present_node(self) -> bool:
        """False once the machine has been wiped, and so has become another node."""
        return self.machine.node is not None and self.machine.node.identity.node == self._node

    def is_known_as_old_to(self, peer: Machine) -> bool:
        """Whether the peer's disk proves that this copy is old. Otherwise no protocol can tell."""
        if (log := peer.disk.stores.get(LOG)) is None:
            return False
        for group, held in self.held.items():
            stored = log.durable.get(RaftLog(log, group).peer_watermarks_key)
            if stored and msgpack.decode(stored, type=PeerWatermarks).get(self._node, held) > held:
                return True
        return False
