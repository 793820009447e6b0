"""Enters an app's lifespans before a process runs its first handler, and exits them at the end."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from raftsched import limits
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.hooks import Hook, Hooks

logger = logging.getLogger("raftsched.worker.lifespans")

_POLL_S = 0.025


def entered(
    hooks: Hooks, loop: HandlerLoop, should_halt: Callable[[], bool] = lambda: False
) -> ExitStack:
    """Enter the lifespans in order, and return a stack that exits them in reverse.

    No exception is thrown in at a lifespan's `yield`, so the code after it runs however the worker
    ends. A `def` runs on this thread, and an `async def` on the handlers' loop.
    """
    with ExitStack() as stack:
        for hook in hooks.lifespans:
            if hook.is_async:
                stack.callback(_enter_on(loop, hook, should_halt))
            else:
                (manager := hook.open()).__enter__()
                stack.callback(manager.__exit__, None, None, None)
        return stack.pop_all()


def _enter_on(loop: HandlerLoop, hook: Hook, should_halt: Callable[[], bool]) -> Callable[[], None]:
    """Returns the function that exits it. One task runs both halves, as cancel scopes require."""
    ready: Future[None] = Future()
    leaving = asyncio.Event()

    async def hold() -> None:
        async with hook.open():
            ready.set_result(None)
            await leaving.wait()

    def leave() -> None:
        if not holding.done():
            loop.loop.call_soon_threadsafe(leaving.set)
        limit_s = limits.LIFESPAN_EXIT_US / limits.SECOND_US
        if not concurrent.futures.wait([holding], limit_s).done:
            logger.error("lifespan %s has not exited after %g s", hook.name, limit_s)
            holding.cancel()
        elif not holding.cancelled():
            holding.result()

    holding = loop.start(hold())
    while not (ready.done() or holding.done()):
        concurrent.futures.wait([ready, holding], _POLL_S, concurrent.futures.FIRST_COMPLETED)
        if should_halt() and not ready.done() and holding.cancel():
            raise InterruptedError(f"stopped while lifespan {hook.name} was starting")
    if not ready.done():
        holding.result()
    return leave
