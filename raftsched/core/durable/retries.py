"""What running a finished task again does to its journal.

A step that succeeded runs again only if the operator names it, or the task as a whole is to run
again. A failure that ended the task is forgotten, since replaying it would only fail once more.
"""

from raftsched.core.durable.journal import Journal
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.records import EntryKind, EntryStatus
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.commands import ChangeTasks
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.errors import FailedPrecondition
from raftsched.storage import keys

_MAX_COUNT_DIGITS = 9


def plan(txn: Transaction, command: ChangeTasks, key: bytes, record: TaskRecord) -> int:
    """The position of the step to retry from, or zero if none is named. It raises a refusal."""
    cannot = f"cannot {command.operation.name.lower()} task {keys.id_of(key)!r}"
    journal = None if record.durable is None else Journal(txn, key, record)
    if not command.from_step:
        is_guarded = record.state is State.CANCELLED and not command.force
        if journal is not None and is_guarded and _has_compensated(journal):
            why = "it has run steps to compensate; name a step, or use force to run it from the top"
            raise FailedPrecondition(f"{cannot}: {why}", "COMPENSATED")
        return 0
    if record.state not in FINISHED:
        raise FailedPrecondition(f"{cannot} from a step: it has not finished; cancel it first")
    if journal is None or not (position := _position_of(journal, command.from_step)):
        why = f"its journal has no entry {command.from_step!r}"
        raise FailedPrecondition(f"{cannot}: {why}", "UNKNOWN_STEP")
    return position


def rewind(journal: Journal, ended_as: State, position: int = 0) -> None:
    """Prepare the journal of a task that runs again, from this position if one is given."""
    durable = journal.durable
    if ended_as is State.SUCCEEDED or (ended_as is State.CANCELLED and _has_compensated(journal)):
        position = position or durable.first
    if position:
        durable.rewinds += 1
        journal.forget_from(position)
    else:
        _forget_last_failures(journal)
    # A dead letter that was compensating goes on with that.
    durable.is_cancelling = bool(durable.cancelled_at) or (
        durable.is_cancelling and ended_as is State.FAILED and not position
    )
    if not durable.is_cancelling:
        _retry_children(journal)


def _position_of(journal: Journal, label: str) -> int:
    """Finds `NAME`, or `NAME#2` for the second entry of that name."""
    name, _, number = label.rpartition("#")
    wanted = [(label, 0)]
    if number.isdecimal() and len(number) <= _MAX_COUNT_DIGITS and int(number):
        wanted.append((name, int(number) - 1))
    for name, count in wanted:
        if found := [entry for kind in EntryKind if (entry := journal.find(kind, name, count))]:
            return min(entry.position for entry in found)
    return 0


def _has_compensated(journal: Journal) -> bool:
    told_at = journal.durable.cancelled_at
    return bool(told_at) and told_at not in journal.durable.last_failures


def _forget_last_failures(journal: Journal) -> None:
    durable = journal.durable
    forgotten, durable.last_failures = durable.last_failures, {}
    for entry in filter(None, map(journal.at, forgotten)):
        if entry.status is EntryStatus.CANCELLED and (entry.child or entry.wake_us):
            # The wait goes on to the time that was recorded, and the start is completed.
            entry.status, entry.ended_us = EntryStatus.PENDING, 0
            journal.update(entry)
        else:
            journal.delete(entry.position)
    if durable.cancelled_at in forgotten:
        durable.cancelled_at = 0
    shown = journal.shown_failures()
    journal.set_shown_failures(
        {each: join for each, join in shown.items() if join not in forgotten}
    )


def _retry_children(journal: Journal) -> None:
    """Run again the children whose failure the function has not been shown and gone on from."""
    started = journal.started()
    if again := started.failed - Positions.of(journal.shown_failures()):
        started.failed -= again
        started.unfinished |= again
        started.to_retry |= again
        journal.set_started(started)
        journal.add_job()
