"""Picks the tasks for one Grant command, sharing each lane among the workers that asked."""

from collections.abc import Iterator

from raftsched.core.machine.segments import Segment, read_segments
from raftsched.core.tasks.commands import GrantOrder, KeyRound
from raftsched.core.tasks.spec import lane_of
from raftsched.limits import DELIVERY_OVERHEAD_BYTES, KIB
from raftsched.node.leader.leasing.messages import Lease
from raftsched.node.leader.limits.lane_limiter import LaneLimiter
from raftsched.storage.interface import Store

# The bytes that a round over keys may use for each task wanted. With larger tasks it starts fewer
# at a time.
TURN_BYTES = 32 * KIB


class GrantPlan:
    """Remembers what earlier orders have picked, so that no task goes to two workers."""

    def __init__(self, store: Store, limiter: LaneLimiter, cluster_us: int) -> None:
        self._store = store
        self._limiter = limiter
        self._cluster_us = cluster_us
        self._rest: dict[bytes, Iterator[tuple[bytes, Segment]]] = {}
        self._first: dict[bytes, tuple[bytes, Segment] | None] = {}
        self.tasks = self.size = 0

    def order(self, request: Lease, lease_us: int) -> GrantOrder:
        order = GrantOrder(request.session, request.worker, lease_us, [])
        full_at = self.size + request.max_bytes
        for position, (lane, wanted) in enumerate(request.wants.items()):
            wanted, room = min(wanted, self._limiter.most_granted(lane)), full_at - self.size
            if lane_of(lane).is_line:
                count = self._pick_turns(
                    order, lane, wanted, room // (len(request.wants) - position)
                )
            else:
                count = self._pick_tasks(order, lane, wanted, room)
            if count:
                self.tasks += count
                self._limiter.granting(lane, count)
        return order

    def _pick_tasks(self, order: GrantOrder, lane: bytes, wanted: int, room: int) -> int:
        picked = 0
        while picked < wanted and (first := self._first_of(lane)):
            key, segment = first
            each = segment.member_bytes + DELIVERY_OVERHEAD_BYTES
            fitting = max(room // each, 0 if order.picks or order.rounds else 1)
            if (count := min(wanted - picked, len(segment.members), fitting)) <= 0:
                break
            order.picks.append((key, count))
            del segment.members[:count]
            picked, room = picked + count, room - count * each
            self.size += count * each
        return picked

    def _pick_turns(self, order: GrantOrder, line: bytes, wanted: int, room: int) -> int:
        """Picks keys' turns in a queue with key limits.

        Which tasks those turns start, and how large they are, is known only when the grant is
        applied.
        """
        turns, left = [], wanted if room > 0 else 0
        while left > 0 and (first := self._first_of(line)):
            key, segment = first
            turns.append(key)
            count = min(left, len(segment.members))
            del segment.members[:count]
            left -= count
        if not turns:
            return 0
        room = min(room, wanted * TURN_BYTES)
        through_ms = self._limiter.horizon_ms(line, self._cluster_us)
        order.rounds.append(KeyRound(turns, wanted, room, through_ms))
        self.size += room
        return wanted

    def _first_of(self, lane: bytes) -> tuple[bytes, Segment] | None:
        if lane not in self._rest:
            horizon_ms = self._limiter.horizon_ms(lane, self._cluster_us)
            self._rest[lane] = read_segments(self._store, lane, horizon_ms)
        first = self._first.get(lane)
        if first is None or not first[1].members:
            first = self._first[lane] = next(self._rest[lane], None)
        return first
