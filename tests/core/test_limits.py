from datetime import datetime
from pathlib import Path

from raftsched import limits

UNITS = {
    "bytes": 1,
    "KiB": limits.KIB,
    "MiB": limits.MIB,
    "GiB": limits.KIB * limits.MIB,
    "TiB": limits.MIB**2,
    "MiB/s": limits.MIB,
    "TiB/s": limits.MIB**2,
    "ms": limits.MILLISECOND_US,
    "s": limits.SECOND_US,
    "min": limits.MINUTE_US,
    "h": limits.HOUR_US,
    "day": limits.DAY_US,
    "days": limits.DAY_US,
}
NOT_LIMITS = {"KIB", "MIB", "MILLISECOND_US", "SECOND_US", "MINUTE_US", "HOUR_US", "DAY_US"}


def value_of(text):
    if text.startswith("`"):
        return text.strip("`")
    if " or " in text:
        return tuple(map(int, text.replace(" or", ",").split(",")))
    if text.endswith("UTC"):
        return datetime.fromisoformat(text.replace(" UTC", "T00:00Z")).timestamp() * 1e6
    number, _, unit = text.replace(",", "").partition(" ")
    return float(number) * (UNITS[unit] if unit else 1)


def test_the_manual_lists_every_limit_with_its_value():
    lines = (Path(__file__).parents[2] / "docs/limits.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if line.endswith("` |")]
    assert {row[-2].strip("`"): value_of(row[2]) for row in rows} == {
        name: value
        for name, value in vars(limits).items()
        if name.isupper() and name not in NOT_LIMITS
    }
