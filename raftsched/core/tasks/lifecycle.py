"""How a task moves between states, and where each state keeps it.

    SCHEDULED, RETRYING   a timer until it fires, then its lane; and its start deadline
    RUNNING               its worker session's leases
    WAITING               the state index, for its schedule, dependencies, children or a signal
    PAUSED                the state index; and its start deadline
    FAILED                the state index, until it is replayed or purged
    other finished ones   history, until it is swept; a child is kept by its parent instead

A move is `take_out`, then exactly one of `enqueue`, `lease`, `wait`, `pause`, `finish` or
`delete`. A task whose cancelled attempt is still `stopping` is also listed in that worker's
session, and gets no timer or lane until the attempt has stopped. In an ordered queue, a task gets
its timer or lane from `core/ordering` once the command is done.
"""

from itertools import groupby

from raftsched import limits
from raftsched.core.backup import lost_history
from raftsched.core.durable import mailbox
from raftsched.core.durable.journal import Journal
from raftsched.core.limits.keyed.records import NO_KEY
from raftsched.core.machine.transaction import Transaction
from raftsched.core.monitoring import logs
from raftsched.core.tasks import end_hooks, payloads, stopping
from raftsched.core.tasks.end_hooks import Tasks
from raftsched.core.tasks.records import FINISHED, PARKED, PENDING, State, TaskRecord
from raftsched.core.tasks.spec import Spec, StepFailure, decode_spec
from raftsched.core.workflows.links import Deletion, Ending
from raftsched.storage import keys
from raftsched.timing.clock import ceil_ms

# Workers enforce timeouts. The leader steps in only if one has not done so this much later.
TIMEOUT_SLACK_US = 5 * limits.SECOND_US
# If a task's handler is still running when its retention ends, try again this much later.
_SWEEP_AGAIN_US = 10 * limits.SECOND_US
_NEVER_MS = limits.LATEST_TIME_US // 1000

# Looking up an enum's member costs as much as a call.
_SCHEDULED, _RETRYING, _FATAL = State.SCHEDULED, State.RETRYING, StepFailure.FATAL


MISSED_DEADLINE = "its start deadline passed"


def by_spec(tasks: Tasks) -> list[tuple[Spec, Tasks]]:
    """Group adjacent tasks that share a spec. Moving them together is three times cheaper."""
    if len(tasks) < 2:
        return [(decode_spec(tasks[0][1].spec), tasks)] if tasks else []
    runs, start = [], 0
    for encoded, run in groupby([record.spec for _, record in tasks]):
        end = start + len(list(run))
        runs.append((decode_spec(encoded), tasks[start:end]))
        start = end
    return runs


def take_out(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    """Remove a task from wherever its state keeps it."""
    if record.segment:
        txn.segments.members(segment_of(txn, key, record, spec)).remove(key)
    elif record.state not in PENDING:
        txn.put(keys.listed(keys.state_index(spec.tenant, record.state), key), None)
    taken_out(txn, [(key, record)], spec)


def segment_of(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> bytes:
    """The segment that lists a task now. If its timer has fired, the record names the timer."""
    if txn.segments.members(record.segment) or record.state not in PENDING:
        return record.segment
    shared = _shared_lane(record, spec)
    if txn.segments.members(fired := keys.moved(record.segment, shared)):
        return fired
    if record.rank:
        behind = keys.behind(spec.tenant, spec.queue)
        if txn.segments.members(fired := keys.moved(record.segment, behind)):
            return fired
    return keys.moved(record.segment, _key_lane(shared, key, spec))


def taken_out(txn: Transaction, tasks: Tasks, spec: Spec) -> None:
    """The rest of `take_out`, for a caller that has removed these from their segments."""
    counts = txn.count_changes[spec.counts_key]
    for key, record in tasks:
        counts[record.state] -= 1
        if record.finished_us:
            txn.finding.left_finished(spec, key, record)
        if record.deadline_segment:
            txn.segments.members(record.deadline_segment).remove(key)
            record.deadline_segment = b""
    end_hooks.left_state(txn, tasks, spec)


def enqueue(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    """Have a task run at its due time."""
    due_us, links = record.due_us, record.links
    if links is not None and links.depth and _is_held_by_parent(txn, key, record, spec):
        return
    if record.durable is not None and record.durable.waits and not record.durable.wake_us:
        wait(txn, key, record, spec)  # It is suspended, and no time will wake it.
        return
    if spec.at_most_once and lost_history.must_not_start(txn, key, record, spec):
        finish_in_doubt(txn, key, record, spec)
        return
    if record.expires_us:
        if record.misses_deadline(max(due_us, txn.now_us)):
            finish(txn, key, record, spec, State.EXPIRED, MISSED_DEADLINE)
            return
        _watch_deadline(txn, key, record)
    segment, is_ordered = b"", spec.keyed and txn.order.note(key, record, spec)
    if record.stopping is None and not is_ordered:
        segment = list_as_due(txn, key, record, lane_for(txn, key, record, spec), due_us)
    state = _RETRYING if record.failures or record.lost_leases else _SCHEDULED
    _settle(txn, key, record, spec, state, segment)


def list_as_due(
    txn: Transaction, key: bytes, record: TaskRecord, lane: bytes, due_us: int
) -> bytes:
    """List a task in a lane, or under a timer that will move it there. Returns its segment."""
    size = record.payload_bytes + len(record.spec)
    if record.links is not None:
        size += record.links.extra_bytes
    index, time_ms, tag = _index_for(txn, lane, due_us)
    return txn.segments.add(index, time_ms, tag, key, size)


def enqueue_new(txn: Transaction, tasks: Tasks, spec: Spec, due_us: int | None) -> None:
    """Like `enqueue`, for new tasks without start deadlines. `due_us` is None if theirs differ."""
    is_by_key = txn.keyed.has_limits(spec) or (spec.keyed and txn.order.is_ordered(spec))
    if is_by_key or (spec.at_most_once and lost_history.stretch_in(txn)):
        for key, record in tasks:
            enqueue(txn, key, record, spec)
    elif due_us is not None:
        _settle_all(txn, tasks, spec, _SCHEDULED, *_index_for(txn, spec.lane, due_us))
    else:
        _count_as_made(txn, tasks, spec)
        add, lane = txn.segments.add, spec.lane
        for key, record in tasks:
            index, time_ms, tag = _index_for(txn, lane, record.due_us)
            record.segment = add(index, time_ms, tag, key, len(record.payload) + len(record.spec))
            record.version += 1
        txn.count_changes[spec.counts_key][_SCHEDULED] += len(tasks)
        txn.changed.update(tasks)


def lease(txn: Transaction, tasks: Tasks, spec: Spec, session: bytes, lease_us: int) -> None:
    """Mark tasks as running, listed in their worker's session by when they become overdue."""
    overdue_ms = _NEVER_MS
    if spec.timeout_us:
        overdue_us = txn.now_us + spec.timeout_us + spec.cancel_grace_us + TIMEOUT_SLACK_US
        overdue_ms = overdue_us // 1000
    _settle_all(txn, tasks, spec, State.RUNNING, session, overdue_ms, lease_us)


def wait(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    _set_aside(txn, key, record, spec, State.WAITING)


def pause(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    _set_aside(txn, key, record, spec, State.PAUSED)


def finish(
    txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, state: State, error: str = ""
) -> None:
    """End one task. A failure that its workflow handles or allows makes no dead letter."""
    if record.durable is not None:
        record.durable.waits = ()  # Nothing may wake a task that has ended.
    if (
        spec.failure is not _FATAL
        and state is State.FAILED
        and _is_tolerated(txn, key, record, spec)
    ):
        record.tolerated = Ending[spec.failure.name]
        state, error = State.SKIPPED, f"{spec.failure.name.lower()} failure: {error}"
    finish_all(txn, [(key, record)], spec, state, error)


def finish_in_doubt(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    """Make a dead letter of an at-most-once task that may have started in lost history."""
    # Someone must look into it, even if it is a step that may fail.
    finish_all(txn, [(key, record)], spec, State.FAILED, lost_history.MAY_HAVE_STARTED)
    if record.incarnation and record.state is State.FAILED and not record.is_winding_down:
        # No handler failed, so it does not count towards pausing its schedule.
        txn.moved_runs[-1] = key, record.incarnation, State.SKIPPED


def finish_all(txn: Transaction, tasks: Tasks, spec: Spec, state: State, error: str = "") -> None:
    """End tasks in a final state. One that has a replacement waiting gives way to it instead."""
    ended: Tasks = []
    finished, now_us = [], txn.now_us
    if spec.keyed:
        txn.order.note_all(tasks, spec)
    for task in tasks:
        key, record = task
        if record.successor is None:
            record.finished_us, record.error = now_us, error
            ended.append(task)
            if record.links is None or not record.links.depth or state in PARKED:
                finished.append(task)
            else:  # A child is kept as long as its parent, so history does not list it.
                _settle(txn, key, record, spec, state, b"")
        else:
            # The hooks must hear of tasks in order, and `supersede` may tell them of this one.
            end_hooks.ended(txn, ended, state)
            ended = []
            supersede(txn, key, record, record.successor)
    end_hooks.ended(txn, ended, state)
    if state in PARKED:
        txn.counters.activity[spec.tenant, spec.queue].dead_letters += len(finished)
        for key, record in finished:
            _park(txn, key, record, spec, state)
    else:
        sweep_ms = ceil_ms(now_us + spec.retention_us)
        _settle_all(txn, finished, spec, state, keys.HISTORY, sweep_ms, b"")


def restart(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Reset a finished task so that it can run again. It must have been taken out."""
    keep_scheduled_time(txn, record)
    record.failures = record.lost_leases = record.finished_us = 0
    record.mismatch_since_us = record.mismatch_until_us = 0
    record.tolerated = Ending.NONE
    record.result, record.error, record.deadline_waived = b"", "", True
    txn.counters.resized(decode_spec(record.spec).tenant, record)
    end_hooks.restarted(txn, key, record)


def keep_scheduled_time(txn: Transaction, record: TaskRecord) -> None:
    """Remember the task's original due time. Call this before a retry or snooze changes it."""
    if txn.format_version >= 2:
        record.kept_due_us = record.scheduled_us


def sweep(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    """Delete a task whose retention is over, unless a handler of it may still be running."""
    # The steps of a cancelled run may still be compensating.
    is_busy = txn.format_version >= 2 and record.has_unfinished_children
    if is_busy or record.stopping or record.stopping_below or record.is_winding_down:
        again_ms = ceil_ms(txn.now_us + _SWEEP_AGAIN_US)
        _settle_all(txn, [(key, record)], spec, record.state, keys.HISTORY, again_ms, b"")
    else:
        delete(txn, key, record, spec)


def delete(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> None:
    """Delete a task. A linked one is only marked, since unlinking it may take several entries."""
    if record.durable is not None:
        drop_journal(txn, key, record)
    if record.links is None:
        erase(txn, key, spec)
    else:
        record.links.deletion = Deletion.DOOMED
        txn.order.note_deleted(key, record, spec)
        txn.work.moved.append(key)
        _settle(txn, key, record, spec, record.state, b"")


def drop_journal(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Delete a task's mailbox and journal. A long journal leaves the task linked, with a job."""
    mailbox.clear(journal := Journal(txn, key, record))
    journal.clear()


def erase(txn: Transaction, key: bytes, spec: Spec) -> None:
    """Remove a task's record, payload, labels and logs at once."""
    record = txn.task(key)
    assert record is not None
    if record.stopping:
        stopping.end(txn, key, record)
    txn.counters.deleted(spec.tenant, record)
    txn.finding.deleted(spec, key, record)
    if record.rank:
        txn.order.note_deleted(key, record, spec)
    index_labels(txn, key, spec, listed=False)
    payloads.drop(txn, key, record)
    logs.drop(txn, key, record.attempts)
    if record.links is not None:
        lost_history.note(txn, key, None)
    txn.changed[key] = None


def supersede(txn: Transaction, key: bytes, old: TaskRecord, new: TaskRecord) -> None:
    """Put a replacement, as the next generation, in place of a task that has been taken out."""
    new.generation, new.version, new.attempts = old.generation + 1, old.version, old.attempts
    new.stopping, new.stopping_below = old.stopping, old.stopping_below
    spec = decode_spec(new.spec)
    if old.durable is not None:
        if old.state in FINISHED:  # Otherwise the signals that it has not received carry over.
            mailbox.clear(Journal(txn, key, old))
        Journal(txn, key, old).clear()
        new.durable, old.durable.submitted_digest = old.durable, b""
    if old.links is not None:
        new.links = old.links
        txn.work.moved.append(key)
    txn.order.hand_over(key, old, new)
    txn.counters.deleted(spec.tenant, old)
    txn.finding.deleted(decode_spec(old.spec), key, old)
    payloads.drop(txn, key, old)
    index_labels(txn, key, decode_spec(old.spec), listed=False)
    index_labels(txn, key, spec, listed=True)
    enqueue(txn, key, new, spec)


def index_labels(txn: Transaction, key: bytes, spec: Spec, *, listed: bool) -> None:
    for label, value in spec.labels:
        index = keys.label_index(spec.tenant, label, value)
        txn.put(keys.listed(index, key), b"" if listed else None)


def lane_for(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> bytes:
    """The lane in which the task waits for a worker: its key's own if the queue has key limits."""
    shared = _shared_lane(record, spec)
    is_by_key = spec.mode is None and txn.keyed.has_limits(spec)
    return _key_lane(shared, key, spec) if is_by_key else shared


def _is_tolerated(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> bool:
    """Whether a step's or a shard's `failure` covers this failure."""
    if record.durable is not None and record.durable.is_cancelling:
        return False  # It was cancelled, and then failed to undo its work.
    # No step is released twice. So one that goes again after its run has compensated may have
    # nothing left to handle its failure. A step has a version once it has ended for the first time.
    is_repeated_step = record.links is not None and record.links.depth == 1 and record.links.version
    if spec.failure is StepFailure.ALLOWED or not is_repeated_step:
        return True
    run = txn.fetch(keys.parent(key))
    assert run is not None and run.links is not None and run.links.family is not None
    return not run.links.family.compensation


def _is_held_by_parent(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec) -> bool:
    """Cancel or pause a child whose parent is in that state. Returns whether it did.

    A parent's cancel or pause reaches its children in slices, and may already have passed this one.
    """
    parent = txn.fetch(keys.parent(key))
    assert parent is not None
    if parent.state is State.CANCELLED and record.durable and record.durable.is_under_way:
        return False  # The cancel will reach it, or has, and it then runs to compensate.
    if parent.state is State.CANCELLED:
        finish(txn, key, record, spec, State.CANCELLED)
    elif parent.state is State.PAUSED:
        pause(txn, key, record, spec)
    return parent.state in (State.CANCELLED, State.PAUSED)


def _set_aside(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, state: State) -> None:
    if spec.keyed:
        txn.order.note(key, record, spec)
    if not record.has_children:  # A parent that has children has started.
        _watch_deadline(txn, key, record)
    _park(txn, key, record, spec, state)


def _key_lane(shared: bytes, key: bytes, spec: Spec) -> bytes:
    return keys.key_lane(shared, keys.root_of(key) if spec.keyed else NO_KEY)


def _shared_lane(record: TaskRecord, spec: Spec) -> bytes:
    return spec.lane_after(record.lost_leases) if record.lost_leases else spec.lane


def _index_for(txn: Transaction, lane: bytes, due_us: int) -> tuple[bytes, int, bytes]:
    """The index, time and tag to list a task under: its lane if it is due, or else a timer."""
    if due_us <= txn.now_us:
        return lane, ceil_ms(due_us), b""
    return keys.TIMERS, ceil_ms(due_us), lane


def _watch_deadline(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    if record.expires_us and not record.deadline_waived:
        missed_ms = ceil_ms(record.expires_us + 1)
        size = len(record.payload)
        record.deadline_segment = txn.segments.add(keys.DEADLINES, missed_ms, b"", key, size)


def _park(txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, state: State) -> None:
    """Put a task in a state that has no time limit, and list it in that state's index."""
    txn.put(keys.listed(keys.state_index(spec.tenant, state), key), b"")
    _settle(txn, key, record, spec, state, b"")


def _count_as_made(txn: Transaction, tasks: Tasks, spec: Spec) -> None:
    txn.counters.made(spec, tasks)
    txn.finding.made(spec, tasks)


def _settle(
    txn: Transaction, key: bytes, record: TaskRecord, spec: Spec, state: State, segment: bytes
) -> None:
    """Finish a move: set the task's state and segment, count it and mark it as changed."""
    if not record.stored_bytes:
        _count_as_made(txn, [(key, record)], spec)
    record.state, record.segment = state, segment
    record.version += 1
    txn.count_changes[spec.counts_key][state] += 1
    if record.finished_us:
        txn.finding.finished(spec, [(key, record)])
    txn.changed[key] = record


def _settle_all(
    txn: Transaction,
    tasks: Tasks,
    spec: Spec,
    state: State,
    index: bytes,
    time_ms: int,
    tag: bytes | int,
) -> None:
    """Like `_settle` for many tasks, which it also adds to an index."""
    if len(tasks) < 2:  # One task at a time is the usual load, and needs none of the lists below.
        for key, record in tasks:
            size = len(record.spec) + len(record.payload) + len(record.result)
            _settle(txn, key, record, spec, state, txn.segments.add(index, time_ms, tag, key, size))
        return
    if not tasks[0][1].stored_bytes:
        _count_as_made(txn, tasks, spec)
    size = len(tasks[0][1].spec) + max([len(each.payload) + len(each.result) for _, each in tasks])
    segments = txn.segments.add_all(index, time_ms, tag, [key for key, _ in tasks], size)
    for (_, record), segment in zip(tasks, segments, strict=True):
        record.state, record.segment = state, segment
        record.version += 1
    txn.count_changes[spec.counts_key][state] += len(tasks)
    if tasks[0][1].finished_us:
        txn.finding.finished(spec, tasks)
    txn.changed.update(tasks)
