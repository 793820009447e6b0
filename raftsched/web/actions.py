"""Handles the dashboard's forms: the buttons that change things, and signing in and out."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp import web

from raftsched.errors import InvalidArgument, Unauthenticated, VersionConflict
from raftsched.web.rendering import name_in
from raftsched.web.visit import Visit

_OWN_PAGE = re.compile(r"/[a-z-]*(\?[!-~]*)?")
_VERSION = re.compile(r"[0-9]{1,18}")


class Action(NamedTuple):
    kind: str  # what it acts on: "task", "queue" or "schedule"
    method: str
    confirmation: str


ACTIONS = {
    "cancel": Action("task", "TaskService/CancelTask", "Task {} is cancelled."),
    "retry": Action("task", "TaskService/RetryTask", "Task {} will run again."),
    "pause": Action("task", "TaskService/PauseTask", "Task {} is paused."),
    "resume": Action("task", "TaskService/ResumeTask", "Task {} is resumed."),
    # RetryTask replays a dead letter too, and unlike ReplayDeadLetters it takes an expected
    # version.
    "replay": Action("task", "TaskService/RetryTask", "Dead letter {} will run again."),
    "pause-queue": Action("queue", "QueueService/UpdateQueueSettings", "Queue {} is paused."),
    "resume-queue": Action("queue", "QueueService/UpdateQueueSettings", "Queue {} is resumed."),
    "pause-schedule": Action("schedule", "ScheduleService/PauseSchedule", "Schedule {} is paused."),
    "resume-schedule": Action(
        "schedule", "ScheduleService/ResumeSchedule", "Schedule {} is resumed."
    ),
    "trigger": Action(
        "schedule", "ScheduleService/TriggerSchedule", "Schedule {} has made an extra run."
    ),
}


class Shown(NamedTuple):
    """What the page showed of a button's target."""

    name: str
    version: int
    # Versions begin again when a name is used again, so the time of creation is compared too.
    created: str
    state: str


async def perform(visit: Visit) -> web.Response:
    """Carries out a button's action, but only if its target is still as the page showed it."""
    form = await _form(visit)
    await visit.identify()
    visit.back = _own_page(form)
    if (action := ACTIONS.get(name := form.get("action", ""))) is None:
        raise InvalidArgument("there is no such action")
    if not _VERSION.fullmatch(version := form.get("version", "")):
        raise InvalidArgument("the form does not say which version it showed; reload the page")
    target = form.get("target", "")
    shown = Shown(target, int(version), form.get("created", ""), form.get("state", ""))
    try:
        if action.kind == "task":
            await _change_task(visit, action.method, shown)
        elif action.kind == "schedule":
            await _change_schedule(visit, action.method, shown)
        else:
            await _change_queue(visit, action.method, shown, paused=name == "pause-queue")
    except VersionConflict:
        raise VersionConflict(
            f"{action.kind} {target} has changed since the page showed it"
        ) from None
    done = urlencode({"done": name, "done_to": target})
    return _redirect(f"{visit.back}{'&' if '?' in visit.back else '?'}{done}")


async def _change_task(visit: Visit, method: str, shown: Shown) -> None:
    task = (await visit.call("TaskService/GetTask", id=shown.name)).task
    if task.create_time.ToJsonString() != shown.created:
        raise VersionConflict("it is another task with the same id")
    # A parent's version grows whenever a child ends, so a busy parent would always fail the version
    # check. Its state is compared instead.
    is_under_way = task.children.total and not task.HasField("finish_time")
    is_as_shown = is_under_way and name_in(task, "state") == shown.state
    await visit.call(method, id=shown.name, expected_version=0 if is_as_shown else shown.version)


async def _change_schedule(visit: Visit, method: str, shown: Shown) -> None:
    schedule = (await visit.call("ScheduleService/GetSchedule", name=shown.name)).schedule
    # Its version counts only the changes of its definition, so its state is compared too.
    if (schedule.create_time.ToJsonString(), name_in(schedule, "state")) != (
        shown.created,
        shown.state,
    ):
        raise VersionConflict("it was recreated, paused or resumed")
    await visit.call(method, name=shown.name, expected_version=shown.version)


async def _change_queue(visit: Visit, method: str, shown: Shown, *, paused: bool) -> None:
    await visit.call(
        method,
        name=shown.name,
        expected_version=shown.version,
        settings={"paused": paused},
        update_mask={"paths": ["paused"]},
    )


def confirmation(visit: Visit) -> str:
    action = ACTIONS.get(visit.given("done"))
    return action.confirmation.format(visit.given("done_to")) if action else ""


async def sign_in(visit: Visit) -> web.Response:
    form = await _form(visit)
    visit.token = form.get("token", "").strip()
    if not visit.token:
        raise Unauthenticated("a token is needed")
    await visit.identify()
    answer = _redirect(_own_page(form))
    answer.set_cookie(
        visit.cookie_name,
        visit.token,
        httponly=True,
        samesite="Strict",
        secure=visit.request.secure,
    )
    return answer


async def sign_out(visit: Visit) -> web.Response:
    answer = _redirect("/")
    answer.del_cookie(visit.cookie_name)
    return answer


async def _form(visit: Visit) -> dict[str, str]:
    try:
        return {name: str(value) for name, value in (await visit.request.post()).items()}
    except (ValueError, LookupError):
        raise InvalidArgument("the form cannot be read") from None


def _own_page(form: Mapping[str, str]) -> str:
    """The page to return to. Only a dashboard page is accepted, to prevent an open redirect."""
    back = form.get("back", "")
    return back if _OWN_PAGE.fullmatch(back) and not back.startswith(("/sign-", "/do")) else "/"


def _redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
