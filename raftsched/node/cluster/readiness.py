"""The readiness check, which tells load balancers and rolling restarts that a node is fit."""

from raftsched.node.cluster.topology import Topology
from raftsched.node.identity import Identity
from raftsched.node.messages import ReplicaRole

NEAR_ENTRIES = 32


class Readiness:
    def __init__(self, identity: Identity, topology: Topology, *, gateway_only: bool) -> None:
        self._identity = identity
        self._topology = topology
        # A node needs to catch up only once. If a busy node became unready again, its calls would
        # only make the others busier.
        self._has_caught_up = gateway_only

    def is_ready(self) -> bool:
        """Whether the node has caught up, and some partition has a leader.

        Requiring every leader would let one failed partition take all nodes out of service.
        """
        if (cluster_map := self._identity.cluster_map) is None:
            return False
        me = self._identity.node
        self._has_caught_up = self._has_caught_up or (
            me in cluster_map.nodes
            and all(self._votes_in(p.group) for p in cluster_map.placements if me in p.nodes)
        )
        leaders = map(self._topology.leader_of, cluster_map.partitions)
        return self._has_caught_up and any(leader is not None for leader in leaders)

    def _votes_in(self, group: int) -> bool:
        replicas, leader = self._topology.replicas(group), self._topology.leader_of(group)
        own = replicas.get(self._identity.node)
        return (
            own is not None
            and leader is not None
            and own.role in (ReplicaRole.LEADER, ReplicaRole.FOLLOWER)
            and own.term == replicas[leader].term
            and own.applied_index >= replicas[leader].applied_index - NEAR_ENTRIES
        )
