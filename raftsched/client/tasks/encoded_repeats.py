"""Recognises a repeated submission that a codec has made to look different.

The cluster compares payloads as they are stored. They differ after a change of key, with a random
nonce, or if the first was stored before there was a codec. So when an id is refused as taken, the
client compares the decoded payloads. If they agree, it submits again with the stored bytes, and the
cluster judges the rest.
"""

import copy

import msgspec

from raftsched import ids
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.steps import Steps
from raftsched.client.values import codecs
from raftsched.errors import RaftschedError
from raftsched.v1.task_service_pb2 import GetTaskRequest

# A fraction keeps its text, since two that differ may round to one float.
_decode_json = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def with_stored_payload(nodes: DecodingNodes, tenant: str, task: NewTask) -> Steps[NewTask | None]:
    """Return a prepared task with the payload that is stored under its id, if it means the same."""
    if task.id is None or not isinstance(task.payload, bytes | msgspec.Raw):
        return None
    task_id = task.id if task.key is None else ids.keyed_id(task.key, task.id)
    request, sent = GetTaskRequest(tenant=tenant, id=task_id), bytes(task.payload)
    try:
        found = yield from nodes.read_as_stored("/raftsched.v1.TaskService/GetTask", request)
        stored = found.task.payload
        old, new = (codecs.decode(nodes.codec, each, "a payload") for each in (stored, sent))
    except RaftschedError as error:
        if error.retryable:
            raise
        return None
    is_json = isinstance(task.payload, msgspec.Raw)
    if stored == sent or not (old == new or (is_json and _is_same_json(old, new))):
        return None
    task = copy.copy(task)
    task.payload = msgspec.Raw(stored) if is_json else stored
    return task


def _is_same_json(*texts: bytes) -> bool:
    try:
        return len({msgspec.json.encode(_decode_json(each), order="sorted") for each in texts}) == 1
    except (ValueError, RecursionError):
        return False
