"""Tracks each attempt from delivery to its one report: slots, priorities, timeouts and stops.

An attempt that has started is reported only once its handler has ended, because the report frees
its limits and lets its retry start.

The path that every task takes holds no lock, since threads that queue for a lock and then for the
GIL cost more than a small task does. It relies on single operations on deques, lists and sets being
atomic: the thread that pops an item owns it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from raftsched import limits
from raftsched.v1.task_pb2 import (
    OUTCOME_CANCELLED,
    OUTCOME_FAILED,
    OUTCOME_FAILED_PERMANENTLY,
    OUTCOME_LEASE_LOST,
    OUTCOME_RELEASED,
    OUTCOME_SNOOZED,
    OUTCOME_TIMED_OUT,
    PRIORITY_LOW,
    PRIORITY_NORMAL,
    Outcome,
)
from raftsched.v1.worker_service_pb2 import Report
from raftsched.worker.connection.prefetch import MAX_WAIT_S, Prefetch
from raftsched.worker.execution.attempt import Attempt, LeaseKey, Pool
from raftsched.worker.execution.invoke import Ending, as_report, report_of

logger = logging.getLogger("raftsched.worker.executor")

# How long a handler has to unwind after its grace period, before it counts as stuck.
UNWIND_S = 1.0
# A handler this quick never counts as timed out, which saves decoding its timeout.
SHORTEST_TIMEOUT_S = 0.001

_RAISED = OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY
# A handler that a drain cuts off is reported as snoozed for no time, which spends no attempt.
CUT_OFF = OUTCOME_SNOOZED


class Executor:
    """Shares a number of slots among all kinds of handlers."""

    def __init__(
        self, slots: int, prefetch: Prefetch, send: Callable[[LeaseKey, Ending], None]
    ) -> None:
        self._slots = slots
        self._prefetch = prefetch
        self._send = send
        self._free_slots = [None] * slots
        self._waiting: list[deque[Attempt]] = [deque() for _ in range(PRIORITY_LOW)]
        self._in_slots: set[Attempt] = set()
        self._unreported: dict[LeaseKey, Attempt] = {}
        self._behind: dict[Attempt, Attempt] = {}  # retry -> earlier attempt that it waits for
        self._stop_lock = threading.Lock()
        self._draining = False
        self.stuck: list[Attempt] = []  # still running after their grace, as of the last tick
        self.observe: Callable[[Attempt, Ending], None] | None = None  # told of each report
        # Told of a batch's ending, which it reports for each item.
        self.end_batch: Callable[[Attempt, Ending], None] = lambda *_: None
        self.mismatch_wait = timedelta(microseconds=limits.DEFAULT_MISMATCH_WAIT_US)

    @property
    def usable_slots(self) -> int:
        return 0 if self._draining else self._slots

    @property
    def running(self) -> set[Attempt]:
        return self._in_slots.copy()

    @property
    def backlog(self) -> int:
        return sum(map(len, self._waiting))

    @property
    def unreported(self) -> set[LeaseKey]:
        return set(self._unreported)

    def is_live(self, attempt: Attempt) -> bool:
        """Whether the attempt's handler is running, or may still start."""
        return attempt.key in self._unreported or attempt in self._in_slots

    def accept(self, attempt: Attempt) -> None:
        """Register a delivered attempt, which must now be reported exactly once."""
        self._unreported[attempt.key] = attempt

    def enqueue(self, attempt: Attempt, priority: int) -> None:
        """Queue an accepted attempt for a slot. Call `fill` afterwards."""
        self._waiting[(priority or PRIORITY_NORMAL) - 1].append(attempt)

    def enqueue_retry(self, attempt: Attempt, priority: int) -> None:
        """Like `enqueue`, but wait for any earlier attempt of the task that still runs here."""
        task_id, _, tenant = attempt.key
        for earlier in self._in_slots.copy():
            if earlier.key[0] == task_id and earlier.key[2] == tenant:
                self._behind[attempt] = earlier
                return
        self.enqueue(attempt, priority)

    def fill(self, now_s: float) -> None:
        """Give free slots to waiting attempts."""
        while any(self._waiting):
            try:
                self._free_slots.pop()
            except IndexError:
                return
            self._pass_slot_on(now_s, None)

    def begin(self, attempt: Attempt) -> bool:
        # This sets `started_s` and then reads `stop_outcome`, and `stop` does the reverse. So
        # without a lock, at least one of the two sees the other's write.
        attempt.started_s = now_s = time.monotonic()
        if attempt.stop_outcome or self._draining or now_s >= attempt.safe_until_s:
            return False
        return attempt.is_in_time()

    def finish(self, attempt: Attempt, ending: Ending | None) -> None:
        now_s = time.monotonic()
        ran_s = now_s - attempt.started_s
        if ending is None:
            ending = unstarted_report(attempt)
        elif attempt.stop_outcome:
            ending = stopped_report(attempt, attempt.stop_outcome)
        elif ran_s > SHORTEST_TIMEOUT_S and ran_s > attempt.timeout_s:
            ending = stopped_report(attempt, OUTCOME_TIMED_OUT)
        elif type(ending) is Report and ending.payload_mismatch:
            ending.mismatch_wait.FromTimedelta(self.mismatch_wait)
        self._in_slots.remove(attempt)
        self._prefetch.finished += 1
        self._prefetch.slot_time_s += now_s - attempt.since_s
        self._report(attempt, ending)
        # The caller is about to look at its own inbox, so its pool needs no waking.
        if not self._pass_slot_on(now_s, attempt.pool):
            self.fill(now_s)

    def revoke(self, key: LeaseKey) -> None:
        if attempt := self._unreported.get(key):
            self.stop(attempt, OUTCOME_CANCELLED)

    def stop(self, attempt: Attempt, outcome: Outcome.ValueType) -> None:
        """Tell the handler to stop and begin its grace period, or keep it from starting."""
        with self._stop_lock:
            if not attempt.stop_outcome:
                attempt.force_at_s = time.monotonic() + attempt.grace_s
                attempt.stop_outcome = outcome
            elif outcome == OUTCOME_CANCELLED:
                attempt.stop_outcome = outcome
        attempt.cancel()
        if not attempt.started:
            self._report(attempt, unstarted_report(attempt))

    def drain(self) -> None:
        """Start nothing more. The next tick releases the waiting attempts to the cluster."""
        self._draining = True
        for attempt in self._in_slots.copy():
            attempt.draining = True

    def cut_off(self, now_s: float) -> None:
        """End a drain: tell the handlers to stop, and shorten their grace periods."""
        force_at_s = now_s + limits.MAX_DRAIN_GRACE_US / limits.SECOND_US
        for attempt in self._in_slots.copy():
            self.stop(attempt, CUT_OFF)
            attempt.force_at_s = min(attempt.force_at_s, force_at_s)

    def halt(self) -> None:
        """Start nothing more, and tell every handler to stop."""
        self.drain()
        for attempt in self._unreported.copy().values():
            self.stop(attempt, OUTCOME_CANCELLED)

    def tick(self, now_s: float) -> None:
        """Enforce timeouts and grace periods, and release attempts that have waited too long.

        One scan of the slots is used instead of a timer for each task.
        """
        stuck = []
        for attempt in self._in_slots.copy():
            must_stop = attempt.stop_outcome or now_s - attempt.started_s > attempt.timeout_s
            if must_stop and attempt.key in self._unreported:
                self._enforce_stop(attempt, now_s)
                if attempt.forced and now_s >= attempt.force_at_s + UNWIND_S:
                    stuck.append(attempt)
        self.stuck = stuck
        self._let_retries_through(now_s)
        self._release_overdue(now_s)

    def give_up_stuck(self) -> dict[Attempt, Report]:
        """Return the reports of stuck attempts, for the caller to send once their handlers end."""
        return {
            attempt: as_report(attempt, stopped_report(attempt, attempt.stop_outcome))
            for attempt in self.stuck
            if self._unreported.pop(attempt.key, None)
        }

    def _pass_slot_on(self, now_s: float, awake: Pool | None) -> bool:
        """Give the caller's slot to the most urgent attempt, or else free it."""
        for queue in self._waiting:
            if not queue:
                continue
            try:
                attempt = queue.popleft()
            except IndexError:
                continue
            attempt.since_s = now_s
            self._in_slots.add(attempt)
            attempt.pool.inbox.append(attempt)
            if attempt.pool is not awake:
                attempt.pool.wake()
            return True
        self._free_slots.append(None)
        return False

    def _enforce_stop(self, attempt: Attempt, now_s: float) -> None:
        """Tell a handler to stop, and interrupt it when its grace period is over."""
        if not attempt.stop_outcome:
            self.stop(attempt, OUTCOME_TIMED_OUT)
        attempt.open_notes().mark_stopping()
        if not attempt.forced and now_s >= min(attempt.force_at_s, attempt.safe_until_s):
            attempt.forced = True
            attempt.force_at_s = now_s
            attempt.pool.interrupt(attempt)

    def _let_retries_through(self, now_s: float) -> None:
        for attempt, earlier in self._behind.copy().items():
            if self._draining or earlier not in self._in_slots:
                del self._behind[attempt]
                attempt.since_s = now_s
                self.enqueue(attempt, attempt.leased.options.priority)
                self.fill(now_s)

    def _release_overdue(self, now_s: float) -> None:
        """Release the attempts that have waited so long that another worker could start sooner."""
        cutoff_s = now_s - MAX_WAIT_S
        for queue in self._waiting:
            try:
                while self._draining or queue[0].since_s < cutoff_s:
                    attempt = queue.popleft()
                    self._prefetch.reset()
                    self._report(attempt, unstarted_report(attempt))
            except IndexError:
                continue

    def _report(self, attempt: Attempt, ending: Ending) -> None:
        """Send the report, unless one has been sent."""
        if self._unreported.pop(attempt.key, None) is None:
            return
        if attempt.handler.batch is not None:
            self.end_batch(attempt, ending)
        else:
            if self.observe is not None:
                self.observe(attempt, ending)
            self._send(attempt.key, ending if attempt.notes is None else as_report(attempt, ending))
        # What a handler raises is logged where it is caught, with its traceback.
        if type(ending) is Report and ending.error and ending.outcome not in (*_RAISED, CUT_OFF):
            logger.error("%s task %s failed: %s", attempt.type, attempt.leased.id, ending.error)


def unstarted_report(attempt: Attempt) -> Report:
    revoked = attempt.stop_outcome == OUTCOME_CANCELLED
    return report_of(attempt.leased, OUTCOME_CANCELLED if revoked else OUTCOME_RELEASED)


def stopped_report(attempt: Attempt, outcome: Outcome.ValueType) -> Report:
    error = ""
    if outcome == OUTCOME_TIMED_OUT:
        error = f"the handler outran its timeout of {attempt.timeout_s:g} s"
    elif outcome == OUTCOME_LEASE_LOST:
        error = "the exclusive task was stopped because its lease could not be renewed in time"
    elif outcome == CUT_OFF:
        error = "its worker was stopped, and the handler did not finish within the drain timeout"
        if attempt.leased.options.at_most_once:
            outcome = OUTCOME_FAILED_PERMANENTLY
            error += ". An at-most-once task is not run again"
    return report_of(attempt.leased, outcome, error)
