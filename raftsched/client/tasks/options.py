"""The options of a submission: their names, their rules and their form on the wire."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import datetime
from typing import Any, TypedDict
from uuid import UUID

from raftsched import ids, limits
from raftsched.client.enums import Backoff, Priority, member_of, wire_name
from raftsched.client.values.times import Seconds, set_duration
from raftsched.errors import InvalidArgument
from raftsched.v1 import task_pb2

# An id or a key. A number or a UUID stands for its text.
Id = str | int | UUID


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


class SubmitOptions(RunOptions, total=False):
    """Those, and what sets one task apart from others of its type."""

    id: Id | None
    key: Id | None
    at: datetime | None
    delay: Seconds | None
    expires: datetime | None
    replace: bool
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


def options_message(options: Mapping[str, Any]) -> task_pb2.TaskOptions:
    message = task_pb2.TaskOptions()
    for name, value in options.items():
        if name not in RunOptions.__optional_keys__:
            known = ", ".join(SubmitOptions.__annotations__)
            raise InvalidArgument(f"there is no option {name!r}; the options are {known}")
        if value is None or name == "backoff":
            continue
        if name in _SCALARS:
            setattr(message, name, _SCALARS[name](value, name))
        elif name == "labels":
            set_labels(message.labels, value)
        else:
            set_duration(getattr(message, name), value, name)
    # Last, because no backoff overrides max_attempts.
    if options.get("backoff") is not None:
        backoff = member_of(Backoff, options["backoff"], "backoff")
        if backoff is Backoff.NONE:
            message.max_attempts = 1
        else:
            message.backoff = task_pb2.Backoff.Value(wire_name(backoff))
    return message


def _short_text(value: object, field: str, max_bytes: int = limits.MAX_NAME_BYTES) -> str:
    text = text_of(value, field)
    try:
        if len(text.encode()) <= max_bytes:
            return text
    except UnicodeEncodeError:
        pass
    raise _wrong(field, f"at most {max_bytes} bytes of UTF-8", value)


def _count(value: object, field: str, most: int = limits.MAX_ATTEMPTS) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise _wrong(field, f"a whole number from 1 to {most}", value)
    return value


def fraction_of(value: object, field: str) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise _wrong(field, "a number from 0 to 1", value)
    return value


def _wrong(field: str, rule: str, value: object) -> InvalidArgument:
    return InvalidArgument(f"{field} must be {rule}; got {reprlib.repr(value)}")


_SCALARS: dict[str, Callable[[Any, str], object]] = {
    "queue": name_of,
    "priority": lambda value, field: wire_name(member_of(Priority, value, field)),
    "max_attempts": _count,
    "retry_jitter": fraction_of,
    "max_lost_leases": _count,
    "at_most_once": flag_of,
    "exclusive": flag_of,
    "shards": lambda value, field: _count(value, field, limits.MAX_CHILDREN),
    "broadcast": flag_of,
    "content_type": _short_text,
}
