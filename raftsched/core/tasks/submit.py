"""Applies `Submit`: stores new tasks, and repeats, joins, replaces or refuses a taken id."""

import hashlib

from msgspec import msgpack

from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.ordering.refusals import RefusedKeys
from raftsched.core.tasks import lifecycle, outbox_rows, payloads, repeats
from raftsched.core.tasks.commands import (
    NewLinks,
    Submission,
    Submit,
    SubmitOutcome,
    resolve_due_us,
)
from raftsched.core.tasks.defaults import NO_DEFAULTS, with_defaults
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.core.workflows import admission
from raftsched.errors import AlreadyExists, Unavailable
from raftsched.storage import keys


@applies(Submit)
def submit(txn: Transaction, command: Submit) -> list[SubmitOutcome | Refusal]:
    prefix, now_us, submitter = keys.tasks_of(command.tenant), txn.now_us, command.submitter
    task_keys = [prefix + task.id.encode() for task in command.tasks]
    txn.load(task_keys)
    request = request_digest(command.request_id)
    if _is_plain_batch(txn, command, task_keys):
        return _submit_plain_batch(txn, command, task_keys, request)
    specs = [(encoded, decode_spec(encoded)) for encoded in command.specs]
    replaced = _note_replacements(txn, command, task_keys)
    answers: list[SubmitOutcome | Refusal] = []
    ordered = [txn.order.is_ordered(spec) for _, spec in specs]
    refused = RefusedKeys({task.id for task in command.tasks if ordered[task.spec]})
    for key, task in zip(task_keys, command.tasks, strict=True):
        if ordered[task.spec] and (refusal := refused.refusal_for(task.id)):
            answers.append(refusal)
            continue
        encoded, spec = specs[task.spec]
        due_us = resolve_due_us(task.due_us, now_us)
        if (row := task.outbox_row) is not None:
            if answer := outbox_rows.answer_without_applying(txn, command.tenant, task.id, row):
                answers.append(answer)
                continue
            if task.due_us < 0:
                due_us = max(due_us - row.age_us, now_us)
        elif task.singleton and (stored := txn.get(singleton_key(command, key, task))):
            answers.append(msgpack.decode(stored, type=SubmitOutcome))
            continue
        due_us += (jitter_us := task.jitter_us and _jitter_us(task, due_us))
        new = TaskRecord(
            encoded, task.payload, submitter, request, now_us, task.due_us, due_us, due_us
        )
        new.expires_us, new.trace = task.expires_us, task.trace
        new.jitter_us = jitter_us + task.own_jitter_us
        if task.linking is not None:
            new.links = admission.links_for(task.linking)
        old = txn.task(key)
        if task.max_delay_us is not None:
            _bound_delay(new, old, task.max_delay_us, now_us - (row.age_us if row else 0))
        if old is None:
            answers.append(_create(txn, key, new, spec, task.linking))
        elif old.is_outside(command.queues):
            answers.append(Refusal.of(AlreadyExists(f"task {task.id!r} is in another queue")))
        elif old.links is not None and old.links.deletion:
            answers.append(Refusal.of(Unavailable(f"task {task.id!r} is still being deleted")))
            refused.note(task.id, answers[-1])
        elif task.singleton:
            answers.append(_join_or_renew(txn, key, old, new))
        elif task.replace:
            is_repeat = replacement_key(command, key, task) in replaced
            refusal = admission.refusal_to_replace(task.id, old)
            if refusal and not (is_repeat and old.request == request):
                answers.append(refusal)
                continue
            if not is_repeat:
                old = _replace(txn, key, old, new)
            answers.append(SubmitOutcome(True, old.state_at(now_us), old.due_us))
        elif refusal := _conflict(txn, key, old, new):
            answers.append(refusal)
        else:
            # A caller whose first answer was lost still learns that it made the task.
            created = old.request == request and not task.copy
            answers.append(SubmitOutcome(created, old.state_at(now_us), old.due_us))
        if row is not None:
            outbox_rows.remember(txn, command.tenant, task.id, row, answers[-1])
        elif task.singleton and isinstance(answers[-1], SubmitOutcome):
            # By the time of a repeat the task may have finished, and would be started again.
            recent_requests.remember_answer(txn, singleton_key(command, key, task), answers[-1])
    return answers


def request_digest(request_id: str) -> int:
    """What a task's record keeps of the request that made it."""
    return int.from_bytes(_digest(request_id.encode(), size=4))


def _create(
    txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, linking: NewLinks | None
) -> SubmitOutcome | Refusal:
    if linking is not None and (refusal := admission.refusal_to_admit(txn, key, linking)):
        return refusal
    if spec.labels:
        lifecycle.index_labels(txn, key, spec, listed=True)
    if linking is None:
        lifecycle.enqueue(txn, key, record, spec)
    else:
        admission.admit(txn, key, record, spec, linking)
    return SubmitOutcome(True, record.state_at(txn.now_us), record.due_us)


def _jitter_us(task: Submission, due_us: int) -> int:
    """A queue's jitter takes at most half of the time to a task's start deadline."""
    if not task.expires_us:
        return task.jitter_us
    return task.jitter_us % max((task.expires_us - due_us) // 2, 1)


def _is_plain_batch(txn: Transaction, command: Submit, task_keys: list[bytes]) -> bool:
    """Whether all the tasks are new and ordinary, and differ only in id, payload and due time."""
    if not command.tasks:
        return False
    first = command.tasks[0]
    for task in command.tasks:
        if task.spec != first.spec or task.trace != first.trace:
            return False
        if task.expires_us or task.replace or task.jitter_us or task.own_jitter_us or task.linking:
            return False
        if task.outbox_row is not None or task.singleton:
            return False
    return len(set(task_keys)) == len(task_keys) and not any(map(txn.task, task_keys))


def _submit_plain_batch(
    txn: Transaction, command: Submit, task_keys: list[bytes], request: int
) -> list[SubmitOutcome | Refusal]:
    """The fast path: store tasks together, and give one shared answer if they are due together.

    It writes the same bytes as the loop in `submit`. For batches of 500 it takes about 40% of the
    time, which matters because large bursts of tasks arrive in this shape.
    """
    first, now_us, submitter = command.tasks[0], txn.now_us, command.submitter
    encoded, records, are_due_together = command.specs[first.spec], [], True
    sent_us, due_us = first.due_us, resolve_due_us(first.due_us, now_us)
    for task in command.tasks:
        if task.due_us != sent_us:
            sent_us, due_us = task.due_us, resolve_due_us(task.due_us, now_us)
            are_due_together = False
        records.append(
            TaskRecord(encoded, task.payload, submitter, request, now_us, sent_us, due_us, due_us)
        )
    for record in records if first.trace else ():
        record.trace = first.trace
    spec = decode_spec(encoded)
    for key in task_keys if spec.labels else ():
        lifecycle.index_labels(txn, key, spec, listed=True)
    tasks = list(zip(task_keys, records, strict=True))
    lifecycle.enqueue_new(txn, tasks, spec, due_us if are_due_together else None)
    if are_due_together:
        return [SubmitOutcome(True, records[0].state_at(now_us), due_us)] * len(records)
    return [SubmitOutcome(True, record.state_at(now_us), record.due_us) for record in records]


def _replace(txn: Transaction, key: bytes, old: TaskRecord, new: TaskRecord) -> TaskRecord:
    """Replace a task, or if it has started, have the new one take over when it finishes."""
    if _is_under_way(old):
        old.successor = new
        old.version += 1
        txn.changed[key] = old
        return old
    lifecycle.take_out(txn, key, old, decode_spec(old.spec))
    lifecycle.supersede(txn, key, old, new)
    # A replacement stays paused, so that a producer cannot undo an operator's pause.
    if old.state is State.PAUSED and new.state not in FINISHED:
        spec = decode_spec(new.spec)
        lifecycle.take_out(txn, key, new, spec)
        lifecycle.pause(txn, key, new, spec)
    return new


def _is_under_way(record: TaskRecord) -> bool:
    """Whether the task has started and not finished, so that a replacement must wait for it."""
    has_started = record.state is State.RUNNING or record.failures or record.lost_leases
    has_journal = record.durable is not None and record.durable.is_under_way
    return bool(has_started or has_journal) and record.state not in FINISHED


def _bound_delay(new: TaskRecord, old: TaskRecord | None, max_delay_us: int, sent_us: int) -> None:
    """Make a replacement due no later than `max_delay_us` after the first one that still waits."""
    if old is not None and _is_under_way(old):
        old = old.successor
    if old is not None and old.state not in FINISHED:
        sent_us = min(sent_us, old.waiting_since_us or old.created_us)
    new.waiting_since_us = sent_us = max(sent_us, 1)
    if (excess_us := new.due_us - sent_us - max_delay_us) > 0:
        new.first_due_us = new.due_us = new.due_us - excess_us
        new.jitter_us = max(new.jitter_us - excess_us, 0)


def _join_or_renew(
    txn: Transaction, key: bytes, old: TaskRecord, new: TaskRecord
) -> SubmitOutcome | Refusal:
    """Submit a singleton whose id is taken."""
    if old.state not in FINISHED:
        return SubmitOutcome(False, old.state_at(txn.now_us), old.due_us)
    if refusal := admission.refusal_to_replace(keys.id_of(key), old):
        return refusal
    _replace(txn, key, old, new)
    return SubmitOutcome(True, new.state_at(txn.now_us), new.due_us)


def _conflict(txn: Transaction, key: bytes, old: TaskRecord, new: TaskRecord) -> Refusal | None:
    task_id = keys.id_of(key)
    if old.state is State.CANCELLED:
        cause = "was cancelled"
    elif not repeats.is_repeat(
        old.successor or payloads.whole(txn, key, old), new, txn.format_version
    ):
        cause = "already exists with other content"
    else:
        return None
    return Refusal.of(AlreadyExists(f"task {task_id!r} {cause}; use replace to overwrite it"))


def _note_replacements(txn: Transaction, command: Submit, task_keys: list[bytes]) -> set[bytes]:
    """Remember this request's replacements. Returns those that an earlier copy of it made."""
    known = {
        (request_key := replacement_key(command, key, task)): recent_requests.recall(
            txn, request_key
        )
        for key, task in zip(task_keys, command.tasks, strict=True)
        if task.replace and task.outbox_row is None
    }
    for request_key, remembered in known.items():
        if remembered is None:
            recent_requests.remember(txn, request_key)
    return {request_key for request_key, remembered in known.items() if remembered}


def replacement_key(command: Submit, key: bytes, task: Submission) -> bytes:
    """The key under which a replacement is remembered, so that a repeat does not redo it."""
    return keys.request(key, _identity(command, task))


def singleton_key(command: Submit, key: bytes, task: Submission) -> bytes:
    """The key under which the answer to a singleton is remembered, for a repeat to get."""
    # No request id begins with this byte, because it is not UTF-8.
    return keys.request(key, b"\xfa" + _identity(command, task))


def _identity(command: Submit, task: Submission) -> bytes:
    # One request may submit an id several times, in commands of their own.
    numbers = b"%d %d %d " % (task.copy, task.due_us, task.expires_us)
    content = numbers + with_defaults(command.specs[task.spec], NO_DEFAULTS) + task.payload
    return command.request_id.encode() + _digest(content, size=8)


def _digest(content: bytes, size: int) -> bytes:
    return hashlib.blake2b(content, digest_size=size).digest()
