"""`roll`, the weekday terms 29W to 31W and LW-n, and Jenkins's H."""

from calendar import monthrange
from collections import Counter
from datetime import date, timedelta
from random import Random

import pytest
from msgspec import msgpack

from raftsched.errors import InvalidArgument
from raftsched.limits import DAY_US, HOUR_US
from raftsched.timing.calendar import Calendar
from tests.timing.instants import EPOCH, MICROSECOND, upcoming, us


def dates(calendar, after, count):
    return [tick[:10] for tick in upcoming(calendar, f"{after}T00:00Z", count)]


@pytest.mark.parametrize(
    ("roll", "expected"),
    [
        ("skip", ["2030-06-28", "2030-07-31"]),
        ("back", ["2030-05-30", "2030-06-28"]),
        ("forward", ["2030-06-03", "2030-06-28"]),
    ],
)
def test_the_last_weekday_when_it_is_a_holiday(roll, expected):
    payroll = Calendar.of(cron="0 18 LW * *", excluded=["2030-05-31"], roll=roll)
    assert dates(payroll, "2030-05-01", 2) == expected


@pytest.mark.parametrize("roll", ["back", "forward"])
@pytest.mark.parametrize(
    "rule",
    [
        {"cron": "0 9,17 * * *"},
        {"cron": "0 18 1,25,L * *"},
        {"rrule": "FREQ=HOURLY;INTERVAL=31;COUNT=200", "start_us": us("2030-01-05T07:00Z")},
        {
            "rrule": "FREQ=WEEKLY;BYDAY=SA;UNTIL=20300601T090000Z",
            "start_us": us("2030-01-05T09:00Z"),
        },
        {"every_us": 10 * DAY_US, "start_us": us("2030-01-06T09:00Z")},
    ],
    ids=str,
)
def test_rolling_agrees_with_moving_each_tick_by_itself(rule, roll):
    random = Random(str(rule))
    excluded = {date(2030, 1, 1) + timedelta(random.randrange(365)) for _ in range(150)}

    def moved(tick_us):
        while (day := (EPOCH + tick_us * MICROSECOND).date()) in excluded or day.weekday() > 4:
            tick_us += DAY_US if roll == "forward" else -DAY_US
        return tick_us

    after_us, until_us = us("2029-12-15T12:00Z"), us("2030-12-15T12:00Z")
    unrolled = Calendar.of(**rule).ticks(after_us - 60 * DAY_US, until_us + 60 * DAY_US)
    expected = sorted({tick for tick in map(moved, unrolled) if after_us < tick <= until_us})
    rolled = Calendar.of(**rule, excluded=excluded, roll=roll)
    assert list(rolled.ticks(after_us, until_us)) == expected
    assert [rolled.last_at_or_before(tick - 1) for tick in expected[1:]] == expected[:-1]
    assert rolled.count(after_us, until_us) == len(expected)


def test_a_tick_keeps_its_local_time_when_it_rolls_over_a_clock_change():
    calendar = Calendar.of(cron="0 9 31 3 *", zone="Europe/Paris", roll="back")
    assert upcoming(calendar, "2030-01-01T00:00Z", 1) == ["2030-03-29T08:00:00Z"]


def test_a_tick_rolls_over_the_longest_holiday():
    days = (date(2030, 1, 1) + timedelta(count) for count in range(700))
    calendar = Calendar.of(
        cron="0 9 * * *", excluded=[day for day in days if day.weekday() < 5], roll="forward"
    )
    assert dates(calendar, "2030-01-01", 2) == ["2031-12-02", "2031-12-03"]


@pytest.mark.parametrize("rule", [{"every_us": HOUR_US}, {"after_each_us": DAY_US}])
def test_a_rule_without_days_cannot_roll(rule):
    with pytest.raises(InvalidArgument, match="roll needs"):
        Calendar.of(**rule, roll="back")


MONTHS = [(year, month) for year in range(2030, 2058) for month in range(1, 13)]


def weekdays_of(year, month):
    days = (date(year, month, day + 1) for day in range(monthrange(year, month)[1]))
    return [day for day in days if day.weekday() < 5]


@pytest.mark.parametrize("day", [29, 30, 31])
def test_the_weekday_nearest_a_day_that_some_months_lack(day):
    expected = [
        str(min(weekdays_of(*month), key=lambda each: abs(each.day - day)))
        for month in MONTHS
        if day <= monthrange(*month)[1]
    ]
    assert dates(Calendar.of(cron=f"0 9 {day}W * *"), "2030-01-01", len(expected)) == expected


@pytest.mark.parametrize("back", [0, 2, 28])
def test_days_before_the_last_weekday(back):
    lasts = [weekdays_of(*month)[-1] for month in MONTHS]
    expected = [str(last.replace(day=max(last.day - back, 1))) for last in lasts]
    assert dates(Calendar.of(cron=f"0 9 lw-{back} * *"), "2030-01-01", len(expected)) == expected


def values(expression, name, field=0):
    return list(map(int, Calendar.of(cron=expression, name=name).cron.split()[field].split(",")))


def test_the_values_of_h_for_a_name_never_change():
    assert Calendar.of(cron="H H(0-7) H * *", name="nightly").cron == "40 4 25 * *"


@pytest.mark.parametrize(
    ("expression", "field", "choices"),
    [
        ("H * * * *", 0, [[each] for each in range(60)]),
        ("H/1 * * * *", 0, [[each] for each in range(60)]),
        ("h/15 * * * *", 0, [list(range(each, 60, 15)) for each in range(15)]),
        ("H(0-29)/10 * * * *", 0, [list(range(each, 30, 10)) for each in range(10)]),
        ("0 H(22-1) * * *", 1, [[22], [23], [0], [1]]),
        ("0 0 H * *", 2, [[each] for each in range(1, 29)]),
        ("0 0 * MARCH H(MON-THU)", 4, [[1], [2], [3], [4]]),
        ("H(0-1),30 0 0 * * *", 0, [[0, 30], [1, 30]]),
        ("cron(0 0 ? * H *)", 4, [[each] for each in range(1, 8)]),
    ],
)
def test_names_spread_h_over_its_whole_range(expression, field, choices):
    seen = Counter(tuple(values(expression, f"job-{number}", field)) for number in range(600))
    assert sorted(seen) == sorted(map(tuple, choices))
    assert max(seen.values()) < 2.5 * 600 / len(choices)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("H/0 * * * *", "step from 1 to 60"),
        ("H(0-9)/11 * * * *", "step from 1 to 10"),
        ("H(0-60) * * * *", "from 0 to 59"),
        ("H(5) * * * *", "must write H as in"),
        ("0 0 0 1 1 ? H", "the year must be"),
        ("H * * *", "must have 5 fields"),
    ],
)
def test_a_bad_h_is_refused(expression, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Calendar.of(cron=expression, name="job")


@pytest.mark.parametrize(
    ("settings", "since_format"),
    [
        ({"cron": "0 0 28W,L-29W MARCH THU", "roll": "skip"}, 1),
        ({"cron": "@hourly"}, 1),
        ({"cron": "0 0 1,29w * *"}, 2),
        ({"cron": "0 0 LW-1 * *"}, 2),
        ({"cron": "H * * * *"}, 2),
        ({"cron": "@daily", "roll": "back"}, 2),
        ({"rrule": "FREQ=DAILY"}, 2),
    ],
)
def test_what_format_1_cannot_read_waits_for_format_2(settings, since_format):
    calendar = Calendar.of(**settings, name="job")
    assert calendar.since_format == since_format
    assert msgpack.decode(calendar.stored(), type=Calendar) == calendar
    assert since_format == 2 or len(msgpack.decode(calendar.stored())) == 11
