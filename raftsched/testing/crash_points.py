"""The points at which the test cluster's worker could die, and its death at one of them."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from raftsched.client.transport.steps import Steps
from raftsched.errors import FailedPrecondition
from raftsched.v1 import task_pb2
from raftsched.v1.journal_service_pb2 import (
    JournalWrite,
    ReadJournalRequest,
    ReadJournalResponse,
    WriteResult,
)
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.durable.replay import Journals
from raftsched.worker.execution.invoke import report_of
from raftsched.worker.task_context import Context

_DEATH = "raftsched.testing.explore killed the worker"
# What a worker reports, by outcome, and what it has done by then. Any other is a failure.
_ENDINGS = {
    task_pb2.OUTCOME_SUCCEEDED: ("result", "returned"),
    task_pb2.OUTCOME_SUSPENDED: ("suspension", "begun to wait"),
    task_pb2.OUTCOME_SNOOZED: ("snooze", "snoozed"),
    task_pb2.OUTCOME_RESTARTED: ("restart", "asked for a restart"),
    task_pb2.OUTCOME_CANCELLED: ("cancellation", "stopped for a cancel"),
}


class CrashPoints:
    """Names each point as it is reached, such as `fulfil:step:charge` or `fulfil:result#2`.

    A name holds no task's id, since generated ids differ from run to run.
    """

    def __init__(self, fatal: str | None = None) -> None:
        self.reached: dict[str, str] = {}  # each name, with the point in words
        self._fatal = fatal
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def dies_after_step(self, task: LeasedTask, step: str) -> bool:
        words = f"step {step!r} of task {task.id} had run, but was not recorded"
        return self._reach(f"{task.type}:step:{step}", words)

    def reports_after_handler(self, tasks: list[LeasedTask], reports: list[Report]) -> list[Report]:
        """Return the reports of one call of a handler, or those of a worker that dies first."""
        noun, done = _ENDINGS.get(reports[0].outcome, ("failure", "failed"))
        more = f" and {len(tasks) - 1} more" if len(tasks) > 1 else ""
        words = f"the handler of task {tasks[0].id}{more} had {done}, but that was not reported"
        if self._reach(f"{tasks[0].type}:{noun}", words):
            return [lost(task) for task in tasks]
        return reports

    def _reach(self, name: str, words: str) -> bool:
        name = name.replace("#", "##")  # A step's own name must not pass for another's count.
        with self._lock:
            self._counts[name] += 1
            if (count := self._counts[name]) > 1:
                name += f"#{count}"
            self.reached[name] = words
        return name == self._fatal


def lost(task: LeasedTask) -> Report:
    return report_of(task, task_pb2.OUTCOME_LEASE_LOST, _DEATH)


class WatchedContext(Context):
    """An attempt on the test cluster. Its journal's writes pass through it."""

    def __init__(
        self,
        leased: LeasedTask,
        journals: Journals,
        points: CrashPoints | None,
        note_failure: Callable[[Context, str, str], None],
    ) -> None:
        super().__init__(leased)
        self.journals = self
        self.has_died = False
        self._cluster_journals = journals
        self._points = points
        self._note_failure = note_failure
        self._tests_loop = asyncio._get_running_loop()

    def read(self, request: ReadJournalRequest) -> Steps[ReadJournalResponse]:
        return self._cluster_journals.read(request)

    def write(
        self, writes: list[JournalWrite], may_block: bool, is_repeat: bool
    ) -> Steps[Sequence[WriteResult]]:
        for write in writes:
            if write.step.HasField("run_time"):
                write.step.ClearField("run_time")  # A step takes no virtual time.
            if write.step.failed_tries:
                try_ = f"try {write.step.failed_tries} of step {write.name!r}"
                self._note_failure(self, try_, write.step.error)
            if self._points and write.HasField("step") and not (write.cancelled or self.has_died):
                self.has_died = self._points.dies_after_step(self.leased, write.name)
        if self.has_died:
            raise FailedPrecondition(_DEATH, "STALE_TOKEN")
        return self._cluster_journals.write(writes, may_block, is_repeat)

    def _may_block(self, loop: asyncio.AbstractEventLoop) -> bool:
        return loop is self._tests_loop
