"""Cancel, pause, resume, reschedule, retry, replay and purge.

One table says what each operation does to a task in each state; docs/tasks.md has the same one.
"""

from collections.abc import Callable
from copy import copy
from enum import Enum

from raftsched.core.durable import cancelling, retries, waits
from raftsched.core.durable.journal import Journal
from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import leases, lifecycle, payloads
from raftsched.core.tasks.commands import ChangeTasks, Operation, TaskSnapshot, resolve_due_us
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import control
from raftsched.errors import FailedPrecondition, NotFound, VersionConflict
from raftsched.storage import keys


class Effect(Enum):
    NO = "refused"
    SAME = "no change"
    CANCEL = "cancelled"
    PAUSE = "paused"
    RESUME = "resumed"
    MOVE = "new due time"
    NOW = "due now"
    AGAIN = "runs again"
    DELETE = "deleted"


NO, SAME, CANCEL, PAUSE, RESUME, MOVE, NOW, AGAIN, DELETE = Effect

# fmt: off
_ROWS = {
    #                 cancel  pause  resume  reschedule  retry  replay  purge
    State.WAITING:   (CANCEL, NO,    SAME,   NO,         NO,    NO,     NO),
    State.SCHEDULED: (CANCEL, PAUSE, SAME,   MOVE,       NO,    NO,     NO),
    State.QUEUED:    (CANCEL, PAUSE, SAME,   MOVE,       NO,    NO,     NO),
    State.RUNNING:   (CANCEL, NO,    SAME,   NO,         NO,    NO,     NO),
    State.RETRYING:  (CANCEL, PAUSE, SAME,   MOVE,       NOW,   NO,     NO),
    State.PAUSED:    (CANCEL, SAME,  RESUME, MOVE,       NO,    NO,     NO),
    State.SUCCEEDED: (NO,     NO,    NO,     NO,         AGAIN, NO,     NO),
    State.FAILED:    (NO,     NO,    NO,     NO,         AGAIN, AGAIN,  DELETE),
    State.CANCELLED: (SAME,   NO,    NO,     NO,         AGAIN, NO,     NO),
    State.EXPIRED:   (NO,     NO,    NO,     NO,         AGAIN, NO,     NO),
    State.SKIPPED:   (NO,     NO,    NO,     NO,         AGAIN, NO,     NO),
}
# fmt: on
EFFECTS = {state: dict(zip(Operation, row, strict=True)) for state, row in _ROWS.items()}


def effect_on(record: TaskRecord, state: State, operation: Operation) -> Effect:
    """Looks in the table. A suspended task can always be paused, and moved if it has a timer."""
    if record.durable is not None and record.durable.waits:
        if operation is Operation.RESCHEDULE and not record.durable.wake_us:
            return NO
        if state is State.WAITING:
            state = State.SCHEDULED
    return EFFECTS[state][operation]


@applies(ChangeTasks)
def change(txn: Transaction, command: ChangeTasks) -> list[TaskSnapshot | Refusal | None]:
    task_keys = [keys.task(command.tenant, task_id) for task_id in command.ids]
    txn.load(task_keys)
    answers: list[TaskSnapshot | Refusal | None] = []
    for key, task_id in zip(task_keys, command.ids, strict=True):
        request_key = keys.request(key, b"%d%b" % (command.operation, command.request_id.encode()))
        if remembered := recent_requests.recall(txn, request_key):
            refusal = remembered.refusal
        else:
            refusal = change_one(txn, command, key, task_id)
            recent_requests.remember(txn, request_key, refusal)
        record = txn.task(key)
        if refusal or record is None or not command.show or record.is_outside(command.queues):
            answers.append(refusal)
        else:
            # A later command in this entry may change the record again.
            shown = copy(payloads.whole(txn, key, record))
            answers.append(snapshot := TaskSnapshot(task_id, record.state_at(txn.now_us), shown))
            if record.links and record.links.borrows and (parent := txn.fetch(keys.parent(key))):
                snapshot.parent_payload = payloads.whole(txn, keys.parent(key), parent).payload
    return answers


def change_one(txn: Transaction, command: ChangeTasks, key: bytes, task_id: str) -> Refusal | None:
    record = txn.task(key)
    if record is None or record.is_outside(command.queues):
        return Refusal.of(NotFound(f"there is no task {task_id!r}"))
    if command.expected_version not in (0, record.version):
        return Refusal.of(
            VersionConflict(
                f"task {task_id!r} has version {record.version}, not {command.expected_version}"
            )
        )
    state, verb = record.state_at(txn.now_us), command.operation.name.lower()
    effect = effect_on(record, state, command.operation)
    from_position = 0
    try:
        if effect is AGAIN or command.from_step:
            from_position = retries.plan(txn, command, key, record)
        if record.links is not None and control.change(txn, command, key, record, from_position):
            return None
    except (FailedPrecondition, NotFound) as error:
        return Refusal.of(error)
    due_us = resolve_due_us(command.due_us, txn.now_us)
    if effect is NO:
        return Refusal.of(FailedPrecondition(f"cannot {verb} task {task_id!r}: it is {state.name}"))
    if effect is MOVE and record.misses_deadline(due_us):
        return Refusal.of(
            FailedPrecondition(f"cannot {verb} task {task_id!r} past its start deadline")
        )
    if effect is CANCEL:
        if cancelling.lets_compensate(txn, key, record, force=command.force):
            return None
        leases.cancel_attempt(txn, key, record)
    elif effect is MOVE and record.is_suspended:
        waits.move(Journal(txn, key, record), due_us)
    elif effect is AGAIN and record.durable is not None:
        retries.rewind(Journal(txn, key, record), state, from_position)
    if effect is not SAME:
        lifecycle.take_out(txn, key, record, decode_spec(record.spec))
        _ACTIONS[effect](txn, key, record, due_us)
    return None


def _cancel(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    record.successor = None
    lifecycle.finish(txn, key, record, decode_spec(record.spec), State.CANCELLED)


def _pause(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    lifecycle.pause(txn, key, record, decode_spec(record.spec))


def _resume(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    lifecycle.enqueue(txn, key, record, decode_spec(record.spec))


def _move(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    record.due_us = due_us
    (_pause if record.state is State.PAUSED else _resume)(txn, key, record, due_us)


def _run_again(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    lifecycle.restart(txn, key, record)
    _move(txn, key, record, due_us)


def _delete(txn: Transaction, key: bytes, record: TaskRecord, due_us: int) -> None:
    lifecycle.delete(txn, key, record, decode_spec(record.spec))


_ACTIONS: dict[Effect, Callable[[Transaction, bytes, TaskRecord, int], None]] = {
    CANCEL: _cancel,
    PAUSE: _pause,
    RESUME: _resume,
    MOVE: _move,
    NOW: _move,
    AGAIN: _run_again,
    DELETE: _delete,
}
