"""Applies a change in a queue's key limits to the keys and tasks that it has, in bounded steps."""

from raftsched.core.catalog.settings import Limits
from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys

REVIEW_STEP = 250


class SetKeyLimits(PartitionCommand[None], tag="keys.set"):
    """Copies a queue's key limits from the catalog, so that all replicas switch at one entry."""

    tenant: str
    queue: str
    limits: Limits


class ReviewKeys(PartitionCommand[None], tag="keys.review"):
    """Recomputes the turns of the next batch of keys under the current limits."""

    tenant: str
    queue: str


class SortByKey(PartitionCommand[None], tag="keys.sort"):
    """Moves tasks that were stored before their queue had key limits to their keys' lanes."""

    segments: list[bytes]


@applies(SetKeyLimits)
def set_limits(txn: Transaction, command: SetKeyLimits) -> None:
    queue = txn.keyed.queue(command.tenant, command.queue, to_change=True)
    queue.limits = command.limits
    queue.unreviewed = keys.key_state(command.tenant, command.queue, "")


@applies(ReviewKeys)
def review(txn: Transaction, command: ReviewKeys) -> None:
    queue = txn.keyed.queue(command.tenant, command.queue, to_change=True)
    if not queue.unreviewed:
        return
    prefix = keys.key_state(command.tenant, command.queue, "")
    rows = txn.keyed.stored_states(queue.unreviewed, keys.end_of(prefix), REVIEW_STEP + 1)
    queue.unreviewed = rows.pop() if len(rows) > REVIEW_STEP else b""
    for row in rows:
        txn.keyed.state(command.tenant, command.queue, row[len(prefix) :].decode())


@applies(SortByKey)
def sort(txn: Transaction, command: SortByKey) -> None:
    txn.segments.load(command.segments)
    for segment in command.segments:
        members, time_ms = txn.segments.members(segment), keys.time_ms_of(segment)
        tasks = txn.listed_tasks(members[:])
        members.clear()
        for key, record in tasks:
            lane = lifecycle.lane_for(txn, key, record, decode_spec(record.spec))
            size = record.payload_bytes + len(record.spec)
            size += record.links.extra_bytes if record.links else 0
            record.segment = txn.segments.add(lane, time_ms, b"", key, size)
            txn.changed[key] = record
    txn.segments.raise_floors(command.segments)
