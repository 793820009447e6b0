"""Calls a plain function from an event loop, when it may block or may return an awaitable."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Middleware may set this to take the place of `call_wrapper` for an attempt's steps.
plain_step_caller: contextvars.ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]]] = (
    contextvars.ContextVar("raftsched.plain_step_caller")
)


async def call_wrapper(bound: Callable[[], Any]) -> Any:
    """Call a plain function, such as a decorator round an `async def`, or the `def` of a step.

    Most such decorators return the coroutine, but some block or run it with `asyncio.run`. So the
    function gets a thread, and only what it returns is awaited on the loop.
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
