"""Computes the coordinates of the dashboard's charts, which `charts.html` draws as SVG."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import floor, log10

HEIGHT = 190
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 10, 24

_GRID_STEPS = 1, 2, 2.5, 5, 10
_LABEL_STEPS_S = 120, 600, 1800, 3600, 3 * 3600, 6 * 3600
_LABEL_WIDTH = 80


@dataclass
class Chart:
    """A chart over time. Every series has a value, or None, for each step."""

    series: Mapping[str, Sequence[float | None]]
    start_s: float
    step_s: float
    format_value: Callable[[float], str]
    width: int = 560
    is_stacked: bool = False
    least_top: float = 4
    shows_zeros: bool = False  # Otherwise a chart that has only zeros is empty.

    def __post_init__(self) -> None:
        self.height, self.left, self.right = HEIGHT, LEFT, self.width - RIGHT
        columns = [
            [value or 0 for value in each] for each in zip(*self.series.values(), strict=True)
        ]
        self.totals = [(sum if self.is_stacked else max)(column) for column in columns]
        least_step = max(*self.totals, self.least_top) / 4
        power = 10 ** floor(log10(least_step))
        self._grid_step: float = next(
            each * power for each in _GRID_STEPS if each * power >= least_step
        )
        self._step_width = (self.right - LEFT) / len(self.totals)

    @property
    def is_empty(self) -> bool:
        if self.shows_zeros:
            return all(value is None for values in self.series.values() for value in values)
        return not any(self.totals)

    def grid(self) -> list[tuple[float, str]]:
        return [
            (self._y(n * self._grid_step), self.format_value(n * self._grid_step)) for n in range(5)
        ]

    def times(self) -> list[tuple[float, str]]:
        every_s = next(
            (s for s in _LABEL_STEPS_S if s / self.step_s * self._step_width >= _LABEL_WIDTH),
            86_400,
        )
        first_s, end_s = -int(-self.start_s // every_s) * every_s, self._time_s(len(self.totals))
        return [
            (self._x((s - self.start_s) / self.step_s), _clock(s))
            for s in range(first_s, int(end_s), every_s)
        ]

    def line(self, name: str) -> str:
        """An SVG path, broken where there is no value."""
        path, pen = [], "M"
        for position, value in enumerate(self.series[name]):
            if value is not None:
                # Each segment begins with a short dash, so that a lone value is visible.
                dash = "m-2 0h4m-2 0" if pen == "M" else ""
                path.append(f"{pen}{self._x(position + 0.5)} {self._y(value)}{dash}")
            pen = "M" if value is None else "L"
        return "".join(path)

    def area(self, name: str) -> str:
        """An SVG path for the area below a series that has no gaps."""
        return f"{self.line(name)}V{self._y(0)}H{self._x(0.5)}z"

    def bars(self) -> list[tuple[int, float, float, float, float, str]]:
        """For each bar: its series' number, x, y, width, height and title."""
        bars, below = [], [0.0] * len(self.totals)
        for number, (name, values) in enumerate(self.series.items()):
            for position, value in enumerate(values):
                if value:
                    top, base = self._y(below[position] + value), self._y(below[position])
                    height = max(round(base - top, 1), 1.5)
                    title = f"{_clock(self._time_s(position))}  {name}: {value:,}"
                    bars.append(
                        (
                            number,
                            self._x(position + 0.1),
                            base - height,
                            round(self._step_width * 0.8, 1),
                            height,
                            title,
                        )
                    )
                    below[position] += value
        return bars

    def _time_s(self, position: int) -> float:
        return self.start_s + position * self.step_s

    def _x(self, position: float) -> float:
        return round(LEFT + position * self._step_width, 1)

    def _y(self, value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * value / (4 * self._grid_step), 1)


def _clock(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%H:%M}"
