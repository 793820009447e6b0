"""Parses a duration as people type it, for `raftctl` and the dashboard alike."""

import re
import reprlib
from datetime import timedelta

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(ms|[smhdw]) ?")
DURATION_PATTERN = re.compile(rf"(?:{_PART.pattern})+")


def duration_of(text: str) -> timedelta:
    """Reads text such as 90s or 1h30m, which `DURATION_PATTERN` has matched."""
    parts = _PART.findall(text)
    try:
        return timedelta(seconds=sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts))
    except OverflowError:
        raise ValueError(f"{reprlib.repr(text)} is too long a duration") from None
