"""The filters that select tasks for a listing or a bulk change."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from raftsched.client.enums import State, member_of, wire_name
from raftsched.client.tasks.options import Id, id_text, set_labels, text_of
from raftsched.client.values.times import set_instant
from raftsched.errors import InvalidArgument
from raftsched.v1 import task_pb2
from raftsched.v1.task_service_pb2 import ListTasksRequest


class Filters(TypedDict, total=False):
    """A task must match every filter that is not None. `since` and `until` bound its due time."""

    queue: str | None
    type: str | None
    labels: Mapping[str, str] | None
    key: Id | None
    parent: Id | None
    id_prefix: str | None
    since: datetime | None
    until: datetime | None


def list_request(state: State | str | None, filters: Mapping[str, Any]) -> ListTasksRequest:
    request = ListTasksRequest()
    if state is not None:
        request.state = task_pb2.State.Value(wire_name(member_of(State, state, "state")))
    for name, value in filters.items():
        if name not in Filters.__optional_keys__:
            known = ", ".join(Filters.__annotations__)
            raise InvalidArgument(f"there is no filter {name!r}; the filters are state, {known}")
        if value is None:
            continue
        if name in ("key", "parent"):
            value = id_text(value, name)
        if name == "labels":
            set_labels(request.labels, value)
        elif name in ("since", "until"):
            set_instant(getattr(request, name), value, name)
        elif not text_of(value, name):
            # On the wire an empty filter is none, and would match every task.
            raise InvalidArgument(f"{name} must not be empty")
        else:
            setattr(request, name, value)
    return request
