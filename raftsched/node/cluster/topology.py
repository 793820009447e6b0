"""This node's view of the cluster: which nodes are up, who leads, and whose clock is off."""

from collections.abc import Iterator, Sequence

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId
from raftsched.errors import Unavailable
from raftsched.limits import MAX_CLOCK_SKEW_US
from raftsched.node.identity import Identity
from raftsched.node.messages import PeerStatus, ReplicaRole, ReplicaStatus
from raftsched.node.network.peers import Peers


class Topology:
    def __init__(self, identity: Identity, peers: Peers) -> None:
        self._identity = identity
        self._peers = peers
        self.me = identity.node
        self.statuses: dict[NodeId, PeerStatus] = {}  # the latest of each node, this one included
        self.changed = Wakeup()

    @property
    def map(self) -> ClusterMap:
        if self._identity.cluster_map is None:
            raise Unavailable(
                "this node is in no cluster yet; run `raftctl cluster init`", "NOT_INITIALIZED"
            )
        return self._identity.cluster_map

    def update(self, node: NodeId, status: PeerStatus) -> None:
        self.statuses[node] = status
        self.changed.notify()

    def live(self) -> Iterator[tuple[NodeId, PeerStatus]]:
        """The nodes of this cluster that can be reached."""
        for node, status in self.statuses.items():
            if self._peers.is_reachable(node) and self._peers.in_our_cluster(node):
                yield node, status

    def able_to_hold(self) -> frozenset[NodeId]:
        """The reachable nodes that can hold replicas, which excludes gateway-only nodes."""
        return frozenset(
            node for node, _ in self.live() if not self._peers.greeting_of(node).gateway_only
        )

    def may_have_quorum(self, group: int) -> bool:
        return self.map.placements[group].may_have_quorum(self._peers.is_reachable)

    def replicas(self, group: int) -> dict[NodeId, ReplicaStatus]:
        return {node: each.replicas[group] for node, each in self.live() if group in each.replicas}

    def leader_of(self, group: int) -> NodeId | None:
        claims = [
            (replica.term, node)
            for node, replica in self.replicas(group).items()
            if replica.role is ReplicaRole.LEADER
        ]
        return max(claims)[1] if claims else None

    def reaches_majority(self, nodes: Sequence[NodeId], heard_within_us: int = 0) -> bool:
        reached = sum(self._peers.is_reachable(node, heard_within_us) for node in nodes)
        return 2 * reached > len(nodes)

    def clocks_ahead_us(self) -> dict[NodeId, int]:
        bounds = {node: self._peers.clocks.ahead_us(node) for node in self._peers.known}
        return {node: ahead_us for node, ahead_us in bounds.items() if ahead_us is not None}

    def is_clock_skewed(self, clocks_ahead_us: dict[NodeId, int]) -> bool:
        """Whether most members' clocks are certainly too far from ours. Delay cannot cause it."""
        members = self.map.nodes if self._identity.cluster_map else ()
        far = sum(
            max(clocks_ahead_us.get(node, 0), status.clocks_ahead_us.get(self.me, 0))
            > MAX_CLOCK_SKEW_US
            for node, status in self.live()
            if node != self.me and node in members
        )
        return 2 * far > len(members)
