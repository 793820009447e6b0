"""Starts a function's children, and passes its cancel or its retry on to them.

A child is an ordinary task, and its parent is one of its dependents. One whose id has the parent's
root is made in the log entry that records it. Any other takes three commands, which the gateway
sends: `StartChild` reserves the entry, `MakeChildren` makes the task, and `ConfirmChild` completes
the entry. Each can be repeated, so the next attempt finishes what a crash has interrupted.
"""

import hashlib

from msgspec import msgpack, structs

from raftsched import ids
from raftsched.core.durable.commands import (
    ORIGIN_DIGITS,
    MakeChildren,
    ReservedChild,
    StartChild,
    submitter_for,
)
from raftsched.core.durable.journal import Journal, place_of
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.records import Child, Entry, EntryStatus
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.ordering.children import refusal_of_child
from raftsched.core.tasks import operations, outbox_rows, submit
from raftsched.core.tasks.commands import (
    ChangeTasks,
    Operation,
    OutboxRow,
    Queues,
    Submit,
    SubmitOutcome,
)
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.workflows import dependencies, relatives
from raftsched.core.workflows.links import Ending
from raftsched.core.workflows.records import (
    ChildAction,
    ChildOrder,
    Dependent,
    PendingWork,
    WatchDependency,
)
from raftsched.errors import AlreadyExists
from raftsched.storage import keys

_RETRIED = State.FAILED, State.CANCELLED, State.EXPIRED
_ORDER_COST = 3  # in units of a log entry's budget


def start(journal: Journal, entry: Entry, action: StartChild, queues: Queues) -> Refusal | None:
    """Fill in a new entry, and make its child if that is here. A refusal changes nothing."""
    origin, parent_id = _origin(journal, entry), keys.id_of(journal.key)
    child_id = action.task.id if action.has_own_id else action.task.id[:-ORIGIN_DIGITS] + origin
    entry.child = Child(child_id, origin)
    if ids.root_of(child_id) == ids.root_of(parent_id):
        action = structs.replace(action, task=structs.replace(action.task, id=child_id))
        command = action.as_submit(keys.tenant_of(journal.key), parent_id, origin, queues)
        stuck = refusal_of_child(journal.txn, journal.key, journal.record, action.spec)
        if refusal := stuck or _make(journal.txn, command):
            if refusal.error().retryable:
                return refusal
            _refuse(journal, entry, refusal)
            return None
        entry.status = EntryStatus.STARTED
    started, own = journal.started(), Positions.of([entry.position])
    started.made |= own
    started.unfinished |= own
    journal.set_started(started)
    return None


def submit_of(command: MakeChildren, child: ReservedChild) -> Submit:
    row = child.start.task.outbox_row
    assert row is not None
    return child.start.as_submit(command.tenant, child.parent_id, row.id, command.queues)


@applies(MakeChildren)
def make_children(txn: Transaction, command: MakeChildren) -> list[Refusal | None]:
    answers: list[Refusal | None] = []
    for child in command.children:
        submission, child_id = submit_of(command, child), child.start.task.id
        origin = submission.request_id
        is_cancelled = _has_row(txn, command.tenant, child_id, _early_cancel(origin))
        is_repeat = _has_row(txn, command.tenant, child_id, origin)
        answers.append(_make(txn, submission))
        if answers[-1] is None:
            parent = Dependent(keys.task(command.tenant, child.parent_id), place_of(child.position))
            watch = WatchDependency(keys.task(command.tenant, child_id), parent)
            if is_cancelled and not is_repeat:
                carry_out(txn, ChildOrder(watch, origin, ChildAction.CANCEL))
            dependencies.register(txn, watch)
    return answers


def confirm(journal: Journal, entry: Entry, refusal: Refusal | None) -> None:
    if refusal is None:
        entry.status = EntryStatus.STARTED
        _keep_asking(journal, entry)
        return
    _refuse(journal, entry, refusal)
    started, own = journal.started(), Positions.of([entry.position])
    started.made -= own
    started.unfinished -= own
    journal.set_started(started)


def watch(journal: Journal, entry: Entry) -> None:
    """Have the end of a child with its parent's root recorded in its stored entry."""
    dependencies.register(journal.txn, _watch_of(journal, entry))


def continue_work(txn: Transaction, job: PendingWork, record: TaskRecord) -> bool:
    """Pass on a cancel or a retry, then delete forgotten entries. Returns whether all is done."""
    journal = Journal(txn, job.key, record)
    txn.work.budget = max(txn.work.budget, 1)  # Every slice must get somewhere.
    while txn.work.budget > 0:
        started = journal.started()
        if not (left := started.to_cancel or started.to_retry):
            return journal.delete_forgotten()
        entry, own = journal.stored_at(left.lowest), Positions.of([left.lowest])
        if started.to_cancel:
            action = ChildAction.FORCE_CANCEL if started.is_forced else ChildAction.CANCEL
            started.to_cancel -= own
        else:
            action = ChildAction.RETRY
            started.to_retry -= own
        journal.set_started(started)
        txn.work.budget -= _ORDER_COST
        if entry is not None:
            _send(journal, entry, action)
    return False


def carry_out(txn: Transaction, order: ChildOrder) -> None:
    """Cancel or retry a child at its parent's wish. It may be asked twice."""
    key, tenant = order.watch.key, keys.tenant_of(order.watch.key)
    record, task_id = txn.fetch(key), keys.id_of(key)
    # A task that was there before its parent started it, or has been replaced, belongs to others.
    maker = (
        submitter_for(keys.id_of(order.watch.dependent.key)),
        submit.request_digest(order.origin),
    )
    is_own = record is not None and (record.submitter, record.request) == maker
    if order.action is ChildAction.RETRY:
        if is_own and record is not None and record.state in _RETRIED:
            request_id = f"{order.origin} {order.watch.version}"
            operations.change(txn, ChangeTasks(tenant, request_id, Operation.RETRY, [task_id]))
        _answer_retry(txn, order)
    elif is_own:
        cancel = ChangeTasks(tenant, "", Operation.CANCEL, [task_id])
        cancel.force = order.action is ChildAction.FORCE_CANCEL
        operations.change_one(txn, cancel, key, task_id)
    else:
        # The cancel may have overtaken `MakeChildren`, which must then cancel what it makes.
        row = OutboxRow(_early_cancel(order.origin), "", 0)
        if not any(_has_row(txn, tenant, task_id, each) for each in (order.origin, row.id)):
            outbox_rows.remember(
                txn, tenant, task_id, row, SubmitOutcome(False, State.CANCELLED, 0)
            )


def _early_cancel(origin: str) -> str:
    return f"cancel {origin}"


def _has_row(txn: Transaction, tenant: str, task_id: str, row_id: str) -> bool:
    return txn.get(outbox_rows.row_key(tenant, task_id, row_id)) is not None


def _make(txn: Transaction, command: Submit) -> Refusal | None:
    """Make a child, or find the task that has its id and content."""
    [answer], [task] = submit.submit(txn, command), command.tasks
    if isinstance(answer, Refusal):
        return answer
    if (record := txn.task(key := keys.task(command.tenant, task.id))) is None:
        return None
    # A repeat is answered from memory, and the id may belong to another task by now.
    if record.is_outside(command.queues):
        return Refusal.of(AlreadyExists(f"task {task.id!r} is in another queue"))
    # The same parent made it before a retry or a fresh start, so this start takes it over.
    if record.submitter == command.submitter:
        record.request, txn.changed[key] = submit.request_digest(command.request_id), record
    return None


def _answer_retry(txn: Transaction, order: ChildOrder) -> None:
    """If the child is not running again, tell its parent once more how it ended."""
    record = txn.fetch(order.watch.key)
    if record is not None and record.links is not None:
        if not relatives.ending_of(record):
            return
        record.links.version = max(record.links.version, order.watch.version + 1)
    dependencies.register(txn, order.watch)


def _send(journal: Journal, entry: Entry, action: ChildAction) -> None:
    assert entry.child is not None
    if action is ChildAction.RETRY:
        entry.status, entry.ended_us, entry.error = EntryStatus.STARTED, 0, ""
        entry.child.ending = Ending.NONE
        journal.update(entry)
        _keep_asking(journal, entry)
    order = ChildOrder(_watch_of(journal, entry), entry.child.origin, action)
    if _is_beside_parent(journal, entry.child):
        carry_out(journal.txn, order)
    else:
        dependencies.add_to_outbox(journal.txn, order)


def _keep_asking(journal: Journal, entry: Entry) -> None:
    """Have the leader ask another partition about the child, in case a restore loses its news."""
    assert entry.child is not None
    if not _is_beside_parent(journal, entry.child):
        watch = _watch_of(journal, entry)
        journal.txn.put(keys.ask(journal.key, watch.dependent.place), msgpack.encode(watch))


def _watch_of(journal: Journal, entry: Entry) -> WatchDependency:
    assert entry.child is not None
    child_key = keys.task(keys.tenant_of(journal.key), entry.child.id)
    parent = Dependent(journal.key, place_of(entry.position))
    return WatchDependency(child_key, parent, entry.child.version)


def _is_beside_parent(journal: Journal, child: Child) -> bool:
    return ids.root_of(child.id) == keys.root_of(journal.key)


def _refuse(journal: Journal, entry: Entry, refusal: Refusal) -> None:
    is_taken = isinstance(refusal.error(), AlreadyExists)
    # A submission's refusal goes on to suggest `replace`, which a child cannot use.
    entry.error = refusal.message.rpartition("; use replace")[0] if is_taken else ""
    entry.error = entry.error or refusal.message
    assert entry.child is not None
    entry.child.refusal_reason = refusal.reason
    journal.decide(entry, EntryStatus.REFUSED)


def _origin(journal: Journal, entry: Entry) -> str:
    """Names one start. It leaves out the position, which may differ after a restore."""
    record, rewinds = journal.record, journal.durable.rewinds
    parts = journal.key, record.created_us, record.generation, rewinds, entry.name, entry.count
    return hashlib.blake2b(msgpack.encode(parts), digest_size=ORIGIN_DIGITS // 2).hexdigest()
