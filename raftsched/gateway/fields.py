"""Validates and converts single fields of a request. Each error names the field and the rule."""

import base64
import re
from collections.abc import Mapping, Sized

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import ids, limits
from raftsched.errors import FailedPrecondition, InvalidArgument

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_NANOS = 1_000_000_000


def name(value: str, field: str, default: str = "") -> str:
    ids.check_name(value or default, field)
    return value or default


def tenant(value: str) -> str:
    return name(value, "tenant", limits.DEFAULT_TENANT)


def text(value: str, field: str, max_bytes: int) -> str:
    if len(value) > max_bytes or len(value.encode()) > max_bytes or _CONTROL.search(value):
        raise InvalidArgument(
            f"{field} must be at most {max_bytes} bytes, without control characters"
        )
    return value


def truncate(value: str, max_bytes: int) -> str:
    return value.encode()[:max_bytes].decode(errors="ignore")


def number(value: int, field: str, low: int, high: int) -> int:
    if not low <= value <= high:
        raise InvalidArgument(f"{field} must be from {low} to {high}; got {value}")
    return value


def batch(items: Sized, field: str, most: int = limits.MAX_BATCH_ITEMS) -> None:
    if len(items) > most:
        raise InvalidArgument(f"{field} may hold at most {most} items; got {len(items)}")


def duration_us(
    value: Duration, field: str, low_us: int = 0, high_us: int = limits.MAX_DURATION_US
) -> int:
    total_us = _microseconds(value.seconds, value.nanos)
    if not low_us <= total_us <= high_us or abs(value.nanos) >= _NANOS:
        raise InvalidArgument(
            f"{field} must be from {_format_duration(low_us)} to {_format_duration(high_us)};"
            f" got {_format_duration(total_us)}"
        )
    return total_us


def time_us(value: Timestamp, field: str) -> int:
    """Microseconds since the epoch. The result is at least 1, since stored zero means unset."""
    nanos = value.nanos
    total_us = _microseconds(value.seconds, nanos)
    if not 0 <= total_us < limits.LATEST_TIME_US or not 0 <= nanos < _NANOS:
        raise InvalidArgument(f"{field} must be a time in the years 1970 to 8999")
    return total_us or 1


def time_or_age_us(
    message: Message, time_field: str, age_field: str, now_us: int, path: str = ""
) -> int:
    """The time that either of two fields gives, or zero if neither is set."""
    if not message.HasField(age_field):
        is_set = message.HasField(time_field)
        return time_us(getattr(message, time_field), path + time_field) if is_set else 0
    if message.HasField(time_field):
        raise InvalidArgument(f"{path}{time_field} and {path}{age_field} exclude each other")
    return max(now_us - duration_us(getattr(message, age_field), path + age_field), 1)


def wait_s(value: Duration | None) -> float:
    wait_us = limits.DEFAULT_WAIT_US if value is None else duration_us(value, "wait")
    return min(wait_us, limits.MAX_WAIT_US) / limits.SECOND_US


def labels(value: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    batch(value, "labels", limits.MAX_LABELS)
    return tuple(
        (name(label, "a label's name"), text(each, f"label {label}", limits.MAX_LABEL_VALUE_BYTES))
        for label, each in sorted(value.items())
    )


def headers(value: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    size = sum(len(header.encode()) + len(each.encode()) for header, each in value.items())
    if size > limits.MAX_HEADERS_BYTES:
        raise InvalidArgument(
            f"headers must be at most {limits.MAX_HEADERS_BYTES} bytes in all; got {size}"
        )
    return tuple((name(header, "a header's name"), each) for header, each in sorted(value.items()))


def headers_allowed(has_headers: object, format_version: int) -> None:
    """Refuse headers while some node might not know how to store them."""
    if has_headers and format_version < 2:
        raise FailedPrecondition(
            "headers need format 2, which the cluster uses once all its nodes are upgraded",
            "UPGRADE_PENDING",
        )


def page_size(value: int) -> int:
    number(value, "page_size", 0, 2**31)
    return min(value or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)


def page_token(last: str | None) -> str:
    """Encodes the last name that a page examined. None means that there is no next page."""
    return "" if last is None else base64.urlsafe_b64encode(last.encode()).decode()


def page_start(token: str) -> str:
    """Decodes a page token into the name after which the page starts."""
    try:
        return text(base64.b64decode(token, b"-_", True).decode(), "", limits.MAX_ID_BYTES)
    except ValueError:
        raise InvalidArgument("page_token must be a next_page_token from this call") from None


def _microseconds(seconds: int, nanos: int) -> int:
    """Rounds up, so that no task runs early."""
    return seconds * limits.SECOND_US - (-nanos // 1000)


def _format_duration(duration_us: int) -> str:
    if duration_us >= limits.DAY_US:
        return f"{duration_us / limits.DAY_US:g} days"
    return f"{duration_us / limits.SECOND_US:g} s"
