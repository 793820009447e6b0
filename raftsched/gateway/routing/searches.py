"""Turns a request's task filters into a search, and a search's position into a page token."""

import base64
import re

from google.protobuf.message import Message

from raftsched import ids, limits
from raftsched.core.api import FINISHED, GROUP_ID, POSITION_DIGITS, SearchTasks, Sort, State
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.v1.task_service_pb2 import ListTasksRequest

_BOUNDS = "created_since", "created_until", "finished_since", "finished_until"
_AGES = "since_age", "until_age"
_TIME_IN_POSITION = re.compile(f"[0-9a-f]{{{POSITION_DIGITS}}}")
# A token that holds more than an id: the time that ages count from, the order and the position.
# The dot makes release 0.1.0 refuse it, and no id has a space.
_FULL_TOKEN = re.compile(r"([0-9]{1,18}) ([0-9]) (.+)", re.DOTALL)
_FULL_MARK = "."


def sort_of(request: ListTasksRequest) -> Sort:
    is_by_time = request.error_group or bool(_given(request, _BOUNDS))
    default = Sort.NEWEST if is_by_time else Sort.ID
    return Sort(fields.number(request.sort, "sort", 0, max(Sort)) or default)


def has_age(request: ListTasksRequest) -> bool:
    bounds = (getattr(request, name) for name in _BOUNDS)
    return bool(_given(request, _AGES)) or any(each.HasField("age") for each in bounds)


def search_for(request: ListTasksRequest, now_us: int) -> SearchTasks | None:
    """Validates the filters. Returns None if they imply id prefixes that exclude each other."""
    prefixes = [fields.text(request.id_prefix, "id_prefix", limits.MAX_ID_BYTES)]
    if request.key:
        prefixes.append(ids.keyed_id(request.key, ""))
    if request.parent:
        ids.check_id(request.parent, "parent")
        prefixes.append(request.parent + ids.CHILD)
    if request.id:
        ids.check_id(request.id)
    search = SearchTasks(
        fields.tenant(request.tenant),
        fields.page_size(request.page_size),
        id_prefix=max(prefixes, key=len),
        state=_state_of(request),
        queue=request.queue and fields.name(request.queue, "queue"),
        type=request.type and fields.name(request.type, "type"),
        labels=fields.labels(request.labels),
        keyed_only=bool(request.key),
        parent=request.parent,
        since_us=fields.time_or_age_us(request, "since", "since_age", now_us) or None,
        until_us=fields.time_or_age_us(request, "until", "until_age", now_us) or None,
        sort=sort_of(request),
        error_group=request.error_group,
        id=request.id,
    )
    for name in _given(request, _BOUNDS):
        bound = getattr(request, name)
        if not (time_us := fields.time_or_age_us(bound, "time", "age", now_us, f"{name}.")):
            raise InvalidArgument(f"{name} needs a time or an age")
        setattr(search, f"{name}_us", time_us)
    for kind in "", "created_", "finished_":
        since_us, until_us = getattr(search, f"{kind}since_us"), getattr(search, f"{kind}until_us")
        if since_us and until_us and since_us > until_us:
            raise InvalidArgument(f"{kind}since must not be after {kind}until")
    return search if all(map(search.id_prefix.startswith, prefixes)) else None


def page_token(request: ListTasksRequest, now_us: int, position: str | None) -> str:
    if position is None or not _needs_full_token(request):
        return fields.page_token(position)
    return _FULL_MARK + fields.page_token(f"{now_us} {sort_of(request)} {position}")


def page_start(request: ListTasksRequest, now_us: int) -> tuple[int, str]:
    """The time that the list's ages count from, and the position after which this page starts."""
    if not (token := request.page_token) or not _needs_full_token(request):
        return now_us, fields.page_start(token)
    try:
        found = _FULL_TOKEN.fullmatch(base64.b64decode(token[1:], b"-_", True).decode())
    except ValueError:
        found = None
    if not found or token[0] != _FULL_MARK or int(found[2]) != sort_of(request):
        raise InvalidArgument("page_token must be a next_page_token from this call")
    began_us = fields.number(int(found[1]), "page_token", 0, limits.LATEST_TIME_US)
    return began_us, checked_position(found[3], sort_of(request))


def checked_position(position: str, sort: Sort) -> str:
    """A position from a caller's page token."""
    if position and sort is not Sort.ID:
        found = _TIME_IN_POSITION.match(position)
        if not found or int(found[0], 16) > limits.LATEST_TIME_US:
            raise InvalidArgument("page_token must be a next_page_token from this call")
        return fields.text(position, "page_token", POSITION_DIGITS + limits.MAX_ID_BYTES)
    return fields.text(position, "page_token", limits.MAX_ID_BYTES)


def _given(request: Message, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if request.HasField(name)]


def _needs_full_token(request: ListTasksRequest) -> bool:
    return sort_of(request) is not Sort.ID or has_age(request)


def _state_of(request: ListTasksRequest) -> State | None:
    number = fields.number(request.state, "state", 0, max(State))
    state = State(number) if number else None
    if request.error_group:
        if not GROUP_ID.fullmatch(request.error_group):
            raise InvalidArgument(
                "error_group must be the id of a group of dead letters, which has 16 hex digits"
            )
        if state not in (None, State.FAILED):
            raise InvalidArgument(f"error_group selects FAILED tasks, and not {state.name} ones")
        return State.FAILED
    has_finish = request.HasField("finished_since") or request.HasField("finished_until")
    if has_finish and state is not None and state not in FINISHED:
        raise InvalidArgument(f"a {state.name} task has no finish time; filter by when it was made")
    return state
