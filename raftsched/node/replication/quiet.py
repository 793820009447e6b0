"""Lets the nodes' statuses stand in for the heartbeats of a group that has nothing to do.

A status goes to the group's other nodes at each heartbeat anyway, and says where each replica
stands. It only ever postpones a timeout. It is never counted toward a commit, a vote or a read, so
a wrong judgement here cannot break Raft's safety.

A quiet group does no work at all. Its node checks once for each peer that the statuses keep coming,
and ends the quiet if they stop or if the group's row in one changes. Only then is the replica told
when it last heard from its peers.
"""

from raftsched.consensus import Replica, ReplicaId
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.limits import SECOND_US
from raftsched.node.identity import node_of
from raftsched.node.messages import ReplicaRole
from raftsched.node.replication.host import Host

# A status that is older than this fraction of the election timeout keeps no group quiet. So a group
# is awake again well before any of its timeouts can be due.
FRESH = 0.5


def level_peers(host: Host, group: int, replica: Replica) -> tuple[list[ReplicaId], bool]:
    """The peers whose statuses count as an idle replica's heartbeats, and whether those are all."""

    def is_level(peer: ReplicaId, role: ReplicaRole) -> bool:
        status = host.topology.statuses.get(node_of(peer))
        theirs = status.replicas.get(group) if status else None
        return (
            theirs is not None
            and theirs.is_idle
            and theirs.role is role
            and (theirs.replica, theirs.term) == (peer, replica.term)
            and theirs.applied_index == replica.last_index
        )

    if (leader := replica.leader) is None or not replica.is_idle:
        return [], False
    if leader != replica.me:
        return ([leader], True) if is_level(leader, ReplicaRole.LEADER) else ([], False)
    followers = [each for each in replica.membership.voters if each != leader]
    level = [each for each in followers if is_level(each, ReplicaRole.FOLLOWER)]
    return level, len(level) == len(followers)


def note_contacts(host: Host, replica: Replica, peers: list[ReplicaId]) -> None:
    for peer in peers:
        node = node_of(peer)
        at_us = _echo_us(host, node) if replica.is_leader else host.status_heard_us.get(node)
        if at_us:
            replica.note_contact(peer, at_us / SECOND_US)


def is_in_touch(host: Host, node: NodeId) -> bool:
    """Whether statuses have lately gone to that node and come back."""
    fresh_us = FRESH * host.env.tuning.timeouts.election_s * SECOND_US
    echo_us = _echo_us(host, node)
    return echo_us is not None and host.env.clock.monotonic_us() - echo_us <= fresh_us


def _echo_us(host: Host, node: NodeId) -> int | None:
    """The echo shows that the peer hears this node too, as an answer to a ping would."""
    status = host.topology.statuses.get(node)
    if status and status.echo_us and status.echo_us <= host.status_heard_us[node]:
        return status.echo_us
    return None
