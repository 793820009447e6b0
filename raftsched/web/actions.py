"""What the dashboard's buttons do."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web

from raftsched.errors import InvalidArgument, Unauthenticated, error_from
from raftsched.web.visit import Visit

_OWN_PAGE = re.compile(r"/[a-z-]*(\?[!-~]*)?")


class Action(NamedTuple):
    method: str
    field: str  # that names what it acts on
    confirmation: str
    more: Mapping[str, object] = {}


def _pausing(paused: bool, confirmation: str) -> Action:
    change = {"settings": {"paused": paused}, "update_mask": {"paths": ["paused"]}}
    return Action("QueueService/UpdateQueueSettings", "name", confirmation, change)


ACTIONS = {
    "cancel": Action("TaskService/CancelTask", "id", "The task is cancelled."),
    "retry": Action("TaskService/RetryTask", "id", "The task will run again."),
    "pause": Action("TaskService/PauseTask", "id", "The task is paused."),
    "resume": Action("TaskService/ResumeTask", "id", "The task is resumed."),
    "replay": Action(
        "DeadLetterService/ReplayDeadLetters", "ids", "The dead letter will run again."
    ),
    "pause-queue": _pausing(True, "The queue is paused."),
    "resume-queue": _pausing(False, "The queue is resumed."),
    "pause-schedule": Action("ScheduleService/PauseSchedule", "name", "The schedule is paused."),
    "resume-schedule": Action("ScheduleService/ResumeSchedule", "name", "The schedule is resumed."),
    "trigger": Action("ScheduleService/TriggerSchedule", "name", "An extra run is made."),
}


async def perform(visit: Visit) -> web.Response:
    form = await _form(visit)
    await visit.identify()
    if (action := ACTIONS.get(name := form.get("action", ""))) is None:
        raise InvalidArgument("there is no such action")
    target = form.get("target", "")
    is_batch = action.field == "ids"
    answer = await visit.call(
        action.method, **{action.field: [target] if is_batch else target}, **action.more
    )
    if is_batch and (error := answer.results[0].error).code:
        raise error_from(error.code, error.reason, error.message)
    back = _own_page(form)
    return _redirect(f"{back}{'&' if '?' in back else '?'}done={name}")


def confirmation(visit: Visit) -> str:
    action = ACTIONS.get(visit.given("done"))
    return action.confirmation if action else ""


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
    back = form.get("back", "")
    return back if _OWN_PAGE.fullmatch(back) and not back.startswith(("/sign-", "/do")) else "/"


def _redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
