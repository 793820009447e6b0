"""Parses and formats rates such as 100/s, 30/m and 1/10s."""

import re
import reprlib
from fractions import Fraction

from raftsched import limits
from raftsched.errors import InvalidArgument

_UNITS_US = {
    "d": limits.DAY_US,
    "h": limits.HOUR_US,
    "m": limits.MINUTE_US,
    "s": limits.SECOND_US,
    "ms": limits.MILLISECOND_US,
}
_SPELLED_OUT = {"day": "d", "hour": "h", "min": "m", "minute": "m", "sec": "s", "second": "s"}
_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{1,6})?"
_RATE = re.compile(rf"({_NUMBER}) ?(?:/|per) ?({_NUMBER})? ?([a-z]+)")


def parse_rate(text: object, field: str) -> tuple[int, int]:
    """Return the rate as a whole count and a period in microseconds."""
    match = _RATE.fullmatch(text.strip()) if isinstance(text, str) else None
    unit = match and _SPELLED_OUT.get(match[3].removesuffix("s"), match[3])
    if match is None or unit not in _UNITS_US:
        raise InvalidArgument(
            f"{field} must be written like 100/s, 30/m, 5/h or 1/10s; got {reprlib.repr(text)}"
        )
    count = Fraction(match[1])
    period_us = round(Fraction(match[2] or 1) * _UNITS_US[unit] * count.denominator)
    is_in_range = limits.MILLISECOND_US <= period_us <= limits.MAX_RATE_PERIOD_US
    if not (is_in_range and 0 < count.numerator <= limits.MAX_LIMIT):
        raise InvalidArgument(
            f"{field} must be 1 to {limits.MAX_LIMIT} in a period of 1 ms to"
            f" {limits.MAX_RATE_PERIOD_US // limits.DAY_US} days; got {text!r}"
        )
    return count.numerator, period_us


def format_rate(count: int, period_us: int) -> str:
    unit = next((unit for unit, unit_us in _UNITS_US.items() if period_us % unit_us == 0), "ms")
    periods = f"{period_us / _UNITS_US[unit]:.3f}".rstrip("0").removesuffix(".")
    return f"{count}/{'' if periods == '1' else periods}{unit}"
