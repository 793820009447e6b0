"""Makes a group's members and leader match the cluster map."""

import asyncio
from collections.abc import Sequence

from raftsched.concurrency import Tasks
from raftsched.consensus import ReplicaId
from raftsched.core.catalog.cluster_map import NodeId, Placement
from raftsched.core.machine.entry import Applied
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.limits import MINUTE_US, SECOND_US
from raftsched.log import log
from raftsched.node.identity import node_name, node_of
from raftsched.node.messages import ReplicaRole
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.node.replication.voter_changes import fulfils, next_membership

CHECK_S = 0.5
CAUGHT_UP_ENTRIES = 32
# A node takes leaderships back only when it has been healthy for this long.
PROBATION_US = 2 * SECOND_US
PREFERENCE_US = 10 * MINUTE_US


class GroupReconciler:
    """The base class of every kind of leader. It lasts for one term."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.proposals = Proposals(group.replica, group.wake, group.host.peers.formats)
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
        """Starts a hand-over to `node`. Returns True if that node already leads."""
        if node == self._topology.me:
            self._stay_until_us = self._clock.monotonic_us() + PREFERENCE_US
            return True
        if node not in self.group.voter_nodes:
            raise FailedPrecondition(f"node {node_name(node)} has no vote in that group")
        if (successor := self._successors().get(node)) is None:
            raise Unavailable(
                f"node {node_name(node)} is down, behind, slow or damaged, or has a skewed clock"
            )
        self._hand_over(successor)
        return False

    def step_aside(self) -> bool:
        """Hand over to the most preferred replica that is fit to lead, if there is one."""
        return self._hand_to_first_of(self._placement.holders)

    @property
    def _placement(self) -> Placement:
        return self._topology.map.placements[self.group.id]

    @property
    def _is_slow(self) -> bool:
        return bool(self._topology.statuses[self._topology.me].slowness)

    def _duty_failed(self, error: Exception) -> None:
        # A duty may notice the loss of the lead just before it is cancelled for it.
        if self.proposals.is_current or not isinstance(error, Unavailable):
            self.group.fail(error)

    async def _keep_watch(self) -> None:
        await asyncio.sleep(CHECK_S)
        while True:
            self._applied_lately = self._applied_lately[1], self.group.position.index
            self._reconcile_membership()
            self._balance()
            if self._is_in_place():
                await self._rest()
            else:
                await asyncio.sleep(CHECK_S)

    def _is_in_place(self) -> bool:
        """Whether the group is quiet, and has just the members and leader that the map asks for."""
        placement, own = self._placement, self._topology.statuses[self._topology.me]
        return (
            self.group.replica.is_quiet
            and not (own.clock_skewed or own.slowness or self.group.damage)
            and placement.nodes[0] == self._topology.me
            and fulfils(self.group.replica.membership, placement)
        )

    async def _rest(self) -> None:
        """Waits for the group's quiet to end, as it does on any change that matters here."""
        self._applied_lately = (self.group.position.index,) * 2
        await self.group.woke.wait()
        await asyncio.sleep(CHECK_S / 5)  # The call that woke the group goes first.

    def _reconcile_membership(self) -> None:
        replica, placement = self.group.replica, self._placement
        running = [
            status.replicas[self.group.id].replica
            for _, status in self._topology.live()
            # A node with an older map may be about to delete its replica.
            if self.group.id in status.replicas and status.map_version >= placement.version
            if status.replicas[self.group.id].role is not ReplicaRole.STOPPED
        ]
        membership = next_membership(
            replica, self._topology.map, self.group.id, running, self._is_caught_up
        )
        if membership != replica.membership and replica.change_membership(membership):
            log.info(
                "changing members",
                group=self.group.id,
                voters=[node_name(node_of(each)) for each in membership.voters],
                learners=[node_name(node_of(each)) for each in membership.learners],
            )
            self.group.wake()

    def _balance(self) -> None:
        """Hands over if this node is unfit to lead, or if the preferred node is fit again."""
        me, now_us = self._topology.me, self._clock.monotonic_us()
        replica, placed = self.group.replica, self._placement.nodes
        own = self._topology.statuses[me]
        if own.clock_skewed or self.group.damage:
            self.step_aside()
        elif own.slowness and self._hand_to_first_of(self._placement.holders, even_if_slow=False):
            return
        elif me == placed[0] or any(map(replica.is_responsive, replica.membership.learners)):
            return  # A new leader would begin a learner's checkpoint again.
        elif me not in placed:
            self._hand_to_first_of(placed)
        elif placed[0] not in (successors := self._successors()) or (
            # The preferred node may be slow without knowing it yet. Or all disks are slow, and an
            # election would take long.
            self._topology.statuses[placed[0]].is_disk_in_doubt
        ):
            self._stay_until_us = max(self._stay_until_us, now_us + PROBATION_US)
        elif now_us >= self._stay_until_us:
            self._hand_over(successors[placed[0]])

    def _hand_to_first_of(self, nodes: Sequence[NodeId], *, even_if_slow: bool = True) -> bool:
        """Hands over to the first of `nodes` that is fit to lead. Slow nodes are tried last."""
        for allows_slow in (False, True) if even_if_slow else (False,):
            successors = self._successors(allows_slow=allows_slow)
            for node in nodes:
                if node in successors:
                    self._hand_over(successors[node])
                    return True
        return False

    def _successors(self, *, allows_slow: bool = False) -> dict[NodeId, ReplicaId]:
        statuses = dict(self._topology.live())
        # A slow leader hears late of what the others have applied.
        least_index = self._applied_lately[0] - (CAUGHT_UP_ENTRIES if self._is_slow else 0)
        return {
            node: voter
            for voter in self.group.replica.membership.voters
            if (node := node_of(voter)) != self._topology.me
            and node in statuses
            and not (statuses[node].clock_skewed or statuses[node].is_leaving)
            and (allows_slow or not statuses[node].slowness)
            and self._is_caught_up(voter)
            and (status := statuses[node].replicas.get(self.group.id)) is not None
            and not status.is_damaged
            # A leader can do nothing until it has applied its log.
            and status.applied_index >= least_index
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
            # A slow leader's last commit could take longer than a transfer may.
            self.group.replica.transfer_to(successor, at_once=self._is_slow)
            self.group.wake()
