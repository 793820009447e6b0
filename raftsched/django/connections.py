"""Middleware that looks after Django's database connections round each attempt."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections, reset_queries

from raftsched.app import App
from raftsched.worker.execution.plain_calls import plain_step_caller
from raftsched.worker.hooks import Hook
from raftsched.worker.task_context import Context

# It is entered in the thread that makes an attempt's queries, and told whether that thread ends
# with the attempt.
Scope = Callable[[bool], AbstractContextManager[object]]


@contextmanager
def renewed(thread_ends: bool) -> Iterator[None]:
    """Do what Django does round a request."""
    reset_queries()
    close_old_connections()
    try:
        yield
    finally:
        if thread_ends:
            connections.close_all()
        else:
            close_old_connections()


def check_before_reuse() -> None:
    """Have Django test a persistent or pooled connection before an attempt's first query.

    Each thread has its own. After a restart of the database, a task could otherwise meet a dead one
    on every attempt.
    """
    for database in connections.settings.values():
        database["CONN_HEALTH_CHECKS"] = True


def middleware_for(app: App, scope: Scope) -> list[Hook]:
    def django_connections(ctx: Context) -> Iterator[None]:
        with ExitStack() as stack:
            if not _is_async(ctx):
                stack.enter_context(scope(False))
            yield

    async def django_async_connections(ctx: Context) -> AsyncIterator[None]:
        if not _is_async(ctx):
            yield
            return
        # As for an ASGI request, the attempt's queries get a thread, and so connections, of their
        # own. Otherwise one attempt would close the connection that another is using.
        async with ThreadSensitiveContext():
            stack, previous = ExitStack(), plain_step_caller.set(_call_on_attempts_thread)
            try:
                await sync_to_async(lambda: stack.enter_context(scope(True)))()
                yield
            finally:
                plain_step_caller.reset(previous)
                await sync_to_async(stack.close)()

    hooks = [Hook.of(django_connections, "middleware", "ctx")]
    # Async middleware costs each `def` handler an event loop, so it is left out where it can be.
    if any(handler.is_async for handler in app.handlers.values()):
        hooks.append(Hook.of(django_async_connections, "middleware", "ctx"))
    return hooks


async def _call_on_attempts_thread(step: Callable[[], Any]) -> Any:
    """On any other thread, a step's queries would open a connection that nothing closes."""
    value = await sync_to_async(step)()
    return await value if inspect.isawaitable(value) else value


def _is_async(context: Context) -> bool:
    return context.handler is not None and context.handler.is_async
