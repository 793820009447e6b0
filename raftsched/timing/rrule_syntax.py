"""Parses a recurrence rule of RFC 5545, in the forms in which people paste one.

dateutil's own parser is not used. It accepts INTERVAL=0, on which it then loops for ever, and it
takes BYMONTHDAY=0 for every day.
"""

import re
import reprlib
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from typing import NamedTuple

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing.zones import zone_name


class Frequency(IntEnum):
    """The value is the length of a period in seconds, at its longest."""

    SECONDLY = 1
    MINUTELY = 60
    HOURLY = 3600
    DAILY = 86_400
    WEEKLY = 7 * 86_400
    MONTHLY = 31 * 86_400
    YEARLY = 366 * 86_400


class Moment(NamedTuple):
    """The value of DTSTART or UNTIL."""

    time: datetime  # without a zone
    is_utc: bool


class Parts(NamedTuple):
    """A rule's parts. A list that is empty was not given."""

    frequency: Frequency
    interval: int
    times: int | None  # COUNT
    until: Moment | None
    week_start: int  # Monday is 0.
    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]  # each with its number, as in 2TU, or else 0
    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    positions: tuple[int, ...]

    @property
    def names_days(self) -> bool:
        return bool(self.weeks or self.year_days or self.month_days or self.weekdays)


class Pasted(NamedTuple):
    """What was given as a rule: the rule itself in one form, and what its DTSTART line says."""

    text: str
    start: Moment | None
    zone: str | None


_WEEKDAYS = "MO", "TU", "WE", "TH", "FR", "SA", "SU"
# The bounds of each list of numbers. One that may be negative counts from the end, and has no 0.
_BOUNDS = {
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
}
_NAMES = "FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_BOUNDS
# White space, which also folds a long line, a typed \n, a byte order mark and quotes.
_IGNORED = re.compile(r"""\s|\\[RN]|\ufeff|["']""")
_START = re.compile(r"DTSTART((?:;[^:;]*)*)[:=]([0-9T:Z-]*);?")
_MOMENT = re.compile(r"([0-9]{8})(?:T([0-9]{6})(Z?))?")
_NUMBER = re.compile(r"[+-]?[0-9]{1,10}")
_WEEKDAY = re.compile(rf"([+-]?[0-9]{{1,2}})?({'|'.join(_WEEKDAYS)})")


def split_start(given: str) -> Pasted:
    if len(given.encode(errors="replace")) > limits.MAX_CRON_BYTES:
        raise InvalidArgument(f"rrule must be at most {limits.MAX_CRON_BYTES} bytes")
    text, start, zone = _IGNORED.sub("", given.upper()), None, None
    if "EXDATE" in text:
        raise InvalidArgument("rrule: EXDATE is not supported; list those dates in exclude")
    if "RDATE" in text or "EXRULE" in text or text.count("FREQ=") > 1:
        raise InvalidArgument("rrule: a schedule has one RRULE, and no RDATE or EXRULE")
    if line := _START.search(text):
        text, start = (
            text[: line.start()] + text[line.end() :],
            _moment("DTSTART", line[2], "000000"),
        )
        if named := re.search(r";TZID=([^;]*)", line[1]):
            zone = zone_name(named[1])
    return Pasted(";".join(filter(None, text.removeprefix("RRULE:").split(";"))), start, zone)


def parse_rrule(text: str) -> Parts:
    """Read a rule as `split_start` leaves it."""
    values: dict[str, str] = {}
    for part in text.split(";"):
        name, _, value = part.partition("=")
        if name not in _NAMES:
            raise _refusal(f"each part must be one of {', '.join(_NAMES)}, as in FREQ=DAILY", part)
        if name in values:
            raise InvalidArgument(f"rrule: {name} is given twice")
        values[name] = value
    if (frequency := Frequency.__members__.get(values.get("FREQ", ""))) is None:
        names = ", ".join(Frequency.__members__)
        raise _refusal(f"FREQ must be one of {names}", values.get("FREQ", ""))
    if (week_start := values.get("WKST", "MO")) not in _WEEKDAYS:
        raise _refusal(f"WKST must be one of {', '.join(_WEEKDAYS)}", week_start)
    longest = limits.MAX_TICK_GAP_YEARS * Frequency.YEARLY // frequency

    def numbers(name: str) -> tuple[int, ...]:
        listed = values[name].split(",") if name in values else ()
        return tuple(sorted({_number(name, each, *_BOUNDS[name]) for each in listed}))

    parts = Parts(
        frequency,
        _number("INTERVAL", values.get("INTERVAL", "1"), 1, longest),
        _number("COUNT", values["COUNT"], 1, 2**31 - 1) if "COUNT" in values else None,
        _moment("UNTIL", values["UNTIL"], "235959") if "UNTIL" in values else None,
        _WEEKDAYS.index(week_start),
        numbers("BYMONTH"),
        numbers("BYWEEKNO"),
        numbers("BYYEARDAY"),
        numbers("BYMONTHDAY"),
        tuple(sorted(set(map(_weekday, values["BYDAY"].split(","))))) if "BYDAY" in values else (),
        numbers("BYHOUR"),
        numbers("BYMINUTE"),
        numbers("BYSECOND"),
        numbers("BYSETPOS"),
    )
    _check_together(parts)
    return parts


def _check_together(parts: Parts) -> None:
    is_yearly = parts.frequency is Frequency.YEARLY
    if parts.times and parts.until:
        raise InvalidArgument("rrule: COUNT and UNTIL exclude each other; give one of them")
    if parts.weeks and not is_yearly:
        raise InvalidArgument("rrule: BYWEEKNO needs FREQ=YEARLY")
    if len(parts.positions) > limits.MAX_RRULE_POSITIONS:
        raise InvalidArgument(f"rrule: BYSETPOS can list {limits.MAX_RRULE_POSITIONS} positions")
    highest = max((abs(number) for _, number in parts.weekdays), default=0)
    if highest and (parts.frequency < Frequency.MONTHLY or parts.weeks):
        raise InvalidArgument(
            "rrule: a number in BYDAY, as in 2TU, needs FREQ=MONTHLY, or YEARLY without BYWEEKNO"
        )
    period, most = ("year", 53) if is_yearly and not parts.months else ("month", 5)
    if highest > most:
        raise InvalidArgument(f"rrule: BYDAY never fires, since a {period} has only {most} of each")


def _number(name: str, text: str, low: int, high: int) -> int:
    if _NUMBER.fullmatch(text) and low <= (number := int(text)) <= high and (number or not low):
        return number
    bounds = f"from 1 to {high}, or from -1 to {low}" if low < 0 else f"from {low} to {high}"
    raise _refusal(f"{name} must be {bounds}", text)


def _weekday(text: str) -> tuple[int, int]:
    if not (match := _WEEKDAY.fullmatch(text)) or (match[1] and not int(match[1])):
        raise _refusal("BYDAY must list days such as MO, 2TU or -1FR", text)
    return _WEEKDAYS.index(match[2]), int(match[1] or 0)


def _moment(name: str, text: str, time_of_a_date: str) -> Moment:
    if match := _MOMENT.fullmatch(re.sub("[-:]", "", text)):
        with suppress(ValueError):
            time = datetime.fromisoformat(f"{match[1]}T{match[2] or time_of_a_date}")
            if time.year >= 1970:
                # Calendars write the year 9999 to mean no end.
                return Moment(min(time, time.max.replace(year=9000)), bool(match[3]))
    raise _refusal(f"{name} must be like 20300131 or 20300131T090000Z, from 1970 on", text)


def _refusal(rule: str, text: str) -> InvalidArgument:
    return InvalidArgument(f"rrule: {rule}; got {reprlib.repr(text)}")
