"""`context`, which lets a test call a handler as a plain function."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from raftsched import limits
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.values.times import set_instant
from raftsched.errors import InvalidArgument
from raftsched.task_functions import Submitter
from raftsched.testing.fake_journal import FakeJournal, FakeReplay
from raftsched.v1 import task_pb2
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.execution.invoke import run_sync
from raftsched.worker.handler import Handler
from raftsched.worker.hooks import NO_HOOKS
from raftsched.worker.task_context import Context, RunContext, current


@contextmanager
def context(
    *,
    task_id: str = "test",
    tenant: str = "default",
    type: str = "test",
    queue: str = limits.DEFAULT_QUEUE,
    labels: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    attempt: int = 1,
    scheduled_time: datetime | None = None,
    due_time: datetime | None = None,
    tick: datetime | None = None,
    idempotency_key: str | None = None,
    fencing_token: int | None = None,
    shard_index: int = 0,
    shard_count: int = 1,
    inputs: Mapping[str, Any] | None = None,
    run: RunContext | None = None,
    draining: bool = False,
    cancelled: bool = False,
    items: int | None = None,
    signals: Mapping[str, Iterable[object]] | None = None,
    children: Mapping[str, Callable[..., object]] | None = None,
) -> Iterator["FakeContext"]:
    """Within the block, `raftsched.context()` returns a context with these values.

        with raftsched.testing.context(attempt=2):
            charge(order, amount)

    No cluster is involved. By default `scheduled_time` is now, `idempotency_key` follows from
    `task_id`, and `fencing_token` from `attempt`. For a batch handler that reads
    `context().items`, `items` is the length of its list. Their ids end in -0, -1 and so on.

    A durable function runs straight through. Its sleeps take no time, and it receives the payloads
    that `signals` lists by name. A join calls each child's handler, or the function that
    `children` gives for its type.
    """
    if attempt < 1:
        raise InvalidArgument(f"attempt counts from 1; got {attempt}")
    if not 0 <= shard_index < shard_count:
        raise InvalidArgument(f"shard_index must be from 0 to {shard_count - 1}; got {shard_index}")
    leased = LeasedTask(
        id=task_id,
        tenant=tenant,
        type=type,
        attempt=attempt,
        idempotency_key=f"key-of-{task_id}" if idempotency_key is None else idempotency_key,
        fencing_token=attempt if fencing_token is None else fencing_token,
        shard_index=shard_index,
        shard_count=shard_count,
    )
    leased.options.queue = queue
    leased.options.max_attempts = limits.DEFAULT_MAX_ATTEMPTS
    leased.options.labels.update(labels or {})
    set_instant(leased.scheduled_time, scheduled_time or datetime.now(UTC), "scheduled_time")
    for name, instant in ("due_time", due_time), ("tick", tick):
        if instant is not None:
            set_instant(getattr(leased, name), instant, name)
    fake = FakeContext(leased, headers or {}, inputs or {}, run, signals or {}, children or {})
    if items is not None:
        fake.given_items = []
        for position in range(items):
            item = copy.deepcopy(leased)
            item.id += f"-{position}"
            item.idempotency_key += f"-{position}"
            fake.given_items.append(FakeContext(item, headers or {}, inputs or {}, run, {}, {}))
    for each in fake, *fake.items:
        each.draining = draining
        if cancelled:
            each.cancel()
    previous = current.set(fake)
    try:
        yield fake
    finally:
        current.reset(previous)


class FakeContext(Context):
    """What `context` yields. The test may call its `cancel`, and set its `draining`.

    `progress` lists the fraction and message of each call of `report_progress`. `steps` lists the
    name of each try of a step, `sleeps` each sleep's length or end, and `started` the children.
    """

    def __init__(
        self,
        leased: LeasedTask,
        headers: Mapping[str, str],
        inputs: Mapping[str, Any],
        run: RunContext | None,
        signals: Mapping[str, Iterable[object]],
        children: Mapping[str, Callable[..., object]],
    ) -> None:
        super().__init__(leased)
        for name, payloads in signals.items():
            if not isinstance(payloads, list | tuple):
                raise InvalidArgument(f"signals[{name!r}] must be a list of payloads")
        self.journals = journal = FakeJournal(leased.id, signals, self._run_child)
        self.replay = FakeReplay(self, journal)
        self.steps: list[str] = journal.steps
        self.sleeps: list[timedelta | datetime] = journal.sleeps
        self.started: list[NewTask] = []
        self._stand_ins = children
        self._child_handlers = {name: Handler(name, each) for name, each in children.items()}
        self._tests_loop = asyncio._get_running_loop()
        self.progress: list[tuple[float, str]] = []
        self.given_items: list[Context] = [self]
        self._given_headers, self._given_inputs, self._given_run = headers, inputs, run

    @property
    def items(self) -> list[Context]:
        return self.given_items

    @property
    def headers(self) -> dict[str, str]:
        return dict(self._given_headers)

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self._given_inputs)

    @property
    def run(self) -> RunContext | None:
        return self._given_run

    def report_progress(self, fraction: float, message: str = "") -> None:
        super().report_progress(fraction, message)
        self.progress.append((fraction, message))

    def write_child(self, task: NewTask, message: task_pb2.NewTask) -> int:
        size_bytes = super().write_child(task, message)
        self.started.append(task)
        if isinstance(task.declared, Submitter):
            handler = replace(task.declared._app.handlers[task.type], hooks=NO_HOOKS)
            self._child_handlers.setdefault(task.type, handler)
        return size_bytes

    def _run_child(self, child_id: str, task: task_pb2.NewTask) -> Report:
        if (handler := self._child_handlers.get(task.type)) is None:
            raise RuntimeError(
                f"a child of type {task.type} has no handler here. Give it one, as in"
                f" testing.context(children={{{task.type!r}: function}})"
            )
        with context(task_id=child_id, type=task.type, children=self._stand_ins) as child:
            child.leased.payload = task.payload
            child.leased.options.MergeFrom(task.options)
            if not handler.is_async:
                return run_sync(handler, child.leased, child)
            with ThreadPoolExecutor(1) as thread:  # This thread may be running a loop already.
                return thread.submit(run_sync, handler, child.leased, child).result()

    def _next_payload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        return b""  # The test sees the arguments in the `Restart` that is raised.

    def _may_block(self, loop: asyncio.AbstractEventLoop) -> bool:
        return loop is self._tests_loop
