"""Between the API's task options and the spec that is stored. Both ways are cached by content."""

from functools import lru_cache

from google.protobuf.duration_pb2 import Duration

from raftsched import limits
from raftsched.core.spec import Priority, Spec, decode_spec
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.v1 import task_pb2 as pb

_DURATIONS = "retry_delay", "max_retry_delay", "timeout", "cancel_grace", "retention"
_COUNTS = "max_attempts", "max_lost_leases"
_CACHED = 4096


def spec_for(tenant: str, task_type: str, serialized: bytes, keyed: bool) -> bytes:
    """The spec for an encoded TaskOptions."""
    # Only unknown fields can make them this long, and the cache must not keep those.
    parse = _parse if len(serialized) < 8 * limits.KIB else _parse.__wrapped__
    return parse(tenant, task_type, serialized, keyed)


@lru_cache(_CACHED)
def _parse(tenant: str, task_type: str, serialized: bytes, keyed: bool) -> bytes:
    options = pb.TaskOptions.FromString(serialized)
    spec = Spec(
        tenant,
        fields.name(task_type, "type"),
        fields.name(options.queue, "queue", limits.DEFAULT_QUEUE),
        Priority(fields.number(options.priority, "priority", 0, Priority.LOW) or Priority.NORMAL),
        doubling_backoff=fields.number(options.backoff, "backoff", 0, 2) != pb.BACKOFF_FIXED,
        at_most_once=options.at_most_once,
        exclusive=options.exclusive,
        keyed=keyed,
        content_type=fields.text(options.content_type, "content_type", limits.MAX_NAME_BYTES)
        or limits.DEFAULT_CONTENT_TYPE,
        labels=fields.labels(options.labels),
    )
    given = {field.name: value for field, value in options.ListFields()}
    for field in _DURATIONS:
        if field in given:
            setattr(spec, f"{field}_us", fields.duration_us(given[field], field))
    for field in _COUNTS:
        if field in given:
            setattr(spec, field, fields.number(given[field], field, 1, limits.MAX_ATTEMPTS))
    spec.retry_jitter = given.get("retry_jitter", spec.retry_jitter)
    if not 0 <= spec.retry_jitter <= 1:
        raise InvalidArgument(f"retry_jitter must be from 0 to 1; got {spec.retry_jitter}")
    if spec.max_retry_delay_us < spec.retry_delay_us:
        if "max_retry_delay" not in given:
            spec.max_retry_delay_us = spec.retry_delay_us
        elif "retry_delay" not in given:
            spec.retry_delay_us = spec.max_retry_delay_us
        else:
            raise InvalidArgument("max_retry_delay must not be less than retry_delay")
    return spec.encode()


@lru_cache(_CACHED)
def options_of(encoded: bytes) -> pb.TaskOptions:
    """Shared between callers, which must not change it."""
    spec = decode_spec(encoded)
    return pb.TaskOptions(
        queue=spec.queue,
        priority=pb.Priority.ValueType(spec.priority),
        max_attempts=spec.max_attempts,
        backoff=pb.BACKOFF_EXPONENTIAL if spec.doubling_backoff else pb.BACKOFF_FIXED,
        retry_delay=duration(spec.retry_delay_us),
        max_retry_delay=duration(spec.max_retry_delay_us),
        retry_jitter=spec.retry_jitter,
        timeout=duration(spec.timeout_us),
        cancel_grace=duration(spec.cancel_grace_us),
        max_lost_leases=spec.max_lost_leases,
        retention=duration(spec.retention_us),
        at_most_once=spec.at_most_once,
        exclusive=spec.exclusive,
        labels=dict(spec.labels),
        content_type=spec.content_type,
    )


def duration(duration_us: int) -> Duration:
    message = Duration()
    message.FromMicroseconds(duration_us)
    return message
