"""Tracks a worker's batch items from delivery to their reports.

The executor never sees an item. It gets each `Batch` as one attempt, for which it finds a slot and
enforces timeouts and stops as for any other. When that attempt ends, `Batcher.end` reports every
item.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from raftsched.v1.task_pb2 import OUTCOME_CANCELLED, OUTCOME_RELEASED, OUTCOME_TIMED_OUT, Outcome
from raftsched.v1.worker_service_pb2 import BatchType, BatchUsage, Capacity, LeasedTask, Report
from raftsched.worker.batching.context import BatchContext, report_for
from raftsched.worker.batching.gathering import Gatherer, Group, Kind, kind_of, retry_size
from raftsched.worker.execution.attempt import NEVER, Attempt, LeaseKey, Pool
from raftsched.worker.execution.executor import (
    SHORTEST_TIMEOUT_S,
    Executor,
    stopped_report,
    unstarted_report,
)
from raftsched.worker.execution.invoke import Ending
from raftsched.worker.execution.notes import Notes
from raftsched.worker.handler import Handler
from raftsched.worker.task_context import Context

# Items are looked at one by one this often, and only once they have been here this long.
_REVIEW_S = 0.25
# Items that were handed back for want of a slot have waited already, so they gather only this long.
_HURRIED_WAIT_S = 0.05


class Item(Attempt):
    """One task of a batch type. Its `since_s` stays the time of its arrival."""

    __slots__ = ("batch",)

    def __init__(
        self, leased: LeasedTask, key: LeaseKey, handler: Handler, pool: Pool, now_s: float
    ) -> None:
        Attempt.__init__(self, leased, key, handler, pool, now_s)
        self.batch: Batch | None = None  # once its group has closed


class Batch(BatchContext, Attempt):
    """A closed group of items, as one attempt for the executor."""

    members: list[Item]

    def __init__(self, group: Group[Item], now_s: float) -> None:
        BatchContext.__init__(self, group.items)
        first = self.members[0]
        # No lease has a negative token, so this key is not an item's.
        key = first.key[0], -first.key[1], first.key[2]
        Attempt.__init__(self, self.leased, key, first.handler, first.pool, now_s)
        self.kind = group.kind
        self.notes = Notes()  # made now, since two threads would each make their own
        self.retry_size = group.retry_size
        self.unreported = dict.fromkeys(self.members)
        self.shown_revision = -1  # of its notes, when they were last copied to its items
        for item in self.members:
            item.batch = self

    def is_in_time(self) -> bool:
        """Leave out the items that are past their start deadlines."""
        for item in self.members:
            if not (item.stop_outcome or item.is_in_time()):
                item.stop_outcome = OUTCOME_RELEASED
                item.cancel()
        return not all(item.cancelled for item in self.members)


class Batcher:
    """Gathers items, starts their batches, and reports each item once. Any thread may call it.

    `launch` queues a batch for a slot, and `send` takes reports. The executor and the guard of
    exclusive tasks call back into this class, so they are called only with its lock released.
    """

    def __init__(
        self,
        handlers: Iterable[Handler],
        executor: Executor,
        launch: Callable[[Batch], None],
        send: Callable[[list[tuple[LeaseKey, Ending]]], None],
    ) -> None:
        self._sizes = {each.name: each.batch.max_size for each in handlers if each.batch}
        self._executor = executor
        self._launch = launch
        self._send = send
        self._lock = threading.Lock()
        self._gatherer: Gatherer[Item] = Gatherer()
        self._items: dict[LeaseKey, Item] = {}  # all that are unreported
        self._behind: list[Item] = []  # retries whose earlier attempts are still running here
        self._batches: set[Batch] = set()  # closed, and not yet ended
        # Types whose last batch found no slot. The next one keeps its slot while it gathers.
        self._passed_over: set[str] = set()
        # The retries that come for one slot make many small batches, and some may find no slot.
        # The worker then asks for batches of their size, until new items of that kind come again.
        self._retry_sizes: dict[Kind, int] = {}
        self._capacity: Capacity | None = None  # None after any change
        self._reviewed_s = 0.0
        self._draining = False
        self.observe_size: Callable[[str, int], None] | None = None  # told of each batch that ran

    def items(self) -> list[Item]:
        with self._lock:
            return list(self._items.values())

    def count(self) -> int:
        return len(self._items)

    def capacity(self) -> Capacity:
        """The part of the worker's capacity that tells the gateway about its batches."""
        with self._lock:
            if self._capacity is None:
                self._capacity = self._describe()
            return self._capacity

    def add(self, items: list[Item], now_s: float) -> None:
        with self._lock:
            retried = {item.key[::2] for item in items if item.leased.attempt > 1}
            busy = retried and retried.intersection(self._started_tasks())
            self._items.update((item.key, item) for item in items)
            self._behind += [item for item in items if item.key[::2] in busy]
            closed = self._gather([item for item in items if item.key[::2] not in busy], now_s)
        self._launch_all(closed)

    def revoke(self, key: LeaseKey) -> None:
        if item := self._items.get(key):
            self._stop(item, OUTCOME_CANCELLED)

    def with_batches(self, renewed: list[LeaseKey]) -> list[LeaseKey]:
        """Add the key of each batch whose exclusive items have all been renewed."""
        keys = set(renewed)
        with self._lock:
            return renewed + [
                batch.key
                for batch in self._batches
                if batch.leased.options.exclusive
                and all(
                    item.key in keys or item.stop_outcome or not item.leased.options.exclusive
                    for item in batch.unreported
                )
            ]

    def drain(self) -> None:
        """Hand back the items that are gathering. The executor hands back the closed batches."""
        with self._lock:
            self._draining = True
            for item in self._items.values():
                item.draining = True
        self.tick(time.monotonic())

    def tick(self, now_s: float) -> None:
        with self._lock:
            closed: list[Batch] = []
            if self._behind:
                busy = set() if self._draining else self._started_tasks()
                ready = [item for item in self._behind if item.key[::2] not in busy]
                self._behind = [item for item in self._behind if item.key[::2] in busy]
                closed += self._gather(ready, now_s)
            if self._draining:
                self._release([i for g in self._gatherer.close_due(NEVER) for i in g.items])
            closed += [self._close(group, now_s) for group in self._gatherer.close_due(now_s)]
            timed_out = []
            if now_s >= self._reviewed_s + _REVIEW_S:
                self._reviewed_s, timed_out = now_s, self._review(now_s)
        self._launch_all(closed)
        for item in timed_out:
            self._stop(item, OUTCOME_TIMED_OUT)

    def end(self, batch: Attempt, ending: Ending) -> None:
        """Report the items of a batch whose handler has ended, or will not start."""
        assert isinstance(batch, Batch)
        is_released = type(ending) is Report and ending.outcome == OUTCOME_RELEASED
        with self._lock:
            if is_released and not (batch.started or batch.stop_outcome or self._draining):
                self._passed_over.add(batch.type)
                if batch.retry_size:
                    self._retry_sizes[batch.kind] = batch.retry_size
            elif not is_released:
                self._passed_over.discard(batch.type)
            self._batches.discard(batch)
            if is_released or not batch.started:
                self._report({item: _unstarted(item, ending) for item in batch.unreported})
            else:
                self._report(self._endings(batch, ending))
        if self.observe_size is not None and batch.endings and batch.given:
            self.observe_size(batch.type, len(batch.given))

    def give_up(self, stuck: Mapping[Attempt, Report]) -> dict[Attempt, Report]:
        """Replace each stuck batch's report with those of its items, for the caller to send."""
        reports: dict[Attempt, Report] = {}
        for attempt, report in stuck.items():
            if not isinstance(attempt, Batch):
                reports[attempt] = report
                continue
            with self._lock:
                self._show_notes(attempt)
                endings = self._endings(attempt, report)
                reports.update((i, report_for(i, endings[i])) for i in attempt.unreported)
        return reports

    def _gather(self, items: list[Item], now_s: float) -> list[Batch]:
        self._capacity = None
        if self._draining:
            self._release(items)
            return []
        closed, unix_s = [], time.time()
        for item in items:
            limits = item.handler.batch
            assert limits is not None
            if item.handler.name in self._passed_over:
                limits = replace(limits, max_wait_s=min(limits.max_wait_s, _HURRIED_WAIT_S))
            if self._retry_sizes and (kind := kind_of(item)) in self._retry_sizes:
                self._retry_sizes[kind] = retry_size(item.leased, limits.max_size)
                if not self._retry_sizes[kind]:
                    del self._retry_sizes[kind]
            closed += self._gatherer.add(item, limits, now_s, unix_s)
        return [self._close(group, now_s) for group in closed]

    def _close(self, group: Group[Item], now_s: float) -> Batch:
        self._batches.add(batch := Batch(group, now_s))
        self._capacity = None
        return batch

    def _launch_all(self, batches: list[Batch]) -> None:
        for batch in batches:
            batch.since_s = time.monotonic()
            self._launch(batch)
        if batches:
            self._executor.fill(time.monotonic())

    def _started_tasks(self) -> set[tuple[str, str]]:
        """The ids and tenants of the items whose handlers are running."""
        return {i.key[::2] for batch in self._batches if batch.started for i in batch.unreported}

    def _stop(self, item: Item, outcome: Outcome.ValueType) -> None:
        """Stop one item. Its batch is told to stop only when no item of it is wanted any more."""
        with self._lock:
            if item.key not in self._items:
                return
            if outcome == OUTCOME_CANCELLED or not item.stop_outcome:
                item.stop_outcome = outcome
            # A runner sets `started_s` and then reads `cancelled`, and this does the reverse. So an
            # item that is reported here never reaches the handler.
            item.cancel()
            if (batch := item.batch) is not None and batch.started:
                item.open_notes().mark_stopping()
            else:
                self._gatherer.remove(item)
                if item in self._behind:
                    self._behind.remove(item)
                self._release([item])
            if batch is None or not all(each.stop_outcome for each in reversed(batch.members)):
                return
        self._executor.stop(batch, outcome)

    def _review(self, now_s: float) -> list[Item]:
        """Update what heartbeats say of the items, and return those that have timed out."""
        timed_out = []
        for running in [each for each in self._batches if each.started]:
            self._show_notes(running)
        for item in self._items.values():
            if (held_s := now_s - item.since_s) < _REVIEW_S:
                continue
            batch = item.batch
            if held_s > item.timeout_s:  # The cluster counts the timeout from the lease.
                item.open_notes().mark_deferred()
            if batch is None or not batch.started:
                item.open_notes().set_holdup(_describe_wait(item))
            elif now_s - batch.started_s > item.timeout_s and not item.stop_outcome:
                timed_out.append(item)
        return timed_out

    def _show_notes(self, batch: Batch) -> None:
        """Copy a running batch's log, progress and state to its items, which heartbeats name."""
        notes = batch.open_notes()
        if batch.shown_revision == notes.revision or not (items := list(batch.unreported)):
            return
        batch.shown_revision = notes.revision
        for item, log in zip(items, batch.logs_for(items), strict=True):
            if notes.revision or item.notes:  # An item with notes may still say that it waits.
                item.open_notes().follow(notes, log)

    def _endings(self, batch: Batch, ending: Ending) -> dict[Context, Ending]:
        ran_s = time.monotonic() - batch.started_s
        endings: dict[Context, Ending] = {}
        for item in batch.unreported:
            own = batch.endings.get(item)
            if item.stop_outcome == OUTCOME_RELEASED:
                endings[item] = unstarted_report(item)
                continue
            if type(own) is Report and own.payload_mismatch:
                own.mismatch_wait.FromTimedelta(self._executor.mismatch_wait)
                endings[item] = own
                continue
            item.started_s = batch.started_s
            if outcome := item.stop_outcome or batch.stop_outcome:
                endings[item] = stopped_report(item, outcome)
            elif ran_s > SHORTEST_TIMEOUT_S and ran_s > item.timeout_s:
                endings[item] = stopped_report(item, OUTCOME_TIMED_OUT)
            elif own is None or type(ending) is Report:  # as when the handler's process has died
                endings[item] = report_for(item, ending)
            else:
                endings[item] = own
        return batch.with_logs(endings)

    def _release(self, items: list[Item]) -> None:
        self._report({item: unstarted_report(item) for item in items})

    def _report(self, endings: Mapping[Context, Ending]) -> None:
        reports = []
        for item, ending in endings.items():
            assert isinstance(item, Item)
            del self._items[item.key]
            if item.batch is not None:
                del item.batch.unreported[item]
                item.batch = None  # Otherwise the payloads would wait for the cycle collector.
            if self._executor.observe is not None:
                self._executor.observe(item, ending)
            reports.append((item.key, ending))
        self._capacity = None
        self._send(reports)

    def _describe(self) -> Capacity:
        tasks: Counter[Kind] = Counter(map(kind_of, self._behind))
        slots: Counter[Kind] = Counter()
        for batch in self._batches:
            tasks[batch.kind] += len(batch.unreported)
            slots[batch.kind] += 1
        fitting, retry_sizes = self._gatherer.fitting, dict(self._retry_sizes)
        for group in self._gatherer:
            if group.retry_size:
                tasks[group.kind] += len(group.item_bytes)
            else:  # The gateway counts this group by the size that it is told.
                retry_sizes.pop(group.kind, None)
        sizes = fitting | {kind: min(n, fitting.get(kind, n)) for kind, n in retry_sizes.items()}
        capacity = Capacity()
        capacity.batch_types.extend(
            BatchType(type=name, max_size=size, gathers_without_slot=name not in self._passed_over)
            for name, size in self._sizes.items()
        )
        capacity.batch_usage.extend(
            BatchUsage(
                tenant=kind[0],
                queue=kind[1],
                type=kind[2],
                tasks=tasks[kind],
                slots=slots[kind],
                max_size=sizes.get(kind, 0),
            )
            for kind in sorted({*tasks, *sizes})
        )
        return capacity


def _unstarted(item: Item, ending: Ending) -> Report:
    """The report of an item whose batch never began. Only a process that cannot start fails it."""
    assert isinstance(ending, Report)
    if item.stop_outcome or ending.outcome in (OUTCOME_RELEASED, OUTCOME_CANCELLED):
        return unstarted_report(item)
    return report_for(item, ending)


def _describe_wait(item: Item) -> str:
    if item.batch is not None:
        return "its batch is complete, and waits for a slot in its worker"
    limits = item.handler.batch
    assert limits is not None
    return f"it waits in its worker for its batch to fill, for up to {limits.max_wait_s:g} s"
