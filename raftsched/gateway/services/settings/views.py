"""Converts settings between their flat proto messages and the nested structs that are stored."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import Message

from raftsched import limits
from raftsched.core.api import Rate, Settings
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.services.tasks.specs import duration
from raftsched.v1 import queue_service_pb2 as pb
from raftsched.v1 import task_pb2


class SettingField(NamedTuple):
    """How one field of a proto message is validated, stored and shown."""

    path: str  # a dotted path in the stored settings
    parse: Callable[[Any, str], object]  # Gets the value and the field's name.
    show: Callable[[Any], object] = lambda value: value


def parse(
    kind: type[Settings], table: Mapping[str, SettingField], given: Message, mask: Sequence[str]
) -> tuple[Settings, list[str]]:
    """Returns the new values, and the paths of the settings that the update sets or clears."""
    present = {field.name: value for field, value in given.ListFields() if field.name in table}
    fields.batch(mask, "update_mask", len(table))
    names = list(table if list(mask) == ["*"] else mask or present)
    values: dict[str, Any] = {}
    for name in names:
        if name not in table:
            raise InvalidArgument(
                f"update_mask may name only {', '.join(table)}; got {name[:40]!r}"
            )
        if name in present:
            group, _, leaf = table[name].path.rpartition(".")
            holder = values.setdefault(group, {}) if group else values
            holder[leaf] = table[name].parse(present[name], name)
    return msgspec.convert(values, kind, from_attributes=True), [table[n].path for n in names]


def show(table: Mapping[str, SettingField], settings: object) -> dict[str, Any]:
    stored = {name: attrgetter(field.path)(settings) for name, field in table.items()}
    return {name: table[name].show(value) for name, value in stored.items() if value is not None}


def _count(path: str, most: int, least: int = 0) -> SettingField:
    return SettingField(path, lambda value, name: fields.number(value, name, least, most))


def _duration(path: str) -> SettingField:
    return SettingField(path, fields.duration_us, duration)


def _rate(path: str) -> SettingField:
    def parse_rate(rate: pb.Rate, name: str) -> Rate:
        count, period_us = fields.number(rate.count, name, 1, limits.MAX_LIMIT), limits.SECOND_US
        if rate.HasField("period"):
            bounds_us = limits.MILLISECOND_US, limits.MAX_RATE_PERIOD_US
            period_us = fields.duration_us(rate.period, f"{name}'s period", *bounds_us)
        burst = fields.number(rate.burst, name.replace("rate", "burst"), 0, limits.MAX_LIMIT)
        one_second = min(max(count * limits.SECOND_US // period_us, 1), limits.MAX_LIMIT)
        return Rate(count, period_us, burst or one_second)

    def show_rate(rate: Rate) -> pb.Rate:
        return pb.Rate(count=rate.count, period=duration(rate.period_us), burst=rate.burst)

    return SettingField(path, parse_rate, show_rate)


def _fraction(value: float, name: str) -> float:
    if not 0 <= value <= 1:
        raise InvalidArgument(f"{name} must be from 0 to 1; got {value}")
    return value


TYPE_FIELDS = {
    "source": SettingField(
        "source", lambda value, name: fields.text(value, name, limits.MAX_ID_BYTES)
    ),
    "max_running": _count("limits.max_running", limits.MAX_LIMIT),
    "rate": _rate("limits.rate"),
    "weight": _count("weight", limits.MAX_WEIGHT, least=1),
}
QUEUE_FIELDS = TYPE_FIELDS | {
    "key_max_running": _count("key_limits.max_running", limits.MAX_LIMIT),
    "key_rate": _rate("key_limits.rate"),
    "paused": SettingField("paused", lambda value, _: value),
    "ordered": SettingField("ordered", lambda value, _: value),
    "on_dead_letter": SettingField(
        "passes_dead_letters",
        lambda value, name: fields.number(value, name, 1, 2) == pb.ON_DEAD_LETTER_CONTINUE,
        lambda passes: pb.ON_DEAD_LETTER_CONTINUE if passes else pb.ON_DEAD_LETTER_HOLD,
    ),
    "max_attempts": _count("defaults.max_attempts", limits.MAX_ATTEMPTS, least=1),
    "backoff": SettingField(
        "defaults.doubling_backoff",
        lambda value, name: fields.number(value, name, 1, 2) != task_pb2.BACKOFF_FIXED,
        lambda doubling: task_pb2.BACKOFF_EXPONENTIAL if doubling else task_pb2.BACKOFF_FIXED,
    ),
    "retry_delay": _duration("defaults.retry_delay_us"),
    "max_retry_delay": _duration("defaults.max_retry_delay_us"),
    "retry_jitter": SettingField("defaults.retry_jitter", _fraction),
    "timeout": _duration("defaults.timeout_us"),
    "retention": _duration("defaults.retention_us"),
    "jitter": _duration("defaults.jitter_us"),
    "lateness_budget": SettingField(
        "lateness_budget_us",
        lambda value, name: fields.duration_us(value, name, limits.MILLISECOND_US),
        duration,
    ),
    "failure_budget": SettingField("failure_budget", _fraction),
}
TENANT_FIELDS = TYPE_FIELDS | {
    "submit_rate": _rate("quotas.submit_rate"),
    "max_pending": _count("quotas.max_pending", 2**53),
    "max_stored_bytes": _count("quotas.max_stored_bytes", 2**53),
    "max_schedules": _count("quotas.max_schedules", 2**53),
    "max_lanes": _count("quotas.max_lanes", limits.MAX_LANE_QUOTA),
}
