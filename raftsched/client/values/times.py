"""Checks datetimes and durations, and converts them to and from protobuf's."""

import reprlib
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import limits
from raftsched.errors import InvalidArgument

Seconds: TypeAlias = timedelta | float
# A number is not an age here, since it could as well be a Unix time.
TimeOrAge: TypeAlias = datetime | timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_DAY = limits.LATEST_TIME_US // limits.DAY_US
_LONGEST_S = limits.MAX_DURATION_US // limits.SECOND_US


def seconds_of(value: Seconds, field: str) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidArgument(
            f"{field} must be a timedelta or a number of seconds; got {reprlib.repr(value)}"
        )
    if not 0 <= seconds <= _LONGEST_S:
        longest = limits.MAX_DURATION_US // limits.DAY_US
        raise InvalidArgument(f"{field} must be from 0 to {longest} days; got {seconds} s")
    return seconds


def set_duration(target: Duration, value: Seconds, field: str) -> None:
    microseconds = round(seconds_of(value, field) * limits.SECOND_US)
    target.seconds, target.nanos = divmod(microseconds * 1000, 10**9)


def set_instant(target: Timestamp, value: datetime, field: str) -> None:
    """Check and set a time. Timestamp.FromDatetime is slower, and takes a naive time as UTC."""
    if not isinstance(value, datetime):
        raise InvalidArgument(f"{field} must be a datetime; got {reprlib.repr(value)}")
    try:
        since_epoch = value - _EPOCH
    except TypeError:
        raise InvalidArgument(
            f"{field} must have a time zone, such as tzinfo=datetime.UTC; got {value.isoformat()}"
        ) from None
    if not 0 <= since_epoch.days < _LATEST_DAY:
        raise InvalidArgument(f"{field} must be in the years 1970 to 8999; got {value.isoformat()}")
    target.seconds = since_epoch.days * 86_400 + since_epoch.seconds
    target.nanos = since_epoch.microseconds * 1000


def set_time_or_age(time: Timestamp, age: Duration, value: TimeOrAge, field: str) -> None:
    """Set one of two fields. An age is sent as it is, so that the cluster's clock resolves it."""
    if isinstance(value, timedelta):
        set_duration(age, value, f"{field}, as an age,")
    elif isinstance(value, datetime):
        set_instant(time, value, field)
    else:
        raise InvalidArgument(
            f"{field} must be a datetime, or an age as a timedelta; got {reprlib.repr(value)}"
        )


def instant_of(timestamp: Timestamp) -> datetime:
    return _EPOCH + timedelta(0, timestamp.seconds, timestamp.nanos // 1000)


def optional_instant(message: Any, field: str) -> datetime | None:
    return instant_of(getattr(message, field)) if message.HasField(field) else None
