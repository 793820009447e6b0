"""Chooses the nodes for each group's replicas.

The aims, in order, are to spread a group over hosts, to spread it over zones, to even out the load,
and to move little.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from msgspec import structs

from raftsched.core.catalog.cluster_map import CATALOG, ClusterMap, NodeId


def place(cluster_map: ClusterMap, reachable: Collection[NodeId], *, even: bool) -> ClusterMap:
    """Give each group its number of replicas on active members, as far as there are any to be had.

    With `even`, and every active member reachable, also move replicas to better nodes. Placing the
    result again changes nothing.
    """
    layout = _Layout(cluster_map)
    for group in layout.groups:
        layout.resize(group, reachable)
    if even and all(node in reachable for node in cluster_map.active_nodes):
        while layout.spread() | layout.level():
            pass
    layout.share_leads()
    placements = tuple(
        each.moved_to(layout.groups.get(each.group, each.nodes), cluster_map.version)
        for each in cluster_map.placements
    )
    return structs.replace(cluster_map, placements=placements)


class _Layout:
    """A placement being worked out. The first node of each group is its preferred leader."""

    def __init__(self, cluster_map: ClusterMap) -> None:
        self._map = cluster_map
        self._active = cluster_map.active_nodes
        self._zones = {member.node: member.zone for member in cluster_map.members}
        self._hosts = {member.node: member.host for member in cluster_map.members}
        self.groups = {
            each.group: list(each.nodes) for each in cluster_map.placements if each.nodes
        }
        # The catalog is too small to count as load.
        self._partitions = {group: on for group, on in self.groups.items() if group != CATALOG}
        self._loads = Counter(node for nodes in self._partitions.values() for node in nodes)

    def resize(self, group: int, reachable: Collection[NodeId]) -> None:
        nodes = [node for node in self.groups[group] if node in self._active]

        def removal_rank(node: NodeId) -> tuple[bool, tuple[int, int], int]:
            return node not in reachable, self._crowding(node, nodes), self._loads[node]

        while len(nodes) > self._map.policy.replicas:
            nodes.remove(max(reversed(nodes), key=removal_rank))
        spare = [node for node in self._active if node in reachable and node not in nodes]
        while spare and len(nodes) < self._map.policy.replicas:
            nodes.append(self._best(spare, group, nodes))
            spare.remove(nodes[-1])
        if nodes:  # Otherwise the data stays where it is.
            self._assign(group, nodes)

    def spread(self) -> bool:
        """Moves replicas off hosts and zones that a group has twice. Returns whether any moved."""
        has_moved = False
        for group, nodes in self.groups.items():
            for node in sorted(nodes, key=self._loads.__getitem__, reverse=True):
                others = [other for other in nodes if other != node]
                if any(crowding := self._crowding(node, others)):
                    target = self._best([n for n in self._active if n not in others], group, others)
                    if self._crowding(target, others) < crowding:
                        self._assign(group, [*others, target])
                        has_moved = True
        return has_moved

    def level(self) -> bool:
        """Moves replicas from full nodes to emptier ones. Returns whether it moved any.

        The fullest nodes give first, so that none gives a replica away and is then given another.
        """
        has_moved = False
        for load in range(max(self._loads.values(), default=0), 1, -1):
            for node in self._active:
                if self._loads[node] == load:
                    has_moved |= self._shed_one(node)
        return has_moved

    def share_leads(self) -> None:
        """Evens out how many partitions each node is the preferred leader of."""
        while True:
            led: defaultdict[NodeId, list[int]] = defaultdict(list)
            for group, nodes in self._partitions.items():
                led[nodes[0]].append(group)
            fewest = min((len(led[node]) for node in self._active), default=0)
            busy = [node for node in self._active if len(led[node]) >= fewest + 2]
            busy.sort(key=lambda node: len(led[node]), reverse=True)
            if not any(self._pass_a_lead_on(node, led) for node in busy):
                return

    def _shed_one(self, node: NodeId) -> bool:
        lighter = [other for other in self._active if self._loads[other] <= self._loads[node] - 2]
        # A replica that is still on its way costs least to send elsewhere.
        own = [group for group, nodes in self._partitions.items() if node in nodes]
        own.sort(key=lambda group: node in (self._map.placements[group].former or (node,)))
        for target in sorted(lighter, key=self._loads.__getitem__):
            for group in own:
                others = [other for other in self.groups[group] if other != node]
                is_as_spread = self._crowding(target, others) <= self._crowding(node, others)
                if target not in others and is_as_spread:
                    self._assign(group, [*others, target])
                    return True
        return False

    def _pass_a_lead_on(self, busy: NodeId, led: dict[NodeId, list[int]]) -> bool:
        """Find a chain of hand-overs that ends at a node which leads at least two fewer."""
        chains: list[tuple[NodeId, dict[int, NodeId]]] = [(busy, {})]
        seen = {busy}
        for node, hand_overs in chains:
            if len(led[node]) <= len(led[busy]) - 2:
                for group, target in hand_overs.items():
                    self.groups[group].sort(key=target.__ne__)
                return True
            for group in led[node]:
                targets = [target for target in self.groups[group] if target not in seen]
                chains += [(target, {**hand_overs, group: target}) for target in targets]
                seen.update(targets)
        return False

    def _best(self, candidates: Sequence[NodeId], group: int, others: Sequence[NodeId]) -> NodeId:
        holders = self._map.placements[group].holders
        return min(
            candidates,
            key=lambda node: (
                self._crowding(node, others),
                node not in holders,
                self._loads[node],
            ),
        )

    def _crowding(self, node: NodeId, nodes: Sequence[NodeId]) -> tuple[int, int]:
        """How many of `nodes` are on the same host as `node`, and how many in the same zone."""
        host, zone = self._hosts[node], self._zones[node]
        return (
            sum(self._hosts[other] == host for other in nodes),
            sum(self._zones[other] == zone for other in nodes),
        )

    def _assign(self, group: int, nodes: list[NodeId]) -> None:
        if group != CATALOG:
            self._loads.subtract(self.groups[group])
            self._loads.update(nodes)
        self.groups[group][:] = nodes
