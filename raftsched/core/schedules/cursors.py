"""Keeps each schedule in the index of ticks under its next tick, and records skipped ticks."""

from msgspec import structs

from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules import run_names
from raftsched.core.schedules.records import (
    Cursor,
    ScheduleRecord,
    Schedules,
    SkippedTicks,
    StoredDefinition,
    decode_definition,
    decode_skip,
)
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys
from raftsched.timing.clock import ceil_ms


def reindex(txn: Transaction, key: bytes, schedule: ScheduleRecord, not_before_us: int = 0) -> None:
    """Store a new revision of a schedule, indexed by when the leader must next look at it."""
    unindex(txn, key, schedule)
    definition = decode_definition(schedule.definition)
    wake_ms = None
    if definition.calendar.after_each_us and _starts_delay(txn, schedule, definition):
        wake_ms = txn.now_us // 1000
    elif schedule.cursor.tick_us and not schedule.paused_because:
        wake_ms = ceil_ms(schedule.cursor.due_us)
    if schedule.backfill is not None and schedule.is_ready_to_backfill:
        wake_ms = txn.now_us // 1000
    if wake_ms is not None:
        size = len(schedule.payload) + len(schedule.definition)
        wake_ms = max(wake_ms, not_before_us // 1000)
        schedule.segment = txn.segments.add(keys.TICKS, wake_ms, b"", key, size)
    schedule.revision = next_revision(txn)
    txn.schedules.put(key, schedule)


def reindex_together(txn: Transaction, schedules: Schedules, cursor: Cursor) -> None:
    """Like `reindex`, for many indexed schedules that wait only for this cursor's tick."""
    members, size = txn.segments.members, 0
    for key, schedule in schedules:
        members(schedule.segment).remove(key)
        size = max(size, len(schedule.payload) + len(schedule.definition))
    schedule_keys, revision = [key for key, _ in schedules], next_revision(txn)
    segments = txn.segments.add_all(keys.TICKS, ceil_ms(cursor.due_us), b"", schedule_keys, size)
    for (_, schedule), segment in zip(schedules, segments, strict=True):
        schedule.segment, schedule.revision = segment, revision
    txn.schedules.put_all(schedules)


def unindex(txn: Transaction, key: bytes, schedule: ScheduleRecord) -> None:
    if schedule.segment:
        txn.segments.members(schedule.segment).remove(key)
        schedule.segment = b""


def next_revision(txn: Transaction) -> int:
    txn.segments.serial += 1
    return txn.segments.serial


def _starts_delay(txn: Transaction, schedule: ScheduleRecord, definition: StoredDefinition) -> bool:
    """Count a fixed delay from now, if its last run is over. True if the leader must check it."""
    cursor, calendar = schedule.cursor, definition.calendar
    if cursor.tick_us or cursor.is_over or schedule.is_busy or schedule.paused_because:
        return False
    now_us, start_us = max(txn.now_us, cursor.through_us), calendar.start_us or 0
    tick_us = start_us if now_us < start_us else now_us + calendar.after_each_us
    if calendar.end_us is not None and tick_us > calendar.end_us:
        schedule.cursor = Cursor(now_us, is_over=True)
        return False
    schedule.cursor = Cursor(now_us, tick_us, tick_us + schedule.delay_jitter_us)
    # Only the leader can tell on which date the tick falls.
    return bool(calendar.excluded)


def record_skip(txn: Transaction, key: bytes, schedule: ScheduleRecord, skip: SkippedTicks) -> None:
    """Record skipped ticks, merging them with the previous skip if that has the same cause."""
    spec = decode_spec(decode_definition(schedule.definition).spec)
    schedule.skipped += skip.count
    txn.counters.activity[spec.tenant, spec.queue].skipped_ticks += skip.count
    stored = txn.get(schedule.open_skip) if schedule.open_skip else None
    earlier = None if stored is None else decode_skip(stored)
    if earlier and (earlier.reason, earlier.blocking_run) == (skip.reason, skip.blocking_run):
        txn.segments.members(earlier.segment).remove(schedule.open_skip)
        txn.put(schedule.open_skip, None)
        skip = structs.replace(skip, first_us=earlier.first_us, count=earlier.count + skip.count)
    skip_key = keys.skip(key, run_names.name_of(skip.last_us, schedule.incarnation))
    sweep_ms = ceil_ms(txn.now_us + spec.retention_us)
    skip.segment = txn.segments.add(keys.HISTORY, sweep_ms, b"", skip_key, 0)
    txn.put(skip_key, skip.encode())
    schedule.open_skip = skip_key
