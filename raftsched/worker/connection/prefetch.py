"""Decides how many tasks may wait in the worker, from how fast it has been getting through them."""

# The work that waits should take this long, or one round trip to the cluster if that is longer.
COVER_S = 0.05
# A task that has waited this long goes back.
MAX_WAIT_S = 1.0
MAX_PREFETCH = 4000

# The weight that the past keeps at each new measurement.
_MEMORY = 0.5
# A change of capacity can cost a message, so small ones are not made.
_TOLERANCE = 0.2


class Prefetch:
    """Runners add to `finished` and `slot_time_s` with no lock: a lost count does no harm."""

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
        """Take in the time from a report to its receipt."""
        # An outage says nothing of the usual round trip, and must not cause releases.
        elapsed_s = min(elapsed_s, MAX_WAIT_S / 2)
        self._round_trip_s = _MEMORY * self._round_trip_s + (1 - _MEMORY) * elapsed_s

    def reset(self) -> None:
        """Forget the pace so far, which no longer holds."""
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
        self._recent_finished = _MEMORY * self._recent_finished + finished
        self._recent_slot_time_s = _MEMORY * self._recent_slot_time_s + slot_time_s
        self._recent_cpu_s = _MEMORY * self._recent_cpu_s + cpu_s - self._measured_cpu_s
        self._measured_s, self._measured_cpu_s = now_s, cpu_s

        # Handlers that wait are held back by the slots, and those that compute by the one core
        # that the GIL allows.
        busy_s = max(self._recent_slot_time_s / max(slots, 1), self._recent_cpu_s, 1e-6)
        tasks_per_s = self._recent_finished / busy_s
        wanted = min(int(tasks_per_s * max(COVER_S, self._round_trip_s)), MAX_PREFETCH)
        if abs(wanted - self.tasks) > _TOLERANCE * self.tasks or wanted == MAX_PREFETCH:
            self.tasks = wanted
