"""Durations over time as SVG, on a logarithmic scale, with the faults shaded behind them."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from jepsen.history import Fault
from raftsched.limits import SECOND_US

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 1080, 28, 268
_DECADES = ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"]
_SHORTEST_US = 100
_TICKS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
_MOST_LABELLED_FAULTS = 40


class Series(NamedTuple):
    label: str
    colour: str
    points: Iterable[tuple[int, int]]  # Each is a time and a duration, in microseconds.


class Plot:
    def __init__(self, began_us: int, ended_us: int, faults: Sequence[Fault]) -> None:
        self._began_us = began_us
        self._span_us = max(ended_us - began_us, SECOND_US)
        self._faults = faults

    def svg(self, title: str, series: Sequence[Series]) -> str:
        parts = [*self._shades(), *self._axes()]
        for number, (label, colour, points) in enumerate(series):
            # One dot for each spot keeps the page small, however long the run.
            spots = {(self._x(at_us) // 2 * 2, _y(took_us) // 2 * 2) for at_us, took_us in points}
            dots = "".join(f"M{x} {y}h0" for x, y in sorted(spots))
            parts.append(f'<path class="dots" stroke="{colour}" d="{dots}"/>')
            x = _LEFT + 200 * number
            parts.append(f'<circle cx="{x + 4}" cy="12" r="4" fill="{colour}"/>')
            parts.append(f'<text x="{x + 14}" y="16">{escape(label)}</text>')
        opening = f'<svg viewBox="0 0 1100 292" role="img" aria-label="{escape(title)}">'
        return "\n".join([opening, *parts, "</svg>"])

    def _shades(self) -> Iterable[str]:
        for fault in self._faults:
            x, kind = self._x(fault.began_us), escape(fault.kind)
            width = max(self._x(fault.ended_us) - x, 1)
            yield (
                f'<rect class="{"fault" if fault.evidence else "missed"}" x="{x}" y="{_TOP}"'
                f' width="{width}" height="{_BOTTOM - _TOP}">'
                f"<title>{kind}: {escape(fault.detail)}</title></rect>"
            )
        label_x = 0
        for fault in self._faults if len(self._faults) <= _MOST_LABELLED_FAULTS else ():
            label_x = max(self._x(fault.began_us) + 3, label_x + 12)
            place = f"translate({label_x} {_TOP + 4}) rotate(90)"
            yield f'<text class="kind" transform="{place}">{escape(fault.kind)}</text>'

    def _axes(self) -> Iterable[str]:
        for power, label in enumerate(_DECADES):
            y = _y(_SHORTEST_US * 10**power)
            yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        span_s = self._span_us // SECOND_US
        step_s = next((each for each in _TICKS_S if span_s / each <= 15), span_s // 15)
        for second in range(0, span_s + 1, step_s):
            x = self._x(self._began_us + second * SECOND_US)
            yield f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{second} s</text>'

    def _x(self, at_us: int) -> int:
        return _LEFT + (at_us - self._began_us) * (_RIGHT - _LEFT) // self._span_us


def _y(took_us: int) -> int:
    height = math.log10(max(took_us / _SHORTEST_US, 1)) / (len(_DECADES) - 1)
    return round(_BOTTOM - min(height, 1) * (_BOTTOM - _TOP))
