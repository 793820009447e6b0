"""Calls a task's handler with its decoded arguments, and turns the outcome into a report.

Every pool, and the test cluster, calls handlers through this module.
"""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import TracebackType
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
from raftsched.worker.execution import middleware
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.mismatch import PayloadMismatch, is_mismatch
from raftsched.worker.execution.run_params import with_params
from raftsched.worker.handler import AttemptFailed, Handler, PermanentError, Snooze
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
            return encode_result(_bind(handler, context)(), hooks.codec)
        result = _SUPPRESSED
        with contextlib.ExitStack() as stack:
            middleware.enter(stack, hooks, context)
            result = encode_result(_bind(handler, context)(), hooks.codec)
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
    previous = current.set(context)
    try:
        if not (hooks.middleware or tracing.is_on()):
            return encode_result(await _start(handler, context), hooks.codec)
        result = _SUPPRESSED
        async with contextlib.AsyncExitStack() as stack:
            await middleware.enter_async(stack, hooks, context)
            result = encode_result(await _start(handler, context), hooks.codec)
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


async def call_wrapper(bound: Callable[[], Any]) -> Any:
    """Call an `async def` through a plain decorator.

    Most such decorators return the coroutine, but some block or run it with `asyncio.run`. So the
    decorator gets a thread, and only what it returns is awaited on the loop.
    """
    variables, thread = contextvars.copy_context(), ThreadPoolExecutor(1, "raftsched-handler")
    running = asyncio.wrap_future(thread.submit(variables.run, bound))
    thread.shutdown(wait=False)
    try:
        value = await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])  # A thread cannot be stopped, so the attempt is not over.
        if running.exception() is None and inspect.iscoroutine(unstarted := running.result()):
            unstarted.close()
        raise
    if not inspect.isawaitable(value):
        return value
    for variable, setting in variables.items():  # The decorator may have set some.
        variable.set(setting)
    return await value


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
    report = report_of(task, outcome, described := _describe(error))
    if _CUT.decode() in report.error:  # The log has more room.
        context.open_notes().write(described + "\n")
    return report


def _is_worth_retrying(context: Context, error: BaseException) -> bool:
    if isinstance(error, PermanentError):
        return False
    retry_on = context.handler.retry_on if context.handler else None
    if retry_on is None or context.cancelled:
        return True
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(retry_on) is not None
    return isinstance(error, retry_on)


def _own_frames(error: BaseException) -> TracebackType | None:
    """The error's traceback, without this module's frames."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames


def _log_failure(task: LeasedTask, error: BaseException) -> None:
    """Log at ERROR level with the exception, which is what error trackers listen for."""
    # `logging` lets a filter's exception through, and the attempt must still be reported.
    with contextlib.suppress(Exception):
        cause = str(error) if isinstance(error, AttemptFailed) else _describe(error)
        first_line = _fit(cause).partition("\n")[0]
        logger.error("%s task %s failed: %s", task.type, task.id, first_line, exc_info=error)


def _describe(error: BaseException) -> str:
    """Format the exception's summary first, for lists that show one line, then its traceback."""
    frames = _own_frames(error)
    described = traceback.TracebackException(type(error), error, frames)
    summary = "".join(described.format_exception_only()).rstrip()
    if frames is None:
        return summary
    return f"{summary}\n\n{''.join(described.format()).rstrip()}"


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
