"""What the leader of any group does: keep its members as placed, and lead from the right node."""

import asyncio

from raftsched.concurrency import Tasks
from raftsched.consensus import Membership, ReplicaId
from raftsched.core.cluster_map import NodeId
from raftsched.core.machine import Applied
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.limits import MINUTE_US, SECOND_US
from raftsched.log import log
from raftsched.node.group import Group
from raftsched.node.identity import node_name, node_of
from raftsched.node.messages import Role
from raftsched.node.proposals import Proposals

CHECK_S = 0.5
CAUGHT_UP_ENTRIES = 32
# A node takes leaderships back only when it has been well for this long.
PROBATION_US = 2 * SECOND_US
PREFERENCE_US = 10 * MINUTE_US


class Stewardship:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.proposals = Proposals(group.replica, group.wake)
        self.tasks = Tasks(self._duty_failed)
        self._topology = group.host.topology
        self._clock = group.host.env.clock
        self._stay_until_us = self._clock.monotonic_us() + PROBATION_US
        self._applied_lately = (group.position.index - CAUGHT_UP_ENTRIES,) * 2  # at the last checks
        self.tasks.spawn(self._keep_watch())

    def stamp_us(self) -> int:
        return self._clock.wall_us()

    def observe(self, applied: Applied) -> None:
        pass

    def close(self) -> None:
        self.tasks.cancel()
        self.proposals.abandon()

    def prefer(self, node: NodeId) -> bool:
        if node == self._topology.me:
            self._stay_until_us = self._clock.monotonic_us() + PREFERENCE_US
            return True
        if node not in self.group.voter_nodes:
            raise FailedPrecondition(f"node {node_name(node)} has no vote in that group")
        if (successor := self._successors().get(node)) is None:
            raise Unavailable(f"node {node_name(node)} is down, behind or has a skewed clock")
        self._hand_over(successor)
        return False

    def step_aside(self) -> bool:
        """Hand over to the most preferred replica that is fit to lead, if there is one."""
        successors = self._successors()
        for node in self._topology.map.placements[self.group.id].nodes:
            if node in successors:
                self._hand_over(successors[node])
                return True
        return False

    def _duty_failed(self, error: Exception) -> None:
        # A duty may notice the loss of the lead just before it is cancelled for it.
        if self.proposals.is_current or not isinstance(error, Unavailable):
            self.group.fail(error)

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            self._applied_lately = self._applied_lately[1], self.group.position.index
            self._mend_membership()
            self._balance()

    def _mend_membership(self) -> None:
        """One step of: add as a learner, catch up, and swap it for the voter that it replaces."""
        replica = self.group.replica
        placed = self._topology.map.placements[self.group.id].nodes
        voters, learners = set(replica.membership.voters), set(replica.membership.learners)
        running = {
            status.replica
            for node, status in self._topology.replicas(self.group.id).items()
            if node in placed and status.role is not Role.STOPPED
        }
        # A node's later replicas have higher ids.
        newest = {node_of(each): each for each in sorted(voters | learners | running)}
        wanted = {newest[node] for node in placed if node in newest}
        ready = sorted(each for each in learners & wanted if self._is_caught_up(each))
        surplus = sorted(voters - wanted - {replica.me})
        # A lost voter goes first: beside its successor it would only raise the quorum.
        if surplus and (len(voters) > len(placed) or (ready and self._is_lost(surplus[0]))):
            voters.remove(surplus[0])
        elif ready:
            voters.add(ready[0])
        membership = Membership(tuple(sorted(voters)), tuple(sorted(wanted - voters)))
        if membership != replica.membership and replica.change_membership(membership):
            log.info("changing members", group=self.group.id, members=membership)
            self.group.wake()

    def _is_lost(self, surplus: ReplicaId) -> bool:
        """Its node has built a newer replica, or has itself been replaced."""
        cluster_map, node = self._topology.map, node_of(surplus)
        return node in cluster_map.placements[self.group.id].nodes or node not in cluster_map.nodes

    def _balance(self) -> None:
        me, now_us = self._topology.me, self._clock.monotonic_us()
        placed = self._topology.map.placements[self.group.id].nodes
        if self._topology.statuses[me].clock_skewed or me not in placed:
            self.step_aside()
        elif me == placed[0]:
            return
        elif placed[0] not in (successors := self._successors()):
            self._stay_until_us = max(self._stay_until_us, now_us + PROBATION_US)
        elif now_us >= self._stay_until_us:
            self._hand_over(successors[placed[0]])

    def _successors(self) -> dict[NodeId, ReplicaId]:
        statuses = dict(self._topology.live())
        return {
            node: voter
            for voter in self.group.replica.membership.voters
            if (node := node_of(voter)) != self._topology.me
            and node in statuses
            and not (statuses[node].clock_skewed or statuses[node].is_leaving)
            and self._is_caught_up(voter)
            and (status := statuses[node].replicas.get(self.group.id)) is not None
            # A leader can do nothing until it has applied its log.
            and status.applied_index >= self._applied_lately[0]
        }

    def _is_caught_up(self, peer: ReplicaId) -> bool:
        replica = self.group.replica
        return (
            replica.is_responsive(peer)
            and replica.match_index(peer) >= max(replica.first_index, 1)
            and replica.commit_index - replica.match_index(peer) <= CAUGHT_UP_ENTRIES
        )

    def _hand_over(self, successor: ReplicaId) -> None:
        if self.group.replica.accepts_proposals:
            log.info("handing over", group=self.group.id, to=node_name(node_of(successor)))
            self._stay_until_us = self._clock.monotonic_us() + 5 * PROBATION_US
            self.group.replica.transfer_to(successor)
            self.group.wake()
