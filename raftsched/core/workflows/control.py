"""Cancel, pause, resume, retry and purge for linked tasks, where they differ from plain ones."""

from collections.abc import Callable

from raftsched.core.backup import lost_history
from raftsched.core.durable import cancelling, retries
from raftsched.core.durable.journal import Journal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import leases, lifecycle
from raftsched.core.tasks.commands import ChangeTasks, Operation
from raftsched.core.tasks.records import FINISHED, PENDING, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import joins, relatives
from raftsched.core.workflows.links import Ending, Stage, StepRule
from raftsched.core.workflows.records import PendingWork, WorkKind
from raftsched.errors import FailedPrecondition, NotFound
from raftsched.storage import keys

_RETRIED = State.FAILED, State.CANCELLED, State.EXPIRED


def change(
    txn: Transaction, command: ChangeTasks, key: bytes, record: TaskRecord, from_position: int = 0
) -> bool:
    """Apply an operation to a linked task, or return False if the usual table applies to it.

    A refusal is raised before anything has changed. `from_position` is as in `retries.rewind`.
    """
    links, operation, state = relatives.links_of(record), command.operation, record.state
    parent = relatives.stored(txn, keys.parent(key)) if links.depth else None
    is_open = links.family is not None and state not in FINISHED
    if relatives.is_being_deleted(txn, key, record):
        if operation is not Operation.PURGE:
            raise NotFound(f"there is no task {keys.id_of(key)!r}")
    elif operation is Operation.PURGE and parent is not None and state is State.FAILED:
        *_, (root_key, _) = relatives.ancestry(txn, key, record)
        raise _refusal(command, key, f"it is kept as long as {keys.id_of(root_key)!r} is")
    elif operation is Operation.PURGE and state is State.FAILED and record.unfinished_below:
        raise _refusal(command, key, "the shards or copies of a step are still compensating")
    elif operation is Operation.REPLAY and state is not State.FAILED:
        # Replaying a dead letter also restarts its relatives, which the same call may name. That is
        # not an error.
        return state not in FINISHED and (is_open or parent is not None)
    elif operation in (Operation.RETRY, Operation.REPLAY) and (is_open or state in FINISHED):
        _check_retry(txn, command, key, record)
        _retry(txn, key, record, from_position)
    elif operation is Operation.RESUME and state is State.PAUSED:
        if parent is not None and parent.state is State.PAUSED:
            raise _refusal(command, key, f"{keys.id_of(keys.parent(key))!r} is paused")
        _resume(txn, key, record)
    elif operation is Operation.PAUSE and is_open:
        _pause(txn, key, record)
    elif operation is Operation.RESCHEDULE and is_open:
        raise _refusal(command, key, "it has started")
    else:
        if operation is Operation.CANCEL and command.force and txn.format_version >= 2:
            _force_children(txn, key, record)
        return False
    return True


def spread(txn: Transaction, job: PendingWork, parent: TaskRecord) -> bool:
    """Do to each child what was done to the parent, unless a later operation has undone that."""
    act, states = _SPREAD[job.kind]
    if parent.state not in states:
        return True
    made = relatives.family_of(parent).made
    for position in txn.work.positions(job, made):
        key = relatives.child_key(txn, job.key, parent, position)
        act(txn, key, relatives.stored(txn, key))
    return job.cursor == made


def _check_retry(txn: Transaction, command: ChangeTasks, key: bytes, record: TaskRecord) -> None:
    links, ancestry = relatives.links_of(record), list(relatives.ancestry(txn, key, record))
    for parent_key, parent in ancestry[1:]:
        if parent.state is State.CANCELLED:
            raise _refusal(command, key, f"{keys.id_of(parent_key)!r} was cancelled; retry that")
    if links.family and record.state not in _RETRIED and not links.family.endings.failures:
        if not links.family.endings.tolerated:
            raise _refusal(command, key, "no part of it has failed")
        if links.run is not None:
            raise _refusal(command, key, "its failures are handled or allowed; retry such a step")
    if links.join and links.join.stage is Stage.WAITING and record.state is State.SKIPPED:
        raise _refusal(command, key, f"{record.error}; it goes again when a dependency does")
    family = relatives.links_of(ancestry[-1][1]).family
    ancestry_joins = [relatives.links_of(each).join for _, each in ancestry]
    compensates = any(join and join.rule is StepRule.ANY_FAILED for join in ancestry_joins)
    if not (family and family.compensation) or command.force or compensates:
        return
    join = relatives.join_of(relatives.stored(txn, keys.task(command.tenant, family.compensation)))
    # Retrying what is still failed redoes nothing that a step has undone after a handled failure.
    is_only_handling = join.follows_handled_failure and not join.endings.failures
    if (
        not is_only_handling
        or record.state is State.SUCCEEDED
        or record.tolerated is Ending.HANDLED
    ):
        why = f"{family.compensation!r} has run to compensate; to go on all the same, use force"
        raise _refusal(command, key, why, "COMPENSATED")


def _retry(txn: Transaction, key: bytes, record: TaskRecord, from_position: int = 0) -> None:
    links, spec = relatives.links_of(record), decode_spec(record.spec)
    if record.state in FINISHED:
        waits_again = links.join is not None and links.join.stage is not Stage.RELEASED
        if record.durable is not None:
            # A cleanup step that waits again will have new work to clean up after.
            from_position = record.durable.first if waits_again else from_position
            retries.rewind(Journal(txn, key, record), record.state, from_position)
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.restart(txn, key, record)
        lost_history.note(txn, key, lost_history.Fact.RETRIED)
        if links.family is not None:
            reopen(txn, key, record)
        elif waits_again:
            relatives.join_of(record).stage = Stage.WAITING
            lifecycle.wait(txn, key, record, spec)
            joins.evaluate(txn, key, record)
        else:
            record.due_us = txn.now_us
            lifecycle.enqueue(txn, key, record, spec)
    if links.family is not None:
        relatives.add_job(txn, WorkKind.RETRY, key, record)


def reopen(txn: Transaction, key: bytes, parent: TaskRecord) -> None:
    """Have a finished parent wait for its children again. Call `lifecycle.restart` first."""
    links = relatives.links_of(parent)
    links.is_result_lost = False
    lifecycle.wait(txn, key, parent, decode_spec(parent.spec))
    if links.depth and relatives.stored(txn, keys.parent(key)).state is State.PAUSED:
        _pause(txn, key, parent)


def _retry_child(txn: Transaction, key: bytes, child: TaskRecord) -> None:
    links = relatives.links_of(child)
    if child.state in _RETRIED and links.join and links.join.rule is not StepRule.ALL_SUCCEEDED:
        # This is a cleanup step, and the steps before it are being retried, so it waits again.
        if links.family is None:
            links.extra_bytes -= len(links.inputs or b"")
            links.join.stage, links.inputs = Stage.WAITING, b""
    elif child.state is State.PAUSED:  # left from before a cancel
        _resume(txn, key, child)
    # A step's retry covers its shards whatever their failure means, but a run's does not.
    has_failed = child.state in _RETRIED or (child.tolerated and links.borrows)
    if has_failed or (links.family is not None and child.state not in FINISHED):
        _retry(txn, key, child)


def _force_children(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """For a parent that is or will now be cancelled: let none of its children compensate."""
    if record.has_children and record.state not in FINISHED - {State.CANCELLED}:
        relatives.add_job(txn, WorkKind.FORCE_CANCEL, key, record)


def _force_cancel(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    _force_children(txn, key, record)
    _cancel(txn, key, record, force=True)


def _cancel(txn: Transaction, key: bytes, record: TaskRecord, *, force: bool = False) -> None:
    if record.state in FINISHED:
        return
    if not cancelling.lets_compensate(txn, key, record, force=force):
        spec = decode_spec(record.spec)
        leases.cancel_attempt(txn, key, record)
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.finish(txn, key, record, spec, State.CANCELLED)


def _pause(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    has_children = relatives.links_of(record).family is not None
    if record.state in PENDING or (has_children and record.state is State.WAITING):
        lifecycle.take_out(txn, key, record, spec := decode_spec(record.spec))
        lifecycle.pause(txn, key, record, spec)
        if has_children:
            relatives.add_job(txn, WorkKind.PAUSE, key, record)


def _resume(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    links = relatives.links_of(record)
    is_held = links.depth and relatives.stored(txn, keys.parent(key)).state is State.PAUSED
    if record.state is State.PAUSED and not is_held:
        lifecycle.take_out(txn, key, record, spec := decode_spec(record.spec))
        if links.family is None:
            lifecycle.enqueue(txn, key, record, spec)
        else:
            lifecycle.wait(txn, key, record, spec)
            relatives.add_job(txn, WorkKind.RESUME, key, record)


def _refusal(command: ChangeTasks, key: bytes, why: str, reason: str = "") -> FailedPrecondition:
    verb = command.operation.name.lower()
    return FailedPrecondition(f"cannot {verb} task {keys.id_of(key)!r}: {why}", reason)


_SPREAD: dict[WorkKind, tuple[Callable[[Transaction, bytes, TaskRecord], None], set[State]]] = {
    WorkKind.CANCEL: (_cancel, {State.CANCELLED}),
    WorkKind.FORCE_CANCEL: (_force_cancel, {State.CANCELLED}),
    WorkKind.PAUSE: (_pause, {State.PAUSED}),
    WorkKind.RESUME: (_resume, {State.WAITING}),
    WorkKind.RETRY: (_retry_child, {State.WAITING, State.PAUSED}),
}
