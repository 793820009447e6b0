"""Calls a batch handler with its decoded items, and works out how each item's attempt ended.

This is to a batch what `execution/invoke.py` is to a plain task.
"""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from functools import partial
from typing import Any

import msgspec

from raftsched.client.values import codecs, payloads
from raftsched.client.values.item_signature import ItemSignature
from raftsched.client.values.signature import Mismatch
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY
from raftsched.worker.batching.context import BatchContext, report_for
from raftsched.worker.execution import invoke, middleware
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.invoke import Ending, Unusable
from raftsched.worker.execution.mismatch import PayloadMismatch
from raftsched.worker.execution.plain_calls import call_wrapper
from raftsched.worker.handler import Handler, Snooze
from raftsched.worker.task_context import Context, current

# How a batch itself ends once its handler has run. What became of each item is in its `endings`.
RAN = b""


def run_batch(handler: Handler, batch: BatchContext, loop: HandlerLoop | None = None) -> None:
    """Run any batch handler to its end: on this thread, or an `async def` on `loop` if given."""
    if not handler.is_async:
        contextvars.copy_context().run(call_batch, handler, batch)
    elif loop is None:
        asyncio.run(call_batch_async(handler, batch))
    else:
        loop.start(call_batch_async(handler, batch)).result()


def call_batch(handler: Handler, batch: BatchContext) -> Ending:
    """Call a `def` handler. The caller provides fresh context variables."""
    if not (items := _decode_items(handler, batch)):
        return RAN
    current.set(batch)
    try:
        with contextlib.ExitStack() as stack:
            middleware.enter(stack, handler.hooks, batch)
            _take_results(handler, batch, handler.function(items))
    except BaseException as error:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and isinstance(error, KeyboardInterrupt):
            raise
        _fail_all(batch, error)
    return RAN


async def call_batch_async(handler: Handler, batch: BatchContext) -> Ending:
    """Await an `async def` handler. Raises only if the asyncio task that runs it is cancelled."""
    if not (items := _decode_items(handler, batch)):
        return RAN
    previous = current.set(batch)
    try:
        async with contextlib.AsyncExitStack() as stack:
            await middleware.enter_async(stack, handler.hooks, batch)
            bound = partial(handler.function, items)
            started = call_wrapper(bound) if handler.has_plain_wrapper else bound()
            _take_results(handler, batch, await started)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and invoke.being_cancelled():
            raise
        _fail_all(batch, error)
    finally:
        current.reset(previous)
    return RAN


def _decode_items(handler: Handler, batch: BatchContext) -> list[Any]:
    """The handler's list. An item that cannot be decoded is left out of it, and fails alone."""
    batch.handler, items, given = handler, [], []
    for member in batch.members:
        member.handler = handler
        if member.cancelled:
            continue
        try:
            items.append(_decode(handler, member))
        except BaseException as error:  # A validator of the item's class may raise anything.
            batch.endings[member] = _failure_of(member, error)
        else:
            given.append(member)
            batch.endings[member] = b"null"  # This stays if a middleware swallows an exception.
    batch.given = given
    return items


def _decode(handler: Handler, item: Context) -> Any:
    payload = item.leased.payload
    if codecs.is_encoded(payload):
        payload = invoke.decoded_payload(item, payload, "the payload")
    if not payloads.is_json(item.leased.options.content_type):
        return payload
    assert isinstance(handler.signature, ItemSignature)
    try:
        return handler.signature.decode_item(payload or b"{}")
    except Mismatch as error:
        raise PayloadMismatch(str(error)) from None
    except msgspec.DecodeError as error:
        raise Unusable(f"the payload is not valid JSON: {error}") from None


def _take_results(handler: Handler, batch: BatchContext, results: object) -> None:
    if results is None:
        return
    if inspect.iscoroutine(results):
        results.close()
        raise Unusable("the handler returned a coroutine: declare it `async def`")
    if not isinstance(results, list | tuple) or len(results) != len(batch.given):
        got = f"a value of type {type(results).__name__}"
        if isinstance(results, list | tuple):
            got = f"a list of length {len(results)}"
        raise Unusable(
            f"the handler returned {got} for a batch of size {len(batch.given)}. It must return"
            " None, or a list with one result or exception for each item, in order"
        )
    for item, result in zip(batch.given, results, strict=True):
        if isinstance(result, BaseException):
            batch.endings[item] = _failure_of(item, result)
            continue
        try:
            batch.endings[item] = invoke.encode_result(result, handler.hooks.codec)
        except Exception as error:
            batch.endings[item] = _failure_of(item, error)


def _failure_of(item: Context, error: BaseException) -> Ending:
    if isinstance(error, Snooze):
        return invoke.snooze_report(item.leased, error)
    # The item's notes show its batch's log, so a long traceback is written to those of a copy.
    own = Context(item.leased)
    own.handler = item.handler
    if item.cancelled:
        own.cancel()
    return invoke.as_report(own, invoke.failure_report(own, error))


def _fail_all(batch: BatchContext, error: BaseException) -> None:
    if isinstance(error, Snooze):
        report = invoke.snooze_report(batch.leased, error)
    else:
        report = invoke.failure_report(batch, error)
    if report.outcome == OUTCOME_FAILED_PERMANENTLY and len(batch.given) > 1:
        report.outcome = OUTCOME_FAILED  # Any one item may be the cause. Its retries will show it.
    batch.endings.update((item, report_for(item, report)) for item in batch.given)
