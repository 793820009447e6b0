"""The wall-clock times that a cron expression names, before any zone is applied.

A wall time is a count of seconds since a clock showed 1970-01-01 00:00. The times of a day are
ranked, not walked, so an every-second rule costs no more than a daily one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from raftsched.timing.cron_days import Days
from raftsched.timing.day_times import DayTimes, day_of, times_of
from raftsched.timing.zones import DAY_S

ALL_YEARS = range(1969, 9001)

_EPOCH = date(1970, 1, 1).toordinal()
# These years hold every month in every shape that it can have.
_CYCLE = range(2001, 2029)


class WallTimes(NamedTuple):
    """The values that each cron field matches, in sorted order."""

    seconds: Sequence[int]
    minutes: Sequence[int]
    hours: Sequence[int]
    days: Days
    months: Sequence[int]
    years: Sequence[int]

    @property
    def is_empty(self) -> bool:
        years = _CYCLE if self.years is ALL_YEARS else self.years
        return not any(self.days.of_month(year, month) for year in years for month in self.months)

    def first_from(self, wall_s: int) -> int | None:
        today, second = divmod(wall_s, DAY_S)
        rank = self._rank(second)
        for eve, days in self._months_from(today):
            position = bisect_left(days, today - eve + (rank == self._per_day))
            if position < len(days):
                day = eve + days[position]
                return day * DAY_S + self._second(rank if day == today else 0)
        return None

    def last_before(self, wall_s: int) -> int | None:
        today, second = divmod(wall_s, DAY_S)
        rank = self._rank(second)
        for eve, days in self._months_back_from(today):
            position = bisect_right(days, today - eve - (rank == 0))
            if position:
                day = eve + days[position - 1]
                return day * DAY_S + self._second((rank if day == today else self._per_day) - 1)
        return None

    def count_in(self, start_s: int, end_s: int) -> int:
        """How many lie from `start_s` up to `end_s`."""
        total = 0
        for eve, days in self._months_from(start_s // DAY_S):
            if (eve + 1) * DAY_S >= end_s:
                break
            total += self._before(end_s, eve, days) - self._before(start_s, eve, days)
        return total

    def days_in(self, span: range) -> Iterator[int]:
        """The days of the span that have times, in the span's order, which may be backwards."""
        months = self._months_from if span.step > 0 else self._months_back_from
        for eve, days in months(span.start):
            if (eve + 1 >= span.stop) if span.step > 0 else (eve + 31 <= span.stop):
                return
            yield from (eve + day for day in days[:: span.step] if eve + day in span)

    @property
    def _per_day(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def _before(self, wall_s: int, eve: int, days: tuple[int, ...]) -> int:
        """How many of one month's times come before `wall_s`. `eve` is the day before the month."""
        today, second = divmod(wall_s, DAY_S)
        earlier = bisect_left(days, today - eve) * self._per_day
        return earlier + (self._rank(second) if today - eve in days else 0)

    def _rank(self, second_of_day: int) -> int:
        """How many of a day's times come before this one."""
        minute_of_day, second = divmod(second_of_day, 60)
        hour, minute = divmod(minute_of_day, 60)
        minutes = bisect_left(self.hours, hour) * len(self.minutes)
        if hour not in self.hours:
            return minutes * len(self.seconds)
        minutes += bisect_left(self.minutes, minute)
        within_minute = bisect_left(self.seconds, second) if minute in self.minutes else 0
        return minutes * len(self.seconds) + within_minute

    def _second(self, rank: int) -> int:
        """The second of the day that has this rank."""
        rest, second = divmod(rank, len(self.seconds))
        hour, minute = divmod(rest, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]

    def _months_from(self, day: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        start = date.fromordinal(_EPOCH + day)
        for year in self.years[bisect_left(self.years, start.year) :]:
            skipped = bisect_left(self.months, start.month) if year == start.year else 0
            for month in self.months[skipped:]:
                yield self._month(year, month)

    def _months_back_from(self, day: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        start = date.fromordinal(_EPOCH + day)
        for year in reversed(self.years[: bisect_right(self.years, start.year)]):
            kept = bisect_right(self.months, start.month) if year == start.year else None
            for month in reversed(self.months[:kept]):
                yield self._month(year, month)

    def _month(self, year: int, month: int) -> tuple[int, tuple[int, ...]]:
        """The day before the month, counted from the epoch, and the month's chosen days."""
        return date(year, month, 1).toordinal() - _EPOCH - 1, self.days.of_month(year, month)


class WallTimesByDay(DayTimes):
    """A cron expression's times, in the form in which they can be rolled."""

    first_day, last_day = -1, day_of(date(ALL_YEARS[-1], 1, 1))

    def __init__(self, times: WallTimes) -> None:
        self._wall_times = times
        self._times = times_of(times.hours, times.minutes, times.seconds)

    def days(self, span: range) -> Iterator[int]:
        return self._wall_times.days_in(span)

    def times_on(self, day: int) -> int:
        return self._times
