"""Runs `async def` handlers on the handlers' event loop."""

import asyncio
import concurrent.futures
import contextvars
import logging
import time

from raftsched.v1.task_pb2 import OUTCOME_FAILED
from raftsched.worker.batching.calling import call_batch_async
from raftsched.worker.batching.context import BatchContext
from raftsched.worker.execution.attempt import Attempt, AttemptTracker, Pool
from raftsched.worker.execution.handler_loop import HandlerLoop
from raftsched.worker.execution.invoke import call_async, report_of

logger = logging.getLogger("raftsched.worker.async_pool")

# Handlers that never suspend are run back to back for this long, and then the loop gets a turn.
_TURN_S = 0.002
_CLOSE_S = 1.0


class AsyncPool(Pool):
    """A pool whose runners are asyncio tasks, each reused for many handlers.

    A runner is replaced once a handler has set a context variable in it or it has been cancelled,
    so that each handler sees what it would in an asyncio task of its own.
    """

    def __init__(self, tracker: AttemptTracker, loop: HandlerLoop) -> None:
        super().__init__(tracker)
        self._loop = loop.loop
        self._runners: set[asyncio.Task[None]] = set()
        self._running: dict[Attempt, asyncio.Task[None]] = {}
        self._sleepers: list[asyncio.Future[None]] = []
        self._waking = False
        self._closed = False

    def wake(self) -> None:
        if not self._waking and not self._closed:
            self._waking = True
            self._loop.call_soon_threadsafe(self._wake_runner)

    def interrupt(self, attempt: Attempt) -> None:
        self._loop.call_soon_threadsafe(self._cancel, attempt)

    def close(self) -> None:
        self._closed = True
        ending = asyncio.run_coroutine_threadsafe(self._end_runners(), self._loop)
        concurrent.futures.wait([ending], _CLOSE_S)  # a handler may be blocking the loop

    async def _end_runners(self) -> None:
        for runner in self._runners:
            runner.cancel()
        if self._runners:
            await asyncio.wait(self._runners)

    def _cancel(self, attempt: Attempt) -> None:
        if runner := self._running.get(attempt):
            runner.cancel()

    def _wake_runner(self) -> None:
        if self._closed:
            return
        self._waking = True
        while self._sleepers:
            sleeper = self._sleepers.pop()
            if not sleeper.done():
                sleeper.set_result(None)
                return
        runner = self._loop.create_task(self._serve(), context=contextvars.Context())
        self._runners.add(runner)
        runner.add_done_callback(self._replace)

    def _replace(self, runner: asyncio.Task[None]) -> None:
        self._runners.remove(runner)
        self._waking = False  # it may have been the one that was waking
        if self.inbox and not self._closed:
            self._wake_runner()

    async def _serve(self) -> None:
        runner = asyncio.current_task()
        assert runner is not None
        while True:
            self._waking = False
            if not await self._empty_inbox(runner):
                return
            sleeper = self._loop.create_future()
            self._sleepers.append(sleeper)
            await sleeper

    async def _empty_inbox(self, runner: asyncio.Task[None]) -> bool:
        """Run attempts until the inbox is empty. Return whether the runner can be reused."""
        inbox, tracker = self.inbox, self._tracker
        turn_ends_s = time.monotonic() + _TURN_S
        while inbox:
            attempt = inbox.popleft()
            if inbox and not self._waking:
                self._wake_runner()
            ending = None
            if tracker.begin(attempt):
                self._running[attempt] = runner
                try:
                    if isinstance(attempt, BatchContext):
                        ending = await call_batch_async(attempt.handler, attempt)
                    else:
                        ending = await call_async(attempt.handler, attempt)
                except asyncio.CancelledError:
                    ending = report_of(attempt.leased, OUTCOME_FAILED, "the handler was cancelled")
                    if not attempt.cancelled:
                        logger.exception("%s task %s was cancelled", attempt.type, attempt.task_id)
                del self._running[attempt]
            tracker.finish(attempt, ending)
            if runner.cancelling() or contextvars.copy_context():
                return False
            if inbox and time.monotonic() > turn_ends_s:
                await asyncio.sleep(0)
                turn_ends_s = time.monotonic() + _TURN_S
        return True
