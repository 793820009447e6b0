"""`context()`, through which a running handler reads its task and learns of a cancel."""

from __future__ import annotations

import asyncio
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
from raftsched.client.values import codecs
from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.worker.durable.calls import DurableCalls
from raftsched.worker.durable.replay import running_step
from raftsched.worker.execution.inputs import inputs_of
from raftsched.worker.execution.notes import Awaited, Notes
from raftsched.worker.handler import AttemptFailed, PermanentError

if TYPE_CHECKING:
    from contextvars import ContextVar

    from raftsched.client.tasks.records import Task
    from raftsched.v1.worker_service_pb2 import LeasedTask

# One lock serves all contexts: it is taken only to cancel and to wait for that.
_listeners_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class RunContext:
    """The workflow run that a step belongs to, as `context().run` gives it."""

    id: str
    workflow: str
    params: dict[str, Any]
    scheduled_time: datetime
    """When the run was first due; for a schedule's run, its tick."""


class Context(DurableCalls):
    """The attempt that a handler is running. Get it with `raftsched.context()`.

    It describes the task, takes progress reports, and says when the handler should stop. Its
    `step`, `sleep`, `receive`, `start` and `join` make the handler a durable function.
    """

    __slots__ = ("_cancelled", "_listeners", "draining", "notes")

    def __init__(self, leased: LeasedTask) -> None:
        self.leased = leased
        self.handler = self.journals = self.replay = self.async_task = None
        self.notes: Notes | None = None  # made on first use, by `open_notes`
        self.draining = False
        """Whether the worker is stopping. A long handler should save its work and Snooze."""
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
    def headers(self) -> dict[str, str]:
        """What the submitter and its submit hooks sent along. A step also has its run's."""
        return {
            name: self.decoded(value.encode(), f"the header {name}").decode()
            for name, value in self.leased.options.headers.items()
        }

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return self.leased.attempt

    @property
    def scheduled_time(self) -> datetime:
        """The time for which the task was scheduled, in UTC. It is the same on every attempt."""
        return self.leased.scheduled_time.ToDatetime(UTC)

    @property
    def due_time(self) -> datetime:
        """When this attempt was due. A retry, snooze or replay puts it after `scheduled_time`."""
        leased = self.leased
        due = leased.due_time if leased.HasField("due_time") else leased.scheduled_time
        return due.ToDatetime(UTC)

    @property
    def tick(self) -> datetime | None:
        """The schedule's tick that this task is for, without jitter, or None if there is none.

        The steps and shards of a schedule's run have that run's tick.
        """
        return self.leased.tick.ToDatetime(UTC) if self.leased.HasField("tick") else None

    @property
    def idempotency_key(self) -> str:
        """A key that is the same on every attempt. Pass it to other systems to drop duplicates.

        Within a step, it is a key of that step's own.
        """
        if (step := running_step.get()) is not None and step.context is self:
            return step.idempotency_key
        return self.leased.idempotency_key

    @property
    def fencing_token(self) -> int:
        """A number that grows with each attempt.

        A store that remembers the highest one it has seen can refuse writes from a stale attempt.
        """
        return self.leased.fencing_token

    @property
    def shard_index(self) -> int:
        """Which of `shard_count` shards this is, from 0. An unsharded task is shard 0 of 1."""
        return self.leased.shard_index

    @property
    def shard_count(self) -> int:
        return self.leased.shard_count or 1

    @property
    def inputs(self) -> dict[str, Any]:
        """The results of the task's dependencies that succeeded, by step name or task id.

        Each has the type that its handler returns if that handler is in the same app, and is plain
        JSON otherwise.
        """
        if self.leased.inputs_too_large:
            raise PermanentError(
                f"the results of its dependencies are over {limits.MAX_RESULT_BYTES} bytes together"
            )
        joined = self.decoded(self.leased.inputs, "an input")
        return inputs_of(self.leased, joined, self.handler.app_handlers if self.handler else {})

    @property
    def run(self) -> RunContext | None:
        """The workflow run of which this task is a step, or None."""
        if not self.leased.HasField("run"):
            return None
        run = self.leased.run
        params = json.loads(self.decoded(run.params, "the run's parameters") or b"{}")
        return RunContext(run.id, run.workflow, params, run.scheduled_time.ToDatetime(UTC))

    @property
    def items(self) -> list[Context]:
        """In a batch handler, each item's context, in the list's order. Otherwise only this one."""
        return [self]

    @property
    def traceparent(self) -> str | None:
        """The submitter's W3C trace context, if it gave one."""
        return self.leased.trace.traceparent or None

    @property
    def tracestate(self) -> str | None:
        return self.leased.trace.tracestate or None

    def report_progress(self, fraction: float, message: str = "") -> None:
        """Report progress, from 0 to 1. This does no I/O, so call it as often as you like."""
        if not 0 <= fraction <= 1:
            raise InvalidArgument(f"fraction must be from 0 to 1; got {fraction}")
        self.open_notes().set_progress(float(fraction), str(message))

    def decoded(self, data: bytes, what: str) -> bytes:
        """Undo the app's codec. A failure is retried, since the next worker may have the key."""
        try:
            return codecs.decode(self.handler.hooks.codec if self.handler else None, data, what)
        except FailedPrecondition as error:
            raise AttemptFailed(error.message) from error.__cause__

    def encoded(self, text: str, most_bytes: int) -> str:
        """An error, a log or a message as the cluster may see it. It may quote the payload."""
        codec = self.handler.hooks.codec if self.handler else None
        return text if codec is None else codecs.encode_text(codec, text, most_bytes)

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
        """Whether the handler should stop, on a cancel, timeout, lost lease or drain timeout."""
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
        """Sleep until the handler is told to stop or `timeout` passes, and return `cancelled`.

        `timeout` is a timedelta or a number of seconds.
        """
        told = threading.Event()
        with self.on_cancel(told.set):
            return self._cancelled or told.wait(_seconds(timeout))

    async def wait_cancelled_async(self, timeout: timedelta | float | None = None) -> bool:
        """Like `wait_cancelled`, for an `async def` handler."""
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
        """Call `listener` if the attempt is cancelled during the block. It must not block."""
        with _listeners_lock:
            self._listeners += (listener,)
        try:
            yield
        finally:
            with _listeners_lock:
                self._listeners = tuple(each for each in self._listeners if each is not listener)


current = cast("ContextVar[Context]", caller.current)


def context() -> Context:
    """Return the running handler's `Context`. Raises RuntimeError outside a handler."""
    try:
        return current.get()
    except LookupError:
        raise RuntimeError("raftsched.context() works only inside a running handler") from None


def _seconds(timeout: timedelta | float | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
