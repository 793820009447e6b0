"""The wall-clock times that a recurrence rule names, before any zone is applied.

`rrule_days.py` chooses the days. This module adds the times of day, INTERVAL and the rule's ends,
all by arithmetic, so that the cost of a tick does not depend on how long ago the rule began.
"""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from math import gcd

from msgspec import Struct

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing import day_times
from raftsched.timing.day_times import DayTimes, at_or_after, before, date_of, day_of, members
from raftsched.timing.rrule_days import DayParts, picked, week_of, year_of
from raftsched.timing.rrule_syntax import Frequency, Moment, Parts, parse_rrule
from raftsched.timing.zones import DAY_S, load_zone

_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
_SECOND = timedelta(seconds=1)
_LATEST_S = limits.LATEST_TIME_US // limits.SECOND_US + DAY_S


class RecurrenceRule(Struct, frozen=True, array_like=True, gc=False):
    """A checked rule, as it is stored. Its ends are worked out once, by `check_rrule`."""

    text: str
    first_wall_s: int  # DTSTART
    last_wall_s: int | None = None  # from COUNT or UNTIL
    until_s: int | None = None  # An UNTIL in UTC, which a wall time cannot stand for exactly.


def check_rrule(text: str, start_wall_s: int | None, zone: str) -> RecurrenceRule:
    parts, first_s = parse_rrule(text), start_wall_s or 0
    if start_wall_s is None and (cause := _why_start_matters(parts)):
        raise InvalidArgument(f"rrule: give start, or a DTSTART line, because {cause}")
    times = RecurrenceTimes(RecurrenceRule(text, first_s))
    if (found_s := times.first_from(first_s)) is None:
        raise InvalidArgument(
            f"rrule: {text[:60]!r} never fires, because nothing matches all of its parts in the"
            f" {limits.MAX_TICK_GAP_YEARS} years from its start"
        )
    if parts.times is not None:
        return RecurrenceRule(text, first_s, times.nth(parts.times))
    if parts.until is None:
        return RecurrenceRule(text, first_s)
    until_s = instant_s_of(parts.until, zone) if parts.until.is_utc else None
    if (last_s := wall_s_of(parts.until, zone)) < found_s:
        raise InvalidArgument("rrule: it never fires, because UNTIL is before its first tick")
    return RecurrenceRule(text, first_s, last_s, until_s)


def instant_s_of(moment: Moment, zone: str) -> int:
    return int(moment.time.replace(tzinfo=UTC if moment.is_utc else load_zone(zone)).timestamp())


def wall_s_of(moment: Moment, zone: str) -> int:
    written_s = (moment.time - _EPOCH) // _SECOND
    return wall_s_at(written_s, zone) if moment.is_utc else written_s


def wall_s_at(instant_s: int, zone: str) -> int:
    shown = datetime.fromtimestamp(instant_s, load_zone(zone))
    return (shown.replace(tzinfo=None) - _EPOCH) // _SECOND


def _why_start_matters(parts: Parts) -> str:
    """A rule without a start has one at midnight long ago, which must not decide its days."""
    if parts.times is not None:
        return "COUNT counts from there"
    if parts.interval > 1 and DAY_S % (parts.interval * parts.frequency):
        return "INTERVAL counts from there"
    if parts.frequency > Frequency.DAILY and not parts.names_days:
        return "the rule names no day, and so takes that of its start"
    return ""


class RecurrenceTimes(DayTimes):
    def __init__(self, rule: RecurrenceRule) -> None:
        parts = parse_rrule(rule.text)
        self._frequency, self._interval = parts.frequency, parts.interval
        self._first_s = rule.first_wall_s
        self._last_s = _LATEST_S if rule.last_wall_s is None else rule.last_wall_s
        self.first_day, self.last_day = self._first_s // DAY_S, self._last_s // DAY_S
        self._start = start = _EPOCH + self._first_s * _SECOND

        def values(given: tuple[int, ...], unit_s: int, own: int, size: int) -> tuple[int, ...]:
            return given or ((own,) if parts.frequency > unit_s else tuple(range(size)))

        self._hours = values(parts.hours, 3600, start.hour, 24)
        self._minutes = values(parts.minutes, 60, start.minute, 60)
        self._seconds = values(parts.seconds, 1, start.second, 60)
        # As for cron, a job is fixed unless it runs in every hour or in every minute.
        self.is_fixed = all(
            given or parts.frequency > unit_s
            for given, unit_s in ((parts.hours, 3600), (parts.minutes, 60))
        )
        self._times = day_times.times_of(self._hours, self._minutes, self._seconds)
        if parts.positions and parts.frequency <= Frequency.DAILY:
            self._times &= self._picked_in_each_period(parts.positions)
        self._day_parts = _day_parts(parts, start, self._times.bit_count())
        self._plan_interval(parts.week_start)

    def days(self, span: range) -> Iterator[int]:
        if not span:
            return
        low, high = sorted((span[0], span[-1]))
        low, high = max(low, self.first_day), min(high, self.last_day)
        if low > high:
            return
        for year in range(date_of(low).year, date_of(high).year + 1)[:: span.step]:
            first = day_of(date(year, 1, 1))
            if days := self._days_in_turn(year, first):
                days &= year_of(self._day_parts, year).days
                days = at_or_after(before(days, min(high - first + 1, 366)), max(low - first, 0))
                yield from (first + day for day in members(days, backwards=span.step < 0))

    def times_on(self, day: int) -> int:
        if self._day_parts.positions:
            times = sum(1 << self._second_at(rank) for rank in self._ranks_on(day))
        else:
            times = self._times_in_turn(day)
        if day == self.first_day:
            times = at_or_after(times, self._first_s % DAY_S)
        return before(times, self._last_s % DAY_S + 1) if day == self.last_day else times

    def count_on(self, day: int) -> int:
        if day in (self.first_day, self.last_day):
            return super().count_on(day)
        if self._day_parts.positions:
            return len(self._ranks_on(day))
        return self._counts[(day - self.first_day) % len(self._counts)]

    def nth(self, number: int) -> int:
        """The wall time with this number, counted from 1."""
        days = self.days(range(self.first_day, self.first_day + 366 * limits.MAX_RRULE_COUNT_YEARS))
        for day in islice(days, limits.MAX_RRULE_COUNT_DAYS):
            if number <= (count := self.count_on(day)):
                # Splitting its binary digits at so many ones is far quicker than a loop over them.
                digits = f"{self.times_on(day):b}"[::-1]
                return day * DAY_S + len(digits) - len(digits.split("1", number)[-1]) - 1
            number -= count
        raise InvalidArgument(
            f"rrule: COUNT may cover at most {limits.MAX_RRULE_COUNT_DAYS} days that have ticks,"
            f" and {limits.MAX_RRULE_COUNT_YEARS} years; use UNTIL, or max_runs"
        )

    def _picked_in_each_period(self, positions: tuple[int, ...]) -> int:
        """Applies BYSETPOS to periods of at most a day, which all have the same times."""
        size = len(self._seconds) if self._frequency > 1 else 1
        size *= len(self._minutes) if self._frequency > 60 else 1
        size *= len(self._hours) if self._frequency > 3600 else 1
        chosen = sum(
            1 << self._second_at(each) % self._frequency for each in picked(positions, size)
        )
        return day_times.repeated(chosen, self._frequency, DAY_S)

    def _plan_interval(self, week_start: int) -> None:
        """Works out the cycle of days after which the periods that INTERVAL keeps repeat."""
        period_s, self._step_s = self._frequency.value, self._frequency * self._interval
        self._cycle_start, self._cycle_days = self.first_day, self._step_s // DAY_S
        self._counts = [self._times.bit_count()]
        if self._frequency is Frequency.WEEKLY:
            self._cycle_start, cycle = week_of(self.first_day, week_start), 0b1111111
        elif self._frequency >= Frequency.DAILY:
            cycle = 1
        else:
            self._cycle_days = self._step_s // gcd(self._step_s, DAY_S)
            if self._cycle_days > limits.MAX_RRULE_CYCLE_DAYS:
                raise InvalidArgument(
                    "rrule: with this INTERVAL the times of day repeat only after more than"
                    f" {limits.MAX_RRULE_CYCLE_DAYS} days; use every for a fixed rate"
                )
            self._periods = day_times.repeated((1 << period_s) - 1, self._step_s, DAY_S)
            days = range(self.first_day, self.first_day + self._cycle_days)
            self._counts = [self._times_in_turn(day).bit_count() for day in days]
            cycle = sum(1 << day for day, count in enumerate(self._counts) if count)
        self._cycles = day_times.repeated(cycle, self._cycle_days, self._cycle_days + 366)

    def _days_in_turn(self, year: int, first: int) -> int:
        """The days of a year that lie in periods that INTERVAL keeps. `first` is its first day."""
        if not self._times:
            return 0
        if self._interval == 1:
            return (1 << 366) - 1
        if self._frequency is Frequency.YEARLY:
            return 0 if (year - self._start.year) % self._interval else (1 << 366) - 1
        if self._frequency is not Frequency.MONTHLY:
            return before(self._cycles >> (first - self._cycle_start) % self._cycle_days, 366)
        days, since = 0, 12 * (year - self._start.year) + 1 - self._start.month
        for month in range(-since % self._interval, 12, self._interval):
            begin, end = (date(year + each // 12, each % 12 + 1, 1) for each in (month, month + 1))
            days |= (1 << (end - begin).days) - 1 << day_of(begin) - first
        return days

    def _times_in_turn(self, day: int) -> int:
        """The times of a day that lie in periods that INTERVAL keeps."""
        if self._frequency >= Frequency.DAILY or self._interval == 1:
            return self._times
        first_period_s = self._first_s - self._first_s % self._frequency
        phase_s = (first_period_s - day * DAY_S) % self._step_s
        return self._times & self._periods << phase_s if phase_s < DAY_S else 0

    def _ranks_on(self, day: int) -> tuple[int, ...]:
        year = date_of(day).year
        return year_of(self._day_parts, year).ranks[day - day_of(date(year, 1, 1))]

    def _second_at(self, rank: int) -> int:
        """The second of the day that has this rank among the combinations of the time parts."""
        rest, second = divmod(rank, len(self._seconds))
        hour, minute = divmod(rest, len(self._minutes))
        return self._hours[hour] * 3600 + self._minutes[minute] * 60 + self._seconds[second]


def _day_parts(parts: Parts, start: datetime, times_a_day: int) -> DayParts:
    """A rule that names no days takes them from its start."""
    months, month_days, weekdays = parts.months, parts.month_days, parts.weekdays
    if not parts.names_days and parts.frequency is Frequency.WEEKLY:
        weekdays = ((start.weekday(), 0),)
    elif not parts.names_days and parts.frequency >= Frequency.MONTHLY:
        month_days = (start.day,)
        months = months or ((start.month,) if parts.frequency is Frequency.YEARLY else ())
    positions = parts.positions if parts.frequency > Frequency.DAILY else ()
    return DayParts(
        parts.frequency,
        parts.week_start,
        months,
        parts.weeks,
        parts.year_days,
        month_days,
        weekdays,
        positions,
        times_a_day if positions else 0,
    )
