"""What a running handler can learn about its task."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, cast

from raftsched import limits
from raftsched.client.enums import State
from raftsched.client.tasks import caller
from raftsched.errors import InvalidArgument
from raftsched.worker.execution.inputs import inputs_of
from raftsched.worker.execution.notes import Awaited, Notes
from raftsched.worker.handler import Handler, PermanentError

if TYPE_CHECKING:
    from contextvars import ContextVar

    from raftsched.client.tasks.records import Task
    from raftsched.v1.worker_service_pb2 import LeasedTask

# One lock serves all contexts: it is taken only to cancel and to wait for that.
_listeners_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class RunContext:
    """A workflow's run, as its steps see it."""

    id: str
    workflow: str
    params: dict[str, Any]
    scheduled_time: datetime
    """When the run was first due; for a schedule's run, its tick."""


class Context:
    """One attempt at a task, as its handler sees it. Fields are decoded when they are read."""

    __slots__ = ("_cancelled", "_listeners", "handler", "leased", "notes")

    def __init__(self, leased: LeasedTask) -> None:
        self.leased = leased
        self.handler: Handler | None = None  # set when it is called
        self.notes: Notes | None = None  # until the handler has anything to say
        self._cancelled = False
        self._listeners: tuple[Callable[[], object], ...] = ()

    def __repr__(self) -> str:
        return f"<Context of {self.type} task {self.task_id!r}, attempt {self.attempt}>"

    @property
    def task_id(self) -> str:
        return self.leased.id

    @property
    def tenant(self) -> str:
        return self.leased.tenant

    @property
    def type(self) -> str:
        return self.leased.type

    @property
    def queue(self) -> str:
        return self.leased.options.queue or limits.DEFAULT_QUEUE

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.leased.options.labels)

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self.leased.attempt

    @property
    def scheduled_time(self) -> datetime:
        """The time that the task is for, in UTC. It is the same on every attempt."""
        return self.leased.scheduled_time.ToDatetime(UTC)

    @property
    def due_time(self) -> datetime:
        """When this attempt was due, which is later after a retry, a snooze or a replay."""
        leased = self.leased
        due = leased.due_time if leased.HasField("due_time") else leased.scheduled_time
        return due.ToDatetime(UTC)

    @property
    def tick(self) -> datetime | None:
        """The schedule's tick, without jitter, for its run and that run's steps and shards."""
        return self.leased.tick.ToDatetime(UTC) if self.leased.HasField("tick") else None

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt. Give it to the systems that the handler changes."""
        return self.leased.idempotency_key

    @property
    def fencing_token(self) -> int:
        """Higher for each later attempt. A store that keeps the highest can refuse a stale one."""
        return self.leased.fencing_token

    @property
    def shard_index(self) -> int:
        """Which of `shard_count` shards this is. A plain task is its own only shard."""
        return self.leased.shard_index

    @property
    def shard_count(self) -> int:
        return self.leased.shard_count or 1

    @property
    def inputs(self) -> dict[str, Any]:
        """The results of its dependencies that succeeded, by step name or task id.

        Each has the type that its handler returns, if that handler is in the same app.
        """
        if self.leased.inputs_too_large:
            raise PermanentError(
                f"the results of its dependencies are over {limits.MAX_RESULT_BYTES} bytes together"
            )
        return inputs_of(self.leased, self.handler.app_handlers if self.handler else {})

    @property
    def run(self) -> RunContext | None:
        """The workflow's run that it is a step of, if it is one."""
        if not self.leased.HasField("run"):
            return None
        run = self.leased.run
        params = json.loads(run.params or b"{}")
        return RunContext(run.id, run.workflow, params, run.scheduled_time.ToDatetime(UTC))

    @property
    def traceparent(self) -> str | None:
        """The submitter's W3C trace context, if it gave one."""
        return self.leased.trace.traceparent or None

    @property
    def tracestate(self) -> str | None:
        return self.leased.trace.tracestate or None

    def report_progress(self, fraction: float, message: str = "") -> None:
        """Say how far the handler has got, from 0 to 1. It does no I/O, so call it at will."""
        if not 0 <= fraction <= 1:
            raise InvalidArgument(f"fraction must be from 0 to 1; got {fraction}")
        self.open_notes().set_progress(float(fraction), str(message))

    def open_notes(self) -> Notes:
        self.notes = self.notes or Notes()
        return self.notes

    def note_awaited(self, task: Task | None) -> None:
        """Say which task the handler waits for, so that the worker can see a deadlock."""
        if task is not None:
            queued = task.state is State.QUEUED
            self.open_notes().set_awaited(Awaited(task.id, task.type, task.queue, queued))
        elif self.notes is not None:
            self.notes.set_awaited(None)

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop: a cancel, a timeout or a lost lease ended its turn."""
        return self._cancelled

    def cancel(self) -> None:
        """Tell the handler to stop. Safe from any thread."""
        with _listeners_lock:
            self._cancelled = True
            for listener in self._listeners:
                # The loop of a stuck coroutine may have been closed.
                with contextlib.suppress(RuntimeError):
                    listener()

    def wait_cancelled(self, timeout: timedelta | float | None = None) -> bool:
        """Sleep until `cancelled` or for `timeout` (a number counts seconds). Says which it was."""
        told = threading.Event()
        with self.on_cancel(told.set):
            return self._cancelled or told.wait(_seconds(timeout))

    async def wait_cancelled_async(self, timeout: timedelta | float | None = None) -> bool:
        """`wait_cancelled` for an `async def` handler."""
        import asyncio  # slow to import, and already loaded if this runs

        told = asyncio.Event()
        loop = asyncio.get_running_loop()
        with self.on_cancel(lambda: loop.call_soon_threadsafe(told.set)):
            if not self._cancelled:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_seconds(timeout)):
                        await told.wait()
        return self._cancelled

    @contextlib.contextmanager
    def on_cancel(self, listener: Callable[[], object]) -> Iterator[None]:
        """Have a cancel that comes during the block call the listener, which must not block."""
        with _listeners_lock:
            self._listeners += (listener,)
        try:
            yield
        finally:
            with _listeners_lock:
                self._listeners = tuple(each for each in self._listeners if each is not listener)


current = cast("ContextVar[Context]", caller.current)


def context() -> Context:
    """The context of the task that this handler is running."""
    try:
        return current.get()
    except LookupError:
        raise RuntimeError("raftsched.context() works only inside a running handler") from None


def _seconds(timeout: timedelta | float | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
