"""The child process in which isolated handlers run, one at a time.

`process_pool.py` starts it at `serve`. It loads the handlers and sends `Loaded`. Then it answers
each LeasedTask on its pipe with the messages in `relaying.py`, the last of which holds the report.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import operator
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import ChainMap, UserDict
from collections.abc import Callable, Collection, Mapping
from ctypes import c_double
from multiprocessing.connection import Connection
from typing import Any

from raftsched.client.settings import Settings
from raftsched.supervision import bind_to_parent
from raftsched.v1.worker_service_pb2 import LeasedTask, Report, WorkRequest, WorkResponse
from raftsched.worker.application import module_name
from raftsched.worker.batching.calling import run_batch
from raftsched.worker.batching.context import BatchContext, report_for
from raftsched.worker.durable.journal_client import JournalClient
from raftsched.worker.execution import lifespans
from raftsched.worker.execution.attempt import NEVER
from raftsched.worker.execution.capture import capturing
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.invoke import run_sync
from raftsched.worker.execution.relaying import Loaded, Relay, WorkerLogging
from raftsched.worker.handler import BatchLimits, Handler, hooks_of
from raftsched.worker.hooks import NO_HOOKS, Hooks
from raftsched.worker.supervision.signals import catching_stop_signals
from raftsched.worker.task_context import Context

# What the worker sends besides tasks. None is a valid LeasedTask.
CANCEL = b"\0cancel"
DRAIN = b"\0drain"
EXIT = b"\0exit"
BATCH = b"\0batch"  # followed by a WorkResponse with the items, and answered with a WorkRequest
CANCEL_ITEM = b"\0item"  # followed by its position

# Sets a new process up and returns its handlers by name. It must be picklable.
Loader = Callable[[], Mapping[str, Handler]]


@dataclasses.dataclass(frozen=True)
class HandlerAddress:
    """The module and name by which another process imports a handler.

    The function itself cannot be pickled, because a decorator has rebound its name.
    """

    module: str
    qualified_name: str
    is_async: bool
    batch: BatchLimits | None

    def load(self, name: str) -> Handler:
        found = operator.attrgetter(self.qualified_name)(importlib.import_module(self.module))
        if isinstance(handler := getattr(found, "handler", None), Handler):
            return handler
        if not self.is_async:
            return Handler(name, found, batch=self.batch)

        @functools.wraps(found)
        async def await_found(*args: Any, **kwargs: Any) -> Any:
            return await found(*args, **kwargs)

        return Handler(name, await_found, batch=self.batch)


@dataclasses.dataclass(frozen=True)
class HooksAddress:
    """The modules that make an app and register its hooks, and the hooks that must result."""

    modules: list[str]
    names: set[str]

    def load(self, handler: Handler) -> Hooks:
        """Raises rather than let a handler run without some of its hooks."""
        if not self.names:
            return handler.hooks
        main = module_name(vars(sys.modules["__main__"]))
        modules = [importlib.import_module("__main__" if m == main else m) for m in self.modules]
        hooks = handler.hooks
        if hooks is NO_HOOKS:  # The function's name is not bound to its task function.
            held = (inspect.getattr_static(v, "hooks", None) for v in vars(modules[0]).values())
            hooks = next((h for h in held if isinstance(h, Hooks) and h.names == self.names), hooks)
        if missing := self.names - hooks.names:
            raise RuntimeError(
                f"importing the app does not register {', '.join(sorted(missing))}. For an"
                " isolated handler, hooks must be registered at the top level of a module"
            )
        return hooks


def importer_of(handlers: Collection[Handler]) -> Loader:
    """Return a loader that imports these handlers, for a worker embedded in a program.

    `multiprocessing` imports the program's main module before the loader runs.
    """
    addresses = {each.name: _address_of(each) for each in handlers}
    app_addresses = {
        name: _address_of(other)
        for each in handlers
        for name, other in each.app_handlers.items()
        if hasattr(other.function, "__qualname__")
    }
    hooks = hooks_of(handlers)
    modules = [hooks.module, *(hook.module for hook in (*hooks.lifespans, *hooks.middleware))]
    retry_on = {each.name: each.retry_on for each in handlers}
    return functools.partial(
        _import_handlers, addresses, app_addresses, retry_on, HooksAddress(modules, hooks.names)
    )


def _address_of(handler: Handler) -> HandlerAddress:
    function = handler.function
    return HandlerAddress(
        function.__module__, function.__qualname__, handler.is_async, handler.batch
    )


def _import_handlers(
    addresses: dict[str, HandlerAddress],
    app_addresses: dict[str, HandlerAddress],
    retry_on: dict[str, tuple[type[BaseException], ...] | None],
    hooks: HooksAddress,
) -> dict[str, Handler]:
    app_handlers = _AppHandlers(app_addresses)
    handlers = {}
    for name, address in addresses.items():
        handler = address.load(name)
        registered: Any = handler.app_handlers
        handlers[name] = dataclasses.replace(
            handler,
            app_handlers=ChainMap(registered, app_handlers),
            hooks=hooks.load(handler),
            retry_on=retry_on[name],
        )
    return handlers


class _AppHandlers(UserDict[str, Handler]):
    """All the handlers of the app, whose return annotations give `context().inputs` its types.

    Importing a handler's module need not register them, so they are imported on first use.
    """

    def __init__(self, addresses: dict[str, HandlerAddress]) -> None:
        self._addresses = addresses

    @functools.cached_property
    def data(self) -> dict[str, Handler]:  # type: ignore[override]
        handlers = {}
        for name, address in self._addresses.items():
            # One that cannot be imported, such as a lambda, leaves its results as plain JSON.
            with contextlib.suppress(Exception):
                handlers[name] = address.load(name)
        return handlers


def serve(
    pipe: Connection,
    load_handlers: Loader,
    safe_until_s: c_double,
    logs: WorkerLogging,
    settings: Settings,
) -> None:
    """The child process's main function: load the handlers, then run tasks until told to exit."""
    bind_to_parent()
    relay = Relay(pipe)
    # A service manager may signal every process, but it is the worker that decides how to drain.
    with catching_stop_signals(), contextlib.ExitStack() as cleanup:
        loop = cleanup.enter_context(contextlib.closing(HandlerLoop()))
        try:
            handlers = load_handlers()
            hooks = hooks_of(handlers.values())
            cleanup.enter_context(lifespans.entered(hooks, loop))
        except BaseException as error:
            summary = "".join(traceback.format_exception_only(error)).rstrip()
            relay.send(Loaded(f"{summary}\n\n{traceback.format_exc().rstrip()}"))
            return
        logs.apply(relay)
        contexts: queue.SimpleQueue[Context | None] = queue.SimpleQueue()
        finished = threading.Event()
        threading.Thread(
            target=_listen, args=(pipe, contexts, finished, safe_until_s), daemon=True
        ).start()
        relay.send(Loaded())
        shared_loop = loop if hooks.needs_loop else None
        journals = cleanup.enter_context(contextlib.closing(JournalClient.of(settings)))
        with capturing():
            while (context := contexts.get()) is not None:
                context.notes, context.journals = relay, journals
                report = _run(handlers[context.type], context, shared_loop)
                # This process may end by SIGKILL, which would lose what the handler printed.
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.flush()
                finished.set()
                relay.end(context, report)


def _run(handler: Handler, context: Context, loop: HandlerLoop | None) -> Report | WorkRequest:
    if not isinstance(context, BatchContext):
        return run_sync(handler, context.leased, context, loop)
    run_batch(handler, context, loop)
    # An item has no ending if it was cancelled before the call, and the worker knows that.
    reports = (report_for(each, context.endings.get(each, Report())) for each in context.members)
    return WorkRequest(reports=reports)


def _context_in(message: bytes) -> Context:
    if not message.startswith(BATCH):
        return Context(LeasedTask.FromString(message))
    tasks = WorkResponse.FromString(message.removeprefix(BATCH)).tasks
    return BatchContext([Context(task) for task in tasks])


def _listen(
    pipe: Connection,
    contexts: queue.SimpleQueue[Context | None],
    finished: threading.Event,
    safe_until_s: c_double,
) -> None:
    """Receive tasks and cancels from the worker.

    If an exclusive handler outlasts its safe time, kill this process, even if the worker is frozen.
    """
    context = None
    message = b""
    try:
        while True:
            running = context is not None and not finished.is_set()
            left_s = safe_until_s.value - time.monotonic() if running else NEVER
            if left_s <= 0:
                break
            if not pipe.poll(None if left_s == NEVER else left_s):
                continue
            message = pipe.recv_bytes()
            if message == EXIT:
                contexts.put(None)
                break
            if isinstance(context, BatchContext) and message.startswith(CANCEL_ITEM):
                context.members[int(message.removeprefix(CANCEL_ITEM))].cancel()
            elif message not in (CANCEL, DRAIN):
                context = _context_in(message)
                finished.clear()
                contexts.put(context)
            elif context is not None and message == DRAIN:
                for each in context, *context.items:
                    each.draining = True
            elif context is not None:
                context.cancel()
    finally:
        if message != EXIT:
            os.killpg(0, signal.SIGKILL)
