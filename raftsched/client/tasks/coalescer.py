"""Batches concurrent `submit` calls: those made while one call is in flight share the next."""

import threading
from collections import deque
from collections.abc import Callable

from raftsched.client.tasks.batch import Batch
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.steps import Steps, run_in_background


class Coalescer:
    """Queues submissions into batches.

    It has no timer and no thread. On an idle client, the caller sends its own task at once.
    """

    def __init__(self, nodes: Nodes, new_batch: Callable[[], Batch]) -> None:
        self._nodes = nodes
        self._new_batch = new_batch
        self._lock = threading.Lock()
        self._queued: deque[tuple[Batch, Tries]] = deque()
        self._sending = False
        self._blocked = threading.Lock()  # held by the caller that waits inside gRPC

    def submit_blocking(self, task: NewTask) -> Steps[Task]:
        """Like `submit`, for a caller whose thread may block. That is cheaper on an idle client.

        No batch waits for this thread, which a signal's handler may interrupt for any time.
        """
        if self._sending or not self._blocked.acquire(blocking=False):
            return (yield from self.submit(task))
        try:
            batch = self._new_batch()
            index = batch.add(task)
            yield from batch.send(Tries(self._nodes, blocking=True))
        finally:
            self._blocked.release()
        return (yield from batch.task(index))

    def submit(self, task: NewTask) -> Steps[Task]:
        with self._lock:
            has_room = self._queued and not self._queued[-1][0].full
            batch = self._queued[-1][0] if has_room else self._new_batch()
            index = batch.add(task)
            if not has_room:
                self._queued.append((batch, Tries(self._nodes)))
            was_idle, self._sending = not self._sending, True
        if was_idle:
            try:
                run_in_background(self._send_queued())
            except BaseException:  # Ctrl-C must not leave later submissions without a sender.
                self._sending = False
                raise
        return batch.task(index)

    def _send_queued(self) -> Steps[None]:
        while True:
            with self._lock:
                if not self._queued:
                    self._sending = False
                    return
                batch, tries = self._queued.popleft()
            # Wait only for the first answer. A batch's retries run alongside the next batch, so
            # that they delay no other caller.
            first_answer = batch.progress
            run_in_background(batch.send(tries))
            yield first_answer
