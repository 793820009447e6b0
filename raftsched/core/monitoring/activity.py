"""Counts of what happened in a queue, which add up from single log entries to spans of time."""

from msgspec import Struct

QueueName = tuple[str, str]  # tenant, queue


class Histogram(Struct, array_like=True, gc=False):
    """Durations, each rounded up to whole milliseconds and then to two significant digits.

    So a quantile is never too low, and is too high by at most a tenth or a millisecond.
    """

    retired: list[int] = []  # Unused. Format 1 kept coarser buckets in this position.
    total_us: int = 0
    longest_us: int = 0
    counts: dict[int, int] = {}  # by the rounded duration, in milliseconds

    def observe(self, duration_us: int, count: int = 1) -> None:
        rounded_ms = -(-duration_us // 1000)
        if rounded_ms > 100:
            unit = 10 ** (len(str(rounded_ms)) - 2)
            rounded_ms += -rounded_ms % unit
        self.counts[rounded_ms] = self.counts.get(rounded_ms, 0) + count
        self.total_us += duration_us * count
        self.longest_us = max(self.longest_us, duration_us)

    def add(self, other: "Histogram") -> None:
        for rounded_ms, count in other.counts.items():
            self.counts[rounded_ms] = self.counts.get(rounded_ms, 0) + count
        self.total_us += other.total_us
        self.longest_us = max(self.longest_us, other.longest_us)

    def quantile_us(self, share: float) -> int | None:
        left = share * sum(self.counts.values())
        for rounded_ms, count in sorted(self.counts.items()):
            if (left := left - count) <= 0:
                return min(rounded_ms * 1000, self.longest_us)
        return None


class Activity(Struct, array_like=True, gc=False):
    """A queue's event counts, total run time and start lateness over some period."""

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
        for name in (*ACTIVITY_COUNTERS, "run_us"):
            if count := getattr(other, name):
                setattr(self, name, getattr(self, name) + count)
        if other.lateness is not None:
            self.lateness = self.lateness or Histogram()
            self.lateness.add(other.lateness)


ACTIVITY_COUNTERS = Activity.__struct_fields__[:-2]
