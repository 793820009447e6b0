"""Between the API's task options and the spec that is stored. Both ways are cached by content."""

from functools import lru_cache

from google.protobuf.duration_pb2 import Duration
from msgspec import Raw, json, structs

from raftsched import limits
from raftsched.core.api import (
    FIELDS,
    NO_DEFAULTS,
    QUEUES,
    Compared,
    Defaults,
    Mode,
    ModeKind,
    Priority,
    Spec,
    decode_spec,
    unset_bits,
    unset_fields,
    with_defaults,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.node.node import Node
from raftsched.v1 import task_pb2 as pb

_DURATIONS = "retry_delay", "max_retry_delay", "timeout", "cancel_grace", "retention"
_COUNTS = "max_attempts", "max_lost_leases"
# The options that a queue can set, by their fields in a spec.
_INHERITED = {field: field.removesuffix("_us").removeprefix("doubling_") for field in FIELDS}
# The field of a spec that holds each option. Labels are compared one by one.
_FIELD_OF = {
    **{
        option: option for option in ("queue", "priority", "retry_jitter", "content_type", *_COUNTS)
    },
    **{option: option for option in ("at_most_once", "exclusive")},
    **{option: f"{option}_us" for option in _DURATIONS},
    "backoff": "doubling_backoff",
    "shards": "mode",
    "broadcast": "mode",
}
_CACHED = 4096


def spec_for(tenant: str, task_type: str, serialized: bytes, keyed: bool) -> bytes:
    """The spec for an encoded TaskOptions, as sent: its queue's defaults are yet to come."""
    # Only unknown fields can make them this long, and the cache must not keep those.
    parse = _parse if len(serialized) < 8 * limits.KIB else _parse.__wrapped__
    return parse(tenant, task_type, serialized, keyed)


def with_compared_options(encoded: bytes, serialized: bytes) -> bytes:
    """Notes in a spec which of its options a repeat must match, from an encoded ComparedOptions."""
    add = _add_compared if len(serialized) < 8 * limits.KIB else _add_compared.__wrapped__
    return add(encoded, serialized)


@lru_cache(_CACHED)
def _add_compared(encoded: bytes, serialized: bytes) -> bytes:
    spec, given = decode_spec(encoded), pb.ComparedOptions.FromString(serialized)
    if unknown := set(given.names) - _FIELD_OF.keys():
        raise InvalidArgument(
            f"compared_options.names may hold {', '.join(_FIELD_OF)}; got {min(unknown)[:64]!r}"
        )
    if not set(given.label_names) <= dict(spec.labels).keys():
        raise InvalidArgument("compared_options.label_names may name only the task's own labels")
    names = sorted({_FIELD_OF[name] for name in given.names})
    compared = Compared(tuple(names), tuple(sorted(set(given.label_names))))
    return structs.replace(spec, compared=compared).encode()


def run_spec(encoded: bytes, params: bytes) -> bytes:
    """Makes a spec that of a run, of the workflow that its type names."""
    if (spec := decode_spec(encoded)).mode is not None:
        raise InvalidArgument("shards and broadcast are for a workflow's steps, not for its run")
    try:
        json.decode(params.decode() or "{}", type=dict[str, Raw])
    except (ValueError, RecursionError):
        raise InvalidArgument("payload must be a JSON object, with the run's parameters") from None
    return spec.as_run().encode()


def queue_defaults(node: Node, encoded: bytes) -> Defaults:
    """The node's settings must be loaded."""
    spec = decode_spec(encoded)
    queue = node.settings.of(QUEUES).get((spec.tenant, spec.queue))
    return queue.defaults if queue else NO_DEFAULTS


def with_queue_defaults(node: Node, encoded: bytes) -> bytes:
    defaults = queue_defaults(node, encoded)
    return encoded if defaults == NO_DEFAULTS else with_defaults(encoded, defaults)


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
        mode=_mode_of(options),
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
    spec.unset = unset_bits([field for field, option in _INHERITED.items() if option in given])
    return spec.encode()


def _mode_of(options: pb.TaskOptions) -> Mode | None:
    if shards := fields.number(options.shards, "shards", 0, limits.MAX_CHILDREN):
        if options.broadcast:
            raise InvalidArgument("shards and broadcast exclude each other")
        return Mode(ModeKind.SHARDED, shards)
    return Mode(ModeKind.BROADCAST) if options.broadcast else None


@lru_cache(_CACHED)
def options_as_sent(encoded: bytes) -> pb.TaskOptions:
    """Without those that are left to the queue. Shared, like the next."""
    options = pb.TaskOptions.FromString(options_of(encoded).SerializeToString())
    for field in unset_fields(decode_spec(encoded).unset):
        options.ClearField(_INHERITED[field])  # type: ignore[arg-type]
    return options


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
        labels={k: v for k, v in spec.labels if not (spec.is_run and k == limits.WORKFLOW_LABEL)},
        shards=spec.shards,
        broadcast=spec.mode == Mode(ModeKind.BROADCAST),
        content_type=spec.content_type,
    )


def duration(duration_us: int) -> Duration:
    message = Duration()
    message.FromMicroseconds(duration_us)
    return message
