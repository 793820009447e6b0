"""Enters an attempt's middleware, in the thread or asyncio task that will call its handler."""

import asyncio
import contextvars
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager

from raftsched import tracing
from raftsched.worker.handler import Snooze
from raftsched.worker.hooks import Hook, Hooks
from raftsched.worker.task_context import Context


def enter(stack: ExitStack, hooks: Hooks, context: Context) -> None:
    """Enter the middleware for a `def` handler."""
    for hook in _chain(hooks):
        manager = hook.open(context)
        stack.enter_context(_on_private_loop(manager) if hook.is_async else manager)


async def enter_async(stack: AsyncExitStack, hooks: Hooks, context: Context) -> None:
    """Enter the middleware for an `async def` handler."""
    for hook in _chain(hooks):
        if hook.is_async:
            await stack.enter_async_context(hook.open(context))
        else:
            stack.enter_context(hook.open(context))


def _chain(hooks: Hooks) -> list[Hook]:
    return [_TRACING, *hooks.middleware] if tracing.is_on() else hooks.middleware


def _trace(context: Context) -> Iterator[None]:
    """The built-in middleware, which gives each attempt a span."""
    with tracing.span_of(context.leased, [i.leased for i in context.items if i is not context]):
        try:
            yield
            return
        except Snooze as raised:  # It is raised outside the span, since it is not an error.
            snooze = raised
    raise snooze


_TRACING = Hook.of(_trace, "middleware", "ctx")


@contextmanager
def _on_private_loop(manager: AbstractAsyncContextManager[object]) -> Iterator[None]:
    """Run an async middleware round blocking code, on this thread.

    One asyncio task runs both halves, as cancel scopes require. Its loop stands still in between,
    so the handler may run a loop of its own.
    """
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop, variables = runner.get_loop(), contextvars.copy_context()
        entered: asyncio.Future[None] = loop.create_future()
        outcome: asyncio.Future[BaseException | None] = loop.create_future()

        async def hold() -> None:
            async with manager:
                entered.set_result(None)
                if (error := await outcome) is not None:
                    raise error

        task = loop.create_task(hold(), context=variables)
        loop.run_until_complete(asyncio.wait([entered, task], return_when=asyncio.FIRST_COMPLETED))
        if not entered.done():
            task.result()
        for variable, value in variables.items():  # The middleware may have set some.
            variable.set(value)
        try:
            yield
        except BaseException as error:
            outcome.set_result(error)
        else:
            outcome.set_result(None)
        loop.run_until_complete(task)
