"""The SDK's side of task options: their static types, their checks and their form on the wire.

The options themselves are listed in `raftsched/task_options.py`. The checks of single values
here, such as `name_of`, also serve the SDK's other calls.
"""

import reprlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import datetime
from enum import StrEnum
from typing import Any, TypedDict, cast
from uuid import UUID

from raftsched import ids, limits
from raftsched.client.enums import Backoff, Priority, member_of, wire_name
from raftsched.client.values.times import Seconds, set_duration
from raftsched.errors import InvalidArgument
from raftsched.task_options import OPTIONS, Kind, Option
from raftsched.v1 import task_pb2

# An id or a key. A number or a UUID stands for its text.
Id = str | int | UUID

# The enumeration of each option whose kind is CHOICE, and its members by their number in the proto.
CHOICES: dict[str, type[StrEnum]] = {"priority": Priority, "backoff": Backoff}
_MEMBERS = {
    name: {
        getattr(task_pb2, wire_name(member)): member
        for member in members
        if member is not Backoff.NONE  # It is sent as max_attempts=1.
    }
    for name, members in CHOICES.items()
}


class RunOptions(TypedDict, total=False):
    """How a task is run. None takes the default."""

    queue: str | None
    priority: Priority | str | None
    max_attempts: int | None
    backoff: Backoff | str | None
    retry_delay: Seconds | None
    max_retry_delay: Seconds | None
    retry_jitter: float | None
    timeout: Seconds | None
    cancel_grace: Seconds | None
    max_lost_leases: int | None
    retention: Seconds | None
    at_most_once: bool | None
    exclusive: bool | None
    shards: int | None
    broadcast: bool | None
    labels: Mapping[str, str] | None
    content_type: str | None
    headers: Mapping[str, str] | None


class SubmitOptions(RunOptions, total=False):
    """The run options, and those that belong to one submission, such as its id and due time."""

    id: Id | None
    key: Id | None
    at: datetime | None
    delay: Seconds | None
    expires: datetime | None
    replace: bool
    max_delay: Seconds | None
    singleton: bool
    depends_on: Iterable[Id] | None
    jitter: Seconds | None
    traceparent: str | None
    tracestate: str | None


def text_of(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise _wrong(field, "a string", value)
    return value


def texts_of(value: object, field: str) -> list[str]:
    """One string stands for a list of one."""
    if not isinstance(value, Iterable):
        raise _wrong(field, "a list of strings", value)
    return [value] if isinstance(value, str) else [text_of(v, f"each of {field}") for v in value]


def name_of(value: object, field: str) -> str:
    ids.check_name(name := text_of(value, field), field)
    return name


def id_text(value: object, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    raise _wrong(field, "a string, an int or a UUID", value)


def id_texts(value: object, field: str) -> list[str]:
    """One id stands for a list of one."""
    if isinstance(value, Id):
        return [id_text(value, field)]
    # The bytes of an id would otherwise pass for a list of numbers.
    if not isinstance(value, Iterable) or isinstance(value, bytes):
        raise _wrong(field, "a list of ids", value)
    return [id_text(each, f"each of {field}") for each in value]


def id_of(value: object) -> str:
    ids.check_id(id := id_text(value, "id"))
    return id


def flag_of(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise _wrong(field, "true or false", value)
    return value


def set_labels(target: MutableMapping[str, str], labels: Mapping[str, str]) -> None:
    if not isinstance(labels, Mapping) or len(labels) > limits.MAX_LABELS:
        raise _wrong("labels", f"a mapping of at most {limits.MAX_LABELS} entries", labels)
    for name, value in labels.items():
        name_of(name, "the name of a label")
        target[name] = _short_text(value, f"labels[{name}]", limits.MAX_LABEL_VALUE_BYTES)


def checked_headers(headers: object) -> dict[str, str]:
    """Check the headers' names and values. One whose value is None is left out."""
    if not isinstance(headers, Mapping):
        raise _wrong("headers", "a mapping", headers)
    return {
        name_of(name, "the name of a header"): _short_text(
            value, f"headers[{name}]", limits.MAX_HEADERS_BYTES
        )
        for name, value in headers.items()
        if value is not None
    }


def set_headers(target: MutableMapping[str, str], headers: object) -> int:
    """Check headers and copy them to a message. Returns a bound on the bytes that they add."""
    checked = checked_headers(headers)
    size = sum(len(name) + len(value.encode()) for name, value in checked.items())
    if size > limits.MAX_HEADERS_BYTES:
        raise InvalidArgument(
            f"headers must be at most {limits.MAX_HEADERS_BYTES} bytes in all; got {size}"
        )
    target.update(checked)
    return size + 16 * len(checked)


def options_message(options: Mapping[str, Any]) -> task_pb2.TaskOptions:
    """Check run options and convert them to their message."""
    message = task_pb2.TaskOptions()
    for name, value in options.items():
        if (option := OPTIONS.get(name)) is None:
            known = ", ".join(SubmitOptions.__annotations__)
            raise InvalidArgument(f"there is no option {name!r}; the options are {known}")
        if value is None or name == "backoff":
            continue
        if check := _CHECKS.get(option.kind):
            setattr(message, name, check(value, option))
        elif name == "labels":
            set_labels(message.labels, value)
        elif name == "headers":
            set_headers(message.headers, value)
        else:
            set_duration(getattr(message, name), value, name)
    # Backoff comes last, because Backoff.NONE overrides max_attempts.
    if options.get("backoff") is not None:
        backoff = member_of(Backoff, options["backoff"], "backoff")
        if backoff is Backoff.NONE:
            message.max_attempts = 1
        else:
            message.backoff = task_pb2.Backoff.Value(wire_name(backoff))
    return message


def options_in(message: task_pb2.TaskOptions) -> RunOptions:
    """Convert a message back to the keyword arguments that `submit` takes."""
    options = {
        name: _READERS[option.kind](getattr(message, name), option, message)
        for name, option in OPTIONS.items()
    }
    return cast(RunOptions, options)


def _short_text(value: object, field: str, max_bytes: int) -> str:
    text = text_of(value, field)
    try:
        if len(text.encode()) <= max_bytes:
            return text
    except UnicodeEncodeError:
        pass
    raise _wrong(field, f"at most {max_bytes} bytes of UTF-8", value)


def _count(value: object, field: str, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise _wrong(field, f"a whole number from 1 to {most}", value)
    return value


def fraction_of(value: object, field: str) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise _wrong(field, "a number from 0 to 1", value)
    return value


def _wrong(field: str, rule: str, value: object) -> InvalidArgument:
    return InvalidArgument(f"{field} must be {rule}; got {reprlib.repr(value)}")


def _read_choice(number: int, option: Option, _: object) -> StrEnum | None:
    member = _MEMBERS[option.name].get(number)
    return member if member or option.queue_default else CHOICES[option.name](option.default)


# For each kind that the proto holds as a scalar: checks a value, and returns the field's value.
_CHECKS: dict[Kind, Callable[[Any, Option], object]] = {
    Kind.NAME: lambda value, option: name_of(value, option.name),
    Kind.TEXT: lambda value, option: _short_text(value, option.name, option.limit),
    Kind.CHOICE: lambda value, option: wire_name(
        member_of(CHOICES[option.name], value, option.name)
    ),
    Kind.COUNT: lambda value, option: _count(value, option.name, option.limit),
    Kind.FRACTION: lambda value, option: fraction_of(value, option.name),
    Kind.FLAG: lambda value, option: flag_of(value, option.name),
}
# For each kind: takes a field's value, its option and its message, and returns the SDK's value.
_READERS: dict[Kind, Callable[[Any, Option, Any], object]] = {
    Kind.NAME: lambda value, option, _: value or option.default,
    Kind.TEXT: lambda value, option, _: value or option.default,
    Kind.CHOICE: _read_choice,
    Kind.COUNT: lambda value, _, __: value or None,
    Kind.FRACTION: lambda value, option, message: value if message.HasField(option.name) else None,
    Kind.DURATION: lambda value, option, message: (
        value.ToTimedelta() if message.HasField(option.name) else None
    ),
    Kind.FLAG: lambda value, _, __: value,
    Kind.LABELS: lambda value, _, __: dict(sorted(value.items())),
    Kind.HEADERS: lambda value, _, __: dict(sorted(value.items())) or None,
}
