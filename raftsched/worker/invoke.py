"""The one place where a leased task becomes a call of its handler, and the call a report."""

import asyncio
import contextvars
import inspect
import threading
import traceback
from typing import Any

from raftsched import limits
from raftsched.client import payloads
from raftsched.tracing import span_of
from raftsched.v1.task_pb2 import (
    OUTCOME_FAILED,
    OUTCOME_FAILED_PERMANENTLY,
    OUTCOME_SNOOZED,
    OUTCOME_SUCCEEDED,
    Outcome,
)
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.handler import AttemptFailed, Handler, PermanentError, Snooze
from raftsched.worker.task_context import Context, current

# How a call ended: a success is only its encoded result, which costs far less than a Report.
Ending = bytes | Report

_CUT = b"\n[...]\n"


def run_sync(handler: Handler, task: LeasedTask, context: Context | None = None) -> Report:
    """Run any handler to its end on this thread. Pass a context to be able to cancel it."""
    if handler.is_async:
        return asyncio.run(run_async(handler, task, context))
    context = context or Context(task)
    return as_report(context, contextvars.copy_context().run(call, handler, context))


async def run_async(handler: Handler, task: LeasedTask, context: Context | None = None) -> Report:
    """Run any handler to its end on this loop. A plain `def` blocks the loop."""
    if not handler.is_async:
        return run_sync(handler, task, context)
    context = context or Context(task)
    return as_report(context, await call_async(handler, context))


def call(handler: Handler, context: Context) -> Ending:
    """Call a `def` handler. The caller provides fresh context variables."""
    task = context.leased
    current.set(context)
    try:
        with span_of(task):
            return _encode(_apply(handler, task))
    except BaseException as error:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and isinstance(error, KeyboardInterrupt):
            raise  # a person's Ctrl-C, not the handler's doing
        return _failure(context, error)


async def call_async(handler: Handler, context: Context) -> Ending:
    """Await an `async def` handler. Raises only if the asyncio task that runs it is cancelled."""
    task = context.leased
    previous = current.set(context)
    try:
        with span_of(task):
            return _encode(await _apply(handler, task))
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and _being_cancelled():
            raise
        return _failure(context, error)
    finally:
        current.reset(previous)


def report_of(task: LeasedTask, outcome: Outcome.ValueType, error: str = "") -> Report:
    """A report with no result."""
    return Report(
        tenant=task.tenant,
        task_id=task.id,
        fencing_token=task.fencing_token,
        outcome=outcome,
        error=_fit(error),
    )


def as_report(context: Context, ending: Ending) -> Report:
    """With the attempt's log."""
    if isinstance(ending, bytes):
        result, ending = ending, report_of(context.leased, OUTCOME_SUCCEEDED)
        ending.result = result
    if context.notes is not None:
        ending.log = context.notes.output.text()
    return ending


class _Unusable(AttemptFailed):
    """The payload or the result is at fault, so a traceback would only mislead."""

    def __init__(self, message: str) -> None:
        super().__init__(message, permanent=True)


def _apply(handler: Handler, task: LeasedTask) -> Any:
    payload = task.payload
    content_type = task.options.content_type
    if content_type != limits.DEFAULT_CONTENT_TYPE and not _is_json(content_type):
        return handler.function(payload)
    try:
        arguments = payloads.decode(payload) if payload else {}
    except (ValueError, RecursionError) as error:
        raise _Unusable(f"the payload is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise _Unusable(
            "the payload must be a JSON object, whose keys name the handler's arguments;"
            f" got a {type(arguments).__name__}"
        )
    if task.HasField("run"):
        arguments = handler.accepted(payloads.decode(task.run.params) or {}) | arguments
    return handler.function(**arguments)


def _is_json(content_type: str) -> bool:
    media_type = content_type.partition(";")[0].strip().lower()
    return media_type in ("", limits.DEFAULT_CONTENT_TYPE) or media_type.endswith("+json")


def _encode(value: object) -> bytes:
    try:
        result = payloads.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        if inspect.iscoroutine(value):
            value.close()
            raise _Unusable("the handler returned a coroutine: declare it `async def`") from None
        raise _Unusable(f"the handler's result cannot be written as JSON: {error}") from None
    if len(result) > limits.MAX_RESULT_BYTES:
        raise _Unusable(
            f"the handler's result is {len(result)} bytes; the limit is {limits.MAX_RESULT_BYTES}"
        )
    return result


def _failure(context: Context, error: BaseException) -> Report:
    task = context.leased
    if isinstance(error, Snooze):
        report = report_of(task, OUTCOME_SNOOZED)
        report.snooze.FromTimedelta(error.delay)
        return report
    if isinstance(error, AttemptFailed):
        outcome = OUTCOME_FAILED_PERMANENTLY if error.permanent else OUTCOME_FAILED
        report = report_of(task, outcome, str(error))
        if error.retry_after:
            report.retry_after.FromTimedelta(error.retry_after)
        return report
    outcome = OUTCOME_FAILED_PERMANENTLY if isinstance(error, PermanentError) else OUTCOME_FAILED
    report = report_of(task, outcome, described := _describe(error))
    if _CUT.decode() in report.error:  # The log has more room.
        context.open_notes().write(described + "\n")
    return report


def _describe(error: BaseException) -> str:
    """The exception first, for lists that show one line, and then the handler's traceback."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    described = traceback.TracebackException(type(error), error, frames)
    summary = "".join(described.format_exception_only()).rstrip()
    if frames is None:
        return summary
    return f"{summary}\n\n{''.join(described.format()).rstrip()}"


def _fit(error: str) -> str:
    """Valid UTF-8 within the limit. The middle goes: the cause and the last frames are the ends."""
    text = error.encode(errors="backslashreplace")
    if len(text) > limits.MAX_ERROR_BYTES:
        half = (limits.MAX_ERROR_BYTES - len(_CUT)) // 2
        text = text[:half] + _CUT + text[-half:]
    return text.decode(errors="ignore")


def _being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
