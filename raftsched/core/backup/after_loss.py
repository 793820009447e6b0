"""The first steps of a group that has lost its latest history to a restore or a recovery.

It raises its fencing tokens above any that were lost, and then reviews its at-most-once tasks.
"""

from msgspec import msgpack

from raftsched.core.backup import lost_history
from raftsched.core.backup.lost_history import LostStretch, decode_stretch
from raftsched.core.catalog.cluster_map import ClusterMap
from raftsched.core.machine.requests import PartitionCommand, Request, applies
from raftsched.core.machine.transaction import Transaction, read_serials
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.records import PENDING, State
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store

# The states to review. A paused task may have been resumed in the lost history. A task that waits
# for others is checked later, when it is released.
UNSTARTED = PENDING | {State.PAUSED}


class ResumeAfterLoss(Request[None], tag="revive"):
    """Written to a log only by a recovery. The map is for a catalog that has lost everything."""

    cluster_map: ClusterMap


class ReviewTasks(PartitionCommand[None], tag="review-tasks"):
    """Turns these at-most-once tasks into dead letters if they may have started already."""

    task_keys: list[bytes]
    unreviewed: bytes  # as in LostStretch

    @property
    def since_format(self) -> int:
        return 2


def resume_partition(
    store: Store, now_us: int, as_of_us: int | None = None, *, format_version: int = 1
) -> Changes:
    """Lifts the counter of fencing tokens above all that the lost history can have given out.

    A partition grants far fewer than one lease a microsecond. So the time is above them all, unless
    a wrong clock once lifted the counter past it; adding the time that has passed covers that too.
    It also records which stretch of time was lost.
    """
    serials = read_serials(store)
    since_us = serials.stamp_us if as_of_us is None else as_of_us
    passed_us = max(now_us - since_us, 0)
    serials.token, serials.stamp_us = max(now_us, serials.token + passed_us), now_us
    changes = {
        keys.COUNTERS: msgpack.encode(serials),
        keys.TOKEN_AT_LOSS: msgpack.encode(serials.token),
    }
    if format_version >= 2:
        # Tasks may still be in doubt from an earlier loss, so the new stretch includes that one.
        earlier = decode_stretch(store.get(keys.LOST_STRETCH)) or LostStretch(since_us, now_us)
        stretch = LostStretch(min(since_us, earlier.since_us), max(now_us, since_us))
        changes[keys.LOST_STRETCH] = msgpack.encode(stretch)
    return changes


@applies(ReviewTasks)
def review_tasks(txn: Transaction, command: ReviewTasks) -> None:
    txn.load(command.task_keys)
    for key in command.task_keys:
        if (record := txn.task(key)) is None or record.state not in UNSTARTED:
            continue
        spec = decode_spec(record.spec)
        if spec.at_most_once and lost_history.must_not_start(txn, key, record, spec):
            lifecycle.take_out(txn, key, record, spec)
            lifecycle.finish_in_doubt(txn, key, record, spec)
    if stretch := lost_history.stretch_in(txn):
        stretch.unreviewed = command.unreviewed
        txn.put(keys.LOST_STRETCH, msgpack.encode(stretch))


def read_token_at_loss(store: Store) -> int:
    """The fencing token that the partition resumed from after its last loss, or zero.

    A lease up to this token may have ended in the lost history, so it is not sent to a worker
    again.
    """
    stored = store.get(keys.TOKEN_AT_LOSS)
    return 0 if stored is None else msgpack.decode(stored, type=int)
