"""Leasing tasks to workers, and what happens when a lease ends.

`grant` starts attempts and gives each a fencing token. An attempt ends by `complete` when its
worker reports, by `reclaim` when its lease expires or it times out, or by `cancel_attempt`.
`_retry_or_fail` then decides whether and when the task runs again.
"""

from raftsched.core.backup import lost_history
from raftsched.core.durable import reports, waits
from raftsched.core.durable.journal import Journal
from raftsched.core.limits.keyed import turns
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.monitoring import logs
from raftsched.core.tasks import lifecycle, mismatches, stopping
from raftsched.core.tasks.commands import Complete, Grant, GrantOrder, Leased, Reclaim, Report
from raftsched.core.tasks.end_hooks import Tasks
from raftsched.core.tasks.records import PENDING, Attempt, Outcome, State, TaskRecord
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.limits import MAX_RECORDED_ATTEMPTS
from raftsched.storage import keys
from raftsched.timing.backoff import retry_delay_us

_SUCCEEDED = Outcome.SUCCEEDED  # Looking up an enum's member costs as much as a call.
_RECLAIMED = {
    Outcome.LEASE_LOST: "the worker's heartbeats stopped",
    Outcome.TIMED_OUT: "the worker did not report within the task's timeout",
}


@applies(Grant)
def grant(txn: Transaction, command: Grant) -> list[list[Leased]]:
    picked = [segment for order in command.orders for segment, _ in order.picks]
    picked += [turn for order in command.orders for each in order.rounds for turn in each.turns]
    txn.segments.load(picked)
    granted = [grant_order(txn, order) for order in command.orders]
    txn.segments.raise_floors(picked)
    return granted


def grant_order(txn: Transaction, order: GrantOrder) -> list[Leased]:
    task_keys: list[bytes] = []
    for segment, count in order.picks:
        members = txn.segments.members(segment)
        task_keys += members[:count]
        del members[:count]
    leased = _start(txn, order, task_keys, by_turn=False)
    for asked in order.rounds:
        leased += _start(txn, order, turns.take_turns(txn, asked), by_turn=True)
    return leased


def _start(
    txn: Transaction, order: GrantOrder, task_keys: list[bytes], by_turn: bool
) -> list[Leased]:
    leased: list[Leased] = []
    for spec, tasks in lifecycle.by_spec(txn.listed_tasks(task_keys)):
        lifecycle.taken_out(txn, tasks, spec)
        if spec.keyed and txn.order.queue(spec.tenant, spec.queue).unsorted:
            tasks = _without_unsorted(txn, tasks, spec)
        started = _begin_attempts(txn, tasks, spec, order.worker)
        lifecycle.lease(txn, started, spec, order.session, order.lease_us)
        if by_turn:
            turns.count_started(txn, started, spec)
        leased += started
    return leased


def _without_unsorted(txn: Transaction, tasks: Tasks, spec: Spec) -> Tasks:
    """Put back the tasks of a newly ordered queue that may have earlier ones in front of them."""
    kept = []
    for key, record in tasks:
        if txn.order.is_unsorted(key, record, spec):
            lifecycle.enqueue(txn, key, record, spec)
        else:
            kept.append((key, record))
    return kept


def _begin_attempts(txn: Transaction, tasks: Tasks, spec: Spec, worker: str) -> Tasks:
    started, now_us, token = [], txn.now_us, txn.token
    for task in tasks:
        key, record = task
        if record.expires_us and record.misses_deadline(now_us):
            lifecycle.finish(txn, key, record, spec, State.EXPIRED, lifecycle.MISSED_DEADLINE)
            continue
        if spec.at_most_once and lost_history.must_not_start(txn, key, record, spec):
            lifecycle.finish_in_doubt(txn, key, record, spec)
            continue
        token += 1
        record.attempt += 1
        if record.durable is not None and record.attempts:
            _keep_early_start(record)
        # A grant may be committed before the due time. The worker gets the task when it is due.
        started_us = now_us if now_us > record.due_us else record.due_us
        if record.durable is not None:
            waits.end_timed_waits(Journal(txn, key, record), started_us)
        attempts: tuple[Attempt, ...] = (
            Attempt(token, record.attempt, record.generation, worker, started_us),
        )
        if earlier := record.attempts:
            logs.drop(txn, key, earlier[: 1 - MAX_RECORDED_ATTEMPTS])
            attempts = earlier[1 - MAX_RECORDED_ATTEMPTS :] + attempts
        record.attempts = attempts
        started.append(task)
    txn.token = token
    return started


def _keep_early_start(record: TaskRecord) -> None:
    """If the last attempt was revoked before its start, the next may start no sooner.

    That attempt's grant has already ended the waits that last until then.
    """
    last = record.attempts[-1]
    if last.ended_us < last.started_us:
        record.due_us = max(record.due_us, last.started_us)


@applies(Complete)
def complete(txn: Transaction, command: Complete) -> list[int]:
    prefix, now_us = keys.tasks_of(command.tenant), txn.now_us
    task_keys = [prefix + report.id.encode() for report in command.reports]
    txn.load(task_keys)
    succeeded: Tasks = []
    not_live, queues = [], command.queues
    for position, report in enumerate(command.reports):
        key = task_keys[position]
        record = txn.task(key)
        if (
            record is None
            or not record.holds(report.token)
            or (queues and record.is_outside(queues))
        ):
            not_live.append(position)
            if record and txn.format_version >= 2 and not record.is_outside(queues):
                _take_late_report(txn, key, record, report)
            continue
        attempt = record.attempts[-1]
        attempt.ended_us, attempt.reported = now_us, True
        attempt.outcome, attempt.error = report.outcome, report.error
        if report.log:
            logs.keep(txn, key, attempt, report.log)
        if report.outcome is _SUCCEEDED and not (record.durable and record.durable.is_cancelling):
            record.result = report.result
            txn.segments.members(record.segment).remove(key)
            succeeded.append((key, record))
        else:
            spec = decode_spec(record.spec)
            lifecycle.take_out(txn, key, record, spec)
            mismatches.apply_report(txn, record, report)
            txn.counters.did_not_succeed(spec, record)
            if not reports.apply(txn, key, record, spec, report):
                _retry_or_fail(txn, key, record, spec, report.snooze_us, report.retry_after_us)
    for spec, tasks in lifecycle.by_spec(succeeded):
        txn.counters.succeeded(spec, tasks)
        lifecycle.taken_out(txn, tasks, spec)
        lifecycle.finish_all(txn, tasks, spec, State.SUCCEEDED)
    return [p for p in not_live if not _is_repeat(txn.task(task_keys[p]), command.reports[p])]


def _take_late_report(txn: Transaction, key: bytes, record: TaskRecord, report: Report) -> None:
    """Use a report on an attempt that has already ended.

    Its outcome is refused, but it brings the attempt's log and shows that the handler has stopped.
    """
    attempt = record.attempt_with(report.token)
    if report.log and attempt and not (attempt.reported or attempt.log_bytes):
        logs.keep(txn, key, attempt, report.log)
        txn.changed[key] = record
    if record.stopping and record.stopping.token == report.token:
        _has_stopped(txn, key, record)


def _has_stopped(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    stopping.end(txn, key, record)
    if record.state in PENDING:
        lifecycle.take_out(txn, key, record, spec := decode_spec(record.spec))
        lifecycle.enqueue(txn, key, record, spec)


def _is_repeat(record: TaskRecord | None, report: Report) -> bool:
    """Whether this same report was already accepted, so that it must not be called stale."""
    attempt = record.attempt_with(report.token) if record else None
    if not (record and attempt and attempt.reported):
        return False
    if attempt.outcome is not report.outcome:
        return attempt.outcome is Outcome.RELEASED and report.mismatch_wait_us > 0
    gave_result = record.state is State.SUCCEEDED and attempt is record.attempts[-1]
    return not gave_result or record.result == report.result


@applies(Reclaim)
def reclaim(txn: Transaction, command: Reclaim) -> None:
    txn.segments.load(command.leases)
    task_keys = [key for segment in command.leases for key in txn.segments.members(segment)]
    for key, record in txn.listed_tasks(task_keys):
        if record.stopping:
            _has_stopped(txn, key, record)
            continue
        spec = decode_spec(record.spec)
        lifecycle.take_out(txn, key, record, spec)
        _revoke(txn, record, command.outcome, _RECLAIMED[command.outcome])
        _retry_or_fail(txn, key, record, spec)
    txn.segments.raise_floors(command.leases)


def cancel_attempt(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """End the task's attempt, if it is running. Call this before `lifecycle.take_out`."""
    if record.state is not State.RUNNING:
        return
    _revoke(txn, record, Outcome.CANCELLED)
    if txn.format_version >= 2:
        patience_us = decode_spec(record.spec).cancel_grace_us + lifecycle.TIMEOUT_SLACK_US
        stopping.begin(txn, key, record, (txn.now_us + patience_us) // 1000)


def _revoke(txn: Transaction, record: TaskRecord, outcome: Outcome, error: str = "") -> None:
    """End a running task's attempt without its worker."""
    attempt = record.attempts[-1]
    attempt.ended_us, attempt.outcome, attempt.error = txn.now_us, outcome, error
    txn.counters.did_not_succeed(decode_spec(record.spec), record)
    txn.revoked_from.append(record.session)


def _retry_or_fail(
    txn: Transaction,
    key: bytes,
    record: TaskRecord,
    spec: Spec,
    snooze_us: int = 0,
    retry_after_us: int = 0,
) -> None:
    """After an attempt that did not succeed, queue the task again or make it a dead letter."""
    attempt = record.attempts[-1]
    error = attempt.error or f"the attempt ended as {attempt.outcome.name}"
    if attempt.outcome is not Outcome.RELEASED:
        lifecycle.keep_scheduled_time(txn, record)
    match attempt.outcome:
        case Outcome.RELEASED:
            record.attempt -= 1
            is_over = False
        case Outcome.SNOOZED:
            record.attempt -= 1
            record.due_us = txn.now_us + snooze_us
            is_over, error = spec.at_most_once, "an at-most-once task cannot be snoozed"
        case Outcome.LEASE_LOST:
            record.lost_leases += 1
            record.error = error = f"lost lease {record.lost_leases}: {error}"
            is_over = spec.at_most_once or record.lost_leases >= spec.max_lost_leases
        case _:
            record.failures += 1
            record.error = error
            is_over = (
                spec.at_most_once
                or record.failures >= spec.max_attempts
                or attempt.outcome is Outcome.FAILED_PERMANENTLY
            )
            if not is_over:
                record.due_us = txn.now_us + (retry_after_us or _backoff_us(key, record, spec))
    if is_over:
        lifecycle.finish(txn, key, record, spec, State.FAILED, error)
    else:
        lifecycle.enqueue(txn, key, record, spec)


def _backoff_us(key: bytes, record: TaskRecord, spec: Spec) -> int:
    return retry_delay_us(
        record.failures,
        first_us=spec.retry_delay_us,
        cap_us=spec.max_retry_delay_us,
        doubling=spec.doubling_backoff,
        jitter=spec.retry_jitter,
        seed=b"%b %d" % (key, record.attempts[-1].token),
    )
