from collections import Counter
from random import Random

import pytest
from msgspec import structs

from raftsched.core.catalog.cluster_map import Member, MemberState, found_cluster
from raftsched.node.cluster.map_changes import with_member_state
from raftsched.node.cluster.placement import place


def members(zones, first=1):
    return [Member(node, zone, f"node{node}") for node, zone in enumerate(zones, first)]


def at_rest(cluster_map):
    placements = tuple(structs.replace(each, former=()) for each in cluster_map.placements)
    return structs.replace(cluster_map, version=cluster_map.version + 1, placements=placements)


def evened(cluster_map):
    return place(cluster_map, cluster_map.nodes, even=True)


def cluster(zones, partitions=6, replicas=3):
    return at_rest(evened(found_cluster("c", 0, members(zones), partitions, replicas)))


def joined(cluster_map, zones):
    more = members(zones, len(cluster_map.members) + 1)
    return structs.replace(cluster_map, members=(*cluster_map.members, *more))


def spread_of(cluster_map, held):
    counts = Counter(node for each in cluster_map.placements[1:] for node in held(each.nodes))
    counts = [counts[node] for node in cluster_map.active_nodes]
    return max(counts) - min(counts)


def arrivals(cluster_map):
    return [n for p in cluster_map.placements[1:] if p.former for n in p.nodes if n not in p.former]


@pytest.mark.parametrize("replicas", [1, 3, 5])
@pytest.mark.parametrize("partitions", [1, 6, 7, 64])
def test_each_node_that_joins_gets_its_share_and_no_other_replica_moves(partitions, replicas):
    cluster_map = cluster("abcde"[:replicas], partitions, replicas)
    for zone in "fghij":
        cluster_map = evened(joined(cluster_map, zone))
        assert spread_of(cluster_map, lambda nodes: nodes) <= 1
        assert spread_of(cluster_map, lambda nodes: nodes[:1]) <= 1
        share = partitions * replicas // len(cluster_map.nodes)
        assert arrivals(cluster_map) == [cluster_map.nodes[-1]] * share
        cluster_map = at_rest(cluster_map)


def test_zones_come_before_evenness():
    cluster_map = evened(joined(cluster("abc"), "aaa"))
    for each in cluster_map.placements:
        assert sorted(cluster_map.members[node - 1].zone for node in each.nodes) == ["a", "b", "c"]
    assert sorted(Counter(arrivals(cluster_map)).values()) == [1, 1, 2]


def test_a_new_zone_gets_a_replica_of_every_group_that_had_two_in_one():
    cluster_map = evened(joined(cluster("aab"), "c"))
    assert all({3, 4} < set(each.nodes) for each in cluster_map.placements)


def test_nothing_is_evened_out_while_a_member_is_silent_or_unasked():
    cluster_map = joined(cluster("abc"), "d")
    assert place(cluster_map, {2, 3, 4}, even=True) == cluster_map
    assert place(cluster_map, {1, 2, 3, 4}, even=False) == cluster_map


def test_fewer_replicas_keep_those_that_answer():
    cluster_map = cluster("abcde", replicas=5)
    cluster_map.policy = structs.replace(cluster_map.policy, replicas=3)
    placed = place(cluster_map, {1, 3, 5}, even=True)
    assert all(set(each.nodes) == {1, 3, 5} for each in placed.placements)


@pytest.mark.parametrize("seed", range(40))
def test_any_history_ends_spread_over_zones_and_placing_again_changes_nothing(seed):
    random = Random(seed)
    cluster_map = cluster(random.choices("abcd", k=5), random.choice([1, 6, 20]))
    for _ in range(8):
        active = cluster_map.active_nodes
        if random.random() < 0.3:
            policy = structs.replace(cluster_map.policy, replicas=random.choice([1, 3, 5]))
            cluster_map = structs.replace(cluster_map, policy=policy)
        elif len(active) > 5 and random.random() < 0.6:
            cluster_map = with_member_state(
                cluster_map, random.choice(active), MemberState.DRAINING
            )
        else:
            cluster_map = joined(cluster_map, random.choices("abcd", k=random.randint(1, 2)))
        before, cluster_map = cluster_map, evened(cluster_map)
        assert evened(cluster_map) == cluster_map
        zones = {each.node: each.zone for each in cluster_map.members}
        available = {zones[node] for node in cluster_map.active_nodes}
        for old, new in zip(before.placements, cluster_map.placements, strict=True):
            assert set(new.nodes) <= set(cluster_map.active_nodes)
            assert len(set(new.nodes)) == len(new.nodes) == cluster_map.policy.replicas
            assert len({zones[n] for n in new.nodes}) == min(len(new.nodes), len(available))
            assert set(new.holders) >= set(old.holders)
        if random.random() < 0.5:
            cluster_map = at_rest(cluster_map)
