"""Reads a cron expression: its zone prefix, macros, dialect and fields."""

import re
import reprlib
from decimal import Decimal
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing import cron_fields as fields
from raftsched.timing.cron_days import Days
from raftsched.timing.wall_times import ALL_YEARS, WallTimes
from raftsched.timing.zones import zone_name


class Dialect(StrEnum):
    UNIX = "unix"
    SPRING = "spring"
    QUARTZ = "quartz"


class Cron(NamedTuple):
    dialect: Dialect
    times: WallTimes
    # Neither the minute nor the hour starts with `*`. Clock changes treat such a job differently.
    is_fixed: bool


_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_LAYOUTS = {
    Dialect.UNIX: ((5,), "5 fields (minute hour day month weekday)"),
    Dialect.SPRING: ((6,), "6 fields (second minute hour day month weekday)"),
    Dialect.QUARTZ: ((6, 7), "6 or 7 fields (second minute hour day month weekday [year])"),
}
_WEEKDAYS = {
    Dialect.UNIX: fields.UNIX_WEEKDAY,
    Dialect.SPRING: fields.SPRING_WEEKDAY,
    Dialect.QUARTZ: fields.QUARTZ_WEEKDAY,
}
_UNITS_US = {
    "ms": limits.MILLISECOND_US,
    "s": limits.SECOND_US,
    "m": limits.MINUTE_US,
    "h": limits.HOUR_US,
    "d": limits.DAY_US,
    "w": 7 * limits.DAY_US,
}
_ZONE_PREFIX = re.compile(r"""(?:CRON_)?TZ=(["']?)(\S*)\1(?: |$)""")
_DURATION_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(ms|[smhdw]) ?")
_WEEKDAY_NUMBER = re.compile(r"(?:^|[,L-])[0-9]")


def split_zone(expression: str) -> tuple[str | None, str]:
    """The zone that a prefix names, and the rest with single spaces."""
    if len(expression.encode(errors="replace")) > limits.MAX_CRON_BYTES:
        raise InvalidArgument(f"cron must be at most {limits.MAX_CRON_BYTES} bytes")
    text = " ".join(expression.split())
    prefix = _ZONE_PREFIX.match(text)
    return (zone_name(prefix[2]), text[prefix.end() :]) if prefix else (None, text)


def parse_every_us(text: str) -> int | None:
    """The interval of `@every 1h30m`, or None for any other expression."""
    macro, _, duration = text.partition(" ")
    if macro.lower() != "@every":
        return None
    if not duration or _DURATION_PART.sub("", duration):
        raise InvalidArgument(
            f"cron: @every needs a duration such as 90s or 1h30m; got {reprlib.repr(duration)}"
        )
    parts = _DURATION_PART.findall(duration)
    return sum(int(Decimal(count) * _UNITS_US[unit]) for count, unit in parts)


@lru_cache(maxsize=4096)
def parse_cron(text: str, dialect: Dialect | None = None) -> Cron:
    """Takes what `split_zone` leaves. Without a dialect, it is told from the fields."""
    if text.startswith("@"):
        return parse_cron(_expand_macro(text))._replace(dialect=dialect or Dialect.UNIX)
    words = text.upper().split()
    dialect = dialect or _detect_dialect(words)
    _check_layout(words, dialect)
    if dialect is Dialect.UNIX:
        words.insert(0, "0")
    second, minute, hour, day, month, weekday, year = map(_terms, [*words, "*"][:7])
    either = dialect is Dialect.UNIX and not _is_starred(day) and not _is_starred(weekday)
    times = WallTimes(
        fields.SECOND.values(second),
        fields.MINUTE.values(minute),
        fields.HOUR.values(hour),
        Days.parse(day, weekday, _WEEKDAYS[dialect], either=either),
        fields.MONTH.values(month),
        ALL_YEARS if year == ["*"] else fields.YEAR.values(year),
    )
    if times.is_empty:
        raise InvalidArgument(f"cron: {text[:60]!r} never fires, because there is no such date")
    return Cron(dialect, times, is_fixed=not _is_starred(minute) and not _is_starred(hour))


def _expand_macro(text: str) -> str:
    if text.lower() == "@reboot":
        raise InvalidArgument(
            "cron: @reboot names no time, and a cluster does not boot; use a service manager"
        )
    if text.lower() not in _MACROS:
        raise InvalidArgument(
            f"cron: a macro must be {', '.join(_MACROS)} or @every; got {reprlib.repr(text)}"
        )
    return _MACROS[text.lower()]


def _detect_dialect(words: list[str]) -> Dialect:
    if len(words) not in (5, 6, 7):
        raise InvalidArgument(
            "cron must have 5 fields (unix), 6 (spring or quartz) or 7 (quartz), or be a macro"
            f" such as @daily; got {len(words)}"
        )
    if len(words) != 6:
        return Dialect.UNIX if len(words) == 5 else Dialect.QUARTZ
    if "?" in words and _WEEKDAY_NUMBER.search(words[5]):
        raise InvalidArgument(
            "cron: give the dialect, spring or quartz, or name the weekday, because 2 is Monday in"
            f" Quartz and Tuesday in Spring; got the weekday {reprlib.repr(words[5])}"
        )
    return Dialect.QUARTZ if _has_one_open_day(words) else Dialect.SPRING


def _check_layout(words: list[str], dialect: Dialect) -> None:
    counts, layout = _LAYOUTS[dialect]
    if len(words) not in counts:
        raise InvalidArgument(f"cron: the {dialect} dialect has {layout}; got {len(words)}")
    if dialect is Dialect.QUARTZ and not _has_one_open_day(words):
        raise InvalidArgument(
            "cron: the quartz dialect needs ? as either the day of the month or the weekday"
        )


def _has_one_open_day(words: list[str]) -> bool:
    return (words[3] == "?") != (words[5] == "?")


def _terms(word: str) -> list[str]:
    return [re.sub(r"^\?|^(?=/)", "*", term) for term in word.split(",")]


def _is_starred(terms: list[str]) -> bool:
    return terms[0].startswith("*")
