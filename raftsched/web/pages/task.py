"""One task: why it waits, its children or steps, its journal, and its logs."""

import asyncio
from typing import Any

from raftsched import ids
from raftsched.v1.journal_service_pb2 import JournalEntry
from raftsched.v1.task_pb2 import STATE_FAILED, STATE_RETRYING, STATE_RUNNING, Task
from raftsched.web import graph
from raftsched.web.visit import MOST_PAGES, Visit, has_failed, number_in, or_error

MOST_FAILURES = 5
ENTRIES_A_PAGE = 100
# Of a larger graph, only the steps' states are read, which is several times faster.
MOST_DETAILED_STEPS = 150


async def task(visit: Visit) -> dict[str, Any]:
    explained = await visit.call("MonitorService/ExplainTask", id=visit.given("id"))
    found: Task = explained.task
    others = [each for each in explained.blockers if each != found.id]
    blockers, journal, rest = await asyncio.gather(
        visit.tasks(others),
        _journal(visit, found),
        _children(visit, found) if found.children.total else _own_logs(visit, found),
    )
    return {"explained": explained, "task": found, "blockers": blockers, **journal, **rest}


async def logs(visit: Visit) -> dict[str, Any]:
    asked, token = {"id": visit.given("id"), "search": visit.given("search")}, visit.given("page")
    for _ in range(MOST_PAGES):
        page = await visit.call("MonitorService/ListLogs", page_token=token, **asked)
        if page.logs or not (token := page.next_page_token):
            break
    return {"logs": page.logs, "more": page.next_page_token}


async def _own_logs(visit: Visit, task: Task) -> dict[str, Any]:
    page = await visit.call("MonitorService/ListLogs", id=task.id)
    return {"logs": page.logs, "has_more_logs": bool(page.next_page_token)}


async def _children(visit: Visit, task: Task) -> dict[str, Any]:
    async def listed(**fields: Any) -> list[Task]:
        method = "TaskService/ListTasks"
        return (await visit.listed(method, "tasks", token="", parent=task.id, **fields))[0]

    failures = await listed(state=STATE_FAILED, size=MOST_FAILURES) if task.children.failed else []
    run = None
    if task.HasField("run"):
        run = await or_error(visit.call("WorkflowService/GetWorkflowRun", id=task.id))
    if run is None or has_failed(run):
        return {"failures": failures, "children": await listed()}

    focus = visit.given("step") or next(map(_step_name, failures), "")
    drawn = await graph.lay_out(run.definition.steps, focus)
    if task.children.total <= MOST_DETAILED_STEPS:
        children = await listed(size=MOST_DETAILED_STEPS)
    else:
        shown = [f"{task.id}{ids.CHILD}{box.step.name}" for box in drawn.boxes]
        children = await visit.tasks(shown, state_only=True)
    busy = (each for each in children if each.state in (STATE_RETRYING, STATE_RUNNING))
    return {
        "failures": failures,
        "graph": drawn,
        "steps": {_step_name(each): each for each in children},
        "focus": focus or next(map(_step_name, busy), ""),
    }


def _step_name(task: Task) -> str:
    return task.id.rpartition(ids.CHILD)[2]


async def _journal(visit: Visit, task: Task) -> dict[str, Any]:
    if not task.HasField("journal"):
        return {}
    start = number_in(visit.given("entry") or "0", "entry")
    page = await visit.call(
        "JournalService/ReadJournal", id=task.id, from_position=start, page_size=ENTRIES_A_PAGE
    )
    # A retry finds the first entry of any kind that has the label, so only that one may offer it.
    first_with_label = {_label(entry): entry.position for entry in reversed(page.entries)}
    last_page = 0
    if page.entries and not start and task.journal.entries > 2 * ENTRIES_A_PAGE:
        last_page = page.entries[0].position + task.journal.entries - ENTRIES_A_PAGE
    return {
        "journal": page,
        "entries": [(_label(entry), entry) for entry in page.entries],
        "restarts": set(first_with_label.values()),
        "last_page": last_page,
    }


def _label(entry: JournalEntry) -> str:
    """The entry's name as `RetryTaskRequest.from_step` takes it."""
    return f"{entry.name}#{entry.count + 1}" if entry.count else entry.name
