"""Works out which days of a month match a cron expression's day and weekday fields.

This is the only module that imports croniter, which gets only naive times and one term at a time.
The answer depends only on a month's length and first weekday, so croniter is asked at most once for
each of 80 terms in each of those 28 shapes.
"""

import re
from calendar import monthrange
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import NamedTuple, Self

from croniter import croniter

from raftsched.limits import MAX_CRON_SPECIAL_DAYS
from raftsched.timing.cron_fields import DAY, CronField

_FROM_END = re.compile(r"L(?:-([0-9]+))?(W?)")
_BEFORE_LAST_WEEKDAY = re.compile(r"LW-([0-9]+)")
_NEAREST = re.compile(r"([0-9]+)W")
_NTH = re.compile(r"(\w+)#([0-9]+)")
_LAST = re.compile(r"([0-9]|[A-Z]{3})L|L([0-9])")

# A month's first weekday and its length.
Shape = tuple[int, int]
_SAMPLE_MONTHS: dict[Shape, tuple[int, int]] = {
    monthrange(year, month): (year, month) for year in range(2001, 2029) for month in range(1, 13)
}


class Days(NamedTuple):
    """The two parsed day fields. Days of the month count from 1, or back from 0, the last day."""

    exact: tuple[int, ...]
    nearest: tuple[int, ...]
    before_last_weekday: tuple[int, ...]  # each n of LW-n
    # As croniter spells them: 0 is Sunday, 5#2 the second Friday and L5 the last.
    weekdays: tuple[str, ...]
    # Whether a day needs to match only one of the two fields.
    either: bool

    @classmethod
    def parse(
        cls, days: list[str], weekdays: list[str], weekday: CronField, *, either: bool
    ) -> Self:
        return cls(*_parse_days(days), _parse_weekdays(weekdays, weekday), either)

    def of_month(self, year: int, month: int) -> tuple[int, ...]:
        return _chosen(self, monthrange(year, month))


def _parse_days(terms: list[str]) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    plain: list[str] = []
    exact: set[int] = set()
    nearest: set[int] = set()
    before_last: set[int] = set()
    for term in terms:
        if match := _FROM_END.fullmatch(term):
            (nearest if match[2] else exact).add(-_days_back(match[1] or "0", term))
        elif match := _BEFORE_LAST_WEEKDAY.fullmatch(term):
            before_last.add(_days_back(match[1], term))
        elif match := _NEAREST.fullmatch(term):
            nearest.add(DAY.value(match[1]))
        else:
            plain.append(term)
    if len(nearest) + len(before_last) > MAX_CRON_SPECIAL_DAYS:
        raise DAY.refusal(f"can have {MAX_CRON_SPECIAL_DAYS} terms with W", ",".join(terms))
    exact.update(DAY.values(plain))
    return tuple(sorted(exact)), tuple(sorted(nearest)), tuple(sorted(before_last))


def _days_back(count: str, term: str) -> int:
    if int(count) >= DAY.high:
        raise DAY.refusal("can be at most 30 days before the last", term)
    return int(count)


def _parse_weekdays(terms: list[str], field: CronField) -> tuple[str, ...]:
    def from_sunday(value: int) -> int:
        return (value - field.low) % 7

    plain: list[str] = []
    nth: set[str] = set()
    for term in terms:
        if match := _NTH.fullmatch(term):
            if not 1 <= int(match[2]) <= 5:
                raise field.refusal("must have 1 to 5 after #", term)
            nth.add(f"{from_sunday(field.value(match[1]))}#{int(match[2])}")
        elif match := _LAST.fullmatch(term):
            nth.add(f"L{from_sunday(field.value(match[1] or match[2]))}")
        else:
            plain.append("SAT" if term == "L" else term)
    if len(nth) > MAX_CRON_SPECIAL_DAYS:
        raise field.refusal(f"can have {MAX_CRON_SPECIAL_DAYS} terms with # or L", ",".join(terms))
    return *(str(from_sunday(value)) for value in field.values(plain)), *sorted(nth)


@lru_cache(maxsize=8192)
def _chosen(days: Days, shape: Shape) -> tuple[int, ...]:
    length = shape[1]

    def in_month(listed: tuple[int, ...]) -> list[int]:
        counted = (day if day > 0 else length + day for day in listed)
        return [day for day in counted if 1 <= day <= length]

    by_day = set(in_month(days.exact)).union(
        *(_matches(f"{day}W * *", shape) for day in in_month(days.nearest))
    )
    for back in days.before_last_weekday:
        # As in Quartz.NET, which has this term, it counts calendar days and stops at the first.
        by_day.add(max(_matches(f"{length}W * *", shape)[0] - back, 1))
    if not by_day and not days.either:
        return ()
    by_weekday = {day for term in days.weekdays for day in _matches(f"* * {term}", shape)}
    return tuple(sorted(by_day | by_weekday if days.either else by_day & by_weekday))


@cache
def _matches(date_fields: str, shape: Shape) -> tuple[int, ...]:
    first = datetime(*_SAMPLE_MONTHS[shape], 1)  # noqa: DTZ001
    midnights = croniter(f"0 0 {date_fields}", first - timedelta(minutes=1))
    found = []
    while (since_first := (midnights.get_next(datetime) - first).days) < shape[1]:
        found.append(since_first + 1)
    return tuple(found)
