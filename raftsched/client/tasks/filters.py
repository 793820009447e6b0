"""The filters that select tasks for a listing or a bulk change."""

from collections.abc import Mapping
from typing import Any, TypedDict

from raftsched.client.enums import State, member_of, wire_name
from raftsched.client.tasks.options import Id, id_text, set_labels, text_of
from raftsched.client.values.times import TimeOrAge, set_time_or_age
from raftsched.errors import InvalidArgument
from raftsched.v1 import task_pb2
from raftsched.v1.task_service_pb2 import ListTasksRequest

_FIRST_NEWER_FIELD = ListTasksRequest.SINCE_AGE_FIELD_NUMBER


class Filters(TypedDict, total=False):
    """A task must match every filter that is not None.

    `since` and `until` bound its due time. A timedelta in place of a time means that long ago.
    `id` also finds a task with a key by the id that it was given. `error_group` is the `id` of a
    `DeadLetterGroup`.
    """

    queue: str | None
    type: str | None
    labels: Mapping[str, str] | None
    key: Id | None
    parent: Id | None
    id_prefix: str | None
    since: TimeOrAge | None
    until: TimeOrAge | None
    created_since: TimeOrAge | None
    created_until: TimeOrAge | None
    finished_since: TimeOrAge | None
    finished_until: TimeOrAge | None
    error_group: str | None
    id: Id | None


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
        if name in ("key", "parent", "id"):
            value = id_text(value, name)
        if name == "labels":
            set_labels(request.labels, value)
        elif name in ("since", "until"):
            set_time_or_age(getattr(request, name), getattr(request, f"{name}_age"), value, name)
        elif name.endswith(("_since", "_until")):
            set_time_or_age(getattr(request, name).time, getattr(request, name).age, value, name)
        elif not text_of(value, name):
            # On the wire an empty filter is none, and would match every task.
            raise InvalidArgument(f"{name} must not be empty")
        else:
            setattr(request, name, value)
    return request


def is_newer_than_first_release(request: ListTasksRequest) -> bool:
    """Whether a node of release 0.1.0 would ignore a filter, and so select too many tasks."""
    return any(field.number >= _FIRST_NEWER_FIELD for field, _ in request.ListFields())
