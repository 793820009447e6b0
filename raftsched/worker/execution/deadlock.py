"""Notices when the handlers in all of a worker's slots wait for tasks that need those slots."""

import logging

from raftsched.v1.worker_service_pb2 import Worker
from raftsched.worker.execution.attempt import NEVER, Attempt
from raftsched.worker.execution.notes import Awaited

logger = logging.getLogger("raftsched.worker.deadlock")

# Wait this long first: another worker with a free slot would have taken one of the tasks by then.
REPORT_AFTER_S = 2.0


class DeadlockWatch:
    """Reports a deadlock, but fails no handler, since another worker may yet run the tasks."""

    def __init__(self, worker: Worker, slots: int) -> None:
        self._worker = worker
        self._slots = slots
        self._blocked: set[Attempt] = set()
        self._since_s = NEVER
        self.is_deadlocked = False

    def check(self, running: set[Attempt], now_s: float) -> None:
        blocked = running if self._are_all_blocked(running) else set()
        if blocked != self._blocked:
            self._describe("")
            self._blocked, self._since_s, self.is_deadlocked = blocked, now_s, False
        elif blocked and not self.is_deadlocked and now_s >= self._since_s + REPORT_AFTER_S:
            self.is_deadlocked = True
            message = (
                f"worker {self._worker.name} is deadlocked: the handlers in all {len(blocked)} of"
                " its slots wait for tasks that need one of those slots. Give those tasks a queue"
                " and a worker of their own, or use depends_on or a workflow in place of wait"
            )
            self._describe(message)
            logger.error("%s", message)

    def _are_all_blocked(self, running: set[Attempt]) -> bool:
        if len(running) < self._slots:
            return False
        awaited: list[Awaited] = []
        for attempt in running:
            if attempt.notes is None or (task := attempt.notes.awaited) is None:
                return False
            if attempt.stop_outcome:
                return False
            awaited.append(task)
        running_ids = {attempt.task_id for attempt in running}
        return all(task.id in running_ids or self._needs_a_slot(task) for task in awaited)

    def _needs_a_slot(self, task: Awaited) -> bool:
        return task.queued and task.queue in self._worker.queues and task.type in self._worker.types

    def _describe(self, holdup: str) -> None:
        for attempt in self._blocked:
            attempt.open_notes().set_holdup(holdup)
