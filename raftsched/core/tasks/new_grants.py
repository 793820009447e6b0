"""`GrantNew`, the command that leases the tasks that the same log entry has made ready.

It leases all of those that its workers serve, or none. So it never chooses among tasks, and
whenever priorities or fair shares have something to decide, an ordinary `Grant` decides it.
"""

from msgspec import Struct

from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import leases
from raftsched.core.tasks.commands import GrantOrder, Leased
from raftsched.core.tasks.spec import Handling, Lane, lane_of
from raftsched.limits import ANSWER_BUDGET_BYTES, KIB
from raftsched.storage import keys

# A worker's credit counts tasks, so this bounds the bytes that it can be sent unasked.
MAX_TASK_BYTES = 64 * KIB


class CreditOrder(Struct, array_like=True, gc=False):
    """A worker session that may be leased up to `count` tasks of these queues and types."""

    session: bytes
    worker: str
    lease_us: int
    count: int
    queues: list[tuple[str, str]]  # each with its tenant
    types: tuple[str, ...]  # empty for all

    def serves(self, lane: Lane) -> bool:
        is_known = not self.types or lane.type in self.types
        return is_known and (lane.tenant, lane.queue) in self.queues


class GrantNew(PartitionCommand[list[list[Leased]]], tag="grant.new"):
    """Ends an entry, and leases the tasks that it made ready. Answers like `Grant`."""

    credits: list[CreditOrder]
    through_ms: int  # Tasks that are due later are left alone.
    limited_types: list[tuple[str, str]]  # each with its tenant; their tasks need permits
    falling_due: tuple[bytes, ...] = ()  # first segments of lanes, to lease as if they were new

    @property
    def since_format(self) -> int:
        return 2


@applies(GrantNew)
def grant_new(txn: Transaction, command: GrantNew) -> list[list[Leased]]:
    falling_due = [key for key in command.falling_due if txn.segments.members(key)]
    due = falling_due + [
        key
        for key in txn.segments.created
        if key.startswith((keys.READY, keys.TIMERS)) and keys.time_ms_of(key) <= command.through_ms
    ]
    orders = _share_out(txn, command, due)
    granted = [leases.grant_order(txn, order) for order in orders or ()]
    for lane in dict.fromkeys(map(keys.index_of, falling_due)):
        txn.segments.skip_emptied(lane)
    for key in due:
        if key.startswith(keys.TIMERS):  # This saves what is left a `Fire` of its own.
            txn.segments.fire(key)
    return granted or [[] for _ in command.credits]


def _share_out(txn: Transaction, command: GrantNew, due: list[bytes]) -> list[GrantOrder] | None:
    """An order for each credit, or None if a task that one of them serves would be left over."""
    orders = [GrantOrder(each.session, each.worker, each.lease_us, []) for each in command.credits]
    room, size = [each.count for each in command.credits], 0
    for key in due:
        index = txn.segments.tag(key) if key.startswith(keys.TIMERS) else keys.index_of(key)
        assert isinstance(index, bytes)
        left = len(txn.segments.members(key))
        if not (left and index.startswith(keys.READY)):
            continue
        lane = lane_of(index)
        takers = [place for place, each in enumerate(command.credits) if each.serves(lane)]
        if not takers:
            continue
        each_bytes = txn.segments.member_bytes(key)
        size += left * each_bytes
        if (
            lane.key
            or lane.handling != Handling.PREFETCH
            or (lane.tenant, lane.type) in command.limited_types
            or each_bytes > MAX_TASK_BYTES
            or size > ANSWER_BUDGET_BYTES
            or _has_earlier_tasks(txn, index, keys.time_ms_of(key), command.falling_due)
        ):
            return None
        for place in takers:
            if count := min(left, room[place]):
                orders[place].picks.append((key, count))
                room[place], left = room[place] - count, left - count
        if left:
            return None
    return orders


def _has_earlier_tasks(
    txn: Transaction, lane: bytes, due_ms: int, taken: tuple[bytes, ...]
) -> bool:
    """Whether an earlier entry left any in the lane. The leader may not have seen that entry."""
    left = (key for key, each in txn.segments.stored(lane) if each.members and key not in taken)
    return (first := next(left, None)) is not None and keys.time_ms_of(first) <= due_ms
