"""Applies `Tick`: turns each due tick into a run or a recorded skip.

The same log entry moves the schedule to its next tick, so a failover neither loses nor repeats one.
"""

from collections import defaultdict

from raftsched import limits
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules import cursors, run_names, runs
from raftsched.core.schedules.commands import DueTicks, Tick
from raftsched.core.schedules.records import (
    Cursor,
    Overlap,
    ScheduleRecord,
    Schedules,
    SkippedTicks,
    SkipReason,
    StoredDefinition,
    decode_definition,
)
from raftsched.storage import keys


@applies(Tick)
def tick(txn: Transaction, command: Tick) -> None:
    txn.segments.load(command.segments)
    schedules = txn.schedules.load([move.key for move in command.moves])
    herds: defaultdict[tuple[bytes, Cursor, tuple[int, int]], Schedules] = defaultdict(list)
    for move, schedule in zip(command.moves, schedules, strict=True):
        if schedule is None or schedule.revision != move.revision:
            continue
        is_plain = not (move.skips or schedule.is_busy or schedule.backfill)
        if is_plain and len(move.runs) == 1 and move.cursor.due_us > command.cluster_us:
            herds[schedule.definition, move.cursor, move.runs[0]].append((move.key, schedule))
        else:
            _move(txn, move, schedule)
            # A schedule with more ticks to catch up on goes behind the others that are due.
            cursors.reindex(txn, move.key, schedule, command.cluster_us)
    for (definition, cursor, run), herd in herds.items():
        _move_together(txn, herd, decode_definition(definition), cursor, run)
    txn.segments.raise_floors(command.segments)


def _move_together(
    txn: Transaction,
    herd: Schedules,
    definition: StoredDefinition,
    cursor: Cursor,
    run: tuple[int, int],
) -> None:
    """A faster `_move` for many idle schedules that share a definition and a single tick."""
    runs.create_together(txn, herd, definition.spec, *run)
    going_on = []
    for key, schedule in herd:
        schedule.cursor, schedule.open_skip = cursor, b""
        schedule.runs += 1
        if schedule.runs == definition.max_runs:
            schedule.cursor = Cursor(run[0], is_over=True)
            cursors.reindex(txn, key, schedule)
        else:
            going_on.append((key, schedule))
    cursors.reindex_together(txn, going_on, cursor)


def _move(txn: Transaction, move: DueTicks, schedule: ScheduleRecord) -> None:
    """Handle one schedule's due ticks according to its overlap rule."""
    key, definition = move.key, decode_definition(schedule.definition)
    schedule.cursor = move.cursor
    for skip in move.skips:
        cursors.record_skip(txn, key, schedule, skip)
    for tick_us, due_us in move.runs:
        # Cron lets a job's runs overlap, but it never saves up runs for a host that is down.
        is_cron_job = definition.is_cron_job and definition.overlap is Overlap.ALLOW
        if (
            is_cron_job
            and txn.format_version >= 2
            and (queued := runs.keep_one_queued(txn, key, schedule, due_us))
        ):
            cursors.record_skip(txn, key, schedule, _skip(txn, tick_us, SkipReason.BACKLOG, queued))
            continue
        waits = False
        if schedule.is_busy and definition.overlap is not Overlap.ALLOW:
            waits = move.is_catching_up or definition.overlap is Overlap.QUEUE
            if reason := _reason_to_skip(schedule, definition.overlap, waits):
                [oldest] = schedule.started[:1] or schedule.waiting[:1] or [b""]
                cursors.record_skip(txn, key, schedule, _skip(txn, tick_us, reason, oldest))
                continue
            if not waits:
                waits = runs.cancel_replaced(txn, key, schedule)
        run = run_names.name_of(tick_us, schedule.incarnation)
        runs.create(txn, key, schedule, run, tick_us, due_us, waits=waits)
        schedule.open_skip = b""
        schedule.runs += 1
        if schedule.runs == definition.max_runs:
            schedule.cursor = Cursor(tick_us, is_over=True)
            break
    if schedule.backfill is not None:
        _backfill(txn, move, schedule, definition.overlap)


def _skip(txn: Transaction, tick_us: int, reason: SkipReason, blocking_run: bytes) -> SkippedTicks:
    named = blocking_run if txn.format_version >= 2 else b""
    return SkippedTicks(tick_us, tick_us, 1, reason, blocking_run=named)


def _reason_to_skip(schedule: ScheduleRecord, overlap: Overlap, waits: bool) -> SkipReason | None:
    if waits:
        return SkipReason.BACKLOG if len(schedule.waiting) >= limits.MAX_WAITING_RUNS else None
    return SkipReason.OVERLAP if overlap is Overlap.SKIP else None


def _backfill(txn: Transaction, move: DueTicks, schedule: ScheduleRecord, overlap: Overlap) -> None:
    backfill = schedule.backfill
    assert backfill is not None
    for tick_us in move.backfilled:
        run = run_names.name_of(tick_us, schedule.incarnation, backfill.tag)
        txn.load([task_key := keys.run(move.key, run)])
        # The run exists already if the backfill request was repeated after being forgotten.
        if txn.task(task_key) is None:
            waits = schedule.is_busy and overlap is not Overlap.ALLOW
            runs.create(txn, move.key, schedule, run, tick_us, tick_us, waits=waits)
        backfill.through_us = tick_us
    if move.ends_backfill:
        schedule.backfill = None
