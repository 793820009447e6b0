"""Adapts a client's bulk calls to a slow cluster, which more calls would only make slower."""

MOST_CALLS = 4
# A call that takes longer than this has mostly waited behind others, so fewer are sent at a time.
SLOW_S = 1.0
# Before its node counts as silent, a full call gets a further share of the client's timeout. The
# share grows while calls are slow, but always leaves time to try another node.
LEAST_HOLD_SHARE = 0.2
MOST_HOLD_SHARE = 0.5


class BulkWindow:
    """How many calls a bulk submission keeps in flight, and how long it waits for each.

    Threads share it without a lock, since the next call makes up for a lost update.
    """

    def __init__(self, timeout_s: float) -> None:
        self.calls = MOST_CALLS
        self._timeout_s = timeout_s
        self._latest_s = 0.0

    @property
    def hold_s(self) -> float:
        wanted_s = max(2 * self._latest_s, LEAST_HOLD_SHARE * self._timeout_s)
        return min(wanted_s, MOST_HOLD_SHARE * self._timeout_s)

    def note_call(self, took_s: float) -> None:
        """Count a finished call. The time includes its retries."""
        self._latest_s = took_s
        if took_s > SLOW_S:
            self.calls = max(self.calls // 2, 1)
        elif took_s < SLOW_S / 2:
            self.calls = min(self.calls + 1, MOST_CALLS)
