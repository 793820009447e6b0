"""Cancels a task that has a journal: its children first, and then the task once it has compensated.

The cancel ends any running attempt, like that of a plain task, and makes the task due. Its next
attempt is told at the first entry that is not decided, and the journal records where that was.
"""

from raftsched.core.durable.journal import Journal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import leases, lifecycle
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import decode_spec


def lets_compensate(
    txn: Transaction, key: bytes, record: TaskRecord, *, force: bool = False
) -> bool:
    """Begin to cancel an unfinished task. If this returns False, the caller must end the task."""
    if record.durable is None or not record.durable.is_under_way:
        return False
    journal, spec = Journal(txn, key, record), decode_spec(record.spec)
    durable = journal.durable
    record.successor = None
    if durable.is_cancelling and not force:
        txn.changed[key] = record
        return True
    durable.waits = ()
    if durable.unfinished_children:
        started = journal.started()
        started.to_cancel |= started.unfinished - started.to_retry
        started.is_forced = force
        # These have ended already, and no longer need to run again.
        started.unfinished -= started.to_retry
        started.failed |= started.to_retry
        started.to_retry -= started.to_retry
        journal.set_started(started)
        journal.add_job()
    if force or spec.at_most_once:
        return False
    durable.is_cancelling = True
    leases.cancel_attempt(txn, key, record)
    lifecycle.take_out(txn, key, record, spec)
    lifecycle.keep_scheduled_time(txn, record)
    record.deadline_waived = True  # It has started, even if its first step has no entry yet.
    record.due_us, record.failures, record.lost_leases, record.error = txn.now_us, 0, 0, ""
    lifecycle.enqueue(txn, key, record, spec)
    return True
