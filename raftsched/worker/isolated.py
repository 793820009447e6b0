"""The process in which isolated handlers run, one at a time.

It says that it is ready, and then answers each LeasedTask on its pipe with WorkRequests: any
number with an update, and then one with the report.
"""

import contextlib
import dataclasses
import functools
import importlib
import logging
import operator
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from ctypes import c_double
from multiprocessing.connection import Connection
from typing import Any

from raftsched.v1.worker_service_pb2 import LeasedTask, Report, WorkRequest
from raftsched.worker.attempt import NEVER
from raftsched.worker.capture import capturing
from raftsched.worker.children import bind_to_parent
from raftsched.worker.handler import Handler
from raftsched.worker.invoke import run_sync
from raftsched.worker.task_context import Context
from raftsched.worker.updates import Updates

READY = b""
CANCEL = b""

_RELAY_S = 0.1

# Sets a new process up and returns its handlers by name. It must be picklable.
Loader = Callable[[], Mapping[str, Handler]]


@dataclasses.dataclass(frozen=True)
class Address:
    """Where another process finds a handler. Pickle would refuse a name that a decorator took."""

    module: str
    qualified_name: str
    is_async: bool

    def load(self, name: str) -> Handler:
        found = operator.attrgetter(self.qualified_name)(importlib.import_module(self.module))
        if not self.is_async:
            return Handler(name, found)

        @functools.wraps(found)
        async def await_found(*args: Any, **kwargs: Any) -> Any:
            return await found(*args, **kwargs)

        return Handler(name, await_found)


def importer_of(handlers: Iterable[Handler]) -> Loader:
    addresses = {
        each.name: Address(each.function.__module__, each.function.__qualname__, each.is_async)
        for each in handlers
    }
    return functools.partial(_import_handlers, addresses)


def _import_handlers(addresses: dict[str, Address]) -> dict[str, Handler]:
    return {name: address.load(name) for name, address in addresses.items()}


def serve(pipe: Connection, load_handlers: Loader, safe_until_s: c_double, log_level: int) -> None:
    bind_to_parent()
    logging.getLogger().setLevel(log_level)
    # A service manager signals every process, but it is the worker that decides how to drain.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: None)
    handlers = load_handlers()
    contexts: queue.SimpleQueue[Context] = queue.SimpleQueue()
    finished = threading.Event()
    threading.Thread(
        target=_listen, args=(pipe, contexts, finished, safe_until_s), daemon=True
    ).start()
    pipe.send_bytes(READY)
    relay = _Relay(pipe)
    with capturing():
        while True:
            relay.follow(context := contexts.get())
            report = run_sync(handlers[context.type], context.leased, context)
            # This process ends by SIGKILL, which would lose what the handler printed.
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            finished.set()
            relay.end_with(report)


class _Relay:
    """Passes the notes on as they change, so that the worker has them if this process is killed."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._running: list[Context] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def follow(self, context: Context) -> None:
        with self._changed:
            self._running = [context]
            self._changed.notify()

    def end_with(self, report: Report) -> None:
        with self._changed:
            self._running = []
            self._pipe.send_bytes(WorkRequest(reports=[report]).SerializeToString())

    def _run(self) -> None:
        updates = Updates()
        with self._changed:
            while True:
                self._changed.wait(_RELAY_S if self._running else None)
                for update in updates.news(self._running):
                    self._pipe.send_bytes(WorkRequest(updates=[update]).SerializeToString())


def _listen(
    pipe: Connection,
    contexts: queue.SimpleQueue[Context],
    finished: threading.Event,
    safe_until_s: c_double,
) -> None:
    """Pass on tasks and cancels. End an exclusive handler in time even if the worker is frozen."""
    context = None
    try:
        while True:
            running = context is not None and not finished.is_set()
            left_s = safe_until_s.value - time.monotonic() if running else NEVER
            if left_s <= 0:
                break
            if not pipe.poll(None if left_s == NEVER else left_s):
                continue
            message = pipe.recv_bytes()
            if message != CANCEL:
                context = Context(LeasedTask.FromString(message))
                finished.clear()
                contexts.put(context)
            elif context is not None:
                context.cancel()
    finally:
        os.killpg(0, signal.SIGKILL)
