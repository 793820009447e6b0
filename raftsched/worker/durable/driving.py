"""Lets each durable call be written once, as a generator, for both `def` and `async def`."""

import asyncio
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from raftsched.client.transport.steps import done
from raftsched.worker.execution.plain_calls import call_wrapper, plain_step_caller
from raftsched.worker.handler import is_coroutine_function

T = TypeVar("T")

# Like `Steps`, but it may also yield a function to call, and is then sent what that returned.
Work: TypeAlias = Generator[Future[Any] | float | Callable[[], Any], Any, T]


def drive(work: Work[T]) -> T:
    """Do the work on this thread."""
    resume: Callable[[Any], Any] = work.send
    value: Any = None
    while True:
        try:
            need = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = work.send, None
            if isinstance(need, Future):
                need.exception()
            elif callable(need):
                value = need()
            else:
                time.sleep(need)
        except BaseException as error:
            resume, value = work.throw, error


async def drive_async(work: Work[T], writing: Callable[[], AbstractContextManager[None]]) -> T:
    """Do the work on this event loop. `writing` encloses each wait for the cluster."""
    resume: Callable[[Any], Any] = work.send
    value: Any = None
    while True:
        try:
            need = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = work.send, None
            if not callable(need):
                with writing():
                    await (done(need) if isinstance(need, Future) else asyncio.sleep(need))
            elif is_coroutine_function(need):
                value = await need()
            else:
                value = await plain_step_caller.get(call_wrapper)(need)
        except BaseException as error:
            resume, value = work.throw, error
