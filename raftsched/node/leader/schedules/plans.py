"""Computes a schedule's due ticks and misfires, as plans for the state machine to apply.

Only the leader reads calendars. Its results go into the log, so replicas agree even if their
time-zone data differs.
"""

from functools import lru_cache
from itertools import islice

from msgspec import structs

from raftsched import limits
from raftsched.core.schedules.commands import DueTicks, Plan
from raftsched.core.schedules.records import (
    BACKFILL_STEP,
    Cursor,
    Misfire,
    ScheduleRecord,
    SkippedTicks,
    SkipReason,
    decode_definition,
)
from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.timing.calendar import Calendar

CATCH_UP_STEP = 100
# A correction of a zone's rules is taken to move a tick by no more than this.
LARGEST_ZONE_SHIFT_US = 3 * limits.HOUR_US


class Ticks:
    """The ticks of one schedule, each with the time at which its run is due."""

    def __init__(self, key: bytes, definition: bytes, anchor_us: int) -> None:
        self._key = key
        self._shared = definition, anchor_us
        self.definition = decode_definition(definition)
        self.calendar = _calendar(definition, anchor_us)

    @staticmethod
    def of(key: bytes, schedule: ScheduleRecord) -> "Ticks":
        return Ticks(key, schedule.definition, schedule.anchor_us)

    def jitter_us(self, tick_us: int) -> int:
        return self.calendar.jitter_us(tick_us, self._key, self.definition.jitter_us)

    def at(self, through_us: int, tick_us: int) -> Cursor:
        return Cursor(through_us, tick_us, tick_us + self.jitter_us(tick_us))

    def after(self, instant_us: int) -> Cursor:
        tick_us = _next_after(*self._shared, instant_us)
        return Cursor(instant_us, is_over=True) if tick_us is None else self.at(instant_us, tick_us)

    def moved(self, cursor: Cursor, after_us: int) -> Cursor:
        """The cursor with its next tick looked for again, from an instant on."""
        found = self.after(max(cursor.through_us, after_us))
        return structs.replace(found, through_us=cursor.through_us)

    def past(self, tick_us: int) -> Cursor:
        """The schedule's cursor after this tick has been handled."""
        return Cursor(tick_us) if self.calendar.after_each_us else self.after(tick_us)

    def latest_due(self, cursor: Cursor, by_us: int) -> int:
        """The latest tick from the cursor on whose run is due by then, or 0."""
        if not cursor.tick_us or cursor.due_us > by_us:
            return 0
        tick_us = self.calendar.last_at_or_before(by_us)
        if tick_us is not None and tick_us + self.jitter_us(tick_us) > by_us:
            tick_us = self.calendar.last_at_or_before(tick_us - 1)
        return max(tick_us or 0, cursor.tick_us)

    def stretch(self, cursor: Cursor, until_us: int, reason: SkipReason) -> SkippedTicks | None:
        """A record that skips the ticks from the cursor up to `until_us`, if there are any."""
        first_us = cursor.tick_us
        if not 0 < first_us <= until_us:
            return None
        if self.calendar.lacks_zone:  # Only the stored tick is known, but a delete must work.
            return SkippedTicks(first_us, first_us, 1, reason)
        until_us = min(until_us, first_us + limits.MAX_DURATION_US)
        last_us = max(self.calendar.last_at_or_before(until_us) or 0, first_us)
        return SkippedTicks(first_us, last_us, 1 + self.calendar.count(first_us, last_us), reason)


@lru_cache(maxsize=1024)
def _calendar(definition: bytes, anchor_us: int) -> Calendar:
    return decode_definition(definition).calendar.anchored_at(anchor_us)


@lru_cache(maxsize=1024)  # Many schedules often share a rule, and so their ticks.
def _next_after(definition: bytes, anchor_us: int, instant_us: int) -> int | None:
    return _calendar(definition, anchor_us).next_after(instant_us)


def require_zone(definition: bytes) -> None:
    if (calendar := decode_definition(definition).calendar).lacks_zone:
        raise FailedPrecondition(
            f"the tzdata package of the node that leads this schedule has no zone {calendar.zone};"
            " update it on every node",
            "UNKNOWN_ZONE",
        )


def plan_correction(key: bytes, schedule: ScheduleRecord, now_us: int) -> DueTicks | None:
    """Moves a next tick that was worked out from other time-zone data. None if it is right."""
    cursor, calendar = schedule.cursor, decode_definition(schedule.definition).calendar
    if not (cursor.tick_us and calendar.reads_zone) or calendar.after_each_us:
        return None
    shared = schedule.definition, schedule.anchor_us
    if cursor.tick_us <= now_us and _next_after(*shared, cursor.tick_us - 1) == cursor.tick_us:
        return None
    # Looking only a little way back finds the same tick at its new time. Looking back to the last
    # run would also find that run's tick at its new time, and run it again.
    from_us = max(cursor.through_us, cursor.tick_us - LARGEST_ZONE_SHIFT_US - 1)
    if _next_after(*shared, from_us) == cursor.tick_us:
        return None
    return DueTicks(key, schedule.revision, Ticks.of(key, schedule).moved(cursor, from_us))


def plan_move(
    key: bytes, schedule: ScheduleRecord, cluster_us: int, agreed_us: int | None, most: int
) -> DueTicks | None:
    """Plans a schedule's due ticks, with at most `most` regular and `most` backfilled runs.

    Returns None if a tick looks late while the clocks disagree, since only the agreed time can show
    that it has misfired.
    """
    if correction := plan_correction(key, schedule, cluster_us):
        return correction
    cursor = schedule.cursor
    if not (schedule.backfill or schedule.paused_because) and 0 < cursor.due_us <= cluster_us:
        definition = decode_definition(schedule.definition)
        if (agreed_us or cluster_us) - cursor.due_us <= definition.grace_us:
            following = _shared_cursor(schedule.definition, schedule.anchor_us, cursor.tick_us)
            if following is not None and following.due_us > cluster_us:
                return DueTicks(
                    key, schedule.revision, following, [(cursor.tick_us, cursor.due_us)]
                )
    return _plan_move(key, schedule, cluster_us, agreed_us, most)


@lru_cache(maxsize=1024)
def _shared_cursor(definition: bytes, anchor_us: int, tick_us: int) -> Cursor | None:
    """The cursor after a tick, for all schedules with this definition. None if they have jitter."""
    ticks = Ticks(b"", definition, anchor_us)
    return ticks.past(tick_us) if ticks.definition.jitter_us == 0 else None


def _plan_move(
    key: bytes, schedule: ScheduleRecord, cluster_us: int, agreed_us: int | None, most: int
) -> DueTicks | None:
    ticks, move = Ticks.of(key, schedule), DueTicks(key, schedule.revision, schedule.cursor)
    definition = ticks.definition
    if schedule.backfill is not None and schedule.is_ready_to_backfill:
        step = min(most, BACKFILL_STEP)
        rest = ticks.calendar.ticks(schedule.backfill.through_us, schedule.backfill.end_us)
        move.backfilled = [] if ticks.calendar.after_each_us else list(islice(rest, step))
        move.ends_backfill = len(move.backfilled) < step or next(rest, None) is None
    if schedule.paused_because or not move.cursor.tick_us:
        return move
    if ticks.calendar.after_each_us:  # Its tick was set without regard to excluded dates.
        move.cursor = ticks.after(move.cursor.through_us)
    is_late = 0 < move.cursor.due_us < (agreed_us or cluster_us) - definition.grace_us
    if is_late:
        if agreed_us is None:
            return None
        _skip_misfires(move, ticks, cluster_us, agreed_us)
    cursor, runs, step = move.cursor, move.runs, min(most, CATCH_UP_STEP)
    while 0 < cursor.due_us <= cluster_us and len(runs) < step:
        runs.append((cursor.tick_us, cursor.due_us))
        cursor = ticks.past(cursor.tick_us)
    move.cursor = cursor
    if is_late or len(runs) > 1 or 0 < cursor.due_us <= cluster_us:
        move.is_catching_up = definition.misfire is Misfire.ALL
    return move


def _skip_misfires(move: DueTicks, ticks: Ticks, cluster_us: int, agreed_us: int) -> None:
    def skip_through(until_us: int, reason: SkipReason) -> None:
        if skip := ticks.stretch(move.cursor, until_us, reason):
            move.skips.append(skip)
            move.cursor = ticks.past(skip.last_us)

    def later_than(lateness_us: int) -> int:
        return ticks.latest_due(move.cursor, min(agreed_us - lateness_us - 1, cluster_us))

    definition = ticks.definition
    if definition.misfire is Misfire.SKIP:
        skip_through(later_than(definition.grace_us), SkipReason.MISFIRE)
        return
    skip_through(later_than(max(definition.catch_up_us, definition.grace_us)), SkipReason.TOO_OLD)
    if definition.misfire is Misfire.ONCE:
        skip_through(ticks.latest_due(move.cursor, cluster_us) - 1, SkipReason.MISFIRE)


def plan_put(key: bytes, old: ScheduleRecord | None, definition: bytes, now_us: int) -> Plan:
    """Plans the cursor of a schedule that is being created or updated."""
    every_us = decode_definition(definition).calendar.every_us
    anchor_us = now_us if every_us else 0
    if old is not None and decode_definition(old.definition).calendar.every_us == every_us:
        anchor_us = old.anchor_us
    ticks = Ticks(key, definition, anchor_us)
    delay_jitter_us = ticks.jitter_us(now_us) if ticks.calendar.after_each_us else 0
    if old is None:
        return Plan(0, ticks.after(now_us), anchor_us, delay_jitter_us)
    before, cursor, skip = Ticks.of(key, old), old.cursor, None
    now_us = max(now_us, cursor.through_us)
    has_run_out = 0 < ticks.definition.max_runs <= old.runs
    if cursor.tick_us and not has_run_out and _keeps_tick(before, ticks, cursor, now_us):
        cursor = ticks.at(cursor.through_us, cursor.tick_us)
    elif cursor.tick_us and not has_run_out and _only_stops_drifting(before, ticks):
        # The tick moves back to its local time, and that day's run is neither lost nor doubled.
        cursor = ticks.moved(cursor, cursor.tick_us - limits.DAY_US // 2)
    else:
        reason = SkipReason.PAUSED if old.paused_because else SkipReason.UPDATED
        skip = before.stretch(cursor, now_us, reason)
        if has_run_out or (ticks.calendar.after_each_us and old.is_busy):
            cursor = Cursor(now_us, is_over=has_run_out)
        else:
            cursor = ticks.after(now_us)
    return Plan(old.revision, cursor, anchor_us, delay_jitter_us, skip)


def _keeps_tick(old: Ticks, new: Ticks, cursor: Cursor, now_us: int) -> bool:
    """Whether the next tick survives an update.

    It does if the calendar is unchanged, or if the tick is only waiting out its jitter and the new
    rule has it too.
    """
    if old.calendar.lacks_zone:
        return False
    return old.calendar == new.calendar or (
        old.calendar.last_at_or_before(now_us)
        == new.calendar.last_at_or_before(now_us)
        == cursor.tick_us
    )


def _only_stops_drifting(old: Ticks, new: Ticks) -> bool:
    """Whether the update only makes a rate of whole days follow local time."""
    return old.calendar.with_local_time(keeps=True) == new.calendar


def plan_resume(key: bytes, schedule: ScheduleRecord, now_us: int) -> Plan:
    ticks, cursor = Ticks.of(key, schedule), schedule.cursor
    skip = ticks.stretch(cursor, ticks.latest_due(cursor, now_us), SkipReason.PAUSED)
    return Plan(schedule.revision, ticks.past(skip.last_us) if skip else cursor, skip=skip)


def plan_delete(key: bytes, schedule: ScheduleRecord, now_us: int) -> Plan:
    reason = SkipReason.PAUSED if schedule.paused_because else SkipReason.DELETED
    skip = Ticks.of(key, schedule).stretch(schedule.cursor, now_us, reason)
    return Plan(schedule.revision, schedule.cursor, skip=skip)


def count_backfill(
    key: bytes, schedule: ScheduleRecord, start_us: int, end_us: int, now_us: int
) -> int:
    if not start_us <= end_us <= now_us:
        raise InvalidArgument("a backfill must end after its start, and not in the future")
    count = Ticks.of(key, schedule).calendar.count(start_us - 1, end_us)
    if count > limits.MAX_BACKFILL_TICKS:
        raise InvalidArgument(
            f"a backfill may have at most {limits.MAX_BACKFILL_TICKS} ticks; this has {count}"
        )
    return count
