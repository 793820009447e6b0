"""Moves a rule's times from weekends and excluded dates to the nearest working day."""

from collections.abc import Iterable, Iterator
from datetime import date
from enum import StrEnum
from itertools import groupby

from raftsched.timing.day_times import DayTimes, day_of, weekday_of


class Roll(StrEnum):
    """Where a tick goes whose date is no working day."""

    SKIP = "skip"  # Nowhere: an excluded date has no tick, and a weekend keeps its own.
    BACK = "back"
    FORWARD = "forward"


class RolledTimes(DayTimes):
    """A working day has its own times and those that roll onto it. Equal times become one."""

    def __init__(self, unrolled: DayTimes, roll: Roll, excluded: Iterable[date]) -> None:
        self._unrolled = unrolled
        self._step = -1 if roll is Roll.BACK else 1
        # Each excluded day's target. In this order, finding one takes only a step or three.
        self._targets: dict[int, int] = {}
        for day in sorted(map(day_of, excluded), reverse=roll is Roll.FORWARD):
            self._targets[day] = self._target(day + self._step)
        self.first_day = self._target(unrolled.first_day)
        self.last_day = self._target(unrolled.last_day)

    def days(self, span: range) -> Iterator[int]:
        if not span:
            return iter(())
        low, high = sorted((span[0], span[-1]))
        sources = self._unrolled.days(self._sources(low, high)[:: span.step])
        return (day for day, _ in groupby(sources, self._target) if day in span)

    def times_on(self, day: int) -> int:
        times = 0
        for source in self._unrolled.days(self._sources(day, day)):
            times |= self._unrolled.times_on(source)
        return times

    def _sources(self, low: int, high: int) -> range:
        """These days, and the adjacent ones whose times roll towards them."""
        while self._step > 0 and self._target(low - 1) != low - 1:
            low -= 1
        while self._step < 0 and self._target(high + 1) != high + 1:
            high += 1
        return range(low, high + 1)

    def _target(self, day: int) -> int:
        """The working day that a day's times go to, which for a working day is itself."""
        while weekday_of(day) > 4 and day not in self._targets:
            day += self._step
        return self._targets.get(day, day)
