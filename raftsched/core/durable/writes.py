"""Applies `WriteJournal`: records what a running function has done, if its lease still holds."""

from msgspec import structs

from raftsched import limits
from raftsched.core.durable import children, waits
from raftsched.core.durable.commands import (
    Begin,
    ConfirmChild,
    JoinChildren,
    JournalWrite,
    Receive,
    Sleep,
    StartChild,
    StepTry,
    WriteJournal,
    Written,
)
from raftsched.core.durable.journal import Journal
from raftsched.core.durable.records import Entry, EntryKind, EntryStatus
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.commands import Queues, resolve_due_us
from raftsched.core.tasks.records import FINISHED, TaskRecord
from raftsched.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from raftsched.storage import keys

STALE = Refusal.of(FailedPrecondition("the lease has ended", "STALE_TOKEN"))
NO_ROOM = Refusal.of(
    ResourceExhausted("the answer has no room for this entry", retry_after_us=limits.MILLISECOND_US)
)

_KINDS = {
    StepTry: EntryKind.STEP,
    Sleep: EntryKind.SLEEP,
    Receive: EntryKind.RECEIVE,
    StartChild: EntryKind.CHILD,
    ConfirmChild: EntryKind.CHILD,
    JoinChildren: EntryKind.JOIN,
}
_PENDING = EntryStatus.PENDING


@applies(WriteJournal)
def write_journal(txn: Transaction, command: WriteJournal) -> list[Written | Refusal]:
    prefix = keys.tasks_of(command.tenant)
    task_keys = [prefix + write.id.encode() for write in command.writes]
    txn.load(task_keys)
    answers: list[Written | Refusal] = []
    room = limits.ANSWER_BUDGET_BYTES
    for key, write in zip(task_keys, command.writes, strict=True):
        record = txn.task(key)
        if record is None or not _may_write(record, write) or record.is_outside(command.queues):
            answers.append(STALE)
        elif isinstance(write.action, Begin):
            Journal(txn, key, record).durable.has_begun = True
            txn.changed[key] = record
            answers.append(Written(Entry(0, EntryKind.STEP, "", 0, write.token, 0)))
        elif room <= 0:
            answers.append(NO_ROOM)
        elif isinstance(entry := _write(Journal(txn, key, record), write, command.queues), Refusal):
            answers.append(entry)
        elif isinstance(write.action, StepTry) and write.action.result == entry.result != b"":
            answers.append(Written(structs.replace(entry, result=b""), True))
        else:
            answers.append(Written(entry))
            room -= len(entry.result) + len(entry.error) + len(entry.error_details)
    return answers


def _may_write(record: TaskRecord, write: JournalWrite) -> bool:
    if record.holds(write.token):
        return True
    # A step that was running when its task was cancelled has had its effect, so the compensation
    # must know of it. No later attempt can start until this one has stopped.
    return (
        record.stopping is not None
        and record.stopping.token == write.token
        and record.durable is not None
        and record.durable.is_cancel_pending
        and record.state not in FINISHED
        and isinstance(write.action, StepTry)
        and not write.is_cancelled
    )


def _write(journal: Journal, write: JournalWrite, queues: Queues) -> Entry | Refusal:
    action, kind, now_us = write.action, _KINDS[type(write.action)], journal.txn.now_us
    stored = journal.find(kind, write.name, write.count)
    if stored is not None and stored.status is not _PENDING:
        return stored
    if refusal := _refusal(journal, write, stored):
        return refusal
    entry = stored or Entry(journal.durable.end, kind, write.name, write.count, write.token, now_us)
    entry.token = write.token
    if write.is_cancelled:
        journal.decide(entry, EntryStatus.CANCELLED)
    elif isinstance(action, StepTry):
        _note_try(journal, entry, action, is_first=stored is None)
    elif isinstance(action, ConfirmChild):
        children.confirm(journal, entry, action.refusal)
    elif isinstance(action, StartChild) and not journal.durable.is_cancel_pending:
        if stored is None and (refusal := children.start(journal, entry, action, queues)):
            return refusal
    else:
        if stored is None:
            _begin_wait(entry, action, now_us)
        if journal.durable.is_cancel_pending or not _may_be_early(entry, now_us):
            waits.settle(journal, entry, now_us)
    if stored is None:
        journal.go_on_from(write.known_failures, is_cancel=entry.status is EntryStatus.CANCELLED)
        journal.add(entry)
    else:
        journal.update(entry)
    if stored is None and entry.status is EntryStatus.STARTED:
        children.watch(journal, entry)  # The child may have ended already, which changes the entry.
    _note_progress(journal, entry, is_new=stored is None)
    return entry


def _refusal(journal: Journal, write: JournalWrite, stored: Entry | None) -> Refusal | None:
    durable, action = journal.durable, write.action
    if isinstance(action, ConfirmChild):
        return STALE if stored is None else None
    if write.is_cancelled:  # It is taken at any limit, or a full journal could not be cancelled.
        is_in_order = durable.is_cancelling and durable.entries < 2 * limits.MAX_JOURNAL_ENTRIES
        return (
            None if is_in_order else Refusal.of(InvalidArgument("the task is not being cancelled"))
        )
    if isinstance(action, JoinChildren) and (others := action.children - journal.started().made):
        return Refusal.of(InvalidArgument(f"the journal has no child at position {others.lowest}"))
    size = len(action.result) if isinstance(action, StepTry) else 0
    if stored is None and durable.entries >= limits.MAX_JOURNAL_ENTRIES:
        limit = f"{limits.MAX_JOURNAL_ENTRIES} entries"
    elif durable.entry_bytes + size > limits.MAX_JOURNAL_BYTES:
        limit = f"{limits.MAX_JOURNAL_BYTES} bytes"
    else:
        return None
    if any(start >= durable.first for start, _ in durable.dropped):
        message = "the entries that a retry has forgotten are still being deleted"
        return Refusal.of(ResourceExhausted(message, retry_after_us=limits.OVERLOAD_RETRY_US))
    message = (
        f"the journal of task {write.id!r} has reached its limit of {limit};"
        " start the function afresh before that, or give some of its work to children"
    )
    return Refusal.of(FailedPrecondition(message, "JOURNAL_FULL"))


def _note_try(journal: Journal, entry: Entry, step: StepTry, *, is_first: bool) -> None:
    now_us = journal.txn.now_us
    if is_first:
        entry.started_us = max(now_us - step.run_us, 1)
    if not step.failed_tries:
        entry.result, entry.error_details, entry.wake_us = step.result, b"", 0
        journal.decide(entry, EntryStatus.SUCCEEDED)
    elif step.failed_tries > entry.failed_tries:
        entry.failed_tries, entry.wake_us = step.failed_tries, 0
        entry.error, entry.error_details = step.error, step.error_details
        if step.retry_after_us is None:
            journal.decide(entry, EntryStatus.FAILED)
        elif step.retry_after_us:
            entry.wake_us = now_us + step.retry_after_us
    elif entry.wake_us <= now_us:
        entry.wake_us = 0


def _begin_wait(entry: Entry, action: object, now_us: int) -> None:
    match action:
        case Sleep(due_us):
            entry.wake_us = resolve_due_us(due_us, now_us)
        case Receive(timeout_us) if timeout_us is not None:
            entry.wake_us = now_us + timeout_us
        case JoinChildren(joined):
            entry.joined = joined


def _may_be_early(wait: Entry, now_us: int) -> bool:
    """Whether a wait may seem to be over only because the leader's clock is a little ahead.

    The function would go on as soon as it was told so. It suspends instead, and its next lease
    waits for a majority of the clocks. A wait of no length cannot end early.
    """
    has_just_ended = wait.wake_us > 0 and 0 <= now_us - wait.wake_us < limits.MAX_CLOCK_SKEW_US
    return has_just_ended and wait.wake_us != wait.started_us


def _note_progress(journal: Journal, entry: Entry, *, is_new: bool) -> None:
    record = journal.record
    if not record.deadline_waived:  # The function has started, however long it goes on.
        lifecycle.keep_scheduled_time(journal.txn, record)
        record.deadline_waived = True
    # A failed try is no progress, or a step that kills its worker could be tried for ever.
    if entry.status is not _PENDING or (is_new and entry.kind is not EntryKind.STEP):
        record.failures, record.lost_leases, record.error = 0, 0, ""
