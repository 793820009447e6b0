"""Converts the API's `TaskOptions` to the stored `Spec`, checking them, and back again.

The options are listed in `raftsched/task_options.py`. Most tasks share their options, so both
directions are cached by content.
"""

from functools import lru_cache
from typing import Any

from google.protobuf.duration_pb2 import Duration
from msgspec import Raw, json, structs

from raftsched import limits
from raftsched.core.api import (
    NO_DEFAULTS,
    QUEUES,
    ChosenOptions,
    Defaults,
    Mode,
    ModeKind,
    Spec,
    decode_spec,
    unset_bits,
    unset_fields,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.node.node import Node
from raftsched.task_options import OPTIONS, Kind, Option
from raftsched.v1 import task_pb2 as pb

# The field of a spec that holds each option. A repeat compares labels singly and headers not at
# all, so those are left out.
_FIELD_OF = {
    name: option.spec_field for name, option in OPTIONS.items() if name not in ("labels", "headers")
}
_DURATIONS = [name for name, option in OPTIONS.items() if option.kind is Kind.DURATION]
_HIGHEST_CHOICE = {
    field.name: max(field.enum_type.values_by_number)
    for field in pb.TaskOptions.DESCRIPTOR.fields
    if field.enum_type
}
_CACHED = 4096


def spec_for(tenant: str, task_type: str, serialized: bytes, keyed: bool) -> bytes:
    """Check an encoded TaskOptions and return its spec, without the queue's defaults."""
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
    compared = ChosenOptions(tuple(names), tuple(sorted(set(given.label_names))))
    return structs.replace(spec, compared=compared).encode()


def run_spec(encoded: bytes, params: bytes) -> bytes:
    """Turn a spec into the spec of a run of the workflow that its type names."""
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


@lru_cache(_CACHED)
def _parse(tenant: str, task_type: str, serialized: bytes, keyed: bool) -> bytes:
    options = pb.TaskOptions.FromString(serialized)
    spec = Spec(tenant, fields.name(task_type, "type"), keyed=keyed, mode=_mode_of(options))
    given = set()
    for field, value in options.ListFields():
        option = OPTIONS[field.name]
        if (spec_field := option.spec_field) != "mode":
            setattr(spec, spec_field, _stored_value(option, value))
            given.add(spec_field)
    if spec.max_retry_delay_us < spec.retry_delay_us:
        if "max_retry_delay_us" not in given:
            spec.max_retry_delay_us = spec.retry_delay_us
        elif "retry_delay_us" not in given:
            spec.retry_delay_us = spec.max_retry_delay_us
        else:
            raise InvalidArgument("max_retry_delay must not be less than retry_delay")
    spec.unset = unset_bits(given)
    return spec.encode()


def _stored_value(option: Option, value: Any) -> object:
    """Check the value that a request gives an option, and convert it to what a spec holds."""
    name = option.name
    match option.kind:
        case Kind.DURATION:
            return fields.duration_us(value, name)
        case Kind.COUNT:
            return fields.number(value, name, 1, option.limit)
        case Kind.NAME:
            return fields.name(value, name)
        case Kind.TEXT:
            return fields.text(value, name, option.limit)
        case Kind.LABELS:
            return fields.labels(value)
        case Kind.HEADERS:
            return fields.headers(value)
        case Kind.FLAG:
            return value
        case Kind.FRACTION:
            if not 0 <= value <= 1:
                raise InvalidArgument(f"{name} must be from 0 to 1; got {value}")
            return value
        case Kind.CHOICE:
            number = fields.number(value, name, 0, _HIGHEST_CHOICE[name])
            return number != pb.BACKOFF_FIXED if name == "backoff" else number


def _mode_of(options: pb.TaskOptions) -> Mode | None:
    if shards := fields.number(options.shards, "shards", 0, limits.MAX_CHILDREN):
        if options.broadcast:
            raise InvalidArgument("shards and broadcast exclude each other")
        return Mode(ModeKind.SHARDED, shards)
    return Mode(ModeKind.BROADCAST) if options.broadcast else None


@lru_cache(_CACHED)
def options_as_sent(encoded: bytes) -> pb.TaskOptions:
    """Like `options_of`, but without the options that the task left to its queue."""
    options = pb.TaskOptions.FromString(options_of(encoded).SerializeToString())
    unset = unset_fields(decode_spec(encoded).unset)
    for name, field in _FIELD_OF.items():
        if field in unset:
            options.ClearField(name)  # type: ignore[arg-type]
    return options


@lru_cache(_CACHED)
def options_of(encoded: bytes) -> pb.TaskOptions:
    """The options in a spec. The message is cached, so callers must not change it."""
    spec = decode_spec(encoded)
    values = {name: getattr(spec, field) for name, field in _FIELD_OF.items()}
    for name in _DURATIONS:
        values[name] = duration(values[name])
    # A spec holds these in another form than the API does.
    values["backoff"] = pb.BACKOFF_EXPONENTIAL if spec.doubling_backoff else pb.BACKOFF_FIXED
    values["shards"] = spec.shards
    values["broadcast"] = spec.mode == Mode(ModeKind.BROADCAST)
    values["labels"], values["headers"] = dict(spec.labels), dict(spec.headers)
    if spec.is_run:
        values["labels"].pop(limits.WORKFLOW_LABEL, None)
    return pb.TaskOptions(**values)


def duration(duration_us: int) -> Duration:
    message = Duration()
    message.FromMicroseconds(duration_us)
    return message
