"""An executor that keeps some of its slots for critical tasks."""

import threading
from collections.abc import Callable

from raftsched.worker.connection.prefetch import Prefetch
from raftsched.worker.execution.attempt import Attempt, LeaseKey, Pool
from raftsched.worker.execution.executor import Executor
from raftsched.worker.execution.invoke import Ending


class ReservingExecutor(Executor):
    """Unlike `Executor` it takes a lock, since free slots and non-critical tasks are two counts."""

    def __init__(
        self,
        slots: int,
        reserved: int,
        prefetch: Prefetch,
        send: Callable[[LeaseKey, Ending], None],
    ) -> None:
        super().__init__(slots, prefetch, send)
        self._most_ordinary = slots - reserved
        self._ordinary: set[Attempt] = set()  # in slots, and not critical
        self._lock = threading.Lock()

    def fill(self, now_s: float) -> None:
        with self._lock:
            while self._free_slots and (attempt := self._next()):
                self._free_slots.pop()
                attempt.since_s = now_s
                self._in_slots.add(attempt)
                attempt.pool.inbox.append(attempt)
                attempt.pool.wake()

    def finish(self, attempt: Attempt, ending: Ending | None) -> None:
        self._ordinary.discard(attempt)
        super().finish(attempt, ending)

    def _pass_slot_on(self, now_s: float, awake: Pool | None) -> bool:
        self._free_slots.append(None)
        return False

    def _next(self) -> Attempt | None:
        critical = self._waiting[0]
        for queue in self._waiting if len(self._ordinary) < self._most_ordinary else [critical]:
            try:
                attempt = queue.popleft()
            except IndexError:
                continue
            if queue is not critical:
                self._ordinary.add(attempt)
            return attempt
        return None
