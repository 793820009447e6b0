"""Adds up the room that a gateway's workers have for more tasks, and finds a lane's share of it."""

from raftsched.core.tasks.spec import Handling, Lane
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.messages import Room
from raftsched.node.leader.leasing.roster import Roster

NO_ROOM = Room(0, 0)


class Rooms:
    """Room is only a hint for choosing gateways. A wrong one costs a try, and strands no task."""

    def __init__(self, roster: Roster, policy: DispatchPolicy) -> None:
        self._roster = roster
        self._policy = policy
        # Of this node's workers, by `Subscription.checksum`. The node's status carries a copy.
        self.own: dict[int, Room] = {}

    def change(self, checksum: int, before: Room, after: Room) -> None:
        """Notes a change in the room of one of this node's workers."""
        slots, tasks = self.own.pop(checksum, NO_ROOM)
        if tasks := tasks + after.tasks - before.tasks:
            self.own[checksum] = Room(slots + after.slots - before.slots, tasks)

    def for_lane(self, totals: dict[int, Room], lane: Lane) -> Room:
        """How much of a gateway's room the lane's tasks can use."""
        slots = tasks = 0
        for checksum, room in totals.items():
            serves = self._roster.by_checksum.get(checksum)
            if serves and serves.has(*lane.audience, lane.type):
                slots, tasks = slots + room.slots, tasks + room.tasks
        if tasks > slots and (
            lane.handling != Handling.PREFETCH
            or self._policy.is_limited(lane.tenant, lane.queue, lane.type)
        ):
            tasks = slots
        return Room(slots, tasks)
