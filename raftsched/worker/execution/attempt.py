"""`Attempt`, a leased task as the worker tracks it, and `Pool`, the base of what runs one."""

from __future__ import annotations

import abc
import math
import time
from collections import deque
from typing import Protocol

from google.protobuf.duration_pb2 import Duration

from raftsched.v1.task_pb2 import OUTCOME_UNSPECIFIED, Outcome
from raftsched.v1.worker_service_pb2 import LeasedTask
from raftsched.worker.execution.invoke import Ending
from raftsched.worker.handler import Handler
from raftsched.worker.task_context import Context

# A task's id, fencing token and tenant. One task can be here twice, under two tokens.
LeaseKey = tuple[str, int, str]

NEVER = math.inf


class Attempt(Context):
    """The handler's context with the worker's bookkeeping added, so that a task costs one object.

    Instants are on the monotonic clock.
    """

    __slots__ = (
        "_timeout_s",
        "force_at_s",
        "forced",
        "key",
        "pool",
        "safe_until_s",
        "since_s",
        "started_s",
        "stop_outcome",
    )

    def __init__(
        self, leased: LeasedTask, key: LeaseKey, handler: Handler, pool: Pool, now_s: float
    ) -> None:
        Context.__init__(self, leased)
        self.key = key
        self.handler: Handler = handler
        self.pool = pool
        self.since_s = now_s  # when it began to wait, and later when it got its slot
        self.started_s = NEVER
        self._timeout_s = 0.0
        self.stop_outcome: Outcome.ValueType = (
            OUTCOME_UNSPECIFIED  # once set, it overrides the handler's
        )
        self.force_at_s = NEVER  # when the grace period of a stop ends
        self.forced = False
        self.safe_until_s = NEVER  # an exclusive task must have ended by then

    @property
    def started(self) -> bool:
        return self.started_s != NEVER

    @property
    def timeout_s(self) -> float:
        if not self._timeout_s:
            self._timeout_s = seconds(self.leased.options.timeout) or NEVER
        return self._timeout_s

    @property
    def grace_s(self) -> float:
        return seconds(self.leased.options.cancel_grace)

    def is_in_time(self) -> bool:
        """Whether its start deadline, if it has one, is still ahead."""
        task = self.leased
        return not task.HasField("expire_time") or time.time_ns() < task.expire_time.ToNanoseconds()


class AttemptTracker(Protocol):
    """The executor as a pool sees it. A runner calls it before and after each handler."""

    def begin(self, attempt: Attempt) -> bool:
        """Whether the handler may start now. Its timeout counts from here."""

    def finish(self, attempt: Attempt, ending: Ending | None) -> None:
        """Give up the slot, saying how the handler ended if it ran. Called exactly once."""


class Pool(abc.ABC):
    """Long-lived runners (threads or asyncio tasks) for one kind of handler.

    Runners wake each other in a chain: one that takes an attempt and sees more wakes the next,
    unless one is already waking. So handlers that block soon each have a runner, while very short
    ones are run back to back by the few runners that are awake.
    """

    def __init__(self, tracker: AttemptTracker) -> None:
        self._tracker = tracker
        self.inbox: deque[Attempt] = deque()  # attempts that have a slot and need a runner

    @abc.abstractmethod
    def wake(self) -> None:
        """Make sure that some runner looks at the inbox. Safe from any thread."""

    @abc.abstractmethod
    def interrupt(self, attempt: Attempt) -> None:
        """End a running handler by force, as far as its kind allows."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the runners, and interrupt what they run."""


def seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos * 1e-9
