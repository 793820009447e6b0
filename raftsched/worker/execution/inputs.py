"""Decodes the results of a task's dependencies into the types that their handlers return."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from raftsched.client.values.conversion import decode_members
from raftsched.client.values.signature import Mismatch
from raftsched.v1.worker_service_pb2 import LeasedTask
from raftsched.worker.handler import AttemptFailed, Handler

_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def inputs_of(task: LeasedTask, joined: bytes, handlers: Mapping[str, Handler]) -> dict[str, Any]:
    """Decode a task's inputs. A result whose handler is not in `handlers` stays plain JSON."""
    types = json.loads(task.input_types or b"{}")
    inputs = {}
    for name, data in decode_members(joined or b"{}").items():
        try:
            inputs[name] = _decode(data, types.get(name), handlers)
        except Mismatch as error:
            raise AttemptFailed(f"input {name!r}: {error}") from None
    return inputs


def _decode(data: msgspec.Raw, task_type: Any, handlers: Mapping[str, Handler]) -> Any:
    if isinstance(task_type, list):
        return [_decode(each, task_type[0], handlers) for each in _decode_items(data)]
    if task_type in handlers:
        return handlers[task_type].signature.decode_result(data)
    return json.loads(bytes(data))
