"""A memory-mapped file by which the harness sets a node's clock, disk delay and crash point."""

import mmap
from enum import StrEnum
from pathlib import Path


class CrashPoint(StrEnum):
    BEFORE_SYNC = "before-sync"
    AFTER_SYNC = "after-sync"
    BEFORE_APPLY = "before-apply"
    AFTER_APPLY = "after-apply"
    BEFORE_FLUSH = "before-flush"
    BEFORE_TRIM = "before-trim"
    AFTER_TRIM = "after-trim"
    MID_TRANSFER = "mid-transfer"
    BEFORE_INSTALL = "before-install"
    MID_INSTALL = "mid-install"
    AFTER_INSTALL = "after-install"


_POINTS = (None, *CrashPoint)
_WORD_BYTES = 8  # A word is written whole, so a reader never sees half of a change.
_OFFSET, _POINT, _SYNC_DELAY = range(3)


class Controls:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(3 * _WORD_BYTES)
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @property
    def clock_offset_us(self) -> int:
        return self._words[_OFFSET]

    @clock_offset_us.setter
    def clock_offset_us(self, offset_us: int) -> None:
        self._words[_OFFSET] = offset_us

    @property
    def sync_delay_us(self) -> int:
        return self._words[_SYNC_DELAY]

    @sync_delay_us.setter
    def sync_delay_us(self, delay_us: int) -> None:
        self._words[_SYNC_DELAY] = delay_us

    @property
    def crash_point(self) -> CrashPoint | None:
        return _POINTS[self._words[_POINT]]

    @crash_point.setter
    def crash_point(self, point: CrashPoint | None) -> None:
        self._words[_POINT] = _POINTS.index(point)
