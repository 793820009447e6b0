"""Fetches the data for each page but the overview.

Each public function returns the variables for the template of the same name.
"""

import asyncio
from itertools import islice
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import ids, limits
from raftsched.errors import InvalidArgument, NotFound
from raftsched.limits import SECOND_US
from raftsched.timing.calendar import Calendar
from raftsched.v1.schedule_service_pb2 import Schedule
from raftsched.v1.task_pb2 import STATE_FAILED, State, Task
from raftsched.web import graph
from raftsched.web.visit import MOST_PAGES, PAGE_SIZE, Visit, has_failed, or_error

STATES = {name.removeprefix("STATE_").lower(): number for name, number in State.items() if number}
_TEXT_FILTERS = "id_prefix", "queue", "type", "key", "parent"
PAST_RUNS = 20
NEXT_TICKS = 5


async def queues(visit: Visit) -> dict[str, Any]:
    (listed, more), activity = await asyncio.gather(
        visit.listed("ClusterService/ListQueues", "queues"),
        or_error(visit.call("MonitorService/GetActivity")),
    )
    lately = {} if has_failed(activity) else {queue.name: queue for queue in activity.queues}
    return {"queues": listed, "more": more, "lately": lately}


async def workflows(visit: Visit) -> dict[str, Any]:
    method = "WorkflowService/ListWorkflows"
    listed, more = await visit.listed(method, "workflows", name_prefix=visit.given("prefix"))
    return {"workflows": listed, "more": more}


async def workflow(visit: Visit) -> dict[str, Any]:
    """Starts with a list call, which tells cheaply whether the graph is small enough to draw."""
    name, drawn = visit.given("name"), None
    listed = await visit.call("WorkflowService/ListWorkflows", name_prefix=name, page_size=1)
    if not listed.workflows or (found := listed.workflows[0]).definition.name != name:
        raise NotFound(f"there is no workflow {name!r}")
    if found.step_count <= graph.MOST_STEPS:
        found = (await visit.call("WorkflowService/GetWorkflow", name=name)).workflow
        drawn = graph.lay_out(found.definition.steps)
    labels = {limits.WORKFLOW_LABEL: name}
    runs, more = await visit.listed("TaskService/ListTasks", "tasks", type=name, labels=labels)
    return {"workflow": found, "graph": drawn, "runs": runs, "more": more}


async def workers(visit: Visit) -> dict[str, Any]:
    listed, more = await visit.listed("WorkerService/ListWorkers", "workers")
    return {"workers": listed, "more": more}


async def cluster(visit: Visit) -> dict[str, Any]:
    return {"cluster": (await visit.call_cluster("ClusterService/GetClusterStatus")).status}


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


async def schedules(visit: Visit) -> dict[str, Any]:
    method = "ScheduleService/ListSchedules"
    listed, more = await visit.listed(method, "schedules", name_prefix=visit.given("prefix"))
    return {"schedules": listed, "more": more}


async def schedule(visit: Visit) -> dict[str, Any]:
    found = (await visit.call("ScheduleService/GetSchedule", name=visit.given("name"))).schedule
    latest = visit.call(
        "ScheduleService/ListScheduleRuns",
        name=found.definition.name,
        newest_first=True,
        page_size=PAST_RUNS,
    )
    return {"schedule": found, "latest": await or_error(latest), "ticks": _next_ticks(found)}


def _next_ticks(schedule: Schedule) -> list[Timestamp]:
    if not schedule.HasField("next_tick_time"):
        return []
    rule, first_us = schedule.definition, schedule.next_tick_time.ToMicroseconds()
    # A fixed delay has no known later ticks. A schedule with a warning may have a rule that
    # `Calendar.of` cannot rebuild.
    if rule.HasField("after_each") or schedule.warning:
        return [schedule.next_tick_time]
    # A recurrence rule, or a rate that rolls, counts from its own start and not from any tick.
    start_us = rule.start_time.ToMicroseconds() if rule.HasField("start_time") else None
    if rule.roll and rule.HasField("every") and start_us is None:
        return [schedule.next_tick_time]
    calendar = Calendar.of(
        name=rule.name,
        cron=rule.cron or None,
        rrule=rule.rrule or None,
        roll=rule.roll,
        every_us=rule.every.ToMicroseconds() or None,
        zone=rule.time_zone,
        dialect=rule.dialect,
        start_us=start_us if rule.rrule or rule.roll else first_us,
        end_us=rule.end_time.ToMicroseconds() or None,
        excluded=rule.excluded_dates,
        missing=rule.missing,
        repeated=rule.repeated,
    )
    count = min(rule.max_runs - schedule.run_count, NEXT_TICKS) if rule.max_runs else NEXT_TICKS
    ticks = islice(calendar.ticks(first_us - 1), max(count, 1))
    return [Timestamp(seconds=tick_us // SECOND_US) for tick_us in ticks]
