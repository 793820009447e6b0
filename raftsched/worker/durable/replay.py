"""`Replay`: one attempt of a durable function, with its journal and the reason why it stopped.

Once a replay has stopped, it begins nothing more, and the reason decides how the attempt ends. So
it does not matter what the function catches, or what it has in a `finally`.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import re
import reprlib
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from raftsched import limits
from raftsched.client.transport.steps import Steps, done, run_async, run_in_background
from raftsched.errors import InvalidArgument, QuotaExceeded, RaftschedError, error_from
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.v1.worker_service_pb2 import Report
from raftsched.worker.durable.branches import NEW_WORK, Branches, order_of
from raftsched.worker.durable.driving import Work, drive, drive_async
from raftsched.worker.durable.exceptions import Cancelled, DurableError, Restart, Suspended
from raftsched.worker.handler import AttemptFailed

if TYPE_CHECKING:
    from raftsched.worker.task_context import Context

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MOST_WRITES = 500
MOST_BYTES = limits.MAX_CALL_BYTES // 4

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 1.0
_QUOTA_WAIT = timedelta(seconds=1)
_FAILURES = pb.ENTRY_STATUS_FAILED, pb.ENTRY_STATUS_REFUSED, pb.ENTRY_STATUS_CANCELLED


class Journals(Protocol):
    """Where an attempt's journal is kept."""

    def read(self, request: pb.ReadJournalRequest) -> Steps[pb.ReadJournalResponse]: ...

    def write(
        self, writes: list[pb.JournalWrite], may_block: bool, is_repeat: bool
    ) -> Steps[Sequence[pb.WriteResult]]:
        """Send at most MOST_WRITES writes, of about MOST_BYTES, and return an answer to each."""


class Key(NamedTuple):
    """What matches a call with its entry."""

    kind: task_pb2.EntryKind.ValueType
    name: str
    earlier: int  # how many calls of this kind and name came before it


class Operation(Protocol[T_co]):
    """One durable call."""

    def recorded(self) -> pb.JournalEntry | None:
        """Its entry, if the journal has one and there is nothing to run or write."""

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        """Do the work, and return the entry as the cluster has it."""

    def outcome(self, entry: pb.JournalEntry) -> T_co:
        """Return or raise what a decided entry says."""


@dataclass
class RunningStep:
    context: Context
    name: str
    idempotency_key: str
    made_nested_call: bool = False


running_step: ContextVar[RunningStep | None] = ContextVar("raftsched.step", default=None)


class Replay:
    """Performs an attempt's durable calls. Any of the function's threads may use it."""

    def __init__(self, context: Context, journals: Journals) -> None:
        self.context = context
        self.entries: dict[Key, pb.JournalEntry] = {}
        self.cancel_pending = context.leased.cancel_pending
        self.next_payload: bytes | None = None
        self._journals = journals
        self._lock = threading.RLock()
        self._counts: dict[tuple[int, str], tuple[int, object]] = {}  # with who makes the calls
        self._failures: tuple[int, ...] = ()  # the positions of the latest that it knows of
        self._failures_at_call: dict[Key, tuple[int, ...]] = {}
        self._loading: Future[None] | None = None
        self._is_loaded = not context.leased.journal_entries
        self._beginning: Future[None] | None = None
        # An at-most-once task never compensates, so the cluster need not know that it has begun.
        self._has_begun = not self._is_loaded or context.leased.options.at_most_once
        self._branches: Branches | None = None
        self._was_cancelled = False
        self._last_raised: tuple[Exception, pb.JournalEntry] | None = None
        self._has_stopped = False
        self._ending: Report | Exception | None = None
        self._busy_calls = 0
        self._idle: Future[None] | None = None

    @property
    def will_run_again(self) -> bool:
        """Whether the function was unwound to be replayed, whatever it has since returned."""
        return isinstance(self._ending, Report)

    def claim(self, kind: task_pb2.EntryKind.ValueType, name: str) -> Key:
        """Count a call. It happens as the call is made, and not when it is awaited."""
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or (
            len(name.encode()) > limits.MAX_ENTRY_NAME_BYTES
        ):
            raise InvalidArgument(
                f"name must be 1 to {limits.MAX_ENTRY_NAME_BYTES} bytes of text without control"
                f" characters; got {reprlib.repr(name)}"
            )
        self.refuse_within_step()
        caller = (asyncio._get_running_loop() and asyncio.current_task()) or (
            threading.current_thread()
        )
        with self._lock:
            count, owner = self._counts.get((kind, name), (0, caller))
            self._counts[kind, name] = count + 1, owner
        if owner is not caller:
            noun = task_pb2.EntryKind.Name(kind).removeprefix("ENTRY_KIND_").lower()
            is_optional = kind in (task_pb2.ENTRY_KIND_SLEEP, task_pb2.ENTRY_KIND_CHILD)
            raise self.fail(
                DurableError(
                    f"the {noun} name {name!r} is used by more than one thread or asyncio task, so"
                    " a replay could swap their results. Give each a name of its own, as in"
                    f' {"name=" * is_optional}f"{name}-{{index}}"'
                )
            )
        key = Key(kind, name, count)
        if self._failures:
            self._failures_at_call[key] = self._failures
        return key

    def refuse_within_step(self) -> None:
        if (step := running_step.get()) is not None and step.context is self.context:
            step.made_nested_call = True
            raise self.fail(
                DurableError(
                    f"step {step.name!r} makes a durable call, which a replay would skip along with"
                    " the step. Call that function directly, and make steps of its parts"
                )
            )

    def run(self, operation: Operation[T]) -> T:
        """Perform a call on this thread."""
        if not self._is_loaded:
            drive(self._load())
        self.raise_if_stopped()
        if (entry := operation.recorded()) is None:
            with self._busy():
                entry = drive(operation.perform(may_block=True))
        if entry.status == pb.ENTRY_STATUS_PENDING:
            self._suspend([entry])
        self.raise_if_stopped()
        return self._outcome(operation, entry)

    async def run_async(self, operation: Operation[T]) -> T:
        """Perform a call on this event loop."""
        if self._branches is None or self._branches.loop is not asyncio.get_running_loop():
            main = None if self._has_stopped else self.context.async_task
            self._branches = Branches(main, lambda: self._has_stopped, self._suspend)
        branches, pending = self._branches, None
        with branches.calling():
            with contextlib.suppress(Suspended):  # Other branches may have steps to finish first.
                entry = await self._entry_of(operation, branches)
                if entry.status == pb.ENTRY_STATUS_PENDING:
                    pending = entry
                else:
                    await branches.turn(order_of(entry))
                    self.raise_if_stopped()
                    return self._outcome(operation, entry)
            await branches.park(pending)
        raise Suspended

    def known(self, key: Key) -> pb.JournalEntry | None:
        """The key's entry, unless it is missing or a cancel must be recorded in its place."""
        entry = self.entries.get(key)
        is_open = entry is None or entry.status == pb.ENTRY_STATUS_PENDING
        return None if is_open and self.cancel_pending else entry

    def new_write(self, key: Key) -> pb.JournalWrite:
        leased = self.context.leased
        return pb.JournalWrite(
            tenant=leased.tenant,
            task_id=leased.id,
            fencing_token=leased.fencing_token,
            name=key.name,
            count=key.earlier,
            cancelled=self.cancel_pending,
            known_failures=pb.KnownFailures(positions=self._failures_at_call.get(key)),
        )

    def begin(self, may_block: bool) -> Steps[None]:
        """Before a first step, tell the cluster that a cancel must let the function compensate.

        Steps that start together share one write.
        """
        while not self._has_begun:
            with self._lock:
                is_first = self._beginning is None or self._beginning.done()
                if is_first:
                    self._beginning = Future()
                beginning = self._beginning
            assert beginning is not None
            if is_first:
                write = self.new_write(Key(task_pb2.ENTRY_KIND_STEP, "", 0))
                write.begin.SetInParent()
                try:
                    yield from self.write([write], may_block)
                finally:
                    beginning.set_result(None)
            else:
                yield beginning
            self.raise_if_stopped()

    def write(self, writes: list[pb.JournalWrite], may_block: bool) -> Steps[list[pb.JournalEntry]]:
        """Record entries, and return them as the cluster has them. This waits out an outage."""
        written: dict[int, pb.JournalEntry] = {}
        sends = itertools.count()

        def send_the_rest() -> Steps[None]:
            unsent = [index for index in range(len(writes)) if index not in written]
            rest, is_repeat = [writes[index] for index in unsent], next(sends) > 0
            results = yield from self._journals.write(rest, may_block, is_repeat)
            errors = []
            for index, result in zip(unsent, results, strict=True):
                if result.HasField("error"):
                    refusal, wait_us = result.error, result.error.retry_delay.ToMicroseconds()
                    errors.append(
                        error_from(refusal.code, refusal.reason, refusal.message, wait_us)
                    )
                    continue
                # A copy, since a part of an answer keeps all of it in memory.
                entry = written[index] = pb.JournalEntry()
                entry.CopyFrom(result.entry)
                if result.result_as_written:
                    entry.result = writes[index].step.result
                if result.HasField("entry"):
                    self._keep(entry)
                self._has_begun = True
            if errors:
                raise min(errors, key=lambda error: error.retryable)

        try:
            yield from self._persistently(send_the_rest)
        except RaftschedError as error:
            raise self._refused(error, is_start=writes[0].HasField("start")) from None
        return [written[index] for index in range(len(writes))]

    def read(self, first: int = 0, last: int | None = None) -> Steps[None]:
        """Read the entries from one position on, as far as `last` at least."""
        leased = self.context.leased
        request = pb.ReadJournalRequest(
            tenant=leased.tenant,
            id=leased.id,
            fencing_token=leased.fencing_token,
            from_position=first,
        )
        while True:
            if last is not None:
                request.page_size = min(
                    last - request.from_position + 1, limits.MAX_JOURNAL_PAGE_SIZE
                )
            try:
                page = yield from self._persistently(lambda: self._journals.read(request))
            except RaftschedError as error:
                raise self._refused(error) from None
            for entry in page.entries:
                self._keep(entry)
            if not page.next_position or (last is not None and page.next_position > last):
                return
            request.from_position = page.next_position

    def fail(self, error: Exception) -> Exception:
        """Have the attempt fail with this error, whatever the function does. Raise the result."""
        self._stop(error)
        return error

    def raise_if_stopped(self) -> None:
        if self.context.cancelled:
            self._stop(self._report(task_pb2.OUTCOME_FAILED, error="the handler was told to stop"))
        if self._has_stopped:
            raise Suspended

    def finish(self, raised: BaseException | None) -> Report | None:
        """Wait for the steps that still run, once the function has returned or raised.

        Return or raise how the attempt ends, or return None if it ends as the function did.
        """
        if isinstance(raised, KeyboardInterrupt):
            return None
        self._close().result()
        return self._conclude(raised)

    async def finish_async(self, raised: BaseException | None) -> Report | None:
        task, branches = asyncio.current_task(), self._branches
        assert task is not None
        idle = self._close()
        if branches is not None and branches.loop is task.get_loop():
            branches.close()
        else:
            branches = None
        while not idle.done():
            if task.cancelling() and branches is not None:  # Its grace period is over.
                branches.cancel_work()
            with contextlib.suppress(asyncio.CancelledError):
                await done(idle)
        if task.cancelling() and self.context.cancelled:
            raise asyncio.CancelledError
        return self._conclude(raised)

    async def _entry_of(self, operation: Operation[T], branches: Branches) -> pb.JournalEntry:
        if not self._is_loaded:
            with branches.working():
                await run_async(self._load())
        self.raise_if_stopped()
        branches.expect(self.entries)
        entry = operation.recorded()
        if entry is None:
            await branches.turn(NEW_WORK)
            with branches.working(), self._busy():
                return await drive_async(operation.perform(may_block=False), branches.writing)
        return entry

    def _keep(self, entry: pb.JournalEntry) -> None:
        self.entries[Key(entry.kind, entry.name, entry.count)] = entry
        # A child's failure reaches the function only through a join, which has its own entry.
        if entry.status in _FAILURES and not entry.child_state:
            with self._lock:
                self._failures = (*self._failures, entry.position)[-limits.MAX_LAST_FAILURES :]

    def _outcome(self, operation: Operation[T], entry: pb.JournalEntry) -> T:
        if entry.status == pb.ENTRY_STATUS_CANCELLED:
            self.cancel_pending, self._was_cancelled = False, True
            raise Cancelled(f"task {self.context.task_id} was cancelled")
        try:
            return operation.outcome(entry)
        except Exception as error:
            self._last_raised = error, entry
            raise

    def _load(self) -> Steps[None]:
        """Read the whole journal. Calls that are made meanwhile wait for the same read."""

        def load(done: Future[None]) -> Steps[None]:
            try:
                yield from self.read()
            except BaseException as error:
                self._stop(AttemptFailed(f"the journal could not be read: {error!r}"))
            self._is_loaded = True
            done.set_result(None)

        with self._lock:
            is_first = self._loading is None
            loading = self._loading = self._loading or Future()
        if is_first:
            run_in_background(load(loading))
        yield loading

    def _persistently(self, call: Callable[[], Steps[T]]) -> Steps[T]:
        """Repeat a call until it is answered, or the handler is told to stop."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                return (yield from call())
            except RaftschedError as error:
                if not error.retryable or self.context.cancelled:
                    raise
            yield pause_s
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _refused(self, error: RaftschedError, *, is_start: bool = False) -> BaseException:
        """Return what to raise for the cluster's refusal.

        A refusal is not recorded, so a function that caught one might take another path on a
        replay. Only a bad argument, which is refused every time, is left to the function.
        """
        if isinstance(error, InvalidArgument) and is_start:
            return error
        if isinstance(error, QuotaExceeded) and is_start:
            # Waiting here would hold a slot that its earlier children may need.
            report = self._report(task_pb2.OUTCOME_SNOOZED)
            report.snooze.FromTimedelta(error.retry_after or _QUOTA_WAIT)
            self._stop(report)
            return Suspended()
        if error.reason == "STALE_TOKEN" or self.context.cancelled:
            self.context.cancel()
            self._stop(self._report(task_pb2.OUTCOME_FAILED, error="the handler was told to stop"))
            return Suspended()
        return self.fail(AttemptFailed(error.message, permanent=error.reason == "JOURNAL_FULL"))

    def _suspend(self, awaited: list[pb.JournalEntry]) -> None:
        # If there are too many to name, the earliest timer and the signals matter most.
        timers = [entry for entry in awaited if entry.HasField("wake_time")]
        timers.sort(key=lambda entry: entry.wake_time.ToNanoseconds())
        signals = [entry for entry in awaited if entry.kind == task_pb2.ENTRY_KIND_RECEIVE]
        positions = dict.fromkeys(entry.position for entry in (*timers[:1], *signals, *awaited))
        waits_for = list(positions)[: limits.MAX_AWAITED_ENTRIES]
        self._stop(self._report(task_pb2.OUTCOME_SUSPENDED, waits_for=waits_for))

    def _stop(self, ending: Report | Exception | None) -> None:
        """Begin nothing more. The first reason stands, except that a failure beats a suspension."""
        with self._lock:
            if not self._has_stopped or (
                isinstance(ending, Exception)
                and isinstance(self._ending, Report)
                and self._ending.outcome == task_pb2.OUTCOME_SUSPENDED
            ):
                self._has_stopped, self._ending = True, ending

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Enclose work that the attempt must not end without."""
        with self._lock:
            self.raise_if_stopped()
            self._busy_calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy_calls -= 1
                if self._idle is not None and not self._busy_calls:
                    self._idle.set_result(None)

    def _close(self) -> Future[None]:
        with self._lock:
            self._stop(None)
            self._idle = Future()
            if not self._busy_calls:
                self._idle.set_result(None)
            return self._idle

    def _conclude(self, raised: BaseException | None) -> Report | None:
        if isinstance(self._ending, Exception):
            raise self._ending
        if self._ending is not None:
            return self._ending
        if isinstance(raised, BaseExceptionGroup):
            raised = raised.split((Cancelled, Restart))[1] or raised.exceptions[0]
        if raised is not None and not isinstance(raised, Cancelled | Restart):
            self._say_how_to_retry(raised)
            return None
        if self._was_cancelled:
            return self._report(task_pb2.OUTCOME_CANCELLED)
        if self.next_payload is not None:
            return self._report(task_pb2.OUTCOME_RESTARTED, next_payload=self.next_payload)
        return None

    def _say_how_to_retry(self, raised: BaseException) -> None:
        """A replay forgets neither a receive, nor a failure that a clean-up step came after."""
        if self._last_raised is None or self._last_raised[0] not in (raised, raised.__cause__):
            return
        entry = self._last_raised[1]
        if entry.kind == task_pb2.ENTRY_KIND_RECEIVE or any(
            each.position > entry.position and entry.position in self._failures_at_call.get(key, ())
            for key, each in self.entries.items()
        ):
            label = f"{entry.name}#{entry.count + 1}" if entry.count else entry.name
            command = ["raftctl", "task", "retry", self.context.task_id, "--from-step", label]
            raised.add_note(
                "A replay gets this again from the journal. To repeat the call and all later ones:"
                f" {shlex.join(command)}"
            )

    def _report(self, outcome: task_pb2.Outcome.ValueType, **fields: Any) -> Report:
        leased = self.context.leased
        return Report(
            tenant=leased.tenant,
            task_id=leased.id,
            fencing_token=leased.fencing_token,
            outcome=outcome,
            **fields,
        )
