"""Parses durations, times, sizes, labels and JSON as people type them, in flags and in files."""

import re
import reprlib
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import click

from raftsched.cli.common.output import format_cell, warn
from raftsched.durations import DURATION_PATTERN, duration_of

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_RELATIVE = re.compile(rf"(\+)?({DURATION_PATTERN.pattern})(?(1)|(?:ago)?)")
_SCIENTIFIC = re.compile(r"[0-9](?:[.,][0-9]{1,18})?[eE][-+]?[0-9]{1,2}")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,2})?) ?(?:([kmgt])(i?)b|b)?")
_YEAR_LAST = re.compile(r"[0-9]{1,2}[/.-][0-9]{1,2}[/.-][0-9]{2,4}\b")


def parse_duration(text: str) -> timedelta:
    """Such as 90s, 1h30m or 2d. A bare number counts seconds."""
    spelled = _without_exponent(text.strip())
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    if not DURATION_PATTERN.fullmatch(spelled):
        raise ValueError(
            f"{reprlib.repr(text)} is not a duration; write it like 500ms, 90s, 5m, 1h30m or 2d"
        )
    return duration_of(spelled)


def parse_time(text: str) -> datetime:
    """RFC 3339 or its close relatives, always with a zone, or `now`."""
    spelled = text.strip().upper()
    if spelled == "NOW":
        return datetime.now(UTC)
    try:
        time = datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "Z", spelled).replace("/", "-"))
    except ValueError:
        fault = "is ambiguous: the year must come first" if _YEAR_LAST.match(spelled) else None
        raise ValueError(
            f"{text[:60]!r} {fault or 'is not a time'}; write it like 2030-01-31T09:00:00Z"
            " or 2030-01-31T09:00:00+01:00"
        ) from None
    if time.tzinfo is None:
        raise ValueError(
            f"{text!r} has no time zone; write {time.isoformat()}Z for UTC,"
            f" or add an offset as in {time.isoformat()}+01:00"
        )
    return time


def parse_time_or_age(text: str) -> datetime | timedelta:
    """A time, an age such as `1h` or `1h ago`, or a time from now such as `+1h`.

    An age needs a unit, since a bare number could as well be a Unix time.
    """
    if not (relative := _RELATIVE.fullmatch(text.strip())):
        try:
            return parse_time(text)
        except ValueError as error:
            raise ValueError(f"{error}, or as an age like 1h") from None
    duration = parse_duration(relative[2])
    return _from_now(duration, text) if relative[1] else duration


def _parse_instant(text: str) -> datetime:
    """Like `parse_time_or_age`, for a call that takes no age. This host's clock resolves one."""
    parsed = parse_time_or_age(text)
    return _from_now(-parsed, text) if isinstance(parsed, timedelta) else parsed


def _parse_coming_instant(text: str) -> datetime:
    """For a time that is usually in the future, where `1h` may be meant as `+1h`."""
    time, spelled = _parse_instant(text), text.strip()
    if DURATION_PATTERN.fullmatch(spelled):
        warn(f"{spelled} means that long ago, {format_cell(time)}; for the future write +{spelled}")
    return time


def _from_now(duration: timedelta, text: str) -> datetime:
    try:
        return datetime.now(UTC) + duration
    except OverflowError:
        raise ValueError(f"{reprlib.repr(text)} is too far from now") from None


def parse_size(text: str) -> int:
    """Such as 500MB or 10GiB. A bare number counts bytes."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(f"{reprlib.repr(text)} is not a size; write it like 500MB or 10GiB")
    power = " kmgt".index(match[2] or " ")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_whole_number(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:[.,]0{1,2})?", _without_exponent(text))):
        raise ValueError(f"{reprlib.repr(text)} is not a whole number")
    return int(match[1])


def _without_exponent(text: str) -> str:
    """Writes out a number such as 3E+00 or 1,50E+03. Any other text is returned as it is."""
    if not _SCIENTIFIC.fullmatch(text):
        return text
    return f"{Decimal(text.replace(',', '.')).normalize():f}"


def parse_switch(text: str) -> bool:
    try:
        return bool(click.BOOL.convert(text, None, None))
    except click.BadParameter:
        raise ValueError(f"{reprlib.repr(text)} is neither true nor false") from None


def parse_label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{reprlib.repr(text)} has no equals sign; write it as NAME=VALUE")
    return name.strip(), value


def labels_of(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in pairs:
        if labels.setdefault(name, value) != value:
            raise ValueError(f"{reprlib.repr(name)} has two values")
    return labels


def parse_json(text: str) -> object:
    """Validates JSON and keeps it encoded, so that numbers keep every digit."""
    import msgspec

    try:
        return msgspec.Raw(msgspec.json.format(text.encode(), indent=-1))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{reprlib.repr(text)} is not JSON ({error})") from None


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A parameter type made of a function that raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _merge_labels(_: click.Context, __: click.Parameter, pairs: Any) -> dict[str, str] | None:
    try:
        return labels_of(pairs) or None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def label_option(help: str) -> Callable[[Any], Any]:
    """A repeatable --label, which the command gets as `labels`: a dict, or None."""
    return click.option(
        "--label", "labels", type=LABEL, multiple=True, callback=_merge_labels, help=help
    )


def header_option(help: str) -> Callable[[Any], Any]:
    """A repeatable --header, which the command gets as `headers`: a dict, or None."""
    return click.option(
        "--header", "headers", type=LABEL, multiple=True, callback=_merge_labels, help=help
    )


DURATION = Parsed("duration", parse_duration)
TIME = Parsed("time", _parse_instant)
COMING_TIME = Parsed("time", _parse_coming_instant)
TIME_OR_AGE = Parsed("time", parse_time_or_age)  # The cluster's clock resolves an age.
LABEL = Parsed("name=value", parse_label)
JSON = Parsed("json", parse_json)
