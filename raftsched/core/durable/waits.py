"""Suspends a task on entries of its journal, decides those entries, and wakes the task.

Whether a wait is over is only ever decided here, in the log. A suspension looks at each entry
again, so nothing that happened since the worker's last call can be missed.
"""

from raftsched import limits
from raftsched.core.durable import mailbox
from raftsched.core.durable.journal import Journal
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.records import AwaitedEntry, Entry, EntryKind, EntryStatus
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.records import State
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.links import Ending
from raftsched.core.workflows.records import ChildUpdate, DependencyUpdate

_CHILD_ERRORS = {
    Ending.FAILED: "it failed",
    Ending.CANCELLED: "it was cancelled",
    Ending.EXPIRED: "it expired",
    Ending.GONE: "it no longer exists",
}


def settle(journal: Journal, entry: Entry, now_us: int) -> bool:
    """End a pending entry's wait if it is over by then. Returns whether it changed the entry."""
    is_time = 0 < entry.wake_us <= now_us
    match entry.kind:
        case _ if journal.durable.is_cancel_pending:
            journal.decide(entry, EntryStatus.CANCELLED)
        case EntryKind.STEP if is_time:
            entry.wake_us = 0
        case EntryKind.SLEEP if is_time:
            journal.decide(entry, EntryStatus.SUCCEEDED, now_us)
        case EntryKind.RECEIVE:
            if (payload := mailbox.take(journal, entry.name, entry.wake_us)) is not None:
                entry.result = payload
                journal.decide(entry, EntryStatus.SUCCEEDED)
            elif is_time:
                journal.decide(entry, EntryStatus.TIMED_OUT, now_us)
            else:
                return False
        case EntryKind.JOIN:
            return _settle_join(journal, entry)
        case _:
            return False
    return True


def suspend(journal: Journal, entries: list[Entry]) -> None:
    """Have a task that has been taken out wait for these, or run again if any wait is over."""
    txn, record = journal.txn, journal.record
    record.due_us = txn.now_us
    for entry in entries:
        if _is_wait(entry) and settle(journal, entry, txn.now_us):
            journal.update(entry)
    if all(map(_is_wait, entries)):
        journal.durable.waits = tuple(
            AwaitedEntry(each.position, each.kind, each.name, each.wake_us) for each in entries
        )
        record.due_us = journal.durable.wake_us or txn.now_us
        record.failures, record.lost_leases, record.error = 0, 0, ""
    lifecycle.enqueue(txn, journal.key, record, decode_spec(record.spec))


def end_timed_waits(journal: Journal, now_us: int) -> None:
    """End a suspension, and decide the waits whose time has come, which saves a worker's write."""
    for wait in journal.durable.waits:
        entry = journal.at(wait.position) if 0 < wait.wake_us <= now_us else None
        if entry is not None and _is_wait(entry) and settle(journal, entry, now_us):
            journal.update(entry)
    journal.durable.waits = ()


def move(journal: Journal, due_us: int) -> None:
    """Reschedule a suspended task: its first wait ends then, and no other ends before."""
    through_us = max(journal.durable.wake_us, due_us)
    for wait in journal.durable.waits:
        if 0 < wait.wake_us <= through_us and (entry := journal.at(wait.position)):
            entry.wake_us = wait.wake_us = due_us
            # A signal that came too late for the old timeout must not be overtaken by a newer one.
            if entry.kind is EntryKind.RECEIVE and settle(journal, entry, journal.txn.now_us):
                journal.durable.waits = ()
            journal.update(entry)


def hand_over(journal: Journal, name: str, payload: bytes) -> bool:
    """Give a signal straight to a suspended task that waits for it. Returns whether it did."""
    for wait in journal.durable.waits:
        is_late = 0 < wait.wake_us < journal.txn.now_us
        is_for_it = wait.kind is EntryKind.RECEIVE and wait.name == name and not is_late
        if is_for_it and (entry := journal.at(wait.position)):
            entry.result = payload
            journal.decide(entry, EntryStatus.SUCCEEDED)
            journal.update(entry)
            _wake(journal)
            return True
    return False


def note_child(journal: Journal, update: DependencyUpdate) -> None:
    """Record how a child ended, and wake its parent if that completes a join.

    Only the first end counts, since the function may already have acted on it.
    """
    entry, news = journal.at_place(update.dependent.place), update.dependency
    if entry is None or (child := entry.child) is None or not news.ending:
        return
    is_open = entry.status in (EntryStatus.PENDING, EntryStatus.STARTED)
    if not is_open or child.id != news.id or child.version >= news.version:
        return
    child.version, child.ending = news.version, news.ending
    if news.ending is not Ending.SUCCEEDED:
        error = update.error if isinstance(update, ChildUpdate) else ""
        entry.error = error or _CHILD_ERRORS.get(news.ending, "it was skipped")
    elif news.result is None:
        entry.error = "it succeeded, but its children's results were too large to join"
    elif journal.durable.entry_bytes + len(news.result) > limits.MAX_JOURNAL_BYTES:
        entry.error = "it succeeded, but its result does not fit in its parent's journal"
    else:
        entry.result = news.result
    journal.decide(entry, EntryStatus.FAILED if entry.error else EntryStatus.SUCCEEDED)
    journal.update(entry)
    journal.stop_asking(entry.position)
    started, own = journal.started(), Positions.of([entry.position])
    started.unfinished -= own
    if entry.error:
        started.failed |= own
    journal.set_started(started)
    for wait in journal.durable.waits:
        join = journal.at(wait.position) if wait.kind is EntryKind.JOIN else None
        if join is not None and _settle_join(journal, join):
            journal.update(join)
            _wake(journal)
            return


def _is_wait(entry: Entry) -> bool:
    if entry.status is not EntryStatus.PENDING or entry.kind is EntryKind.CHILD:
        return False
    return entry.kind is not EntryKind.STEP or entry.wake_us > 0


def _settle_join(journal: Journal, join: Entry) -> bool:
    assert join.joined is not None
    started = journal.started()
    if started.unfinished & join.joined:
        return False
    if failed := started.failed & join.joined:
        join.error = f"{len(failed)} of its {len(join.joined)} children did not succeed"
        journal.set_shown_failures(dict.fromkeys(failed, join.position) | journal.shown_failures())
    journal.decide(join, EntryStatus.FAILED if failed else EntryStatus.SUCCEEDED)
    return True


def _wake(journal: Journal) -> None:
    txn, key, record = journal.txn, journal.key, journal.record
    # One whose timer has fired is in its lane already, and keeps its place there.
    is_queued = record.state_at(txn.now_us) is State.QUEUED
    end_timed_waits(journal, txn.now_us)
    if not is_queued:
        lifecycle.take_out(txn, key, record, spec := decode_spec(record.spec))
        record.due_us = txn.now_us
        file = lifecycle.pause if record.state is State.PAUSED else lifecycle.enqueue
        file(txn, key, record, spec)
