"""Runs an exclusive task only while its lease is known to hold."""

import threading
from collections.abc import Iterable

from raftsched.v1.task_pb2 import OUTCOME_LEASE_LOST, OUTCOME_RELEASED
from raftsched.worker.execution.attempt import NEVER, Attempt, LeaseKey
from raftsched.worker.execution.executor import Executor

# An interrupted handler must be gone before its lease can expire. This margin allows for the
# worker's tick interval and for clock drift.
_MARGIN_SHARE = 0.1
_MIN_MARGIN_S = 0.15
# A handler is told to stop one grace period before that, but at most this share of a lease before.
_MAX_WARNING_SHARE = 0.25


class ExclusiveGuard:
    """Holds exclusive attempts back until a renewal names them, and stops them when none does."""

    def __init__(self, executor: Executor, lease_s: float) -> None:
        self._executor = executor
        self._lease_s = lease_s
        self._safe_s = lease_s - max(_MARGIN_SHARE * lease_s, _MIN_MARGIN_S)
        self._lock = threading.Lock()
        self._held_back: dict[LeaseKey, Attempt] = {}
        self._let_through: dict[tuple[str, str], Attempt] = {}  # one attempt of a task at a time

    def hold_back(self, attempt: Attempt) -> None:
        attempt.safe_until_s = -NEVER
        with self._lock:
            self._held_back[attempt.key] = attempt

    def renew(self, keys: Iterable[LeaseKey], sent_s: float, now_s: float) -> None:
        """Extend these attempts' safe time, given an answer to the heartbeat sent at `sent_s`."""
        with self._lock:
            for key in keys:
                attempt = self._held_back.get(key) or self._let_through.get(_task_of(key))
                if attempt is not None and attempt.key == key:
                    attempt.safe_until_s = max(attempt.safe_until_s, sent_s + self._safe_s)
            self._let_safe_ones_through(now_s)

    def tick(self, now_s: float, draining: bool) -> None:
        with self._lock:
            for attempt in list(self._let_through.values()):
                if not self._executor.is_live(attempt):
                    del self._let_through[_task_of(attempt.key)]
                elif not attempt.stop_outcome and self._is_at_risk(attempt, now_s):
                    self._executor.stop(attempt, OUTCOME_LEASE_LOST)
            for attempt in self._held_back.values():
                if draining or now_s - attempt.since_s > self._lease_s:
                    self._executor.stop(attempt, OUTCOME_RELEASED)
            self._let_safe_ones_through(now_s)

    def _let_safe_ones_through(self, now_s: float) -> None:
        for attempt in list(self._held_back.values()):
            earlier = self._let_through.get(_task_of(attempt.key))
            overlaps = earlier is not None and self._executor.is_live(earlier)
            if attempt.stop_outcome:
                del self._held_back[attempt.key]
            elif not overlaps and not self._is_at_risk(attempt, now_s):
                del self._held_back[attempt.key]
                self._let_through[_task_of(attempt.key)] = attempt
                attempt.since_s = now_s
                self._executor.enqueue(attempt, attempt.leased.options.priority)
        self._executor.fill(now_s)

    def _is_at_risk(self, attempt: Attempt, now_s: float) -> bool:
        warning_s = min(attempt.grace_s, _MAX_WARNING_SHARE * self._lease_s)
        return now_s >= attempt.safe_until_s - warning_s


def _task_of(key: LeaseKey) -> tuple[str, str]:
    task_id, _, tenant = key
    return tenant, task_id
