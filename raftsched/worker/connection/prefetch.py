"""Decides how many tasks may wait in the worker for a slot, from its recent throughput."""

# Prefetch enough work for this long, or for one round trip to the cluster if that is longer.
COVER_S = 0.05
# A task that has waited this long for a slot is released to the cluster.
MAX_WAIT_S = 1.0
MAX_PREFETCH = 4000

# The weight of the past in the moving averages.
_DECAY = 0.5
# A change of capacity can cost a message, so small ones are not made.
_TOLERANCE = 0.2


class Prefetch:
    """Computes `tasks`, the number to prefetch.

    Runners add to `finished` and `slot_time_s` without a lock, since a lost count does no harm.
    """

    def __init__(self) -> None:
        self.tasks = 0
        self.finished = 0
        self.slot_time_s = 0.0
        self._recent_finished = 0.0
        self._recent_slot_time_s = 0.0
        self._recent_cpu_s = 0.0
        self._measured_s = 0.0
        self._measured_cpu_s = 0.0
        self._round_trip_s = 0.0

    def note_round_trip(self, elapsed_s: float) -> None:
        """Record the time from a report to its receipt."""
        # An outage says nothing of the usual round trip, and must not cause releases.
        elapsed_s = min(elapsed_s, MAX_WAIT_S / 2)
        self._round_trip_s = _DECAY * self._round_trip_s + (1 - _DECAY) * elapsed_s

    def reset(self) -> None:
        """Forget the measured throughput, and prefetch nothing until it is measured again."""
        self.tasks = 0
        self._recent_finished = self._recent_slot_time_s = self._recent_cpu_s = 0.0

    def update(self, now_s: float, cpu_s: float, slots: int) -> None:
        """Set `tasks`, given the monotonic clock and the process's CPU clock."""
        finished, self.finished = self.finished, 0
        if not finished:
            if now_s - self._measured_s > MAX_WAIT_S:
                self.reset()
                self._measured_cpu_s = cpu_s
            return
        slot_time_s, self.slot_time_s = self.slot_time_s, 0.0
        self._recent_finished = _DECAY * self._recent_finished + finished
        self._recent_slot_time_s = _DECAY * self._recent_slot_time_s + slot_time_s
        self._recent_cpu_s = _DECAY * self._recent_cpu_s + cpu_s - self._measured_cpu_s
        self._measured_s, self._measured_cpu_s = now_s, cpu_s

        # Throughput is limited by the slots if handlers wait for I/O, and by the one core that the
        # GIL allows if they compute.
        busy_s = max(self._recent_slot_time_s / max(slots, 1), self._recent_cpu_s, 1e-6)
        tasks_per_s = self._recent_finished / busy_s
        wanted = min(int(tasks_per_s * max(COVER_S, self._round_trip_s)), MAX_PREFETCH)
        if abs(wanted - self.tasks) > _TOLERANCE * self.tasks or wanted == MAX_PREFETCH:
            self.tasks = wanted
