"""This node's view of the cluster: which nodes are up, who leads, and whose clock is off."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.cluster_map import ClusterMap, NodeId, grown_to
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
        self.on_split: list[Callable[[], None]] = []  # Called as soon as the map has grown.
        # Called with the groups whose rows are about to change in a peer's status.
        self.before_change: Callable[[list[int]], None] = lambda _: None
        # For each group, the nodes whose statuses say that they lead it, each with its term.
        self._claims: defaultdict[int, dict[NodeId, int]] = defaultdict(dict)

    @property
    def map(self) -> ClusterMap:
        if self._identity.cluster_map is None:
            raise Unavailable(
                "this node is in no cluster yet; run `raftctl cluster init`", "NOT_INITIALIZED"
            )
        return self._identity.cluster_map

    def update(self, node: NodeId, status: PeerStatus) -> None:
        before = self.statuses.get(node)
        changed = self._note_replicas(node, before.replicas if before else {}, status.replicas)
        self.statuses[node] = status
        ours = self._identity.cluster_map
        if ours and status.partitions >= len(ours.placements) and self._peers.in_our_cluster(node):
            self.grow_to(status.partitions)
        # This node's own status comes at every heartbeat, so waiters soon see any other change.
        if changed or node == self.me or not before or _versions(before) != _versions(status):
            self.changed.notify()

    def forget(self, node: NodeId) -> None:
        if status := self.statuses.get(node):
            self._note_replicas(node, status.replicas, {})
            del self.statuses[node]

    def take(self, cluster_map: ClusterMap) -> None:
        """Takes a newer map, which may not show all the splits that this node has heard of."""
        known = len(self.map.partitions) if self._identity.cluster_map else 0
        self._identity.cluster_map = grown_to(cluster_map, known)
        if len(self.map.partitions) > known:
            for listener in self.on_split:
                listener()
            self.changed.notify()

    def grow_to(self, partitions: int) -> None:
        """Notes that splits have happened. It needs no catalog, since the map has their plan."""
        self.take(grown_to(self.map, partitions))

    def live(self) -> Iterator[tuple[NodeId, PeerStatus]]:
        """The nodes of this cluster that can be reached."""
        for node, status in self.statuses.items():
            if self._is_live(node):
                yield node, status

    def able_to_hold(self) -> frozenset[NodeId]:
        """The reachable nodes that can hold replicas, which excludes gateway-only nodes."""
        return frozenset(
            node for node, _ in self.live() if not self._peers.greeting_of(node).gateway_only
        )

    def may_have_quorum(self, group: int) -> bool:
        return self.map.placements[group].may_have_quorum(self._peers.is_reachable)

    def replicas(self, group: int) -> dict[NodeId, ReplicaStatus]:
        return {
            node: status.replicas[group]
            for node, status in self.statuses.items()
            if group in status.replicas and self._is_live(node)
        }

    def leader_of(self, group: int) -> NodeId | None:
        claims = [
            (term, node)
            for node, term in self._claims.get(group, {}).items()
            if self._is_live(node)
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

    def _note_replicas(
        self, node: NodeId, old: dict[int, ReplicaStatus], new: dict[int, ReplicaStatus]
    ) -> bool:
        """Returns whether any of the node's replicas has changed."""
        if new is old:
            return False
        changed = [g for g, row in new.items() if row is not (was := old.get(g)) and row != was]
        changed += sorted(old.keys() - new.keys())
        if node != self.me:
            self.before_change(changed)
        for group in changed:
            if (row := new.get(group)) and row.role is ReplicaRole.LEADER:
                self._claims[group][node] = row.term
            else:
                self._claims[group].pop(node, None)
        return bool(changed)

    def _is_live(self, node: NodeId) -> bool:
        return self._peers.is_reachable(node) and self._peers.in_our_cluster(node)


def _versions(status: PeerStatus) -> tuple[int, tuple[int, int]]:
    return status.map_version, status.settings_version
