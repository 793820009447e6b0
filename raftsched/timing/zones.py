"""Loads IANA time zones and finds their clock changes.

Zones come only from the tzdata package, so the host's own files cannot change a schedule.
"""

import reprlib
from datetime import date, datetime, time
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple
from zoneinfo import ZoneInfo

from raftsched.errors import InvalidArgument

DAY_S = 86_400
# Since 1970 no clock has been this far from UTC.
MAX_OFFSET_S = 15 * 3600

# zoneinfo does not list a zone's changes, so it is probed. No two changes are this close.
_PROBE_S = 2 * DAY_S
_BLOCK_S = 16 * _PROBE_S


class Stretch(NamedTuple):
    """The Unix seconds from `start_s` up to `end_s`, in which the wall clock runs evenly."""

    start_s: int
    end_s: int
    offset_s: int
    # 1 or 2 if the clock shows these times twice, and this is the first or second pass.
    pass_number: int
    # How much wall time was left out just before `start_s`.
    gap_s: int


def zone_name(name: str) -> str:
    """The zone's name as tzdata spells it."""
    try:
        return _names()[name.strip().lower()]
    except KeyError:
        raise InvalidArgument(
            f"tz must be an IANA time zone, such as Europe/Paris or UTC; got {reprlib.repr(name)}"
        ) from None


def is_known_zone(name: str) -> bool:
    """A stored zone may have been accepted by a node whose tzdata is newer than this one's."""
    return name.lower() in _names()


@lru_cache(maxsize=1024)
def load_zone(name: str) -> ZoneInfo:
    name = zone_name(name)
    with files("tzdata").joinpath(f"zoneinfo/{name}").open("rb") as file:
        return ZoneInfo.from_file(file, name)


def start_of_day_s(zone: str, day: date) -> int:
    return int(datetime.combine(day, time(), load_zone(zone)).timestamp())


def stretch_at(zone: str, instant_s: int) -> Stretch:
    """The stretch that holds the instant. None is longer than about a month."""
    return next(each for each in _block(zone, instant_s // _BLOCK_S) if instant_s < each.end_s)


@cache
def _names() -> dict[str, str]:
    return {name.lower(): name for name in files("tzdata").joinpath("zones").read_text().split()}


@lru_cache(maxsize=8192)
def _block(zone: str, number: int) -> list[Stretch]:
    start_s, end_s = number * _BLOCK_S, (number + 1) * _BLOCK_S
    info = load_zone(zone)
    gaps_s: dict[int, int] = {}
    passes: dict[range, int] = {}
    for change_s, shift_s in _changes(info, start_s - _PROBE_S, end_s + _PROBE_S):
        if shift_s > 0:
            gaps_s[change_s] = shift_s
        else:
            passes[range(change_s + shift_s, change_s)] = 1
            passes[range(change_s, change_s - shift_s)] = 2
    cuts = {*gaps_s, *(each.start for each in passes), *(each.stop for each in passes)}
    starts = [start_s, *sorted(cut for cut in cuts if start_s < cut < end_s)]
    return [
        Stretch(
            from_s,
            to_s,
            _offset_s(info, from_s),
            next((number for span, number in passes.items() if from_s in span), 0),
            gaps_s.get(from_s, 0),
        )
        for from_s, to_s in zip(starts, [*starts[1:], end_s], strict=True)
    ]


def _changes(info: ZoneInfo, start_s: int, end_s: int) -> list[tuple[int, int]]:
    """Each change's first second, and how far it moves the clock."""
    changes = []
    before_s = _offset_s(info, start_s)
    for low_s in range(start_s, end_s, _PROBE_S):
        high_s = low_s + _PROBE_S
        after_s = _offset_s(info, high_s)
        if after_s != before_s:
            while high_s - low_s > 1:
                middle_s = (low_s + high_s) // 2
                if _offset_s(info, middle_s) == before_s:
                    low_s = middle_s
                else:
                    high_s = middle_s
            changes.append((high_s, after_s - before_s))
        before_s = after_s
    return changes


def _offset_s(info: ZoneInfo, instant_s: int) -> int:
    offset = datetime.fromtimestamp(instant_s, info).utcoffset()
    assert offset is not None
    return int(offset.total_seconds())
