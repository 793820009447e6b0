"""The records of settings and usage. A setting that is None is not set."""

from dataclasses import dataclass, fields
from datetime import date, timedelta
from typing import Any, Self

from google.protobuf.duration_pb2 import Duration

from raftsched.client.enums import Backoff, OnDeadLetter, member_at
from raftsched.client.values.rates import format_rate
from raftsched.v1 import queue_service_pb2, task_pb2, tenant_service_pb2


@dataclass(frozen=True, slots=True)
class _Settings:
    name: str
    version: int
    source: str | None
    max_running: int | None
    rate: str | None  # such as 100/s
    burst: int | None
    weight: int

    @classmethod
    def of(cls, message: Any) -> Self:
        values: dict[str, Any] = {"version": 0, "paused": False, "ordered": False}
        values["on_dead_letter"] = OnDeadLetter.HOLD
        for field, value in message.ListFields():
            if isinstance(value, queue_service_pb2.Rate):
                values[field.name.replace("rate", "burst")] = value.burst
                value = format_rate(value.count, value.period.ToMicroseconds())
            elif isinstance(value, Duration):
                value = value.ToTimedelta()
            elif field.name == "backoff":
                value = Backoff.FIXED if value == task_pb2.BACKOFF_FIXED else Backoff.EXPONENTIAL
            elif field.name == "on_dead_letter":
                value = member_at(OnDeadLetter, value)
            values[field.name] = value
        known: list[Any] = [values.get(field.name) for field in fields(cls)]
        return cls(*known)


@dataclass(frozen=True, slots=True)
class TypeSettings(_Settings):
    """A task type's limits, which apply across all of its tenant's queues."""


@dataclass(frozen=True, slots=True)
class QueueSettings(_Settings):
    """A queue's limits, and the defaults for its tasks. None means not set."""

    key_max_running: int | None
    key_rate: str | None
    key_burst: int | None
    paused: bool
    max_attempts: int | None
    backoff: Backoff | None
    retry_delay: timedelta | None
    max_retry_delay: timedelta | None
    retry_jitter: float | None
    timeout: timedelta | None
    retention: timedelta | None
    jitter: timedelta | None
    lateness_budget: timedelta | None
    failure_budget: float | None
    ordered: bool = False
    on_dead_letter: OnDeadLetter = OnDeadLetter.HOLD


@dataclass(frozen=True, slots=True)
class TenantSettings(_Settings):
    """A tenant's limits and quotas. None means no limit."""

    submit_rate: str | None
    submit_burst: int | None
    max_pending: int | None
    max_stored_bytes: int | None
    max_schedules: int | None
    max_lanes: int | None


@dataclass(frozen=True, slots=True)
class Holdings:
    """How much a tenant has now of each thing that a quota can limit."""

    pending: int
    stored_bytes: int
    schedules: int
    lanes: int

    @classmethod
    def of(cls, held: tenant_service_pb2.GetHoldingsResponse) -> Self:
        return cls(held.pending, held.stored_bytes, held.schedules, held.lanes)


@dataclass(frozen=True, slots=True)
class Usage:
    """What one tenant used on one day, in UTC."""

    day: date
    tenant: str
    tasks: int
    attempts: int
    run_seconds: float
    bytes: int

    @classmethod
    def of(cls, row: tenant_service_pb2.Usage) -> Self:
        day = date.fromisoformat(row.day)
        return cls(day, row.tenant, row.tasks, row.attempts, row.run_seconds, row.bytes)
