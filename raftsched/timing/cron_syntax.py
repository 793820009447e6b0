"""Parses a cron expression: its zone prefix, macros, dialect and fields."""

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
    EVENTBRIDGE = "eventbridge"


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
    Dialect.EVENTBRIDGE: ((6,), "6 fields (minute hour day month weekday year)"),
}
_WEEKDAYS = {
    Dialect.UNIX: fields.UNIX_WEEKDAY,
    Dialect.SPRING: fields.SPRING_WEEKDAY,
    Dialect.QUARTZ: fields.QUARTZ_WEEKDAY,
    Dialect.EVENTBRIDGE: fields.QUARTZ_WEEKDAY,
}
_WITHOUT_SECONDS = Dialect.UNIX, Dialect.EVENTBRIDGE
_FIELD_NAMES = "second", "minute", "hour", "day", "month", "weekday", "year"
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
_AWS_WRAPPER = re.compile(r"(cron|rate) ?\((.*)\)", re.IGNORECASE)
_HASH = re.compile(r"^(?!@).*(?<![^\s,(])H", re.IGNORECASE | re.DOTALL)
_NEWER_DAY = re.compile(r"(?<![0-9-])0*(?:29|30|31)W|LW-", re.IGNORECASE)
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


def has_hash(text: str) -> bool:
    """Whether the expression has an H, and so depends on its schedule's name."""
    return _HASH.search(text) is not None


def is_beyond_format_1(text: str) -> bool:
    """Whether the expression has a day that release 0.1.0 cannot read."""
    return _NEWER_DAY.search(text) is not None


def check_cron(text: str, dialect: Dialect | None, name: str | None) -> tuple[str, str, Dialect]:
    """Check a new expression, as `split_zone` leaves it.

    Returns the text, the same with each H replaced by its values for this name, and the dialect.
    """
    if wrapped := _AWS_WRAPPER.fullmatch(text):
        if wrapped[1].lower() == "rate":
            raise InvalidArgument("cron: write rate(...) with @every, as in @every 5m")
        if dialect not in (None, Dialect.EVENTBRIDGE):
            raise InvalidArgument(f"cron: cron(...) is the eventbridge dialect, not {dialect}")
        text, dialect = wrapped[2].strip(), Dialect.EVENTBRIDGE
    if text.startswith("@"):
        dialect = dialect or Dialect.UNIX
    else:
        words = text.upper().split()
        dialect = dialect or _detect_dialect(words)
        _check_question_marks(words, dialect)
    plain = _unhashed(text, dialect, name) if has_hash(text) else text
    parse_cron(plain, dialect)
    return text, plain, dialect


def _unhashed(text: str, dialect: Dialect, name: str | None) -> str:
    if name is None:
        raise InvalidArgument("cron: H needs the name of a schedule, which decides its value")
    kinds = [fields.MINUTE, fields.HOUR, fields.DAY, fields.MONTH, _WEEKDAYS[dialect]]
    if dialect not in _WITHOUT_SECONDS:
        kinds.insert(0, fields.SECOND)
    words = text.upper().split()
    for position, kind in enumerate(kinds[: len(words)]):
        terms = enumerate(words[position].split(","))
        words[position] = ",".join(kind.unhashed(term, f"{place} {name}") for place, term in terms)
    return " ".join(words)


@lru_cache(maxsize=4096)
def parse_cron(text: str, dialect: Dialect | None = None) -> Cron:
    """Read a stored expression. Release 0.1.0 stored `?` in any field, where it stands for `*`."""
    if text.startswith("@"):
        return parse_cron(_expand_macro(text))._replace(dialect=dialect or Dialect.UNIX)
    words = text.upper().split()
    dialect = dialect or _detect_dialect(words)
    words = _all_fields(words, dialect)
    if dialect in (Dialect.QUARTZ, Dialect.EVENTBRIDGE) and not _has_one_open_day(words):
        raise InvalidArgument(
            f"cron: the {dialect} dialect needs ? as either the day of the month or the weekday"
        )
    second, minute, hour, day, month, weekday, year = map(_terms, words)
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
            "cron must have 5 fields (unix), 6 (spring, quartz or eventbridge) or 7 (quartz), or"
            f" be a macro such as @daily; got {len(words)}"
        )
    if len(words) != 6:
        return Dialect.UNIX if len(words) == 5 else Dialect.QUARTZ
    if looks_like_eventbridge(words):
        return Dialect.EVENTBRIDGE
    if "?" in words and _WEEKDAY_NUMBER.search(words[5]):
        raise InvalidArgument(
            "cron: give the dialect (--dialect spring or quartz) or name the weekday, because 2 is"
            f" Monday in Quartz and Tuesday in Spring; got the weekday {reprlib.repr(words[5])}"
        )
    return Dialect.QUARTZ if _has_one_open_day(words) else Dialect.SPRING


def looks_like_eventbridge(words: list[str]) -> bool:
    """EventBridge needs `?` in one of its day fields. With seconds first, those are the hour and
    the month, where `?` is not allowed, so no expression is valid both ways."""
    return len(words) == 6 and "?" in (words[2], words[4])


def _check_question_marks(words: list[str], dialect: Dialect) -> None:
    for name, word in zip(_FIELD_NAMES, _all_fields(words, dialect), strict=True):
        if "?" in word and name not in ("day", "weekday"):
            hint = ""
            if dialect is not Dialect.EVENTBRIDGE and looks_like_eventbridge(words):
                hint = "; for an EventBridge expression, give --dialect eventbridge"
            raise InvalidArgument(
                f"cron: ? is only for the day of the month or the weekday, and in the {dialect}"
                f" dialect this one is the {name}{hint}"
            )


def _all_fields(words: list[str], dialect: Dialect) -> list[str]:
    """The seven fields from the second to the year, with those that the dialect lacks filled in."""
    counts, layout = _LAYOUTS[dialect]
    if len(words) not in counts:
        raise InvalidArgument(f"cron: the {dialect} dialect has {layout}; got {len(words)}")
    second = ["0"] if dialect in _WITHOUT_SECONDS else []
    return [*second, *words, "*"][:7]


def _has_one_open_day(words: list[str]) -> bool:
    return (words[3] == "?") != (words[5] == "?")


def _terms(word: str) -> list[str]:
    return [re.sub(r"^\?|^(?=/)", "*", term) for term in word.split(",")]


def _is_starred(terms: list[str]) -> bool:
    return terms[0].startswith("*")
