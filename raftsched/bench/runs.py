"""The file to which handlers append a line per run, and the counts and lateness read from it."""

import os
import time
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

LOG_VARIABLE = "BENCH_RUN_LOG"
POLL_S = 0.02


def recorder() -> Callable[[int, float], None]:
    """Return the function that a handler calls with its task's number and due time."""
    log = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND)

    def record(n: int, due_s: float) -> None:
        os.write(log, b"%d %.6f %.6f\n" % (n, due_s, time.time()))

    return record


def percentiles_ms(name: str, durations_s: Sequence[float]) -> dict[str, float]:
    ordered = sorted(durations_s)
    ranks = {"p50": 0.5, "p99": 0.99, "p999": 0.999, "max": 1}
    return {
        f"{name}_{rank}_ms": ordered[min(len(ordered) - 1, int(share * len(ordered)))] * 1000
        for rank, share in ranks.items()
        if ordered
    }


class Runs:
    """Tracks the runs of the tasks with these numbers. Times are those of each task's first run."""

    def __init__(self, path: Path, numbers: range) -> None:
        self.numbers = numbers
        self.ran = array("q")  # the tasks' numbers, in the order of the two arrays below
        self.due_s = array("d")
        self.ran_s = array("d")
        self.repeated = 0
        self.early = 0
        self._path = path
        self._offset = path.stat().st_size
        self._seen = bytearray(len(numbers))

    @property
    def missing(self) -> int:
        return len(self.numbers) - len(self.ran_s)

    def wait_for_lines(self, patience_s: float, advance: Callable[[float], None]) -> bool:
        """Wait for as many new lines as tasks are missing. False if none comes for `patience_s`.

        Lines are only counted, since parsing them would take CPU from the system under test.
        """
        unread = 0
        deadline_s = time.monotonic() + patience_s
        with self._path.open("rb") as log:
            log.seek(self._offset)
            while unread < self.missing and time.monotonic() < deadline_s:
                time.sleep(POLL_S)
                if lines := log.read().count(b"\n"):
                    deadline_s = time.monotonic() + patience_s
                    unread += lines
                    advance(len(self.ran_s) + unread)
        return unread >= self.missing

    def read(self) -> None:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                n, due_s, ran_s = line.split()
                self._add(int(n), float(due_s), float(ran_s))

    def counts(self) -> dict[str, float]:
        return {
            "tasks": len(self.numbers),
            "missing": self.missing,
            "early": self.early,
            "repeated": self.repeated,
        }

    def lateness(self) -> dict[str, float]:
        pairs = zip(self.due_s, self.ran_s, strict=True)
        return percentiles_ms("late", [ran_s - due_s for due_s, ran_s in pairs])

    def _add(self, n: int, due_s: float, ran_s: float) -> None:
        self.early += ran_s < due_s
        # A number outside the range is a task of an earlier phase, which has already run once.
        if n not in self.numbers or self._seen[n - self.numbers.start]:
            self.repeated += 1
            return
        self._seen[n - self.numbers.start] = True
        self.ran.append(n)
        self.due_s.append(due_s)
        self.ran_s.append(ran_s)
