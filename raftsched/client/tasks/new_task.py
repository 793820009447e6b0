"""A task to submit, and how it is checked and put on the wire."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, Unpack, cast

import msgspec

from raftsched import ids, limits, tracing
from raftsched.client.tasks.options import (
    Id,
    RunOptions,
    SubmitOptions,
    checked_headers,
    flag_of,
    id_text,
    id_texts,
    name_of,
    options_message,
    set_headers,
    set_labels,
)
from raftsched.client.tasks.task_type import NO_TASK_TYPES, TaskType, TaskTypes, merged
from raftsched.client.values import codecs, payloads
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds, set_duration, set_instant
from raftsched.errors import InvalidArgument
from raftsched.v1 import task_pb2

BYTES_CONTENT_TYPE = "application/octet-stream"

_BYTES = (bytes, bytearray, memoryview)
_LABEL_BYTES = limits.MAX_NAME_BYTES + limits.MAX_LABEL_VALUE_BYTES + 16
_OTHER_FIELDS_BYTES = 2 * limits.MAX_ID_BYTES + 128
# The options that belong to one submission, such as `id`. A NewTask holds these as attributes.
_OWN_OPTIONS = SubmitOptions.__optional_keys__ - RunOptions.__optional_keys__


class NewTask:
    """An item for `submit_many`, made with the arguments of `submit`. Submit hooks get one too.

    It is checked when it is submitted, so that a bad item does not break off its neighbours.
    """

    __slots__ = (
        "at",
        "call_options",
        "declared",
        "delay",
        "depends_on",
        "expires",
        "id",
        "jitter",
        "key",
        "max_delay",
        "options",
        "payload",
        "replace",
        "singleton",
        "traceparent",
        "tracestate",
        "type",
    )

    def __init__(
        self,
        type: str | TaskType,
        payload: object = None,
        *,
        id: Id | None = None,
        key: Id | None = None,
        at: datetime | None = None,
        delay: Seconds | None = None,
        expires: datetime | None = None,
        replace: bool = False,
        max_delay: Seconds | None = None,
        singleton: bool = False,
        jitter: Seconds | None = None,
        depends_on: Iterable[Id] | None = None,
        traceparent: str | None = None,
        tracestate: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        self.type = type.name if isinstance(type, TaskType) else type
        self.payload = payload
        self.id = None if id is None else _as_text(id)
        self.key = None if key is None else _as_text(key)
        self.at = at
        self.delay = delay
        self.expires = expires
        self.replace = replace
        self.max_delay = max_delay
        self.singleton = singleton
        self.jitter = jitter
        self.depends_on = depends_on
        self.traceparent = traceparent
        self.tracestate = tracestate
        self.options = options
        # If the type is a task function: that function, which checks the payload, and the options
        # that came from the call rather than from its decorator.
        self.declared: TaskType | None = None
        self.call_options: RunOptions | None = None
        if isinstance(type, TaskType):
            self.declared = type
            _inherit_options(self, type)

    @property
    def headers(self) -> dict[str, str]:
        """The task's headers, which may be changed in place."""
        headers = self.options.get("headers")
        if not isinstance(headers, _OwnHeaders):
            headers = self.options["headers"] = _OwnHeaders(checked_headers(headers or {}))
        return headers

    def __repr__(self) -> str:
        return f"NewTask({self.type!r}, id={self.id!r})"


class _OwnHeaders(dict[str, str]):
    """Headers that one task has to itself, unlike those that a decorator or a caller gave it."""


SubmitHook = Callable[[NewTask], object]


def stamp_trace(task: NewTask) -> None:
    """The built-in submit hook, which makes a task a child of OpenTelemetry's current span."""
    if not tracing.parse(task.traceparent, None) and (trace := tracing.current()):
        task.traceparent, task.tracestate = trace.traceparent, trace.tracestate


def prepared(
    task: NewTask, known: TaskTypes, hooks: Sequence[SubmitHook], codec: Codec | None
) -> NewTask:
    """Return a copy of the task that has been through the submit hooks and then the codec."""
    if not isinstance(task, NewTask):
        return task  # `write` refuses it.
    task = copy.copy(task)
    if task.declared is None and isinstance(task.type, str) and task.type in known:
        _inherit_options(task, known[task.type])
    task.options = task.options.copy()
    for name in ("headers", "labels"):
        if isinstance(shared := task.options.get(name), Mapping):
            task.options[name] = dict(shared)
    if isinstance(task.payload, dict):
        task.payload = copy.copy(task.payload)
    for hook in hooks:
        hook(task)
    if codec is not None:
        if headers := task.options.get("headers"):
            task.options["headers"] = codecs.encode_headers(codec, checked_headers(headers))
        payload = task.payload
        if task.declared is not None:
            payload = task.declared.encode(payload, task.options.get("content_type"))
        if isinstance(payload, _BYTES):
            task.payload = codecs.encode(codec, bytes(payload))
        else:
            data = _json_of(payload)
            # An empty payload hides nothing, and a built-in or foreign handler can read it.
            task.payload = msgspec.Raw(data if data == b"{}" else codecs.encode(codec, data))
    return task


def _as_text(id: Id) -> str:
    """A value that is no id is kept as it is, to be refused when the task is submitted."""
    try:
        return id_text(id, "id")
    except InvalidArgument:
        return cast(str, id)


def checked(task: NewTask) -> task_pb2.NewTask:
    """Check a task without submitting it."""
    message = task_pb2.NewTask()
    write(task, message, ids.new_id())
    return message


def checked_template(
    task_type: str | TaskType,
    payload: object,
    options: Mapping[str, Any],
    known: TaskTypes,
    codec: Codec | None,
) -> task_pb2.NewTask:
    """Check the type, payload and options from which a schedule or a step makes its tasks."""
    if isinstance(task_type, TaskType) and (own := _OWN_OPTIONS & task_type.call_options.keys()):
        raise InvalidArgument(
            f"{task_type.name}.options({min(own)}=...) is only for one submission"
        )
    task, message = NewTask(task_type, payload, **options), task_pb2.NewTask()
    write(task if codec is None else prepared(task, known, (), codec), message, ids.new_id(), known)
    return message


def write(
    task: NewTask, message: task_pb2.NewTask, generated_id: str, known: TaskTypes = NO_TASK_TYPES
) -> int:
    """Check a task and fill an empty message with it. Returns a bound on the message's bytes.

    This runs for every task of a bulk, so it writes in place and does not measure the message.
    A type that is named in `known` takes its decorator's options.
    """
    if not isinstance(task, NewTask):
        raise InvalidArgument(f"a task must be a NewTask; got {type(task).__name__}")
    if known and task.declared is None and isinstance(task.type, str) and task.type in known:
        _inherit_options(task := copy.copy(task), known[task.type])
    size = _write_options(task.type, task.options, message)
    task_id = generated_id
    if task.id is not None:
        ids.check_new_id(task_id := id_text(task.id, "id"))
        if task.call_options is not None and not task.replace:
            size += _write_compared_options(task.call_options, message)
    if task.key is not None:
        key = id_text(task.key, "key")
        ids.check_new_id(task_id := ids.keyed_id(key, task_id), "key~~id")
        message.key = key
    message.id = task_id
    if task.at is not None:
        if task.delay is not None:
            raise InvalidArgument("at and delay exclude each other; give one of them")
        set_instant(message.scheduled_time, task.at, "at")
    elif task.delay is not None:
        set_duration(message.delay, task.delay, "delay")
    if task.expires is not None:
        set_instant(message.expire_time, task.expires, "expires")
    if task.jitter is not None:
        set_duration(message.jitter, task.jitter, "jitter")
    if task.replace:
        message.replace = flag_of(task.replace, "replace")
    if task.singleton or task.max_delay is not None:
        _write_repeat_rule(task, message)
    if task.depends_on is not None:
        size += _write_dependencies(id_texts(task.depends_on, "depends_on"), message)
    if task.traceparent is not None and (trace := tracing.parse(task.traceparent, task.tracestate)):
        message.trace.CopyFrom(trace)
        size += trace.ByteSize()
    payload = task.payload
    if task.declared is not None:
        payload = task.declared.encode(payload, task.options.get("content_type"))
    return size + _write_payload(payload, message) + _OTHER_FIELDS_BYTES


def _inherit_options(task: NewTask, declared: TaskType) -> None:
    """Put the task's own options over those of its task function."""
    if not (declared.call_options or task.options):  # The usual case, which is worth keeping quick.
        task.call_options, task.options = {}, declared.defaults.copy()
        return
    call_options = merged(declared.call_options, task.options)
    for name in _OWN_OPTIONS & call_options.keys():
        value, own = call_options.pop(name), getattr(task, name)
        if own is None or own is False:
            setattr(task, name, _as_text(value) if name in ("id", "key") else value)
    task.call_options = call_options
    task.options = merged(declared.defaults, call_options)


def _write_compared_options(call_options: RunOptions, message: task_pb2.NewTask) -> int:
    """Tell the cluster to compare only the call's own options if the submission is repeated.

    A deploy may change the decorator's options between a submission and its repeat.
    """
    compared = message.compared_options
    compared.SetInParent()
    if not call_options:
        return 0
    compared.names.extend(name for name in call_options if name not in ("labels", "headers"))
    compared.label_names.extend(call_options.get("labels") or ())
    if call_options.get("backoff") is not None and not message.options.backoff:
        compared.names.append("max_attempts")  # "No backoff" is sent as one attempt.
    return compared.ByteSize()


def _write_repeat_rule(task: NewTask, message: task_pb2.NewTask) -> None:
    name = "singleton" if task.singleton else "max_delay"
    if task.id is None:
        raise InvalidArgument(f"{name} needs an id")
    if task.singleton:
        message.singleton = flag_of(task.singleton, "singleton")
        if task.replace:
            raise InvalidArgument("singleton and replace exclude each other; give one of them")
    if task.max_delay is not None:
        if not task.replace:
            raise InvalidArgument("max_delay bounds a debounce, so it needs replace")
        set_duration(message.max_delay, task.max_delay, "max_delay")
    if task.depends_on or message.options.shards or message.options.broadcast:
        raise InvalidArgument(f"{name} does not go with depends_on, shards or broadcast")


def _write_dependencies(task_ids: list[str], message: task_pb2.NewTask) -> int:
    if len(task_ids) > limits.MAX_DEPENDENCIES:
        raise InvalidArgument(
            f"depends_on may hold at most {limits.MAX_DEPENDENCIES} items; got {len(task_ids)}"
        )
    for task_id in task_ids:
        ids.check_id(task_id, "each of depends_on")
    message.depends_on.extend(task_ids)
    return message.ByteSize()


def _json_of(payload: object) -> bytes:
    try:
        return b"{}" if payload is None else payloads.encode(payload)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"payload must be bytes or fit JSON: {error}") from None


def _write_payload(payload: object, message: task_pb2.NewTask) -> int:
    if isinstance(payload, _BYTES):
        data = bytes(payload)
        message.options.content_type = message.options.content_type or BYTES_CONTENT_TYPE
    else:
        data = _json_of(payload)
    if len(data) > limits.MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes"
            f" ({limits.MAX_PAYLOAD_BYTES // limits.KIB} KiB); got {len(data)}"
        )
    message.payload = data
    return len(data)


def _write_options(task_type: str, options: RunOptions, message: task_pb2.NewTask) -> int:
    """Most tasks share their type and options, so those are checked and encoded only once."""
    if "headers" in options:
        others = options.copy()
        headers = others.pop("headers")
        size = _write_options(task_type, others, message)
        return size if headers is None else size + set_headers(message.options.headers, headers)
    labels = options.get("labels")
    if labels is not None:
        options = {**options, "labels": None}
    try:
        template = _template(task_type, **options)
    except TypeError:  # The cache cannot hash some value; the checks will name it.
        template = _template.__wrapped__(task_type, **options)
    message.MergeFromString(template)
    if labels is None:
        return len(template)
    set_labels(message.options.labels, labels)
    return len(template) + len(labels) * _LABEL_BYTES


@lru_cache(maxsize=1024, typed=True)
def _template(task_type: str, /, **options: Any) -> bytes:
    message = task_pb2.NewTask(type=name_of(task_type, "type"))
    if (run_options := options_message(options)).ByteSize():
        message.options.CopyFrom(run_options)
    return message.SerializeToString()
