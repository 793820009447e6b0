"""Runs `def` handlers on threads."""

import contextvars
import logging
import threading

from raftsched.worker.batching.calling import call_batch
from raftsched.worker.batching.context import BatchContext
from raftsched.worker.execution.attempt import Attempt, AttemptTracker, Pool
from raftsched.worker.execution.invoke import Ending, call

logger = logging.getLogger("raftsched.worker.thread_pool")


class ThreadPool(Pool):
    """Starts threads as needed. They are daemons, since a stuck handler may never return."""

    def __init__(self, tracker: AttemptTracker) -> None:
        super().__init__(tracker)
        self._sleepers: list[threading.Lock] = []  # each thread sleeps on a lock of its own
        self._waking = False
        self._closed = False

    def wake(self) -> None:
        if self._waking:
            return
        self._waking = True
        try:
            self._sleepers.pop().release()
        except IndexError:
            self._add_thread()

    def interrupt(self, attempt: Attempt) -> None:
        """Do nothing, since Python cannot stop a thread."""

    def close(self) -> None:
        self._closed = True
        while self._sleepers:
            self._sleepers.pop().release()

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name="raftsched-handler", daemon=True).start()
        except RuntimeError as error:
            logger.warning("%s; tasks wait for the threads that there are", error)
            self._waking = False

    def _run(self, attempt: Attempt) -> Ending | None:
        if not self._tracker.begin(attempt):
            return None
        if isinstance(attempt, BatchContext):
            return contextvars.Context().run(call_batch, attempt.handler, attempt)
        return contextvars.Context().run(call, attempt.handler, attempt)

    def _serve(self) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while not self._closed:
            self._waking = False
            self._empty_inbox()
            self._sleepers.append(wakeup)
            if not self._closed:
                wakeup.acquire()

    def _empty_inbox(self) -> None:
        inbox = self.inbox
        while inbox:
            try:
                attempt = inbox.popleft()
            except IndexError:
                return
            if inbox and not self._waking:
                self.wake()
            self._tracker.finish(attempt, self._run(attempt))
