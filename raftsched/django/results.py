"""The payload of a task of `django.tasks`, and its `TaskResult` at each stage."""

import re
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.utils import timezone

from raftsched.client.enums import Outcome, State
from raftsched.client.tasks.records import Attempt, Task, TaskError
from raftsched.django.framework import base, task_backends

Status = base.TaskResultStatus

# A handler's error begins with its exception's summary. That of a SyntaxError is indented at first.
_SUMMARY = re.compile(r"^([\w.<>]+)(?::|$)", re.MULTILINE)
_FAILURES = Outcome.FAILED, Outcome.FAILED_PERMANENTLY, Outcome.TIMED_OUT


class Call(msgspec.Struct, omit_defaults=True):
    """The payload. A schedule or `raftctl` need give only the arguments."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    backend: str | None = None
    priority: int | None = None
    run_after: datetime | None = None
    enqueued_at: datetime | None = None


def ready(task: Any, task_id: str, call: Call) -> Any:
    """The result of a task that has not started."""
    return base.TaskResult(
        task=task,
        id=task_id,
        status=Status.READY,
        enqueued_at=as_django_time(call.enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=call.args,
        kwargs=call.kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def as_enqueued(declared: Any, call: Call, queue: str) -> Any:
    """The `Task` with what `using` gave it, as far as this process's settings allow that."""
    alias = call.backend if call.backend in task_backends.settings else declared.backend
    backend = task_backends[alias]
    return declared.using(
        backend=alias,
        priority=call.priority if backend.supports_priority else None,
        run_after=as_django_time(call.run_after) if backend.supports_defer else None,
        queue_name=queue if not backend.queues or queue in backend.queues else None,
    )


def updated(result: Any, stored: Task) -> Any:
    """The result with all that the cluster knows of its task."""
    attempts = stored.attempts
    result = replace(
        result,
        status=_status_of(stored.state),
        enqueued_at=result.enqueued_at or as_django_time(stored.create_time),
        started_at=as_django_time(attempts[0].start_time) if attempts else None,
        last_attempted_at=as_django_time(attempts[-1].start_time) if attempts else None,
        finished_at=as_django_time(stored.finish_time),
        errors=[_error_of(each) for each in attempts if each.outcome in _FAILURES],
        worker_ids=worker_ids([each.worker for each in attempts], attempts[-1].number)
        if attempts
        else [],
    )
    if stored.state is State.SUCCEEDED:
        return with_return_value(result, stored.result)
    ended_by_handler = (
        stored.state is State.FAILED and attempts and attempts[-1].outcome in _FAILURES
    )
    if stored.state.finished and not ended_by_handler:
        try:
            stored.raise_unless_succeeded()
        except TaskError as ending:
            result.errors.append(error(f"raftsched.{type(ending).__name__}", ending.message))
    return result


def worker_ids(known: list[str], attempts: int) -> list[str]:
    """Django counts attempts by this list, so one whose worker is not known gets an empty id."""
    return [""] * (attempts - len(known)) + known


def with_return_value(result: Any, value: object) -> Any:
    object.__setattr__(result, "_return_value", value)  # Django's own backends set it this way.
    return result


def error(class_path: str, traceback: str) -> Any:
    return base.TaskError(exception_class_path=class_path, traceback=traceback)


def as_django_time(time: datetime | None) -> datetime | None:
    if time is None or settings.USE_TZ:
        return time
    return time.astimezone(timezone.get_default_timezone()).replace(tzinfo=None)


def _status_of(state: State) -> Any:
    if state.finished:
        return Status.SUCCESSFUL if state is State.SUCCEEDED else Status.FAILED
    return Status.RUNNING if state is State.RUNNING else Status.READY


def _error_of(attempt: Attempt) -> Any:
    text = attempt.error or ""
    if attempt.outcome is Outcome.TIMED_OUT:
        return error("builtins.TimeoutError", text)
    summary = _SUMMARY.search(text)
    if summary is None or "Traceback (most recent call last)" not in text:
        return error("raftsched.TaskFailed", text)
    return error(summary[1] if "." in summary[1] else f"builtins.{summary[1]}", text)
