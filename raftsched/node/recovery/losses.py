"""Works out, from the surviving nodes' reports, which groups have lost their majority."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import structs

from raftsched.core.catalog.cluster_map import ClusterMap, NodeId, grown_to, without
from raftsched.node.identity import node_of
from raftsched.node.recovery.messages import Surveyed, Survivor

# Terms and map versions leap by this, past any that the lost nodes can have reached.
LEAP = 1_000_000

Surveys = Mapping[NodeId, Surveyed]


@dataclass(frozen=True)
class LostGroup:
    id: int
    best: Survivor | None  # None if there is not even an empty replica or an old copy
    running_voters: int
    stopped_on: list[NodeId]


@dataclass(frozen=True)
class Losses:
    cluster_map: ClusterMap  # the newest that any survivor has
    groups: list[LostGroup]
    nodes: list[NodeId]  # those that no survivor reaches, and that had a part in a lost group


def assess(surveys: Surveys) -> Losses:
    cluster_map = max((each.cluster_map for each in surveys.values()), key=lambda m: m.version)
    cluster_map = grown_to(
        cluster_map, max(len(s.cluster_map.partitions) for s in surveys.values())
    )
    groups, involved = [], set[NodeId]()
    for placement in cluster_map.placements:
        if (lost := _assess_group(placement.group, surveys)) is not None:
            groups.append(lost)
            involved.update(placement.holders, map(node_of, lost.best.voters if lost.best else ()))
    return Losses(cluster_map, groups, sorted(involved - {*surveys, *cluster_map.removed}))


def map_after(losses: Losses, surveys: Surveys) -> ClusterMap:
    """The map without the lost nodes. A group that is left with no node is given one."""
    fenced = without(losses.cluster_map, losses.nodes)
    version = losses.cluster_map.version + LEAP
    load = Counter(node for placement in fenced.placements for node in placement.nodes)
    homes = [node for node in fenced.nodes if node in surveys]
    placements = []
    for placement in fenced.placements:
        # Every placement gets the version, in case a move that this map lacks has begun.
        placement = structs.replace(placement, version=version)
        if not placement.nodes:
            home = next(iter(placement.holders), None) or min(homes, key=load.__getitem__)
            placement = structs.replace(placement, nodes=(home,))
            load[home] += 1
        placements.append(placement)
    return structs.replace(fenced, version=version, placements=tuple(placements))


def _assess_group(group: int, surveys: Surveys) -> LostGroup | None:
    running = [each.survivors[group] for each in surveys.values() if group in each.survivors]
    best = _most_complete(running)
    voters = set(best.voters if best else ())
    running_voters = len(voters.intersection(each.replica for each in running))
    if 2 * running_voters > len(voters):
        return None
    stopped_on = [node for node, each in surveys.items() if group in each.stopped]
    outdated = [each.outdated[group] for each in surveys.values() if group in each.outdated]
    # Snapshots of all disks can leave a group nothing but old copies. One is better than no data.
    if not voters and (old_copy := _most_complete(outdated)) is not None:
        best = old_copy
        stopped_on.remove(node_of(best.replica))
    return LostGroup(group, best, running_voters, stopped_on)


def _most_complete(replicas: list[Survivor]) -> Survivor | None:
    # By Raft's own rule for votes, this one holds all that any of the others knows to be committed.
    return max(replicas, key=lambda each: (each.log_end, each.replica), default=None)
