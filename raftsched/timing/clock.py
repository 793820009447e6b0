"""The clock that everything else is handed."""

from typing import Protocol


class Clock(Protocol):
    def wall_us(self) -> int:
        """Unix time. It may be wrong, and may jump."""

    def monotonic_us(self) -> int:
        """Time since some instant. It never jumps."""


def ceil_ms(time_us: int) -> int:
    return -(-time_us // 1000)
