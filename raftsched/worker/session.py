"""The worker's main loop, which connects the stream from the cluster to the executor."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta

from raftsched import limits
from raftsched.addresses import Address
from raftsched.client.settings import Settings
from raftsched.errors import OutcomeUnknown
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_TIMED_OUT
from raftsched.v1.worker_service_pb2 import Capacity, LeasedTask, Worker, WorkRequest, WorkResponse
from raftsched.worker.batching.batcher import Batch, Batcher, Item
from raftsched.worker.batching.limit_warnings import checking_limits
from raftsched.worker.connection.heartbeat_process import HeartbeatProcess, HeartbeatSettings
from raftsched.worker.connection.link import Link
from raftsched.worker.connection.pending_reports import PendingReports
from raftsched.worker.connection.prefetch import Prefetch
from raftsched.worker.connection.stream import SILENCE_TIMEOUT_S, Stream
from raftsched.worker.connection.updates import ResourceMeter, update_of
from raftsched.worker.durable.journal_client import JournalClient
from raftsched.worker.execution.async_pool import AsyncPool
from raftsched.worker.execution.attempt import NEVER, Attempt, LeaseKey, Pool, seconds
from raftsched.worker.execution.capture import capturing
from raftsched.worker.execution.deadlock import DeadlockWatch
from raftsched.worker.execution.exclusive import ExclusiveGuard
from raftsched.worker.execution.executor import CUT_OFF, Executor
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.invoke import report_of
from raftsched.worker.execution.process_pool import ProcessPool
from raftsched.worker.execution.reserving import ReservingExecutor
from raftsched.worker.execution.thread_pool import ThreadPool
from raftsched.worker.handler import Handler

logger = logging.getLogger("raftsched.worker.session")

TICK_S = 0.025
# A drained worker waits this long for its last receipts, or for a lease if that is longer.
MIN_RECEIPT_WAIT_S = 10.0

_LONGEST_HEARTBEAT_INTERVAL_S = 1.0
_DRAINED = (0, 0)


class WorkerSession:
    """One run of a worker, from connecting until it has drained.

    The thread that calls `run` drives the timers. The link's thread receives tasks, a gRPC thread
    sends reports and heartbeats, and the pools' threads run the handlers.
    """

    def __init__(
        self,
        settings: Settings,
        worker: Worker,
        handlers: Mapping[str, Handler],
        loop: HandlerLoop,
        slots: int,
        reserved: int = 0,
        metrics_address: Address | None = None,
        load_handlers: Callable[[], Mapping[str, Handler]] | None = None,
        *,
        drain_timeout: timedelta = timedelta(microseconds=limits.DEFAULT_DRAIN_TIMEOUT_US),
        mismatch_wait: timedelta = timedelta(microseconds=limits.DEFAULT_MISMATCH_WAIT_US),
    ) -> None:
        self._load_handlers = load_handlers
        self._metrics_address = metrics_address
        self.resources = ResourceMeter()
        self._processes: ProcessPool | None = None
        self._settings = settings
        self._journals = JournalClient.of(settings)
        self._worker = worker
        self._handlers = handlers
        self._loop = loop
        self._lease_s = seconds(worker.lease_duration)
        self._prefetch = Prefetch()
        self.outbox = PendingReports(self._prefetch.note_round_trip)
        self.heartbeat_interval_s = min(self._lease_s / 4, _LONGEST_HEARTBEAT_INTERVAL_S)
        self.heartbeat_numbers: Iterator[int] = itertools.count(1)
        self.reserved = reserved
        self._executor = (
            ReservingExecutor(slots, reserved, self._prefetch, self.outbox.put)
            if reserved
            else Executor(slots, self._prefetch, self.outbox.put)
        )
        self._executor.mismatch_wait = mismatch_wait
        self._has_batches = any(each.batch for each in handlers.values())
        self._batcher = Batcher(
            handlers.values(), self._executor, self._launch, self.outbox.put_all
        )
        self._executor.end_batch = self._batcher.end
        self._guard = ExclusiveGuard(self._executor, self._lease_s)
        self._deadlocks = DeadlockWatch(worker, slots - reserved)
        self._link = Link(settings, worker, self)
        self._routes: dict[str, tuple[Handler, Pool]] = {}
        self._draining = False
        self._drain_timeout_s = drain_timeout.total_seconds()
        self._cut_off_at_s = NEVER
        self._has_cut_off = False
        self._idle_since_s = NEVER
        self._replaceable = False
        self.needs_replacing = False  # It drained because a handler was stuck.
        self.stuck: list[Attempt] = []  # Their handlers are still running after their grace.
        self.reporter_pid: int | None = None  # the process that reports them once they are gone

    def run(
        self,
        should_drain: Callable[[], bool],
        should_halt: Callable[[], bool],
        replaceable: bool = False,
    ) -> None:
        """Serve until drained or halted. A drain does not wait for handlers that are `stuck`.

        Only the end of the process stops such a handler. A caller that can start another process
        passes `replaceable`, and a stuck handler then begins a drain.
        """
        self._replaceable = replaceable
        with contextlib.ExitStack() as cleanup:
            self._serve_metrics(cleanup)
            cleanup.enter_context(capturing())
            self.resources.measure(self._pids())
            self._heartbeat_process = HeartbeatProcess(self._heartbeat_settings())
            cleanup.callback(self._heartbeat_process.close)
            cleanup.callback(self._journals.close)
            self._open_pools(cleanup)
            if self._has_batches:
                cleanup.enter_context(checking_limits(self._settings, self._worker, self._handlers))
            cleanup.callback(self._executor.halt)
            self._link.open()
            # The link closes first: an interrupted handler must not be reported as failed.
            cleanup.callback(self._link.close)
            ticked_s = time.monotonic()
            while not should_halt() and not (self._draining and self._has_drained(ticked_s)):
                time.sleep(TICK_S)
                if self._link.failure is not None:
                    raise self._link.failure
                if replaceable and self.stuck:
                    self.needs_replacing = True
                if not self._draining and (should_drain() or self.needs_replacing):
                    self._drain()
                now_s = time.monotonic()
                # A drain for a stuck handler has no timeout, since nothing is about to kill it.
                if self._draining and not self._has_cut_off and should_drain():
                    self._enforce_drain_timeout(now_s)
                self._tick(now_s, now_s - ticked_s)
                ticked_s = now_s
            if self.stuck and not should_halt():
                self._hand_over_stuck()

    def capacity(self) -> tuple[int, int]:
        slots = self._executor.usable_slots
        # Reports stay held until their receipts, and all that is held must fit in a Hello.
        room = limits.MAX_WORKER_TASKS - slots - self.outbox.unacknowledged - self._batcher.count()
        return slots, max(0, min(self._prefetch.tasks, room)) if slots else 0

    def batch_capacity(self) -> Capacity | None:
        return self._batcher.capacity() if self._has_batches else None

    def held_items(self) -> dict[tuple[str, str], set[LeaseKey]]:
        held: dict[tuple[str, str], set[LeaseKey]] = {}
        for item in self._batcher.items():
            held.setdefault((item.queue, item.type), set()).add(item.key)
        return held

    def under_way(self) -> set[Attempt]:
        plain = {each for each in self.running() if not isinstance(each, Batch)}
        return plain.union(self._batcher.items())

    def backlog(self) -> int:
        return self._executor.backlog

    def running(self) -> set[Attempt]:
        return self._executor.running

    def receive(self, stream: Stream, response: WorkResponse) -> None:
        now_s = time.monotonic()
        if response.renewals or stream.confirmed_capacity is None:
            self._heartbeat_process.pulse()
        if response.tasks and self._accept(response.tasks, now_s, response.reports_may_wait):
            stream.beat_now()
        for revocation in response.revocations:
            key = revocation.task_id, revocation.fencing_token, revocation.tenant
            self._executor.revoke(key)
            self._batcher.revoke(key)
        self._executor.fill(now_s)
        if response.receipts:
            self.outbox.acknowledge(response.receipts)
        for renewal in response.renewals:
            sent_s = stream.note_renewal(renewal.heartbeat)
            if sent_s is not None and renewal.exclusive:
                keys = [
                    (each.task_id, each.fencing_token, each.tenant) for each in renewal.exclusive
                ]
                self._guard.renew(self._batcher.with_batches(keys), sent_s, time.monotonic())

    def _accept(self, tasks: Iterable[LeasedTask], now_s: float, reports_may_wait: bool) -> bool:
        """Queue the tasks that are not held already. Return whether any of them is exclusive."""
        held, executor = self.outbox.held, self._executor
        any_exclusive = False
        items: list[Item] = []
        for task in tasks:
            key = task.id, task.fencing_token, task.tenant
            if key in held:
                continue
            held.add(key)
            if not reports_may_wait:
                self.outbox.hurried.add(key)
            route = self._routes.get(task.type)
            if route is None:
                error = f"worker {self._worker.name} has no handler for type {task.type!r}"
                self.outbox.put(key, report_of(task, OUTCOME_FAILED, error))
                continue
            if route[0].batch is not None:
                items.append(Item(task, key, route[0], route[1], now_s))
                continue
            attempt = Attempt(task, key, route[0], route[1], now_s)
            attempt.journals = self._journals
            executor.accept(attempt)
            options = task.options
            if options.exclusive:
                self._hold_back(attempt)
                any_exclusive = True
            elif task.attempt > 1:
                executor.enqueue_retry(attempt, options.priority)
            else:
                executor.enqueue(attempt, options.priority)
        if items:
            self._batcher.add(items, now_s)
        return any_exclusive

    def _launch(self, batch: Batch) -> None:
        """Queue a complete batch for a slot."""
        self._executor.accept(batch)
        if not batch.leased.options.exclusive:
            self._executor.enqueue(batch, batch.leased.options.priority)
            return
        self._hold_back(batch)
        if stream := self._link.stream:
            stream.beat_now()

    def _hold_back(self, attempt: Attempt) -> None:
        if self._processes and self._load_handlers and not attempt.handler.is_async:
            # A thread could not be stopped before the lease expires, but a process can.
            attempt.pool = self._processes
        self._guard.hold_back(attempt)

    def _tick(self, now_s: float, elapsed_s: float) -> None:
        self._prefetch.update(now_s, time.process_time(), self._executor.usable_slots)
        self._guard.tick(now_s, self._draining)
        self._executor.tick(now_s)
        self._batcher.tick(now_s)
        self._note_stuck()
        self._deadlocks.check(self.running(), now_s)
        self.resources.measure(self._pids(), deadlocked=self._deadlocks.is_deadlocked)
        if stream := self._link.stream:
            # If this process was stalled, that time must not count as silence from the node.
            stream.tick(min(elapsed_s, 2 * TICK_S))

    def _note_stuck(self) -> None:
        known, self.stuck = set(self.stuck), self._executor.stuck
        for attempt in self.stuck:
            if attempt not in known and attempt.stop_outcome == CUT_OFF:
                holdup = (
                    f"worker {self._worker.name} is stopping, and cannot interrupt its handler."
                    " The task is handed back when the handler returns or that process ends"
                )
                attempt.open_notes().set_holdup(holdup)
                logger.warning("%s task %s: %s", attempt.type, attempt.task_id, holdup)
            elif attempt not in known:
                holdup = self._describe_stuck(attempt)
                attempt.open_notes().set_holdup(holdup)
                logger.error("%s task %s is stuck: %s", attempt.type, attempt.task_id, holdup)

    def _describe_stuck(self, attempt: Attempt) -> str:
        cause = "was told to stop"
        if attempt.stop_outcome == OUTCOME_TIMED_OUT:
            cause = f"outran its timeout of {attempt.timeout_s:g} s"
        remedy = "will finish its other tasks and then replace its process"
        if not self._replaceable:
            remedy = (
                "is embedded in a program and cannot stop it. Its limits stay held and no retry"
                " starts until it returns or that program ends. With isolate=True, or under"
                " `raftctl worker run`, it would be stopped"
            )
        return (
            f"its handler {cause}, and is still running after its grace period of"
            f" {attempt.grace_s:g} s. Worker {self._worker.name} {remedy}"
        )

    def _hand_over_stuck(self) -> None:
        """Pass stuck attempts to the heartbeat process, to report once their handlers are gone."""
        if stuck := self._executor.give_up_stuck():
            reports = self._batcher.give_up(stuck)
            updates = [update_of(attempt, attempt.open_notes()) for attempt in reports]
            self.reporter_pid = self._heartbeat_process.hand_over(
                WorkRequest(reports=reports.values(), updates=updates),
                is_running=lambda: any(map(self._executor.is_live, stuck)),
            )

    def _drain(self) -> None:
        self._draining = True
        self._executor.drain()
        self._batcher.drain()
        logger.info("worker %s is draining", self._worker.name)
        if stream := self._link.stream:
            stream.beat_now()

    def _enforce_drain_timeout(self, now_s: float) -> None:
        self._cut_off_at_s = min(self._cut_off_at_s, now_s + self._drain_timeout_s)
        if now_s < self._cut_off_at_s:
            return
        self._has_cut_off = True
        for attempt in self.running():
            logger.warning(
                "%s task %s is cut off by the drain timeout of %g s",
                *(attempt.type, attempt.task_id, self._drain_timeout_s),
            )
        self._executor.cut_off(now_s)

    def _has_drained(self, now_s: float) -> bool:
        items = self._batcher.items()
        unreported = self._executor.unreported.union(item.key for item in items)
        stuck = {each.key for each in self.stuck} | {i.key for i in items if i.batch in self.stuck}
        if unreported - stuck:
            self._idle_since_s = NEVER
            return False
        unacknowledged = len(self.outbox.held - unreported)
        # Tasks may be on their way until a heartbeat sent after the zero capacity is answered.
        stream = self._link.stream
        if (stream is None or stream.confirmed_capacity == _DRAINED) and not unacknowledged:
            return True
        self._idle_since_s = min(self._idle_since_s, now_s)
        wait_s = max(self._lease_s, MIN_RECEIPT_WAIT_S) if unacknowledged else SILENCE_TIMEOUT_S
        if now_s < self._idle_since_s + wait_s:
            return False
        if unacknowledged:
            raise OutcomeUnknown(
                f"the cluster did not acknowledge {unacknowledged} of the worker's reports,"
                " so those tasks may run again"
            )
        return True

    def _open_pools(self, cleanup: contextlib.ExitStack) -> None:
        handlers = self._handlers.values()
        isolated = [each for each in handlers if each.isolate]
        coroutines = [each for each in handlers if not each.isolate and each.is_async]
        plain = [each for each in handlers if not each.isolate and not each.is_async]

        def serve_by(pool: Pool, served: list[Handler]) -> None:
            cleanup.callback(pool.close)
            self._routes.update((handler.name, (handler, pool)) for handler in served)

        serve_by(ThreadPool(self._executor), plain)
        if coroutines:
            serve_by(AsyncPool(self._executor, self._loop), coroutines)
        if isolated or self._load_handlers:
            self._processes = ProcessPool(
                self._executor, isolated, self._settings, self._load_handlers
            )
            serve_by(self._processes, isolated)

    def _pids(self) -> Iterator[int]:
        yield os.getpid()
        if self._processes is not None:
            yield from self._processes.pids()

    def _serve_metrics(self, cleanup: contextlib.ExitStack) -> None:
        if self._metrics_address is not None:
            from raftsched.worker.metrics import WorkerMetrics

            metrics = WorkerMetrics(self._readings)
            self._executor.observe = metrics.observe
            self._batcher.observe_size = metrics.observe_batch
            cleanup.enter_context(metrics.served_at(self._metrics_address))

    def _readings(self) -> dict[str, float]:
        stream = self._link.stream
        return {
            "slots": self._executor.usable_slots,
            "running": len(self.running()),
            "waiting": self.backlog(),
            "ready": bool(stream and stream.confirmed_capacity and not self._draining),
        }

    def _heartbeat_settings(self) -> HeartbeatSettings:
        return HeartbeatSettings(
            worker_pid=os.getpid(),
            endpoints=list(self._settings.endpoints),
            tenants=list(self._worker.tenants) or [self._worker.tenant],
            settings=self._settings.arguments,
            session_id=self._worker.session_id,
            lease_s=self._lease_s,
        )
