"""`context`, which lets a test call a handler as a plain function."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from raftsched import limits
from raftsched.client.values.times import set_instant
from raftsched.errors import InvalidArgument
from raftsched.v1.worker_service_pb2 import LeasedTask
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
) -> Iterator["FakeContext"]:
    """Within the block, `raftsched.context()` returns a context with these values.

        with raftsched.testing.context(attempt=2):
            charge(order, amount)

    No cluster is involved. By default `scheduled_time` is now, `idempotency_key` follows from
    `task_id`, and `fencing_token` from `attempt`. For a batch handler that reads
    `context().items`, `items` is the length of its list. Their ids end in -0, -1 and so on.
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
    leased.options.labels.update(labels or {})
    set_instant(leased.scheduled_time, scheduled_time or datetime.now(UTC), "scheduled_time")
    for name, instant in ("due_time", due_time), ("tick", tick):
        if instant is not None:
            set_instant(getattr(leased, name), instant, name)
    fake = FakeContext(leased, headers or {}, inputs or {}, run)
    if items is not None:
        fake.given_items = []
        for position in range(items):
            item = copy.deepcopy(leased)
            item.id += f"-{position}"
            item.idempotency_key += f"-{position}"
            fake.given_items.append(FakeContext(item, headers or {}, inputs or {}, run))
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

    `progress` lists the fraction and message of each call of `report_progress`.
    """

    def __init__(
        self,
        leased: LeasedTask,
        headers: Mapping[str, str],
        inputs: Mapping[str, Any],
        run: RunContext | None,
    ) -> None:
        super().__init__(leased)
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
