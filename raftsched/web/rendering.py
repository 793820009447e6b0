"""Renders the Jinja templates, with filters for numbers, times and durations. Text is escaped."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import jinja2
from aiohttp import web
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup

from raftsched.web.visit import Visit, has_failed

SHOWN_BYTES = 8000

_UNITS_S = {"d": 86_400, "h": 3600, "min": 60}
_NOTHING = "\N{EN DASH}"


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
    if value is None or not value.ByteSize():
        return _NOTHING
    time = value.ToDatetime(UTC)
    return Markup('<time datetime="{}">{}</time>').format(time.isoformat(), f"{time:%F %T}")


def _from_now(value: Timestamp) -> str:
    ahead_s = round(seconds_of(value) - datetime.now(UTC).timestamp())
    if not ahead_s:
        return "now"
    return f"in {format_seconds(ahead_s)}" if ahead_s > 0 else f"{format_seconds(-ahead_s)} ago"


def name_in(message: Message, field: str) -> str:
    """The name of an enum field's value, in lower case and without its prefix."""
    kind = message.DESCRIPTOR.fields_by_name[field].enum_type
    assert kind is not None
    prefix = kind.values[0].name.removesuffix("UNSPECIFIED")
    return str(kind.values_by_number[getattr(message, field)].name).removeprefix(prefix).lower()


def _body(data: bytes) -> str:
    more = f"\n[{len(data) - SHOWN_BYTES:,} more bytes]" if len(data) > SHOWN_BYTES else ""
    return data[:SHOWN_BYTES].decode(errors="backslashreplace") + more


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("raftsched.web"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.tests["failed"] = has_failed
_templates.filters |= {
    "body": _body,
    "duration": _duration,
    "from_now": _from_now,
    "headline": lambda error: error.partition("\n")[0][:120],
    "name_in": name_in,
    "number": "{:,}".format,
    "seconds": seconds_of,
    "short": format_count,
    "format_seconds": format_seconds,
    "time": _time,
}
