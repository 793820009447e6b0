"""The public `Worker` class: its settings, and how it is started and stopped."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from raftsched import ids, limits
from raftsched.addresses import Address
from raftsched.client.settings import Settings
from raftsched.client.values.times import seconds_of
from raftsched.errors import InvalidArgument
from raftsched.worker.application import Application
from raftsched.worker.handler import Handler, hooks_of
from raftsched.worker.supervision.signals import catching_stop_signals, is_repeated

if TYPE_CHECKING:
    import asyncio

    from raftsched.worker.execution.isolated import Loader
    from raftsched.worker.session import WorkerSession

DEFAULT_LEASE = timedelta(microseconds=limits.DEFAULT_LEASE_US)
DEFAULT_DRAIN_TIMEOUT = timedelta(microseconds=limits.DEFAULT_DRAIN_TIMEOUT_US)
DEFAULT_MISMATCH_WAIT = timedelta(microseconds=limits.DEFAULT_MISMATCH_WAIT_US)


class Worker:
    """Runs an app's handlers: on this thread with `run`, or in the background in a `with` block.

    In an asyncio program, `await worker.serve()` or `async with` runs the `async def` handlers and
    lifespans on the caller's loop.

    `queues` are the queues to serve, by default those of the app's handlers. `concurrency` is how
    many handlers may run at once, and `reserved` of those slots are kept for critical tasks.
    `lease`, a timedelta or a number of seconds, is how long the worker keeps its tasks after its
    last heartbeat.

    Once it is told to stop, handlers have `drain_timeout` to finish before their tasks are handed
    back. A task whose payload does not fit its handler waits `mismatch_wait` for another worker.

    `endpoints` and `tenants` replace the app's. `metrics_listen` is a HOST:PORT at which to serve
    metrics and health probes. A worker can be run only once.
    """

    def __init__(
        self,
        app: Application,
        *,
        endpoints: str | Iterable[str] | None = None,
        queues: str | Iterable[str] | None = None,
        concurrency: int = limits.DEFAULT_CONCURRENCY,
        lease: timedelta | float = DEFAULT_LEASE,
        name: str | None = None,
        reserved: int = 0,
        tenants: str | Iterable[str] | None = None,
        metrics_listen: str | None = None,
        drain_timeout: timedelta | float = DEFAULT_DRAIN_TIMEOUT,
        mismatch_wait: timedelta | float = DEFAULT_MISMATCH_WAIT,
    ) -> None:
        self._metrics_address = None
        if metrics_listen is not None:
            self._metrics_address = Address.parse(metrics_listen, "metrics_listen")
        self._handlers = _checked_handlers(app.handlers)
        self._app = app
        self.settings = app.settings
        if endpoints is not None:
            self.settings = replace(self.settings, endpoints=Settings.resolve(endpoints).endpoints)
        if queues is None:
            queues = [handler.queue for handler in self._handlers.values()]
        self.queues = _checked_names(queues, "queue", limits.MAX_WORKER_NAMES)
        served = self.settings.tenant if tenants is None else tenants
        self.tenants = _checked_names(served, "tenant", limits.MAX_WORKER_TENANTS)
        self.concurrency = _checked_concurrency(concurrency)
        if not isinstance(reserved, int) or not 0 <= reserved <= concurrency:
            raise InvalidArgument(
                f"reserved must be a whole number from 0 to the concurrency; got {reserved!r}"
            )
        self.reserved = reserved
        self.lease = _checked_lease(lease)
        self.drain_timeout = timedelta(seconds=seconds_of(drain_timeout, "drain_timeout"))
        self.mismatch_wait = timedelta(seconds=seconds_of(mismatch_wait, "mismatch_wait"))
        self.name = name or f"{socket.gethostname()}:{os.getpid()}"
        # Plain flags, which a signal handler can set without taking a lock.
        self._draining = False
        self._halting = False
        self._started = False
        self._session: WorkerSession | None = None
        self._declared = threading.Event()
        self._background: threading.Thread | None = None
        self._background_failure: BaseException | None = None
        self._lent_loop: asyncio.AbstractEventLoop | None = None
        self._on_progress: Callable[[], None] = lambda: None  # once ready, and once ended
        self._has_ended = False
        self._abandoned: contextlib.ExitStack | None = None

    def run(self, *, handle_signals: bool = True) -> None:
        """Serve tasks until stopped. Raises if the cluster refuses this worker.

        On the main thread, SIGTERM, SIGINT or SIGHUP drains the worker. A second SIGTERM or SIGINT
        stops it at once and raises InterruptedError.
        """
        signals: list[int] = []
        with contextlib.ExitStack() as cleanup:
            if handle_signals and threading.current_thread() is threading.main_thread():
                signals = cleanup.enter_context(catching_stop_signals())
            self._serve(
                should_drain=lambda: self._draining or bool(signals),
                should_halt=lambda: self._halting or is_repeated(signals),
            )
        if is_repeated(signals):
            raise InterruptedError(INTERRUPTED)

    def _serve(
        self,
        should_drain: Callable[[], bool],
        should_halt: Callable[[], bool],
        load_handlers: Loader | None = None,
        replaceable: bool = False,
    ) -> None:
        from raftsched.v1 import worker_service_pb2
        from raftsched.worker.declarations import declared
        from raftsched.worker.execution import lifespans
        from raftsched.worker.execution.handler_loop import HandlerLoop
        from raftsched.worker.session import WorkerSession

        if self._started:
            raise RuntimeError("a Worker runs once; make another")
        self._started = True
        description = worker_service_pb2.Worker(
            tenant="" if len(self.tenants) > 1 else self.tenants[0],
            tenants=self.tenants if len(self.tenants) > 1 else (),
            session_id=ids.new_id(),
            name=self.name,
            host=socket.gethostname(),
            queues=self.queues,
            types=list(self._handlers),
        )
        description.lease_duration.FromTimedelta(self.lease)
        loop = HandlerLoop(self._lent_loop)
        session = self._session = WorkerSession(
            self.settings,
            description,
            self._handlers,
            loop,
            self.concurrency,
            self.reserved,
            self._metrics_address,
            load_handlers,
            drain_timeout=self.drain_timeout,
            mismatch_wait=self.mismatch_wait,
        )
        hooks = hooks_of(each for each in self._handlers.values() if not each.isolate)
        # Lifespans come first, so that a release that cannot start declares nothing.
        with contextlib.closing(loop), lifespans.entered(hooks, loop, should_halt) as exits:
            try:
                with declared(self.settings, self._app, should_drain):
                    self._declared.set()
                    self._on_progress()
                    session.run(should_drain, should_halt, replaceable)
            finally:
                if replaceable and session.stuck:
                    # An exit could wait for good on what the stuck handler holds, and the process
                    # is about to end. The reference keeps the garbage collector from running them.
                    self._abandoned = exits.pop_all()

    async def serve(self) -> None:
        """Serve tasks until stopped, with async handlers and lifespans on the running loop.

        Cancelling it drains the worker, and cancelling it again stops the worker at once. Signals
        are left to the program.
        """
        self._start_for_loop()
        try:
            await self._until(lambda: self._has_ended)
        finally:
            await self._end(drain=True)

    async def __aenter__(self) -> Self:
        """Like `with`, with async handlers and lifespans on the running loop."""
        self._start_for_loop()
        try:
            await self._until(self._declared.is_set)
        except BaseException:
            await self._end(drain=False)
            raise
        if self._background_failure is not None:
            raise self._background_failure
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._end(drain=error is None)

    def _start_for_loop(self) -> None:
        import asyncio

        if self._background is not None or self._started:
            raise RuntimeError("a Worker runs once; make another")
        loop = self._lent_loop = asyncio.get_running_loop()
        progress = self._progress = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(progress.set)

        self._on_progress = wake
        self._start_in_background()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._progress.wait()
            self._progress.clear()

    async def _end(self, *, drain: bool) -> None:
        """Stop, and wait for the end, since handlers and lifespans need the loop until then."""
        self.stop(drain=drain)
        try:
            await self._until(lambda: self._has_ended)
        except BaseException:
            self.stop(drain=False)
            await self._until(lambda: self._has_ended)
            raise
        if self._background_failure is not None:
            raise self._background_failure

    def stop(self, *, drain: bool = True) -> None:
        """Ask `run` to return, without waiting for it. Safe from any thread or signal handler.

        With `drain`, the worker releases the tasks that it has not started and gives the rest its
        `drain_timeout` to finish. Without, it drops them all, and they run again when their leases
        have expired.
        """
        self._draining = True
        if not drain:
            self._halting = True

    def __enter__(self) -> Self:
        """Start in the background, once the cluster has the app's workflows and schedules.

        Raises if the cluster refuses one of them.
        """
        if self._background is not None:
            raise RuntimeError("a Worker runs once; make another")
        self._start_in_background()
        try:
            self._declared.wait()
        except BaseException:  # such as a Ctrl-C while the cluster cannot be reached
            self.stop(drain=False)
            raise
        if self._background_failure is not None:
            raise self._background_failure
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Drain; or stop at once if the block raised, since a handler may be waiting on it."""
        assert self._background is not None
        self.stop(drain=error is None)
        try:
            self._background.join()
        finally:
            self.stop(drain=False)
        if self._background_failure is not None:
            raise self._background_failure

    def _start_in_background(self) -> None:
        self._background = threading.Thread(
            target=self._run_in_background, name="raftsched-worker", daemon=True
        )
        self._background.start()

    def _run_in_background(self) -> None:
        try:
            self.run()
        except BaseException as error:
            self._background_failure = error
        finally:
            self._has_ended = True
            self._declared.set()
            self._on_progress()


INTERRUPTED = "stopped by a second signal; unfinished tasks run again when their leases expire"


def _checked_handlers(handlers: Mapping[str, Handler]) -> dict[str, Handler]:
    # To the cluster, a worker with no types would be one that serves them all.
    if not 1 <= len(handlers) <= limits.MAX_WORKER_NAMES:
        raise InvalidArgument(
            f"a worker's app must have 1 to {limits.MAX_WORKER_NAMES} handlers; got {len(handlers)}"
        )
    for handler in handlers.values():
        ids.check_name(handler.name, "a handler's name")
        function = handler.function
        importable = "<" not in getattr(function, "__qualname__", "<")
        if handler.isolate and (not importable or hasattr(function, "__self__")):
            raise InvalidArgument(
                f"handler {handler.name!r} has isolate=True, so it must be a function at the top"
                " level of a module, where another process can import it"
            )
    return {handler.name: handler for handler in handlers.values()}


def _checked_names(given: str | Iterable[str], kind: str, most: int) -> list[str]:
    names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
    if not 1 <= len(names) <= most:
        raise InvalidArgument(f"{kind}s must name 1 to {most} {kind}s; got {len(names)}")
    for name in names:
        ids.check_name(name, kind)
    return names


def _checked_concurrency(concurrency: int) -> int:
    if not isinstance(concurrency, int) or not 1 <= concurrency <= limits.MAX_WORKER_TASKS:
        raise InvalidArgument(
            f"concurrency must be a whole number from 1 to {limits.MAX_WORKER_TASKS};"
            f" got {concurrency!r}"
        )
    return concurrency


def _checked_lease(lease: timedelta | float) -> timedelta:
    lease_s = lease.total_seconds() if isinstance(lease, timedelta) else lease
    shortest_s = limits.MIN_LEASE_US // limits.SECOND_US
    longest_s = limits.MAX_LEASE_US // limits.SECOND_US
    if not shortest_s <= lease_s <= longest_s:
        raise InvalidArgument(
            f"lease must be from {shortest_s} to {longest_s} s; got {lease_s:g} s"
        )
    return timedelta(seconds=lease_s)
