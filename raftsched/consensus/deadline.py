"""A timeout that can be extended once after this process has stalled.

After a stall the peers only seem silent, because their messages have not been read yet.
"""


class Deadline:
    def __init__(self, at: float) -> None:
        self.at = at
        self._may_extend = True

    def set(self, at: float, *, may_extend: bool = True) -> None:
        self.at = at
        self._may_extend = may_extend

    def extend_once(self, until: float) -> None:
        """Extends only once, so that a process that keeps stalling still reaches the deadline."""
        if self._may_extend and self.at < until:
            self.set(until, may_extend=False)
