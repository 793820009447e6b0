"""Renders the Jinja templates, with filters for numbers, times and durations. Text is escaped."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import jinja2
from aiohttp import web
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup, escape

from raftsched import ids
from raftsched.timing.zones import is_known_zone, load_zone
from raftsched.web import search
from raftsched.web.visit import Visit, has_failed

SHOWN_BYTES = 8000

_HEADLINE_LENGTH = 200
_MODULE = re.compile(r"^(?:[a-z_][a-z0-9_]*\.)+(?=[A-Z]\w*(?::|$))")
_UNITS_S = {"d": 86_400, "h": 3600, "min": 60}
_NOTHING = "\N{EN DASH}"
# A time in one of the API's explanations, with any countdown that follows it.
_TIME_IN_TEXT = re.compile(
    r"(?<= )([0-9]{4}-[0-9-]{5}T[0-9:]{8}Z)(?:, in [0-9]+(?: days?, [0-9]+)?[0-9:]{6})?"
)


# Rendering takes milliseconds, and far longer the first time, so it is kept off the event loop.
_thread = ThreadPoolExecutor(1, "raftsched-pages")


async def render(template: str, visit: Visit, status: int = 200, **values: Any) -> web.Response:
    def fill() -> str:
        return _templates.get_template(f"{template}.html").render(visit=visit, **values)

    text = await asyncio.get_running_loop().run_in_executor(_thread, fill)
    return web.Response(
        text=text, status=status, content_type="text/html", headers={"Cache-Control": "no-store"}
    )


def format_seconds(seconds: float) -> str:
    for unit, unit_s in _UNITS_S.items():
        if seconds >= unit_s * 1.5 or seconds == unit_s:
            return f"{round(seconds / unit_s, 1):,g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 1):.3g} ms"


def format_count(count: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{round(count, 2):.3g}"


def seconds_of(value: Duration | Timestamp) -> float:
    return value.seconds + value.nanos / 1e9


def _duration(value: Duration) -> str:
    return format_seconds(seconds_of(value)) if value.ByteSize() else _NOTHING


def _time(value: Timestamp | None) -> str:
    """A time in UTC, which `static/times.js` rewrites in the reader's zone."""
    if value is None or not value.ByteSize():
        return _NOTHING
    time = value.ToDatetime(UTC)
    return Markup('<time datetime="{}">{}</time>').format(time.isoformat(), f"{time:%F %T}")


def _age(value: Timestamp) -> str:
    """It goes by the node's clock, as the time itself does. The reader's may be wrong."""
    ahead_s = round(seconds_of(value) - datetime.now(UTC).timestamp())
    if not ahead_s:
        return "now"
    unit, unit_s = next(
        (each for each in _UNITS_S.items() if abs(ahead_s) >= each[1] * 1.5), ("s", 1)
    )
    length = f"{round(abs(ahead_s) / unit_s):,} {unit}"
    return f"in {length}" if ahead_s > 0 else f"{length} ago"


def _when(value: Timestamp | None) -> str:
    if value is None or not value.ByteSize():
        return _NOTHING
    html = Markup('<span class="when">{} <span class="age">{}</span></span>')
    return html.format(_time(value), _age(value))


def _in_zone(value: Timestamp, zone: str) -> str:
    if not (value.ByteSize() and is_known_zone(zone)):
        return ""
    time = value.ToDatetime(load_zone(zone))
    return f"{time:%a %b} {time.day}, {time:%T}".removesuffix(":00") + f" in {zone}"


def _with_times(text: str) -> str:
    """Escapes text, and shows the times in it as all others are."""

    def as_element(found: re.Match[str]) -> str:
        time = Timestamp()
        try:
            time.FromJsonString(found[1])
        except ValueError:  # It is a user's text, and only looks like a time.
            return found[0]
        return f"{_time(time)} ({_age(time)})"

    return Markup(_TIME_IN_TEXT.sub(as_element, str(escape(text))))


def _between(start: Timestamp, end: Timestamp) -> str:
    if not (start.ByteSize() and end.ByteSize()):
        return _NOTHING
    return format_seconds(max(seconds_of(end) - seconds_of(start), 0))


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def name_in(message: Message, field: str) -> str:
    """The name of an enum field's value, in lower case and without its prefix."""
    kind = message.DESCRIPTOR.fields_by_name[field].enum_type
    assert kind is not None
    prefix = kind.values[0].name.removesuffix("UNSPECIFIED")
    return str(kind.values_by_number[getattr(message, field)].name).removeprefix(prefix).lower()


def _headline(error: str) -> str:
    """An error's first line, without the module of its exception. The logs have all of it."""
    line = _MODULE.sub("", error.partition("\n")[0])
    return (
        line
        if len(line) <= _HEADLINE_LENGTH
        else f"{line[:_HEADLINE_LENGTH]}\N{HORIZONTAL ELLIPSIS}"
    )


def _body(data: bytes, most: int = SHOWN_BYTES) -> str:
    more = f"\n[{len(data) - most:,} more bytes]" if len(data) > most else ""
    return data[:most].decode(errors="backslashreplace") + more


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("raftsched.web"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.tests["failed"] = has_failed
_templates.globals |= {"new_id": ids.new_id, "searches": search}
_templates.filters |= {
    "age": _age,
    "body": _body,
    "counted": _counted,
    "duration": _duration,
    "format_seconds": format_seconds,
    "headline": _headline,
    "in_zone": _in_zone,
    "name_in": name_in,
    "number": "{:,}".format,
    "seconds": seconds_of,
    "sentence": lambda text: f"{text[:1].upper()}{text[1:]}.",
    "short": format_count,
    "time": _time,
    "until": _between,
    "when": _when,
    "with_times": _with_times,
    "words": lambda name: name.replace("_", " "),
}
