"""Creates a schedule's runs, queues them behind each other, and updates the schedule as they end.

A run is an ordinary task whose record names the schedule's incarnation.
"""

from raftsched import limits
from raftsched.core.durable import cancelling
from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules import cursors, run_names
from raftsched.core.schedules.records import Overlap, ScheduleRecord, Schedules, decode_definition
from raftsched.core.tasks import leases, lifecycle, payloads
from raftsched.core.tasks.defaults import with_copied_defaults
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys

SUBMITTER = "schedule"

_SUCCEEDED, _FAILED = State.SUCCEEDED, State.FAILED


def create(
    txn: Transaction,
    key: bytes,
    schedule: ScheduleRecord,
    run: bytes,
    tick_us: int,
    due_us: int,
    *,
    waits: bool,
) -> None:
    encoded = with_copied_defaults(txn, decode_definition(schedule.definition).spec)
    spec, task_key = decode_spec(encoded), keys.run(key, run)
    task = TaskRecord(encoded, schedule.payload, SUBMITTER, 0, txn.now_us, tick_us, due_us, due_us)
    task.incarnation, schedule.last_run = schedule.incarnation, run
    task.jitter_us = due_us - tick_us
    if spec.labels:
        lifecycle.index_labels(txn, task_key, spec, listed=True)
    if waits:
        lifecycle.wait(txn, task_key, task, spec)
        schedule.waiting.append(run)
    else:
        lifecycle.enqueue(txn, task_key, task, spec)
        _count_as_started(schedule, run)


def create_together(
    txn: Transaction, schedules: Schedules, encoded: bytes, tick_us: int, due_us: int
) -> None:
    """Like `create`, for many idle schedules that share a spec and a tick."""
    encoded = with_copied_defaults(txn, encoded)
    spec, now_us, tasks = decode_spec(encoded), txn.now_us, []
    for key, schedule in schedules:
        run = schedule.last_run = run_names.name_of(tick_us, schedule.incarnation)
        task = TaskRecord(encoded, schedule.payload, SUBMITTER, 0, now_us, tick_us, due_us, due_us)
        task.incarnation, schedule.started = schedule.incarnation, [run]
        tasks.append((keys.run(key, run), task))
    for task_key, _ in tasks if spec.labels else ():
        lifecycle.index_labels(txn, task_key, spec, listed=True)
    lifecycle.enqueue_new(txn, tasks, spec, due_us)


def cancel_replaced(txn: Transaction, key: bytes, schedule: ScheduleRecord) -> bool:
    """End the runs that a new one replaces. Returns whether it must wait for any to stop."""
    schedule.started = end(txn, key, schedule.started, State.CANCELLED, "a later run replaced it")
    skip_waiting(txn, key, schedule, run_names.Cause.TICK, "a later run replaced it")
    return bool(schedule.started)


def keep_one_queued(txn: Transaction, key: bytes, schedule: ScheduleRecord, by_us: int) -> bytes:
    """An earlier tick's run that is due by then and still waits for a worker, if there is one.

    If several do, as release 0.1.0 allowed, all but the oldest are skipped.
    """
    ticks = [run for run in schedule.started if run_names.run_cause_of(run) is run_names.Cause.TICK]
    tasks = txn.listed_tasks([keys.run(key, run) for run in ticks])
    queued = [
        run
        for run, (_, task) in zip(ticks, tasks, strict=True)
        if task.state is State.SCHEDULED and task.due_us <= by_us
        # A run that someone has replayed or moved to another time is wanted for its own sake.
        if not task.deadline_waived and task.due_us == task.first_due_us
    ]
    if extra := queued[1:]:
        end(txn, key, extra, State.SKIPPED, "an earlier run was still waiting for a worker")
        schedule.started = [run for run in schedule.started if run not in extra]
    return queued[0] if queued else b""


def pause(txn: Transaction, key: bytes, schedule: ScheduleRecord, because: str) -> None:
    schedule.paused_because = because
    skip_waiting(txn, key, schedule, run_names.Cause.TICK, "its schedule was paused")


def end(txn: Transaction, key: bytes, runs: list[bytes], state: State, why: str) -> list[bytes]:
    """End runs, and return those that must stay listed in the schedule until `follow` sees them.

    The caller removes the others from the schedule's lists.
    """
    still_listed = []
    tasks = txn.listed_tasks([keys.run(key, run) for run in runs])
    for run, (task_key, task) in zip(runs, tasks, strict=True):
        # It is winding down, or this very command has made it as a dead letter, or it is a
        # durable function that has yet to compensate.
        if task.state in FINISHED or cancelling.lets_compensate(txn, task_key, task):
            still_listed.append(run)
            continue
        spec = decode_spec(task.spec)
        leases.cancel_attempt(txn, task_key, task)
        lifecycle.take_out(txn, task_key, task, spec)
        lifecycle.finish(txn, task_key, task, spec, state, why)
        if task.is_winding_down:
            still_listed.append(run)
        else:
            txn.moved_runs.pop()
    return still_listed


def follow(txn: Transaction) -> None:
    """Update the schedules of the runs that the last command finished or restarted."""
    moved, txn.moved_runs = txn.moved_runs, []
    names = [keys.schedule_and_run(task_key) for task_key, _, _ in moved]
    schedules = txn.schedules.load([key for key, _ in names])
    touched: dict[bytes, ScheduleRecord] = {}
    for (key, run), schedule, (_, incarnation, state) in zip(names, schedules, moved, strict=True):
        if schedule is not None and schedule.incarnation == incarnation:
            _note(schedule, run, state)
            touched[key] = schedule
    for key, schedule in touched.items():
        _after_run_changed(txn, key, schedule)


def _note(schedule: ScheduleRecord, run: bytes, state: State) -> None:
    if state not in FINISHED:
        _count_as_started(schedule, run)
    elif run in schedule.started:
        schedule.started.remove(run)
    elif run in schedule.waiting:
        schedule.waiting.remove(run)
    else:
        schedule.more_started -= 1
    if state is _SUCCEEDED:
        schedule.failures = 0
    elif state is _FAILED:
        schedule.failures += 1


def _after_run_changed(txn: Transaction, key: bytes, schedule: ScheduleRecord) -> None:
    """After a run has ended: pause a failing schedule, start a waiting run and store the result."""
    definition = decode_definition(schedule.definition)
    has_failed = 0 < definition.pause_after_failures <= schedule.failures
    if pauses := has_failed and not schedule.paused_because:
        pause(txn, key, schedule, f"{schedule.failures} runs in a row failed")
    if schedule.waiting:
        start_next(txn, key, schedule)
    if pauses or schedule.backfill is not None or definition.calendar.after_each_us:
        cursors.reindex(txn, key, schedule)
    else:
        txn.schedules.put(key, schedule)


def start_next(txn: Transaction, key: bytes, schedule: ScheduleRecord) -> None:
    """Queue the first waiting run if its turn has come, using the schedule's current definition."""
    definition = decode_definition(schedule.definition)
    is_held = (schedule.started or schedule.more_started) and definition.overlap != Overlap.ALLOW
    if is_held or not schedule.waiting:
        return
    run = schedule.waiting.pop(0)
    [(task_key, task)] = txn.listed_tasks([keys.run(key, run)])
    encoded = with_copied_defaults(txn, definition.spec)
    old, new = decode_spec(task.spec), decode_spec(encoded)
    lifecycle.take_out(txn, task_key, task, old)
    if task.spec != encoded:
        lifecycle.index_labels(txn, task_key, old, listed=False)
        lifecycle.index_labels(txn, task_key, new, listed=True)
    payloads.drop(txn, task_key, task)
    task.spec, task.payload, task.apart_bytes = encoded, schedule.payload, 0
    txn.counters.resized(new.tenant, task)
    lifecycle.enqueue(txn, task_key, task, new)
    _count_as_started(schedule, run)


def _count_as_started(schedule: ScheduleRecord, run: bytes) -> None:
    schedule.started.append(run)
    if len(schedule.started) > limits.MAX_REPLACED_RUNS:
        del schedule.started[0]
        schedule.more_started += 1


def skip_waiting(
    txn: Transaction, key: bytes, schedule: ScheduleRecord, cause: run_names.Cause, why: str
) -> None:
    """End the waiting runs that have this cause. The others keep their places."""
    ended: list[bytes] = []
    kept: list[bytes] = []
    for run in schedule.waiting:
        (ended if run_names.run_cause_of(run) is cause else kept).append(run)
    end(txn, key, ended, State.SKIPPED, why)
    schedule.waiting = kept
