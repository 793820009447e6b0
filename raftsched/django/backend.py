"""`Backend`, through which `django.tasks` enqueues tasks and fetches their results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from raftsched import ids, limits
from raftsched.client.enums import Priority
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.values import codecs
from raftsched.django import declared, results, transactions
from raftsched.django.framework import (
    BaseTaskBackend,
    InvalidTask,
    TaskResultDoesNotExist,
    normalize_json,
    signals,
)
from raftsched.django.project import get_app
from raftsched.django.results import Call
from raftsched.errors import InvalidArgument, NotFound

_LOWEST_CRITICAL_PRIORITY = 50
_TASK_OPTIONS = (
    "at_most_once",
    "backoff",
    "cancel_grace",
    "exclusive",
    "labels",
    "max_attempts",
    "max_lost_leases",
    "max_retry_delay",
    "retention",
    "retry_delay",
    "retry_jitter",
    "timeout",
)


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """Keeps tasks in the cluster of the project's `App`.

    The async methods are inherited. They run these on the thread that has the caller's transaction.
    """

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self._task_options = dict(self.options)
        self._follows_transaction = self._task_options.pop("follow_transaction", True)
        where = f"TASKS[{alias!r}]['OPTIONS']"
        if unknown := self._task_options.keys() - set(_TASK_OPTIONS):
            raise ImproperlyConfigured(
                f"{where} has {min(unknown)!r}, and takes only follow_transaction,"
                f" {', '.join(_TASK_OPTIONS)}. The cluster's address and credentials come from the"
                " project's raftsched.App, or from RAFTSCHED_ENDPOINTS and the like"
            )
        if not isinstance(self._follows_transaction, bool):
            raise ImproperlyConfigured(f"{where}: follow_transaction must be True or False")
        try:
            checked(NewTask("any", **self._task_options))
        except InvalidArgument as error:
            raise ImproperlyConfigured(f"{where}: {error.message}") from None

    def check(self, **kwargs: object) -> list[Any]:
        if apps.is_installed("raftsched.django"):
            return []
        return [checks.Error("Add 'raftsched.django' to INSTALLED_APPS.", id="raftsched.E001")]

    def validate_task(self, task: Any) -> None:
        """Django calls this for each `Task` that it makes, which is how declarations are found."""
        super().validate_task(task)
        try:
            ids.check_name(task.module_path, "a task's module and name")
            ids.check_name(task.queue_name, "queue_name")
        except InvalidArgument as error:
            raise InvalidTask(error.message) from None
        declared.note(task)

    def enqueue(self, task: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        self.validate_task(task)
        run_after = task.run_after
        if run_after is not None and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        call = Call(
            args=normalize_json(args),
            kwargs=normalize_json(kwargs),
            backend=self.alias,
            priority=int(task.priority),
            run_after=run_after and run_after.astimezone(UTC),
            enqueued_at=datetime.now(UTC),
        )
        options = self._task_options | {"queue": task.queue_name}
        if task.priority:
            options["priority"] = _priority_of(task.priority)
        new_task = NewTask(task.module_path, msgspec.to_builtins(call), at=run_after, **options)
        if self._follows_transaction:
            task_id = transactions.submit_with_transaction(get_app().client, new_task)
        else:
            task_id = transactions.submit_now(get_app().client, new_task)
        result = results.ready(task, task_id, call)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: object) -> Any:
        task_id = str(result_id)
        if not task_id.isprintable():  # Postgres would raise for a NUL.
            raise TaskResultDoesNotExist(task_id)
        # A row is deleted only once the cluster has its task, so looking in this order misses none.
        if waiting := transactions.find_waiting(task_id):
            request, refusal = waiting
            task = request.task
            result = _ready(task_id, task.type, task.options.queue, task.payload)
            if refusal is None:
                return result
            errors = [results.error("raftsched.RaftschedError", refusal)]
            return replace(result, status=results.Status.FAILED, errors=errors)
        try:
            stored = get_app().client.get(task_id)
        except (NotFound, InvalidArgument):
            raise TaskResultDoesNotExist(task_id) from None
        result = _ready(task_id, stored.type, stored.queue, stored.raw_payload)
        return results.updated(result, stored)


def _ready(task_id: str, task_type: str, queue: str, payload: bytes) -> Any:
    if (task := declared.find(task_type)) is None:
        raise TaskResultDoesNotExist(f"{task_id} is of type {task_type}, which no @task declares")
    data = codecs.decode(get_app().hooks.codec, payload, f"the payload of {task_id}")
    try:
        call = msgspec.json.decode(data or b"{}", type=Call)
    except msgspec.DecodeError as error:
        raise TaskResultDoesNotExist(f"{task_id} has a foreign payload: {error}") from None
    task = results.as_enqueued(task, call, queue or limits.DEFAULT_QUEUE)
    return results.ready(task, task_id, call)


def _priority_of(number: int) -> Priority:
    if number < 0:
        return Priority.LOW
    return Priority.CRITICAL if number >= _LOWEST_CRITICAL_PRIORITY else Priority.HIGH
