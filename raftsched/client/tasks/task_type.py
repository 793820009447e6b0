"""What a client knows of a task type whose handler is declared in the same program."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from raftsched.client.tasks.options import RunOptions, SubmitOptions
from raftsched.client.values import payloads
from raftsched.client.values.signature import Signature
from raftsched.errors import InvalidArgument


class TaskType:
    """A task type's name, signature and options. It is accepted wherever a type's name is.

    The decorator's options (`defaults`) are kept apart from `call_options`, because a repeated
    submission has to match only the latter.
    """

    def __init__(
        self, name: str, signature: Signature, defaults: RunOptions, call_options: SubmitOptions
    ) -> None:
        self.name = name
        self.signature = signature
        self.defaults = defaults
        self.call_options = call_options

    def encode(self, payload: object, content_type: str | None) -> object:
        """Check a mapping against the handler's signature and encode it. Pass anything else on."""
        if not isinstance(payload, Mapping):
            return payload
        if not content_type or payloads.is_json(content_type):
            allow_json = not isinstance(payload, Arguments)
            return msgspec.Raw(self.signature.encode(payload, allow_json=allow_json))
        values = list(payload.values())
        if len(values) != 1 or not isinstance(values[0], bytes):
            raise InvalidArgument(
                f"{self.name}: with content_type {content_type!r}, the handler takes one argument,"
                " which must be bytes"
            )
        return values[0]


class Arguments(dict[str, Any]):
    """The arguments of a task function's `submit`, which must reach the handler as equal values."""


TaskTypes = Mapping[str, TaskType]

NO_TASK_TYPES: TaskTypes = MappingProxyType({})


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Any:
    """Apply the `upper` options over the `lower`. Labels and headers merge; None is ignored."""
    options = dict(lower)
    for name, value in upper.items():
        if name in ("labels", "headers") and isinstance(value, Mapping):
            options[name] = {**(lower.get(name) or {}), **value}
        elif value is not None:
            options[name] = value
    return options
