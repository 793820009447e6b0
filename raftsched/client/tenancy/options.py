"""The settings of tenants, queues and task types: their names, validation and wire form."""

import reprlib
from collections.abc import Mapping
from typing import Any, TypedDict

from raftsched import limits
from raftsched.client.enums import Backoff, OnDeadLetter, member_of
from raftsched.client.tasks.options import (
    RunOptions,
    flag_of,
    fraction_of,
    options_message,
    text_of,
)
from raftsched.client.values.rates import parse_rate
from raftsched.client.values.times import Seconds, set_duration
from raftsched.errors import InvalidArgument


class TypeOptions(TypedDict, total=False):
    """The settings of a task type. One that is left out stays as it is, and None clears it.

    A burst can be set only together with its rate.
    """

    max_running: int | None
    rate: str | None
    burst: int | None
    weight: int | None
    source: str | None


class QueueOptions(TypeOptions, total=False):
    """The settings of a queue: limits for it and for each key, and defaults for its tasks."""

    key_max_running: int | None
    key_rate: str | None
    key_burst: int | None
    paused: bool | None
    ordered: bool | None
    on_dead_letter: OnDeadLetter | str | None
    max_attempts: int | None
    backoff: Backoff | str | None
    retry_delay: Seconds | None
    max_retry_delay: Seconds | None
    retry_jitter: float | None
    timeout: Seconds | None
    retention: Seconds | None
    jitter: Seconds | None
    lateness_budget: Seconds | None
    failure_budget: float | None


class TenantOptions(TypeOptions, total=False):
    """The settings of a tenant: limits on running its tasks, and its quotas."""

    submit_rate: str | None
    submit_burst: int | None
    max_pending: int | None
    max_stored_bytes: int | None
    max_schedules: int | None
    max_lanes: int | None


_MOST = {
    "weight": limits.MAX_WEIGHT,
    "max_lanes": limits.MAX_LANE_QUOTA,
    **dict.fromkeys(["max_pending", "max_stored_bytes", "max_schedules"], 2**53),
}


def write_options(request: Any, kind: type, options: Mapping[str, Any]) -> None:
    """Fill in an update request's settings and field mask. `kind` is one of the classes above."""
    for name in options:
        if name not in kind.__annotations__:
            known = ", ".join(kind.__annotations__)
            raise InvalidArgument(f"there is no setting {name!r}; the settings are {known}")
    defaults = options_message(
        {n: v for n, v in options.items() if n in RunOptions.__annotations__}
    )
    for field, value in defaults.ListFields():
        if field.message_type:
            getattr(request.settings, field.name).CopyFrom(value)
            getattr(request.settings, field.name).SetInParent()
        else:
            setattr(request.settings, field.name, value)
    for name, value in options.items():
        if name.endswith("burst"):
            rate = name.replace("burst", "rate")
            if rate not in options or (value is not None and options[rate] is None):
                raise InvalidArgument(f"{name} can be set only together with {rate}")
        if value is not None and name not in RunOptions.__annotations__:
            _write(request.settings, name, value)
    named = {name for name in options if not name.endswith("burst")}
    # The mask includes derived fields too: `backoff="none"` is written as `max_attempts=1`.
    request.update_mask.paths[:] = sorted(
        named | {field.name for field, _ in defaults.ListFields()}
    )


def _write(settings: Any, name: str, value: Any) -> None:
    if name.endswith("rate"):
        rate = getattr(settings, name)
        rate.count, period_us = parse_rate(value, name)
        rate.period.FromMicroseconds(period_us)
    elif name.endswith("burst"):
        getattr(settings, name.replace("burst", "rate")).burst = _count(value, name)
    elif name in ("jitter", "lateness_budget"):
        set_duration(getattr(settings, name), value, name)
    elif name == "failure_budget":
        settings.failure_budget = fraction_of(value, name)
    elif name in ("paused", "ordered"):
        setattr(settings, name, flag_of(value, name))
    elif name == "on_dead_letter":
        settings.on_dead_letter = f"ON_DEAD_LETTER_{member_of(OnDeadLetter, value, name).name}"
    elif name == "source":
        settings.source = text_of(value, name)
    else:
        setattr(settings, name, _count(value, name))


def _count(value: object, name: str) -> int:
    """Check a count. Zero is refused, since it could mean either no limit or no work."""
    most = _MOST.get(name, limits.MAX_LIMIT)
    if type(value) is not int or not 1 <= value <= most:
        raise InvalidArgument(
            f"{name} must be a whole number from 1 to {most}; got {reprlib.repr(value)}"
        )
    return value
