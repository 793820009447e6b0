"""The pages of tasks: a search, one task, its logs, and the dead-letter queue."""

from typing import Any

from raftsched import ids
from raftsched.errors import InvalidArgument
from raftsched.v1.task_pb2 import STATE_FAILED, State, Task
from raftsched.web import graph
from raftsched.web.visit import MOST_PAGES, PAGE_SIZE, Visit, has_failed, or_error

STATES = {name.removeprefix("STATE_").lower(): number for name, number in State.items() if number}

_TEXT_FILTERS = "id_prefix", "queue", "type", "key", "parent"


async def tasks(visit: Visit) -> dict[str, Any]:
    if (state := visit.given("state").lower()) and state not in STATES:
        raise InvalidArgument(f"state must be one of {', '.join(STATES)}")
    return await _search(visit, STATES.get(state)) | {"states": STATES}


async def dead_letters(visit: Visit) -> dict[str, Any]:
    return await _search(visit, STATE_FAILED)


async def task(visit: Visit) -> dict[str, Any]:
    explained = await visit.call("MonitorService/ExplainTask", id=visit.given("id"))
    found: Task = explained.task
    page: dict[str, Any] = {"explained": explained, "task": found}
    if not found.children.total:
        return page | {"logs": (await visit.call("MonitorService/ListLogs", id=found.id)).logs}
    size = graph.MOST_STEPS if found.HasField("run") else PAGE_SIZE
    children = (await visit.call("TaskService/ListTasks", parent=found.id, page_size=size)).tasks
    if found.HasField("run") and found.children.total <= graph.MOST_STEPS:
        run = await or_error(visit.call("WorkflowService/GetWorkflowRun", id=found.id))
        page["graph"] = None if has_failed(run) else graph.lay_out(run.definition.steps)
    return page | {"children": {each.id.rpartition(ids.CHILD)[2]: each for each in children}}


async def logs(visit: Visit) -> dict[str, Any]:
    asked, token = {"id": visit.given("id"), "search": visit.given("search")}, visit.given("page")
    for _ in range(MOST_PAGES):
        page = await visit.call("MonitorService/ListLogs", page_token=token, **asked)
        if page.logs or not (token := page.next_page_token):
            break
    return {"logs": page.logs, "more": page.next_page_token}


async def _search(visit: Visit, state: int | None) -> dict[str, Any]:
    filters: dict[str, Any] = {name: visit.given(name) for name in _TEXT_FILTERS}
    if label := visit.given("label"):
        name, equals, value = label.partition("=")
        if not equals:
            raise InvalidArgument("write the label as NAME=VALUE")
        filters["labels"] = {name.strip(): value}
    found, more = await visit.listed("TaskService/ListTasks", "tasks", state=state, **filters)
    return {"tasks": found, "more": more}
