"""Handles the buttons that change one task, queue, schedule or partition."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from raftsched import ids
from raftsched.errors import InvalidArgument, VersionConflict, error_from
from raftsched.v1.task_pb2 import Task
from raftsched.web.rendering import name_in
from raftsched.web.visit import Visit, number_in, redirect


class Press(NamedTuple):
    """One press of a button, with what the page showed of its target."""

    visit: Visit
    target: str
    version: int
    request_id: str

    def field(self, name: str) -> str:
        return self.visit.form.get(name, "")

    async def call(self, method: str, /, **fields: object) -> Any:
        return await self.visit.call(method, request_id=self.request_id, **fields)


Change = Callable[[Press], Awaitable[None]]


class Action(NamedTuple):
    kind: str  # what it acts on
    change: Change
    confirmation: str


async def _same_task(press: Press) -> Task:
    task: Task = (await press.visit.call("TaskService/GetTask", id=press.target)).task
    # Versions begin again when an id is used again, so the time of creation is compared too.
    if task.create_time.ToJsonString() != press.field("created"):
        raise VersionConflict("it is another task with the same id")
    return task


def _task(method: str) -> Change:
    async def change(press: Press) -> None:
        task = await _same_task(press)
        # A parent's version grows whenever a child ends, and a durable function's with each step,
        # so a busy one would always fail the version check. Its state is compared instead.
        is_under_way = not task.HasField("finish_time") and (
            task.children.total or task.HasField("journal")
        )
        is_as_shown = is_under_way and name_in(task, "state") == press.field("state")
        options: dict[str, object] = {}
        if method in ("RetryTask", "CancelTask"):
            options["force"] = bool(press.field("force"))
        if method == "RetryTask":
            options["from_step"] = press.field("from_step")
        version = 0 if is_as_shown else press.version
        await press.call(f"TaskService/{method}", id=task.id, expected_version=version, **options)

    return change


async def _purge(press: Press) -> None:
    if (await _same_task(press)).version != press.version:
        raise VersionConflict("it has run again")
    [result] = (await press.call("DeadLetterService/PurgeDeadLetters", ids=[press.target])).results
    if result.HasField("error"):
        raise error_from(result.error.code, result.error.reason, result.error.message)


async def _signal(press: Press) -> None:
    try:
        payload = msgspec.json.format(press.field("payload").strip() or "null", indent=-1).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f'the payload must be JSON, such as true or "text" ({error})'
        ) from None
    task, name = await _same_task(press), press.field("name").strip()
    await press.call("JournalService/SignalTask", id=task.id, name=name, payload=payload)


def _schedule(method: str) -> Change:
    async def change(press: Press) -> None:
        name = press.target
        schedule = (await press.visit.call("ScheduleService/GetSchedule", name=name)).schedule
        # Its version counts only the changes of its definition, so its state is compared too.
        found = schedule.create_time.ToJsonString(), name_in(schedule, "state")
        if found != (press.field("created"), press.field("state")):
            raise VersionConflict("it was recreated, paused or resumed")
        await press.call(f"ScheduleService/{method}", name=name, expected_version=press.version)

    return change


def _queue(**settings: object) -> Change:
    async def change(press: Press) -> None:
        await press.call(
            "QueueService/UpdateQueueSettings",
            name=press.target,
            expected_version=press.version,
            settings=settings,
            update_mask={"paths": list(settings)},
        )

    return change


async def _split(press: Press) -> None:
    """A partition's version is its last slot, which changes when it splits."""
    status = (await press.visit.call_cluster("ClusterService/GetClusterStatus")).status
    shown = press.target, press.version
    found = next((p for p in status.partitions if (str(p.id), p.last_slot) == shown), None)
    if found is None:
        raise VersionConflict("it has split")
    method = "MembershipService/SplitPartition"
    await press.visit.call_cluster(method, partition=found.id, last_slot=found.last_slot)


async def _test_webhooks(press: Press) -> None:
    await press.visit.call_cluster("AlertService/TestWebhooks", request_id=press.request_id)


ACTIONS = {
    "cancel": Action("task", _task("CancelTask"), "Task {} is cancelled."),
    "cancel-function": Action("task", _task("CancelTask"), "Task {} is being cancelled."),
    "retry": Action("task", _task("RetryTask"), "Task {} will run again."),
    "pause": Action("task", _task("PauseTask"), "Task {} is paused."),
    "resume": Action("task", _task("ResumeTask"), "Task {} is resumed."),
    "signal": Action("task", _signal, "The signal was sent to task {}."),
    # RetryTask replays a dead letter too, and unlike ReplayDeadLetters it takes an expected
    # version.
    "replay": Action("task", _task("RetryTask"), "Dead letter {} will run again."),
    "purge": Action("task", _purge, "Dead letter {} is purged."),
    "pause-queue": Action("queue", _queue(paused=True), "Queue {} is paused."),
    "resume-queue": Action("queue", _queue(paused=False), "Queue {} is resumed."),
    "pause-schedule": Action("schedule", _schedule("PauseSchedule"), "Schedule {} is paused."),
    "resume-schedule": Action("schedule", _schedule("ResumeSchedule"), "Schedule {} is resumed."),
    "trigger": Action(
        "schedule", _schedule("TriggerSchedule"), "Schedule {} has made an extra run."
    ),
    "split": Action("partition", _split, "Partition {} will split."),
    "test-webhooks": Action("webhook", _test_webhooks, "A test alert is on its way."),
}


async def perform(visit: Visit) -> web.Response:
    """Carries out a button's action, but only if its target is still as the page showed it."""
    await visit.identify()
    form = visit.form
    if (action := ACTIONS.get(name := form.get("action", ""))) is None:
        raise InvalidArgument("there is no such action")
    version = number_in(form.get("version", ""), "the version that the page showed")
    # If the outcome is unknown, the error page offers the same form again, nonce included. That
    # gives the same request id, so the change is still made only once.
    form.setdefault("nonce", ids.new_id())
    request_id = hashlib.blake2b(repr(sorted(form.items())).encode(), digest_size=16).hexdigest()
    target = form.get("target", "")
    try:
        await action.change(Press(visit, target, version, request_id))
    except VersionConflict:
        message = f"{action.kind} {target} has changed since the page showed it"
        raise VersionConflict(message) from None
    done = urlencode({"done": name, "done_to": target})
    return redirect(f"{visit.back}{'&' if '?' in visit.back else '?'}{done}")


def confirmation(visit: Visit) -> str:
    action = ACTIONS.get(visit.given("done"))
    return action.confirmation.format(visit.given("done_to")) if action else ""
