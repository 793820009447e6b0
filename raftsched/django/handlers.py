"""The handlers that run the tasks of `django.tasks`, and send Django's signals round them."""

import inspect
import os
import socket
import traceback
from dataclasses import replace
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from raftsched.app import App
from raftsched.django import declared, results
from raftsched.django.framework import base, normalize_json, signals
from raftsched.django.results import Call, Status
from raftsched.worker.durable.exceptions import Suspended
from raftsched.worker.execution.mismatch import PayloadMismatch
from raftsched.worker.handler import Handler, PermanentError, Snooze
from raftsched.worker.task_context import context


def add_handlers(app: App) -> None:
    for name, task in declared.find_all().items():
        if name in app.task_types:
            raise ImproperlyConfigured(f"{name} is the name of both an @app.task and a @task")
        function = _handler_of(task)
        app.handlers[name] = Handler(
            name,
            function,
            task.queue_name,
            app_handlers=app.handlers,
            hooks=app.hooks,
            payload_of=_payload_of,
        )


def _payload_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The payload for `ctx.restart`, which keeps all of the present one but its arguments."""
    ctx = context()
    present = msgspec.json.decode(ctx.decoded(ctx.leased.payload, "the payload") or b"{}")
    return present | {"args": normalize_json(args), "kwargs": normalize_json(kwargs)}


def _handler_of(task: Any) -> Any:
    # `task_finished` is sent inside `except`, because its receivers read the current exception.
    def run(**payload: Any) -> Any:
        attempt = _Attempt(task, payload)
        signals.task_started.send(attempt.sender, task_result=attempt.result)
        try:
            value = _as_json(task.func(*attempt.args, **attempt.result.kwargs))
        except Snooze:
            raise
        except Exception as error:
            attempt.raise_if_unfinished()
            signals.task_finished.send(attempt.sender, task_result=attempt.failed(error))
            raise
        attempt.raise_if_unfinished()
        # A receiver's exception must not have a finished task run again. Django logs it.
        signals.task_finished.send_robust(attempt.sender, task_result=attempt.succeeded(value))
        return value

    async def run_async(**payload: Any) -> Any:
        attempt = _Attempt(task, payload)
        await signals.task_started.asend(attempt.sender, task_result=attempt.result)
        try:
            value = _as_json(await task.func(*attempt.args, **attempt.result.kwargs))
        except Snooze:
            raise
        except Exception as error:
            attempt.raise_if_unfinished()
            await signals.task_finished.asend(attempt.sender, task_result=attempt.failed(error))
            raise
        attempt.raise_if_unfinished()
        result = attempt.succeeded(value)
        await signals.task_finished.asend_robust(attempt.sender, task_result=result)
        return value

    return run_async if inspect.iscoroutinefunction(task.func) else run


class _Attempt:
    """The current attempt as Django sees it. It is built without a call to the cluster."""

    def __init__(self, task: Any, payload: dict[str, Any]) -> None:
        ctx, now = context(), timezone.now()
        try:
            if unknown := payload.keys() - set(Call.__struct_fields__):
                raise TypeError(f"the payload has {min(unknown)!r} outside `args` and `kwargs`")
            call = msgspec.convert(payload, Call)
            leading = [None] if task.takes_context else []
            # A decorator may supply some of the arguments, so only the outermost function counts.
            signature = inspect.signature(task.func, follow_wrapped=False)
            signature.bind(*leading, *call.args, **call.kwargs)
        except (TypeError, msgspec.ValidationError) as error:
            raise PayloadMismatch(f"{task.module_path}: {error}") from None
        self.result = replace(
            results.ready(results.as_enqueued(task, call, ctx.queue), ctx.task_id, call),
            status=Status.RUNNING,
            started_at=now,
            last_attempted_at=now,
            worker_ids=results.worker_ids([f"{socket.gethostname()}:{os.getpid()}"], ctx.attempt),
        )
        self.sender = type(self.result.task.get_backend())
        self.args = list(self.result.args)
        if task.takes_context:
            self.args.insert(0, base.TaskContext(task_result=self.result))

    def raise_if_unfinished(self) -> None:
        """A durable function may have swallowed its suspension, and Django must not hear of it."""
        if (replay := context().replay) is not None and replay.will_run_again:
            raise Suspended

    def succeeded(self, value: object) -> Any:
        result = replace(self.result, status=Status.SUCCESSFUL, finished_at=timezone.now())
        return results.with_return_value(result, value)

    def failed(self, error: Exception) -> Any:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        errors = [results.error(path, "".join(traceback.format_exception(error)))]
        return replace(self.result, status=Status.FAILED, finished_at=timezone.now(), errors=errors)


def _as_json(value: object) -> Any:
    try:
        return normalize_json(value)
    except (TypeError, ValueError) as error:
        raise PermanentError(f"the return value cannot be written as JSON: {error}") from None
