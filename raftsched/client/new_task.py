"""A task to submit, and how it is checked and put on the wire."""

from datetime import datetime
from functools import lru_cache
from typing import Any, Unpack

from raftsched import ids, limits
from raftsched.client import payloads
from raftsched.client.options import (
    RunOptions,
    check_labels,
    flag_of,
    name_of,
    options_message,
    text_of,
)
from raftsched.client.times import Seconds, set_duration, set_instant
from raftsched.errors import InvalidArgument
from raftsched.v1 import task_pb2

BYTES_CONTENT_TYPE = "application/octet-stream"


class NewTask:
    """One item for `submit_many`, made with the arguments of `submit`.

    It is checked when it is submitted, so that a bad item does not break off its neighbours.
    """

    __slots__ = ("at", "delay", "expires", "id", "key", "options", "payload", "replace", "type")

    def __init__(
        self,
        type: str,
        payload: object = None,
        *,
        id: str | None = None,
        key: str | None = None,
        at: datetime | None = None,
        delay: Seconds | None = None,
        expires: datetime | None = None,
        replace: bool = False,
        **options: Unpack[RunOptions],
    ) -> None:
        self.type = type
        self.payload = payload
        self.id = id
        self.key = key
        self.at = at
        self.delay = delay
        self.expires = expires
        self.replace = replace
        self.options = options

    def __repr__(self) -> str:
        return f"NewTask({self.type!r}, id={self.id!r})"


def to_message(task: NewTask) -> task_pb2.NewTask:
    """Check a task against the limits. Its id stays empty if the caller chose none."""
    if not isinstance(task, NewTask):
        raise InvalidArgument(f"a task must be a NewTask; got {type(task).__name__}")
    message = _from_template(task.type, task.options)
    payload = task.payload
    if isinstance(payload, (bytes, bytearray, memoryview)):
        data = bytes(payload)
        message.options.content_type = message.options.content_type or BYTES_CONTENT_TYPE
    else:
        try:
            data = b"{}" if payload is None else payloads.encode(payload)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidArgument(f"payload must be bytes or fit JSON: {error}") from None
    if len(data) > limits.MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes"
            f" ({limits.MAX_PAYLOAD_BYTES // limits.KIB} KiB); got {len(data)}"
        )
    message.payload = data
    if task.id is not None:
        ids.check_new_id(text_of(task.id, "id"))
        message.id = task.id
    if task.key is not None:
        whole_id = ids.keyed_id(text_of(task.key, "key"), message.id)
        message.key = task.key
        if task.id is not None:
            ids.check_new_id(whole_id, "key~~id")
            message.id = whole_id
    if task.at is not None:
        if task.delay is not None:
            raise InvalidArgument("at and delay exclude each other; give one of them")
        set_instant(message.scheduled_time, task.at, "at")
    elif task.delay is not None:
        set_duration(message.delay, task.delay, "delay")
    if task.expires is not None:
        set_instant(message.expire_time, task.expires, "expires")
    if task.replace:
        message.replace = flag_of(task.replace, "replace")
    return message


def _from_template(task_type: str, options: RunOptions) -> task_pb2.NewTask:
    """Tasks mostly share their type and options, which so are checked and encoded once."""
    labels = options.get("labels")
    if labels is not None:
        options = {**options, "labels": None}
    try:
        template = _template(task_type, **options)
    except TypeError:  # The cache cannot hash some value; the checks will name it.
        template = _template.__wrapped__(task_type, **options)
    message = task_pb2.NewTask.FromString(template)
    if labels is not None:
        check_labels(labels)
        message.options.labels.update(labels)
    return message


@lru_cache(maxsize=1024, typed=True)
def _template(task_type: str, /, **options: Any) -> bytes:
    message = task_pb2.NewTask(type=name_of(task_type, "type"))
    if (run_options := options_message(options)).ByteSize():
        message.options.CopyFrom(run_options)
    return message.SerializeToString()
