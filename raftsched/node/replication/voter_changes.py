"""Computes the next membership change that moves a group toward its placement in the map."""

from collections.abc import Callable, Iterable

from raftsched.consensus import Membership, Replica, ReplicaId
from raftsched.core.catalog.cluster_map import ClusterMap, MemberState, Placement
from raftsched.node.identity import node_of


def next_membership(
    leader: Replica,
    cluster_map: ClusterMap,
    group: int,
    running: Iterable[ReplicaId],
    is_caught_up: Callable[[ReplicaId], bool],
) -> Membership:
    """One step of: add as a learner, catch up, promote, and remove the voter that it replaces."""
    current, placement = leader.membership, cluster_map.placements[group]
    if current.version > placement.version:
        return current  # An earlier leader had a newer map. Replicas may have been deleted by it.
    voters, learners = set(current.voters), set(current.learners)
    # A node's later replicas have higher ids.
    newest = {node_of(each): each for each in sorted({*voters, *learners, *running})}
    wanted = {newest[node] for node in placement.nodes if node in newest}
    ready = sorted(each for each in learners & wanted if is_caught_up(each))
    alive = {
        each for each in voters if newest[node_of(each)] == each and leader.is_responsive(each)
    }
    surplus = sorted(voters - wanted - {leader.me}, key=lambda each: (each in alive, each))

    def is_lost(voter: ReplicaId) -> bool:
        """Whether the voter is gone for good: it was rebuilt, or its node is being removed."""
        node = node_of(voter)
        kept = (
            each.node for each in cluster_map.members if each.standing is not MemberState.REMOVING
        )
        return voter not in alive and (newest[node] != voter or node not in kept)

    def can_spare(voter: ReplicaId) -> bool:
        # A lost voter is removed before its successor is added, since it only raises the quorum.
        is_extra = len(voters) > len(placement.nodes) or (bool(ready) and is_lost(voter))
        return is_extra and 2 * len(alive - {voter}) > len(voters) - 1

    if surplus and can_spare(surplus[0]):
        voters.remove(surplus[0])
    elif ready:
        voters.add(ready[0])
    return Membership(tuple(sorted(voters)), tuple(sorted(wanted - voters)), placement.version)


def fulfils(membership: Membership, placement: Placement) -> bool:
    """Whether the move is complete. Once this is committed, no leader uses the former nodes."""
    return (
        membership.version == placement.version
        and not membership.learners
        and sorted(map(node_of, membership.voters)) == sorted(placement.nodes)
    )
