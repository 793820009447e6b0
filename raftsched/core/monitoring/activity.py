"""What happened in a queue, in one log entry or in a span of time."""

from bisect import bisect_left
from operator import add

from msgspec import Struct

QueueName = tuple[str, str]  # tenant, queue

# The upper bounds of every histogram's buckets. A last one has all that is longer.
BOUNDS_MS = 1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 15_000, 60_000, 600_000, 3_600_000


class Histogram(Struct, array_like=True, gc=False):
    counts: list[int] = []  # empty until it has any
    total_us: int = 0

    def observe(self, duration_us: int, count: int = 1) -> None:
        self.counts = self.counts or [0] * (len(BOUNDS_MS) + 1)
        self.counts[bisect_left(BOUNDS_MS, duration_us / 1000)] += count
        self.total_us += duration_us * count

    def add(self, other: "Histogram") -> None:
        if other.counts:
            self.counts = [*map(add, self.counts, other.counts)] or other.counts[:]
            self.total_us += other.total_us

    def quantile_us(self, share: float) -> int | None:
        """As if each bucket's were spread evenly over it."""
        rank, low_ms = share * sum(self.counts), 0
        for count, high_ms in zip(self.counts, (*BOUNDS_MS, BOUNDS_MS[-1]), strict=False):
            if count and rank <= count:
                return round(1000 * (low_ms + (high_ms - low_ms) * rank / count))
            rank, low_ms = rank - count, high_ms
        return None


class Activity(Struct, array_like=True, gc=False):
    submitted: int = 0
    started: int = 0
    late: int = 0
    succeeded: int = 0
    failed: int = 0
    lost_leases: int = 0
    dead_letters: int = 0
    skipped_ticks: int = 0
    run_us: int = 0  # of those that succeeded
    lateness: Histogram | None = None

    def add(self, other: "Activity") -> None:
        for name in (*COUNTED, "run_us"):
            if count := getattr(other, name):
                setattr(self, name, getattr(self, name) + count)
        if other.lateness is not None:
            self.lateness = self.lateness or Histogram()
            self.lateness.add(other.lateness)


COUNTED = Activity.__struct_fields__[:-2]
