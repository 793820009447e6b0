"""Bounds the work that one log entry does on linked tasks, so that no entry stalls its partition."""

from collections import deque
from collections.abc import Iterator

from raftsched.core.workflows.records import Graph, PendingWork

# In tasks or edges. What is left over waits for the leader to propose another entry.
ENTRY_BUDGET = 250
BYTES_A_UNIT = 4096


class WorkBudget:
    """One entry's queue of jobs, and how much more work the entry may do."""

    __slots__ = ("budget", "chores", "graphs", "moved")

    def __init__(self) -> None:
        self.moved: list[bytes] = []  # tasks that have ended, restarted or been marked for deletion
        self.chores: deque[PendingWork] = deque()
        self.graphs: dict[bytes, Graph] = {}  # by run
        self.budget = ENTRY_BUDGET

    @property
    def has_work(self) -> bool:
        return bool(self.moved or (self.chores and self.budget > 0))

    def places(self, chore: PendingWork, end: int) -> Iterator[int]:
        """Advance a job's cursor towards `end` while the budget lasts, and at least once."""
        while chore.cursor < end:
            yield chore.cursor
            chore.cursor += 1
            self.budget -= 1
            if self.budget <= 0:
                return

    def spend_bytes(self, size: int) -> None:
        self.budget -= size // BYTES_A_UNIT
