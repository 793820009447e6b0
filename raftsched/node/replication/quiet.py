"""Lets the nodes' statuses stand in for the heartbeats of a group that has nothing to do.

A status goes to every peer at each heartbeat anyway, and says where each replica stands. It only
ever postpones a timeout. It is never counted toward a commit, a vote or a read, so a wrong
judgement here cannot break Raft's safety.
"""

from raftsched.consensus import Replica, ReplicaId
from raftsched.limits import SECOND_US
from raftsched.node.identity import node_of
from raftsched.node.messages import PeerStatus, ReplicaRole
from raftsched.node.replication.host import Host

# Both are fractions of the election timeout, and add up to less than one. So a group is awake
# again before any of its timeouts can be due.
FRESH = 0.4  # An older status keeps no group quiet.
REST = 0.45  # A quiet group looks at the statuses this often.


def hear_statuses(host: Host, group: int, replica: Replica, fresh_since_us: int) -> bool:
    """Takes the statuses as an idle replica's heartbeats. Returns False if it needs real ones."""

    def status_if_level(peer: ReplicaId, role: ReplicaRole) -> PeerStatus | None:
        status = host.topology.statuses.get(node_of(peer))
        theirs = status.replicas.get(group) if status else None
        is_level = (
            theirs is not None
            and theirs.is_idle
            and theirs.role is role
            and (theirs.replica, theirs.term) == (peer, replica.term)
            and theirs.applied_index == replica.last_index
        )
        return status if is_level else None

    if (leader := replica.leader) is None or not replica.is_idle:
        return False
    if leader != replica.me:
        if status_if_level(leader, ReplicaRole.LEADER) is None:
            return False
        heard_us = host.status_heard_us[node_of(leader)]
        replica.note_contact(leader, heard_us / SECOND_US)
        return heard_us >= fresh_since_us
    is_quiet = True
    for peer in replica.membership.voters:
        if peer != leader:
            # The echo shows that the follower hears this node too, as an answer to a ping would.
            status = status_if_level(peer, ReplicaRole.FOLLOWER)
            if status and status.echo_us and status.echo_us <= host.status_heard_us[node_of(peer)]:
                replica.note_contact(peer, status.echo_us / SECOND_US)
                is_quiet &= status.echo_us >= fresh_since_us
            else:
                is_quiet = False
    return is_quiet
