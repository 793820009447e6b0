"""Bounds the work that one log entry does on linked tasks, so that it cannot stall the log."""

from collections import deque
from collections.abc import Iterator

from raftsched.core.workflows.records import Graph, PendingWork

# In tasks or edges. What is left over waits for the leader to propose another entry.
ENTRY_BUDGET = 250
BYTES_PER_UNIT = 4096


class WorkBudget:
    """One entry's queue of jobs, and how much more work the entry may do."""

    __slots__ = ("budget", "graphs", "jobs", "moved")

    def __init__(self) -> None:
        self.moved: list[bytes] = []  # tasks that have ended, restarted or been marked for deletion
        self.jobs: deque[PendingWork] = deque()
        self.graphs: dict[bytes, Graph] = {}  # by run
        self.budget = ENTRY_BUDGET

    @property
    def has_work(self) -> bool:
        return bool(self.moved or (self.jobs and self.budget > 0))

    def positions(self, job: PendingWork, end: int) -> Iterator[int]:
        """Advance a job's cursor towards `end` while the budget lasts, and at least once."""
        while job.cursor < end:
            yield job.cursor
            job.cursor += 1
            self.budget -= 1
            if self.budget <= 0:
                return

    def spend_bytes(self, size: int) -> None:
        self.budget -= size // BYTES_PER_UNIT
