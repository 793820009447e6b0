"""The clock interface. Code is handed a clock, so that tests can run it on virtual time."""

from typing import Protocol


class Clock(Protocol):
    def wall_us(self) -> int:
        """Unix time. It may be wrong, and may jump."""

    def monotonic_us(self) -> int:
        """Time since some instant. It never jumps."""


def ceil_ms(time_us: int) -> int:
    return -(-time_us // 1000)
