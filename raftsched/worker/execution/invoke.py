"""Calls a task's handler with its decoded arguments, and turns the outcome into a report.

Every pool, and the test cluster, calls handlers through this module.
"""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from raftsched import limits, tracing
from raftsched.client.values import codecs, payloads
from raftsched.client.values.conversion import decode_members
from raftsched.client.values.signature import Mismatch
from raftsched.v1.task_pb2 import (
    OUTCOME_FAILED,
    OUTCOME_FAILED_PERMANENTLY,
    OUTCOME_SNOOZED,
    OUTCOME_SUCCEEDED,
    Outcome,
)
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.durable.exceptions import is_recorded
from raftsched.worker.execution import middleware
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.mismatch import PayloadMismatch, is_mismatch
from raftsched.worker.execution.plain_calls import call_wrapper
from raftsched.worker.execution.run_params import with_params
from raftsched.worker.execution.tracebacks import describe
from raftsched.worker.handler import AttemptFailed, Handler, Snooze, is_retried
from raftsched.worker.task_context import Context, current

# How a call ended: a success is only its encoded result, which costs far less than a Report.
Ending = bytes | Report

logger = logging.getLogger("raftsched.worker.invoke")

_CUT = b"\n[...]\n"
# The result of an attempt whose exception a middleware has swallowed.
_SUPPRESSED = b"null"


def run_sync(
    handler: Handler,
    task: LeasedTask,
    context: Context | None = None,
    loop: HandlerLoop | None = None,
) -> Report:
    """Run any handler to its end. Pass a context to be able to cancel it.

    It runs on this thread, except that an `async def` runs on `loop` if one is given.
    """
    if handler.is_async and loop is not None:
        return loop.start(run_async(handler, task, context)).result()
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
    context.handler, hooks = handler, handler.hooks
    current.set(context)
    try:
        if not (hooks.middleware or tracing.is_on()):  # An empty stack would double the cost.
            return _run(handler, context)
        result: Ending = _SUPPRESSED
        with contextlib.ExitStack() as stack:
            middleware.enter(stack, hooks, context)
            result = _run(handler, context)
        return result  # noqa: RET504
    except Snooze as snooze:
        return snooze_report(context.leased, snooze)
    except BaseException as error:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and isinstance(error, KeyboardInterrupt):
            raise  # a person's Ctrl-C, not the handler's doing
        return failure_report(context, error)


async def call_async(handler: Handler, context: Context) -> Ending:
    """Await an `async def` handler. Raises only if the asyncio task that runs it is cancelled."""
    context.handler, hooks = handler, handler.hooks
    context.async_task = asyncio.current_task()
    previous = current.set(context)
    try:
        if not (hooks.middleware or tracing.is_on()):
            return await _run_async(handler, context)
        result: Ending = _SUPPRESSED
        async with contextlib.AsyncExitStack() as stack:
            await middleware.enter_async(stack, hooks, context)
            result = await _run_async(handler, context)
        return result  # noqa: RET504
    except Snooze as snooze:
        return snooze_report(context.leased, snooze)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and being_cancelled():
            raise
        return failure_report(context, error)
    finally:
        current.reset(previous)


def report_of(task: LeasedTask, outcome: Outcome.ValueType, error: str = "") -> Report:
    """Build a report that has no result."""
    return Report(
        tenant=task.tenant,
        task_id=task.id,
        fencing_token=task.fencing_token,
        outcome=outcome,
        error=_fit(error),
    )


def as_report(context: Context, ending: Ending) -> Report:
    """Turn an ending into a full report, with the attempt's log."""
    if isinstance(ending, bytes):
        result, ending = ending, report_of(context.leased, OUTCOME_SUCCEEDED)
        ending.result = result
    if context.notes is not None:
        ending.log = context.encoded(context.notes.output.text(), limits.MAX_LOG_BYTES)
    return ending


class Unusable(AttemptFailed):
    """The payload or the result is at fault, so a traceback would only mislead."""

    def __init__(self, message: str) -> None:
        super().__init__(message, permanent=True)


def _run(handler: Handler, context: Context) -> Ending:
    """Call the handler. Middleware is outside this, so to it a suspension looks like a return."""
    try:
        value = _bind(handler, context)()
    except BaseException as error:
        if context.replay is None or (report := context.replay.finish(error)) is None:
            raise
        return report
    if context.replay is not None and (report := context.replay.finish(None)) is not None:
        return report
    return encode_result(value, handler.hooks.codec)


async def _run_async(handler: Handler, context: Context) -> Ending:
    try:
        value = await _start(handler, context)
    except BaseException as error:
        if context.replay is None or (report := await context.replay.finish_async(error)) is None:
            raise
        return report
    if context.replay is not None and (report := await context.replay.finish_async(None)):
        return report
    return encode_result(value, handler.hooks.codec)


def _bind(handler: Handler, context: Context) -> Callable[[], Any]:
    """The handler's function with its arguments, converted by its annotations."""
    task = context.leased
    payload = task.payload
    content_type = task.options.content_type
    if content_type != limits.DEFAULT_CONTENT_TYPE and not payloads.is_json(content_type):
        return partial(
            handler.function,
            decoded_payload(context, payload, "the payload")
            if codecs.is_encoded(payload)
            else payload,
        )
    members = _members_of(payload)
    if codecs.MARK in members:
        members = _members_of(decoded_payload(context, payload, "the payload"))
    if task.HasField("run"):
        params = decoded_payload(context, task.run.params, "the run's parameters")
        members = with_params(handler, members, _members_of(params))
    try:
        return partial(handler.function, **handler.signature.decode(members))
    except Mismatch as error:
        raise PayloadMismatch(str(error)) from None


def decoded_payload(context: Context, data: bytes, what: str) -> bytes:
    try:
        return context.decoded(data, what)
    except AttemptFailed as error:  # A worker of another release may have the key.
        raise PayloadMismatch(str(error)) from error.__cause__


def _start(handler: Handler, context: Context) -> Any:
    bound = _bind(handler, context)
    return call_wrapper(bound) if handler.has_plain_wrapper else bound()


def _members_of(payload: bytes) -> dict[str, msgspec.Raw]:
    try:
        payload.decode()  # The members are not parsed yet, so nothing else checks their text.
        try:
            return decode_members(payload or b"{}")
        except msgspec.ValidationError:
            kind = type(payloads.decode(payload)).__name__
    except (ValueError, RecursionError) as error:
        raise Unusable(f"the payload is not valid JSON: {error}") from None
    raise Unusable(
        f"the payload must be a JSON object, whose keys name the handler's arguments; got a {kind}"
    )


def encode_result(value: object, codec: codecs.Codec | None) -> bytes:
    try:
        result = payloads.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        if inspect.iscoroutine(value):
            value.close()
            raise Unusable("the handler returned a coroutine: declare it `async def`") from None
        raise Unusable(f"the handler's result cannot be written as JSON: {error}") from None
    if codec is not None and value is not None:
        try:
            result = codecs.encode(codec, result)
        except Exception as error:
            raise AttemptFailed(f"the codec cannot encode the result: {error!r}") from error
    if len(result) > limits.MAX_RESULT_BYTES:
        raise Unusable(
            f"the handler's result is {len(result)} bytes; the limit is {limits.MAX_RESULT_BYTES}"
        )
    return result


def snooze_report(task: LeasedTask, snooze: Snooze) -> Report:
    report = report_of(task, OUTCOME_SNOOZED)
    report.snooze.FromTimedelta(snooze.delay)
    return report


def failure_report(context: Context, error: BaseException) -> Report:
    report = _plain_failure(context, error)
    report.error = context.encoded(report.error, limits.MAX_ERROR_BYTES)
    return report


def _plain_failure(context: Context, error: BaseException) -> Report:
    task = context.leased
    if is_mismatch(error, context.handler):
        logger.warning("%s task %s does not fit this worker: %s", task.type, task.id, error)
        report = report_of(task, OUTCOME_FAILED, str(error))
        report.payload_mismatch = True
        return report
    if not context.cancelled:  # A handler that was told to stop may do so by raising.
        _log_failure(task, error)
    if isinstance(error, AttemptFailed):
        outcome = OUTCOME_FAILED_PERMANENTLY if error.permanent else OUTCOME_FAILED
        report = report_of(task, outcome, str(error))
        if error.retry_after:
            report.retry_after.FromTimedelta(error.retry_after)
        return report
    outcome = OUTCOME_FAILED if _is_worth_retrying(context, error) else OUTCOME_FAILED_PERMANENTLY
    report = report_of(task, outcome, described := describe(error))
    if _CUT.decode() in report.error:  # The log has more room.
        context.open_notes().write(described + "\n")
    return report


def _is_worth_retrying(context: Context, error: BaseException) -> bool:
    if is_recorded(error):
        return False
    retry_on = context.handler.retry_on if context.handler else None
    return is_retried(error, None if context.cancelled else retry_on)


def _log_failure(task: LeasedTask, error: BaseException) -> None:
    """Log at ERROR level with the exception, which is what error trackers listen for."""
    # `logging` lets a filter's exception through, and the attempt must still be reported.
    with contextlib.suppress(Exception):
        cause = str(error) if isinstance(error, AttemptFailed) else describe(error)
        first_line = _fit(cause).partition("\n")[0]
        logger.error("%s task %s failed: %s", task.type, task.id, first_line, exc_info=error)


def _fit(error: str) -> str:
    """Cut an error to the size limit, as valid UTF-8.

    The middle is dropped, since the cause is at the start and the last frames are at the end.
    """
    text = error.encode(errors="backslashreplace")
    if len(text) > limits.MAX_ERROR_BYTES:
        half = (limits.MAX_ERROR_BYTES - len(_CUT)) // 2
        text = text[:half] + _CUT + text[-half:]
    return text.decode(errors="ignore")


def being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
