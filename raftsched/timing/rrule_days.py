"""Works out which days of a year a recurrence rule names, apart from its INTERVAL.

This is the only module that imports dateutil. That library walks a rule from its start, and checks
UNTIL and COUNT only when it finds a match, so for a rule that has none it runs on to the year 9999.
So it is asked about one year at a time, with an interval that ends the rule after that year. The
answer depends only on the year's shape, of which there are 28.
"""

from calendar import isleap
from collections.abc import Iterable, Mapping
from datetime import MAXYEAR, date
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from dateutil import rrule

from raftsched.timing.day_times import date_of, day_of, weekday_of
from raftsched.timing.rrule_syntax import Frequency


class DayParts(NamedTuple):
    """The parts of a rule that choose days, with what it takes from its start filled in."""

    frequency: Frequency
    week_start: int
    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]
    positions: tuple[int, ...]  # Only if a period has several days.
    times_a_day: int  # Only with `positions`.


class Year(NamedTuple):
    """Days count from 0, which is the first of January."""

    days: int  # one bit for each
    # With BYSETPOS: which of each day's times it picks, by their rank.
    ranks: Mapping[int, tuple[int, ...]]


def year_of(parts: DayParts, year: int) -> Year:
    return _year(parts, _sample_year(year))


def picked(positions: Iterable[int], size: int) -> list[int]:
    """The indexes that BYSETPOS picks from a period that has `size` times."""
    return sorted(
        {each - 1 if each > 0 else size + each for each in positions if abs(each) <= size}
    )


def week_of(day: int, week_start: int) -> int:
    """The first day of the day's week."""
    return day - (weekday_of(day) - week_start) % 7


def _shape(year: int) -> tuple[int, ...]:
    """A week that crosses the new year makes the neighbouring years matter too."""
    return date(year, 1, 1).weekday(), isleap(year - 1), isleap(year), isleap(year + 1)


_SAMPLE_YEARS = {_shape(year): year for year in range(2001, 2029)}


def _sample_year(year: int) -> int:
    return _SAMPLE_YEARS[_shape(year)]


@lru_cache(maxsize=2048)
def _year(parts: DayParts, year: int) -> Year:
    first, end = day_of(date(year, 1, 1)), day_of(date(year + 1, 1, 1))
    days = _matches(parts, year)
    if not parts.positions:
        return Year(sum(1 << day - first for day in days), {})
    if parts.frequency is Frequency.WEEKLY:
        december = _matches(parts, year - 1, since_day=first - 6)
        days = december + days + _matches(parts, year + 1, until_day=end + 6)

    def period_of(day: int) -> int:
        if parts.frequency is Frequency.WEEKLY:
            return week_of(day, parts.week_start)
        return date_of(day).month if parts.frequency is Frequency.MONTHLY else year

    ranks: dict[int, tuple[int, ...]] = {}
    for _, grouped in groupby(days, period_of):
        period = list(grouped)
        for index in picked(parts.positions, len(period) * parts.times_a_day):
            place, rank = divmod(index, parts.times_a_day)
            if first <= (day := period[place]) < end:
                ranks[day - first] = (*ranks.get(day - first, ()), rank)
    return Year(sum(1 << day for day in ranks), ranks)


def _matches(
    parts: DayParts, year: int, since_day: int | None = None, until_day: int | None = None
) -> list[int]:
    start = date(year, 1, 1) if since_day is None else date_of(since_day)
    # In a yearly rule, 2TU counts within a month only if there is a BYMONTH.
    months = parts.months or (range(1, 13) if parts.frequency is Frequency.MONTHLY else None)
    # Given MO,2TU at once, dateutil looks for days that are both.
    plain = [rrule.weekday(day) for day, number in parts.weekdays if not number]
    numbered = [rrule.weekday(day, number) for day, number in parts.weekdays if number]
    found: set[int] = set()
    for weekdays in filter(None, (plain, numbered)) if parts.weekdays else [rrule.weekdays]:
        one_year = rrule.rrule(
            rrule.YEARLY,
            dtstart=start,
            until=None if until_day is None else date_of(until_day),
            interval=MAXYEAR,
            bymonth=months,
            bymonthday=parts.month_days or None,
            byyearday=parts.year_days or None,
            byweekday=weekdays,
        )
        found.update(map(day_of, one_year))
    return sorted(day for day in found if not parts.weeks or _is_in_weeks(day, parts))


def _is_in_weeks(day: int, parts: DayParts) -> bool:
    """A week belongs to the year of its fourth day. dateutil takes some weeks 52 for week 53."""
    fourth = week_of(day, parts.week_start) + 3
    year = date_of(fourth).year
    since, left = fourth - day_of(date(year, 1, 1)), day_of(date(year, 12, 31)) - fourth
    return since // 7 + 1 in parts.weeks or -(left // 7 + 1) in parts.weeks
