"""One call from a client."""

import asyncio
from dataclasses import dataclass

# How long a call keeps looking for a leader, unless its own deadline is sooner.
PATIENCE_S = 10


@dataclass(frozen=True, slots=True)
class Call:
    caller: str
    answer_by: float  # in loop time

    @staticmethod
    def begin(caller: str, timeout_s: float | None) -> "Call":
        """Stops a little short of the deadline, so that the caller gets a reason, not a timeout."""
        if timeout_s is None:
            return Call(caller, float("inf"))
        return Call(caller, _now() + timeout_s - min(timeout_s / 5, 0.25))

    def deadline(self, patience_s: float = PATIENCE_S) -> float:
        return min(self.answer_by, _now() + patience_s)


def _now() -> float:
    return asyncio.get_running_loop().time()
