"""Wall-clock times that are given day by day, for rules whose times differ from day to day.

A day is a count of days since 1970-01-01, and a wall time is as in `wall_times.py`. A set of days
or of the seconds of a day is an integer with one bit for each, so that a rule that ticks every
second costs about as little as a daily one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import date

from raftsched.limits import MAX_TICK_GAP_YEARS
from raftsched.timing.zones import DAY_S

_EPOCH = date(1970, 1, 1).toordinal()
_SEARCHED_DAYS = 366 * MAX_TICK_GAP_YEARS


class DayTimes(ABC):
    """Answers what `WallTimes` does. A search gives up after `MAX_TICK_GAP_YEARS`."""

    # No time lies outside these days.
    first_day: int
    last_day: int

    @abstractmethod
    def days(self, span: range) -> Iterator[int]:
        """The days of the span that may have times, in the span's order, which may be backwards."""

    @abstractmethod
    def times_on(self, day: int) -> int:
        """The seconds of a day that `days` has given."""

    def count_on(self, day: int) -> int:
        return self.times_on(day).bit_count()

    def first_from(self, wall_s: int) -> int | None:
        today, second = divmod(max(wall_s, self.first_day * DAY_S), DAY_S)
        for day in self.days(range(today, min(today + _SEARCHED_DAYS, self.last_day) + 1)):
            if times := at_or_after(self.times_on(day), second if day == today else 0):
                return day * DAY_S + next(members(times))
        return None

    def last_before(self, wall_s: int) -> int | None:
        today, second = divmod(min(wall_s, (self.last_day + 1) * DAY_S), DAY_S)
        for day in self.days(range(today, max(today - _SEARCHED_DAYS, self.first_day) - 1, -1)):
            times = self.times_on(day)
            if times := before(times, second) if day == today else times:
                return day * DAY_S + times.bit_length() - 1
        return None

    def count_in(self, start_s: int, end_s: int) -> int:
        """How many lie from `start_s` up to `end_s`."""
        total = 0
        for day in self.days(range(start_s // DAY_S, end_s // DAY_S + 1)):
            low_s, high_s = max(start_s - day * DAY_S, 0), min(end_s - day * DAY_S, DAY_S)
            if high_s - low_s == DAY_S:
                total += self.count_on(day)
            else:
                total += at_or_after(before(self.times_on(day), high_s), low_s).bit_count()
        return total


def day_of(when: date) -> int:
    return when.toordinal() - _EPOCH


def date_of(day: int) -> date:
    return date.fromordinal(_EPOCH + day)


def weekday_of(day: int) -> int:
    """Monday is 0."""
    return (day + 3) % 7


def times_of(hours: Iterable[int], minutes: Iterable[int], seconds: Iterable[int]) -> int:
    """Every combination of these, as seconds of a day. None may be listed twice."""
    in_minute = sum(1 << second for second in seconds)
    in_hour = sum(in_minute << 60 * minute for minute in minutes)
    return sum(in_hour << 3600 * hour for hour in hours)


def before(bits: int, end: int) -> int:
    return bits & (1 << end) - 1


def at_or_after(bits: int, start: int) -> int:
    return bits >> start << start


def repeated(bits: int, period: int, length: int) -> int:
    """A pattern of `period` bits, repeated until it has at least `length`."""
    while period < length:
        bits, period = bits | bits << period, 2 * period
    return bits


def members(bits: int, *, backwards: bool = False) -> Iterator[int]:
    while bits:
        yield (member := (bits if backwards else bits & -bits).bit_length() - 1)
        bits ^= 1 << member
