"""Computes the coordinates of the dashboard's charts, which `charts.html` draws as SVG.

An x is a percentage of the width, so that a chart fits any screen without shrinking its text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import floor, log10

HEIGHT = 180
TOP, BOTTOM = 10, 24

_GRID_STEPS = 1, 2, 2.5, 5, 10
_LABEL_STEPS_S = 120, 600, 1800, 3600, 3 * 3600, 6 * 3600


@dataclass
class Chart:
    """A chart over time. Every series has a value, or None, for each step."""

    series: Mapping[str, Sequence[float | None]]
    start_s: float
    step_s: float
    format_value: Callable[[float], str]
    most_labels: int = 6  # of times
    is_stacked: bool = False
    least_top: float = 4
    units: Sequence[float] = (1,)  # The grid is in round numbers of the largest that fits.
    shows_zeros: bool = False  # Otherwise a chart that has only zeros is empty.

    def __post_init__(self) -> None:
        self.height = HEIGHT
        columns = [
            [value or 0 for value in each] for each in zip(*self.series.values(), strict=True)
        ]
        self.totals = [(sum if self.is_stacked else max)(column) for column in columns]
        least_step = max(*self.totals, self.least_top) / 4
        unit = max((each for each in self.units if each <= least_step * 2), default=1)
        power = unit * 10 ** floor(log10(least_step / unit))
        self._grid_step: float = next(
            each * power for each in _GRID_STEPS if each * power >= least_step
        )
        self._step_width = 100 / len(self.totals)

    @property
    def is_empty(self) -> bool:
        if self.shows_zeros:
            return all(value is None for values in self.series.values() for value in values)
        return not any(self.totals)

    def grid(self) -> list[tuple[float, str]]:
        return [
            (self._y(n * self._grid_step), self.format_value(n * self._grid_step)) for n in range(5)
        ]

    def times(self) -> list[tuple[float, datetime]]:
        span_s = len(self.totals) * self.step_s
        every_s = next(
            (s for s in _LABEL_STEPS_S if span_s / s <= self.most_labels),
            86_400,
        )
        first_s, end_s = -int(-self.start_s // every_s) * every_s, self._time_s(len(self.totals))
        return [
            (self._x((s - self.start_s) / self.step_s), datetime.fromtimestamp(s, UTC))
            for s in range(first_s, int(end_s), every_s)
        ]

    def line(self, name: str) -> str:
        """An SVG path, broken where there is no value."""
        path, pen = [], "M"
        for position, value in enumerate(self.series[name]):
            if value is not None:
                # Each segment begins with a short dash, so that a lone value is visible.
                dash = "m-.3 0h.6m-.3 0" if pen == "M" else ""
                path.append(f"{pen}{self._x(position + 0.5)} {self._y(value)}{dash}")
            pen = "M" if value is None else "L"
        return "".join(path)

    def area(self, name: str) -> str:
        """An SVG path for the area below a series that has no gaps."""
        return f"{self.line(name)}V{self._y(0)}H{self._x(0.5)}z"

    def bars(self) -> list[tuple[int, float, float, float, float, datetime, str]]:
        """For each bar: its series' number, x, y, width, height, time and title."""
        bars, below = [], [0.0] * len(self.totals)
        for number, (name, values) in enumerate(self.series.items()):
            for position, value in enumerate(values):
                if value:
                    top, base = self._y(below[position] + value), self._y(below[position])
                    height = max(round(base - top, 1), 1.5)
                    time = datetime.fromtimestamp(self._time_s(position), UTC)
                    bars.append(
                        (
                            number,
                            self._x(position + 0.1),
                            base - height,
                            round(self._step_width * 0.8, 2),
                            height,
                            time,
                            f"{name}: {value:,}",
                        )
                    )
                    below[position] += value
        return bars

    def _time_s(self, position: int) -> float:
        return self.start_s + position * self.step_s

    def _x(self, position: float) -> float:
        return round(position * self._step_width, 2)

    def _y(self, value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * value / (4 * self._grid_step), 1)
