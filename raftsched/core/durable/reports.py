"""The ends of an attempt that only a durable function has: suspended, restarted or compensated."""

from raftsched.core.durable import waits
from raftsched.core.durable.journal import Journal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle, payloads
from raftsched.core.tasks.commands import Report
from raftsched.core.tasks.records import Outcome, State, TaskRecord
from raftsched.core.tasks.spec import Spec

_FUNCTION_ENDED = Outcome.SUCCEEDED, Outcome.CANCELLED, Outcome.RESTARTED
_TOO_LATE = "the cancel came after its last step, so it ran no compensating steps"


def apply(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, report: Report) -> bool:
    """Act on a report about a task that has been taken out. Returns False if it is a usual one."""
    durable = record.durable
    if durable is not None and durable.is_cancelling and report.outcome in _FUNCTION_ENDED:
        why = _TOO_LATE if durable.is_cancel_pending else ""
        lifecycle.finish(txn, key, record, spec, State.CANCELLED, why)
    elif report.outcome is Outcome.SUSPENDED:
        _suspend(Journal(txn, key, record), spec, report.waits_for)
    elif report.outcome is Outcome.RESTARTED:
        _start_afresh(Journal(txn, key, record), spec, report.result)
    else:
        return False
    return True


def _suspend(journal: Journal, spec: Spec, positions: tuple[int, ...]) -> None:
    entries = [entry for position in positions if (entry := journal.at(position))]
    if spec.at_most_once:
        _fail(journal, spec, "an at-most-once task cannot be suspended, as it would start again")
    elif not entries or len(entries) < len(positions):
        _fail(journal, spec, "its worker suspended it without naming entries of its journal")
    else:
        journal.record.attempt -= 1
        waits.suspend(journal, entries)


def _start_afresh(journal: Journal, spec: Spec, payload: bytes) -> None:
    txn, key, record = journal.txn, journal.key, journal.record
    if record.links is not None and record.links.borrows:
        _fail(journal, spec, "a shard or a copy has its parent's payload, so cannot start afresh")
    elif record.successor is not None:  # This generation is over, so its replacement takes over.
        lifecycle.supersede(txn, key, record, record.successor)
    else:
        if not journal.durable.submitted_digest:
            submitted = payloads.whole(txn, key, record).payload
            journal.durable.submitted_digest = payloads.digest(submitted)
        journal.clear()
        payloads.drop(txn, key, record)
        record.payload, record.apart_bytes = payload, 0
        record.generation += 1
        record.attempt = record.failures = record.lost_leases = 0
        record.first_due_us = record.due_us = record.kept_due_us = txn.now_us
        record.error, record.deadline_waived = "", True
        txn.counters.resized(spec.tenant, record)
        lifecycle.enqueue(txn, key, record, spec)


def _fail(journal: Journal, spec: Spec, why: str) -> None:
    lifecycle.finish(journal.txn, journal.key, journal.record, spec, State.FAILED, why)
