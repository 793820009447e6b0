"""Compares what was asked for with what the handlers wrote down."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from examples.journal import Run


@dataclass(frozen=True)
class Tally:
    submitted: int
    completed: int
    early: int
    repeated: int
    reused_tokens: int
    lateness_us: list[int]  # of each task's first run, in order

    @classmethod
    def of(cls, due_us: Mapping[str, int], runs: Sequence[Run]) -> Self:
        first_us: dict[str, int] = {}
        for run in runs:
            first_us[run.task_id] = min(run.start_us, first_us.get(run.task_id, run.start_us))
        lateness_us = sorted(start_us - due_us[task] for task, start_us in first_us.items())
        return cls(
            submitted=len(due_us),
            completed=len(first_us),
            early=sum(late_us < 0 for late_us in lateness_us),
            repeated=len(runs) - len(first_us),
            reused_tokens=len(runs) - len({(run.task_id, run.fencing_token) for run in runs}),
            lateness_us=lateness_us,
        )

    @property
    def lost(self) -> int:
        return self.submitted - self.completed

    def lateness_at_us(self, fraction: float) -> int:
        """The lateness that this fraction of the completed tasks stayed within."""
        return self.lateness_us[math.ceil(fraction * len(self.lateness_us)) - 1]

    def broken_promises(self) -> list[str]:
        """Delivery is at least once, so a repeat is allowed if its token tells it apart."""
        counts = {
            "acknowledged tasks that never ran": self.lost,
            "tasks that started before their time": self.early,
            "runs that reused a fencing token": self.reused_tokens,
        }
        return [f"{what}: {count:,}" for what, count in counts.items() if count]


def longest_silence_us(runs: Sequence[Run], tasks: Collection[str], since_us: int) -> int | None:
    """The longest time from `since_us` on in which none of these tasks started.

    The wait for the first start would flatter a failover, since a task that was leased just before
    a leader died still starts on time. None if no task started at all.
    """
    starts_us = sorted(r.start_us for r in runs if r.task_id in tasks and r.start_us > since_us)
    return max((b - a for a, b in pairwise([since_us, *starts_us])), default=None)
