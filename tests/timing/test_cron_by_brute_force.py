"""Random rules against an oracle that looks at every day, or every minute, and has no parser."""

import random
from calendar import monthrange
from datetime import date, datetime, timedelta

import pytest

from raftsched.errors import InvalidArgument
from raftsched.limits import SECOND_US
from raftsched.timing.calendar import Calendar
from raftsched.timing.zones import load_zone
from tests.timing.instants import us

MINUTE = timedelta(minutes=1)
CHANGES = [
    ("America/New_York", "2027-03-14", "2027-11-07"),
    ("Europe/Dublin", "2027-03-28", "2027-10-31"),
    ("Australia/Lord_Howe", "2027-10-02", "2027-04-03"),
    ("Pacific/Chatham", "2027-09-25", "2027-04-03"),
    ("Antarctica/Troll", "2027-03-28", "2027-10-31"),
    ("America/Santiago", "2022-09-11", "2022-04-03"),
    ("America/Havana", "2023-03-12", "2023-11-05"),
    ("America/Nuuk", "2025-03-30", "2025-10-26"),
    ("Pacific/Apia", "2011-12-30", "2012-03-31"),
    ("Europe/Berlin", "2150-03-29", "2150-10-25"),
]


def random_field(rng, low, high):
    """The text of a field, and the values that it means."""
    ring = list(range(low, high + 1))
    step = rng.randint(2, len(ring) // 2)
    first, last = rng.choice(ring), rng.choice(ring)
    span = (ring * 2)[first - low :][: (last - first) % len(ring) + 1]
    return rng.choice(
        [
            ("*", ring),
            (f"*/{step}", ring[::step]),
            (f"{first},{last}", [first, last]),
            (f"{first}-{last}", span),
            (f"{first}-{last}/{step}", span[::step]),
        ]
    )


def length_of(day):
    return monthrange(day.year, day.month)[1]


def is_nearest_weekday(day, target):
    working = [n for n in range(1, length_of(day) + 1) if day.replace(day=n).weekday() < 5]
    return target >= 1 and day.day == min(working, key=lambda n: abs(n - target))


def random_day(rng):
    text, values = random_field(rng, 1, 31)
    n = rng.randint(1, 28)
    return rng.choice(
        [(text, lambda day: day.day in values)] * 5
        + [
            (f"{n},L", lambda day: day.day in (n, length_of(day))),
            (f"L-{n}", lambda day: day.day == length_of(day) - n),
            (f"{n}W", lambda day: is_nearest_weekday(day, n)),
            ("LW", lambda day: is_nearest_weekday(day, length_of(day))),
            (f"L-{n}W", lambda day: is_nearest_weekday(day, length_of(day) - n)),
        ]
    )


def random_weekday(rng, sunday):
    def number(day):
        return day.isoweekday() % 7 + sunday

    text, values = random_field(rng, sunday, sunday + 6)
    one, other, nth = rng.randint(0, 6) + sunday, rng.randint(0, 6) + sunday, rng.randint(1, 5)
    return rng.choice(
        [(text, lambda day: number(day) in values)] * 3
        + [
            (f"{one}#{nth}", lambda day: number(day) == one and (day.day + 6) // 7 == nth),
            (f"{one}L", lambda day: number(day) == one and day.day + 7 > length_of(day)),
            (f"{one}#1,{other}", lambda d: number(d) == other or (number(d) == one and d.day < 8)),
        ]
    )


def assert_same_ticks(calendar, expected, after_us, until_us, rng):
    assert list(calendar.ticks(after_us, until_us)) == expected
    assert calendar.count(after_us, until_us) == len(expected)
    probes = [rng.randint(after_us, until_us) for _ in range(10)]
    probes += [tick - rng.randint(0, 1) for tick in rng.sample(expected, min(10, len(expected)))]
    for probe in probes:
        past = [tick for tick in expected if tick <= probe]
        assert calendar.count(after_us, probe) == len(past)
        last = calendar.last_at_or_before(probe)
        assert last == past[-1] if past else last is None or last <= after_us
        if len(past) < len(expected):
            assert calendar.next_after(probe) == expected[len(past)]


@pytest.mark.parametrize("seed", range(150))
def test_days_agree_with_a_walk_over_every_day(seed):
    rng = random.Random(seed)
    dialect = rng.choice(["unix", "spring", "quartz"])
    (day, by_day), (weekday, by_weekday) = random_day(rng), random_weekday(rng, dialect == "quartz")
    if dialect == "quartz" and rng.random() < 0.5:
        day, by_day = "?", bool
    elif dialect == "quartz":
        weekday, by_weekday = "?", bool
    month, months = random_field(rng, 1, 12)
    combine = any if dialect == "unix" and "*" not in day[0] + weekday[0] else all
    first = date(rng.choice([2027, 2099]), 1, 1)
    days = [first + timedelta(n) for n in range(730)]
    expected = [
        us(f"{each}T00:00Z")
        for each in days
        if each.month in months and combine([by_day(each), by_weekday(each)])
    ]
    text = f"{'' if dialect == 'unix' else '0 '}0 0 {day} {month} {weekday}"
    try:
        calendar = Calendar.of(cron=text, dialect=dialect)
    except InvalidArgument as error:
        assert "never fires" in error.message and not expected
    else:
        assert_same_ticks(calendar, expected, us(f"{first}T00Z") - 1, us(f"{days[-1]}T00Z"), rng)


@pytest.mark.parametrize("seed", range(300))
def test_clock_changes_agree_with_a_walk_over_every_minute(seed):
    rng = random.Random(seed)
    zone, *change_days = rng.choice(CHANGES)
    change_day = rng.choice(change_days)
    (minute, minutes), (hour, hours) = random_field(rng, 0, 59), random_field(rng, 0, 23)
    second = rng.choice([0, 0, 59])
    missing = rng.choice(["auto", "auto", "run", "skip"])
    repeated = rng.choice(["auto", "auto", "first", "second", "both"])
    excluded = [date.fromisoformat(change_day) + timedelta(rng.randint(-1, 4))]
    calendar = Calendar.of(
        cron=f"{second} {minute} {hour} * * *",
        zone=zone,
        missing=missing,
        repeated=repeated,
        excluded=excluded,
    )
    is_fixed = "*" not in minute[0] + hour[0]
    runs_missing = missing == "run" or (missing == "auto" and is_fixed)
    folds = {"first": [0], "second": [1], "both": [0, 1], "auto": [0] if is_fixed else [0, 1]}

    def is_named(wall):
        return wall.minute in minutes and wall.hour in hours

    start_s = us(f"{change_day}T00Z") // SECOND_US - 43_200
    instants = range(start_s, start_s + 2 * 86_400, 60)
    locals_ = [datetime.fromtimestamp(instant, load_zone(zone)) for instant in instants]
    assert locals_[0].utcoffset() != locals_[-1].utcoffset()
    expected = set()
    for instant, before, local in zip(instants[1:], locals_, locals_[1:], strict=False):
        if local.date() in excluded:
            continue
        jumped = (before + n * MINUTE for n in range(1, (local - before) // MINUTE))
        if runs_missing and any(map(is_named, jumped)):
            expected.add(instant * SECOND_US)
        is_repeated = local.replace(fold=1 - local.fold).utcoffset() != local.utcoffset()
        if is_named(local) and (not is_repeated or local.fold in folds[repeated]):
            expected.add((instant + second) * SECOND_US)
    after_us, until_us = instants[1] * SECOND_US - 1, instants.stop * SECOND_US - 1
    assert_same_ticks(calendar, sorted(expected), after_us, until_us, rng)
