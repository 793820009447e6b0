"""A timer that does not blame others for the silence of its own process."""


class Deadline:
    def __init__(self, at: float) -> None:
        self.at = at
        self._may_extend = True

    def set(self, at: float, *, may_extend: bool = True) -> None:
        self.at = at
        self._may_extend = may_extend

    def extend_once(self, until: float) -> None:
        """Only once, so that the deadline still comes in a process that stalls all the time."""
        if self._may_extend and self.at < until:
            self.set(until, may_extend=False)
