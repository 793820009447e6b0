"""The three rules for a schedule's ticks: wall-clock times, a fixed rate, and whole local days.

This is where daylight saving changes are handled. Times are Unix microseconds, and a range includes
its start but not its end.
"""

from datetime import UTC, date, datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from raftsched.limits import DAY_US, LATEST_TIME_US, SECOND_US
from raftsched.timing.cron_syntax import Dialect, parse_cron
from raftsched.timing.day_times import DayTimes
from raftsched.timing.rolling import Roll, RolledTimes
from raftsched.timing.rrule_times import RecurrenceRule, RecurrenceTimes
from raftsched.timing.wall_times import WallTimes, WallTimesByDay
from raftsched.timing.zones import MAX_OFFSET_S, Stretch, load_zone, stretch_at

# A rule may name nothing but times that its zone skips every year. So a search gives up after this
# many stretches (see zones.py), which covers over forty years.
_MAX_STRETCHES = 150
_LATEST_S = LATEST_TIME_US // SECOND_US
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Missing(StrEnum):
    """What to do about a tick at a local time that a clock change skips."""

    AUTO = "auto"  # Debian's rule: RUN for a fixed job, and SKIP for any other
    RUN = "run"  # at the first instant after the jump
    SKIP = "skip"


class Repeated(StrEnum):
    """Which occurrence counts when a clock change repeats a tick's local time."""

    AUTO = "auto"  # Debian's rule: FIRST for a fixed job, and BOTH for any other
    FIRST = "first"
    SECOND = "second"
    BOTH = "both"


class RateRule(NamedTuple):
    every_us: int
    anchor_us: int

    def first_from(self, start_us: int) -> int | None:
        return start_us + (self.anchor_us - start_us) % self.every_us

    def last_before(self, end_us: int) -> int | None:
        return end_us - 1 - (end_us - 1 - self.anchor_us) % self.every_us

    def count_in(self, start_us: int, end_us: int) -> int:
        anchor_us, every_us = self.anchor_us, self.every_us
        return (anchor_us - start_us) // every_us - (anchor_us - end_us) // every_us


class LocalDaysRule(NamedTuple):
    """A tick every so many days, at the time that the zone's clock showed at the anchor.

    Each period has exactly one tick. A time that the clock jumps over comes later by the length of
    the jump, and one that it shows twice counts the first time.
    """

    every_us: int
    anchor_us: int
    zone: str

    def first_from(self, start_us: int) -> int | None:
        return self._tick_us(self._first_number_from(start_us))

    def last_before(self, end_us: int) -> int | None:
        return self._tick_us(self._first_number_from(end_us) - 1)

    def count_in(self, start_us: int, end_us: int) -> int:
        first, end = self._first_number_from(start_us), self._first_number_from(end_us)
        if self.every_us > DAY_US or first == end:
            return end - first
        # When a zone leaves out a whole date, as Samoa did in 2011, two days' ticks become one.
        return round((self._tick_us(end - 1) - self._tick_us(first)) / DAY_US) + 1

    def _first_number_from(self, start_us: int) -> int:
        number = (start_us - self.anchor_us) // self.every_us - 1
        while self._tick_us(number) < start_us:
            number += 1
        return number

    def _tick_us(self, number: int) -> int:
        """Ticks are numbered from the anchor, which is tick 0."""
        if number == 0:
            return self.anchor_us
        anchor = (_EPOCH + self.anchor_us * _MICROSECOND).astimezone(load_zone(self.zone))
        # Adding to a datetime in a zone moves its wall clock, and subtracting UTC gives real time.
        return (anchor + number * self.every_us * _MICROSECOND - _EPOCH) // _MICROSECOND


class Pattern(NamedTuple):
    """What names a rule's wall-clock times: a cron expression or a recurrence rule, and a roll."""

    rule: str | RecurrenceRule
    dialect: Dialect | None = None
    roll: Roll = Roll.SKIP
    excluded: tuple[date, ...] = ()  # Only with a roll.


class _Named(NamedTuple):
    times: WallTimes | DayTimes
    is_fixed: bool


@lru_cache(maxsize=1024)
def _named_by(pattern: Pattern) -> _Named:
    times: DayTimes
    if isinstance(pattern.rule, RecurrenceRule):
        times = recurrence = RecurrenceTimes(pattern.rule)
        is_fixed = recurrence.is_fixed
    else:
        cron = parse_cron(pattern.rule, pattern.dialect)
        if pattern.roll is Roll.SKIP:
            return _Named(cron.times, cron.is_fixed)
        times, is_fixed = WallTimesByDay(cron.times), cron.is_fixed
    if pattern.roll is not Roll.SKIP:
        times = RolledTimes(times, pattern.roll, pattern.excluded)
    return _Named(times, is_fixed)


class WallClockRule(NamedTuple):
    """A pattern in a zone. Answers are cached, because many schedules share a rule and a tick."""

    pattern: Pattern
    zone: str
    missing: Missing
    repeated: Repeated

    def first_from(self, start_us: int) -> int | None:
        return _first_from_us(self, _round_up_s(start_us))

    def last_before(self, end_us: int) -> int | None:
        return _last_before_us(self, _round_up_s(end_us))

    def count_in(self, start_us: int, end_us: int) -> int:
        return _count_in(self, _round_up_s(start_us), _round_up_s(end_us))


@lru_cache(maxsize=16_384)
def _first_from_us(rule: WallClockRule, start_s: int) -> int | None:
    named = _named_by(rule.pattern)
    for _ in range(_MAX_STRETCHES):
        stretch = stretch_at(rule.zone, start_s)
        if start_s == stretch.start_s and _makes_up_for_gap(rule, named, stretch):
            return start_s * SECOND_US
        if _counts(rule, named, stretch):
            wall_s = named.times.first_from(start_s + stretch.offset_s)
            if wall_s is not None and wall_s - stretch.offset_s < stretch.end_s:
                return (wall_s - stretch.offset_s) * SECOND_US
        # Whatever the offset is by then, no tick comes much before the next wall time.
        wall_s = named.times.first_from(stretch.end_s - MAX_OFFSET_S)
        if wall_s is None or stretch.end_s > _LATEST_S:
            break
        start_s = max(stretch.end_s, wall_s - MAX_OFFSET_S)
    return None


@lru_cache(maxsize=4096)
def _last_before_us(rule: WallClockRule, end_s: int) -> int | None:
    named = _named_by(rule.pattern)
    for _ in range(_MAX_STRETCHES):
        stretch = stretch_at(rule.zone, end_s - 1)
        if _counts(rule, named, stretch):
            wall_s = named.times.last_before(end_s + stretch.offset_s)
            if wall_s is not None and wall_s - stretch.offset_s >= stretch.start_s:
                return (wall_s - stretch.offset_s) * SECOND_US
        if _makes_up_for_gap(rule, named, stretch):
            return stretch.start_s * SECOND_US
        wall_s = named.times.last_before(stretch.start_s + MAX_OFFSET_S)
        if wall_s is None or stretch.start_s <= 0:
            break
        end_s = min(stretch.start_s, wall_s + MAX_OFFSET_S)
    return None


@lru_cache(maxsize=4096)
def _count_in(rule: WallClockRule, start_s: int, end_s: int) -> int:
    named = _named_by(rule.pattern)
    total = 0
    while start_s < end_s:
        stretch = stretch_at(rule.zone, start_s)
        if start_s == stretch.start_s and _makes_up_for_gap(rule, named, stretch):
            total += 1
            start_s += 1  # this second is one tick, even if the rule names it too
        if _counts(rule, named, stretch):
            stop_s = min(end_s, stretch.end_s)
            total += named.times.count_in(start_s + stretch.offset_s, stop_s + stretch.offset_s)
        start_s = stretch.end_s
    return total


def _makes_up_for_gap(rule: WallClockRule, named: _Named, stretch: Stretch) -> bool:
    """Whether the stretch begins with a tick that stands for times that were jumped over."""
    runs = named.is_fixed if rule.missing is Missing.AUTO else rule.missing is Missing.RUN
    wall_s = stretch.start_s + stretch.offset_s
    return runs and stretch.gap_s > 0 and named.times.count_in(wall_s - stretch.gap_s, wall_s) > 0


def _counts(rule: WallClockRule, named: _Named, stretch: Stretch) -> bool:
    """Whether the times that the rule names are ticks in this stretch."""
    if stretch.pass_number == 1:
        return rule.repeated is not Repeated.SECOND
    if stretch.pass_number == 2 and rule.repeated is Repeated.AUTO:
        return not named.is_fixed
    return stretch.pass_number == 0 or rule.repeated is not Repeated.FIRST


def _round_up_s(instant_us: int) -> int:
    return -(-instant_us // SECOND_US)
