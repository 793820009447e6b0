"""Decides which tasks may have started in the history that a restore or a recovery lost.

The lost history continued from the state that was kept. So anything that this state could have
started before the restore may have started: a task that was due, a schedule's tick, a workflow's
step, or a dependent of any of those. An at-most-once task among them must not start again.
"""

from enum import IntEnum

from msgspec import Struct, msgpack

from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules.run_names import Cause, run_cause_of
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import ModeKind, Spec
from raftsched.storage import keys

MAY_HAVE_STARTED = (
    "it runs at most once, and may have started in the time that a restore or a recovery lost;"
    " replay it if it did not"
)


class LostStretch(Struct, array_like=True):
    """The span of time whose log entries were lost."""

    since_us: int
    until_us: int
    # The key from which stored tasks have yet to be reviewed. Empty once all have been.
    unreviewed: bytes = keys.TASKS


class Fact(IntEnum):
    """What has become known of a task or a schedule since the loss."""

    # A dependency first succeeded, or a backfill was asked for, after the lost stretch.
    BEGAN_LATER = 1
    RETRIED = 2  # Someone has asked for it to run again.


def decode_stretch(stored: bytes | None) -> LostStretch | None:
    return None if stored is None else msgpack.decode(stored, type=LostStretch)


def stretch_in(txn: Transaction) -> LostStretch | None:
    """The lost span, if any. Format 1 never stores one, so its entries apply as they always did."""
    return decode_stretch(txn.get(keys.LOST_STRETCH))


def note(txn: Transaction, key: bytes, fact: Fact | None) -> None:
    """Store a fact about a task or schedule, or delete it if None. It holds for this loss only."""
    if stretch := stretch_in(txn):
        txn.put(keys.since_loss(key), msgpack.encode((stretch.until_us, fact)) if fact else None)


def note_success(txn: Transaction, key: bytes, dependent: TaskRecord, ended_us: int) -> None:
    """Note that a dependency succeeded after the loss, so its dependent had not started by then."""
    stretch = stretch_in(txn)
    if stretch and ended_us > stretch.until_us and may_have_started(txn, key, dependent):
        note(txn, key, Fact.BEGAN_LATER)


def must_not_start(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> bool:
    """Whether an at-most-once task must become a dead letter instead of starting.

    This is never so for a parent, since workers run only its children.
    """
    is_parent = spec.mode is not None and spec.mode.kind is not ModeKind.COPY
    if is_parent or (stretch := stretch_in(txn)) is None:
        return False
    if _waits_for_others(record):
        if _is_noted(txn, stretch, key, Fact.RETRIED):
            return False
    elif record.due_us > stretch.until_us:
        return False
    return may_have_started(txn, key, record)


def may_have_started(txn: Transaction, key: bytes, record: TaskRecord) -> bool:
    stretch = stretch_in(txn)
    if stretch is None or _earliest_start_us(record, stretch) > stretch.until_us:
        return False
    links = record.links
    if links is not None and links.join and _is_noted(txn, stretch, key, Fact.BEGAN_LATER):
        return False
    if links is not None and links.depth:
        parent = txn.fetch(parent_key := keys.parent(key))
        return parent is not None and may_have_started(txn, parent_key, parent)
    if record.created_us < stretch.until_us:
        return True
    # The task was created after the loss. If the cluster itself created it, it may also have done
    # so in the lost history.
    if record.incarnation:
        schedule_key, run = keys.schedule_and_run(key)
        if run_cause_of(run) is Cause.BACKFILL:
            return not _is_noted(txn, stretch, schedule_key, Fact.BEGAN_LATER)
        return run_cause_of(run) is Cause.TICK
    return links is not None and links.run is not None and bool(links.run.lineage)


def _earliest_start_us(record: TaskRecord, stretch: LostStretch) -> int:
    """The earliest that the task could have started, going by its own times.

    Its due time is not enough, since a retry or a release after the loss moves that.
    """
    links = record.links
    if record.deadline_waived or len(record.attempts) > 1:
        return min(record.first_due_us, record.due_us)
    if links is not None and links.join is not None:
        own_us = 0 if links.depth else record.first_due_us
        return min(record.due_us, max(own_us, stretch.since_us + links.join.delay_us))
    if links is not None and links.depth:
        return record.due_us - max(record.created_us - stretch.since_us, 0)
    if links is not None and links.run is not None and links.run.lineage:
        return record.first_due_us  # the time of the run that it follows
    return record.due_us


def _waits_for_others(record: TaskRecord) -> bool:
    return record.links is not None and bool(record.links.depth or record.links.join)


def _is_noted(txn: Transaction, stretch: LostStretch, key: bytes, fact: Fact) -> bool:
    return txn.get(keys.since_loss(key)) == msgpack.encode((stretch.until_us, fact))
