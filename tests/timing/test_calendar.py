import zoneinfo
from datetime import date

import msgspec
import pytest

from raftsched.errors import InvalidArgument
from raftsched.limits import DAY_US, HOUR_US, LATEST_TIME_US, MINUTE_US, SECOND_US
from raftsched.timing import zones
from raftsched.timing.calendar import Calendar
from tests.timing.instants import upcoming, us

NOON = us("2027-01-13T12:00Z")
SEEDS = [b"schedule %d" % n for n in range(200)]


def test_a_calendar_has_one_form_and_survives_storage():
    calendar = Calendar.of(cron=" TZ=europe/paris  0 9\t* * 1", excluded=["2027-05-03"] * 2)
    assert calendar == Calendar.of(
        cron="0 9 * * 1", zone="Europe/Paris", dialect="unix", excluded=[date(2027, 5, 3)]
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(calendar), type=Calendar) in {calendar}
    assert Calendar.of(cron="@every 1.5h") == Calendar.of(every_us=90 * MINUTE_US)


def test_the_hosts_zone_files_are_not_read(tmp_path):
    (tmp_path / "Asia").mkdir()
    (tmp_path / "Asia/Tokyo").write_text("TZif, but broken")
    zoneinfo.reset_tzpath([str(tmp_path)])
    zones.load_zone.cache_clear()
    try:
        assert zones.start_of_day_s("Asia/Tokyo", date(1970, 1, 2)) == 15 * 3600
    finally:
        zoneinfo.reset_tzpath()


@pytest.mark.parametrize("rule", [{"cron": "0 * * * *"}, {"every_us": HOUR_US}])
def test_ticks_may_fall_on_the_start_and_the_end(rule):
    end_us = NOON + 2 * HOUR_US
    calendar = Calendar.of(**rule, start_us=NOON, end_us=end_us)
    assert list(calendar.ticks(0)) == [NOON, NOON + HOUR_US, end_us]
    assert calendar.count(0, LATEST_TIME_US) == 3
    assert calendar.last_at_or_before(LATEST_TIME_US) == end_us
    assert calendar.last_at_or_before(NOON - 1) is None


def test_a_fixed_rate_keeps_to_its_anchor():
    calendar = Calendar.of(every_us=7 * MINUTE_US).anchored_at(NOON + 5)
    assert calendar.next_after(NOON + 5) == NOON + 7 * MINUTE_US
    assert calendar.next_after(NOON + 20 * MINUTE_US) == NOON + 21 * MINUTE_US
    assert calendar.last_at_or_before(NOON + 20 * MINUTE_US) == NOON + 14 * MINUTE_US
    assert calendar.count(NOON, NOON + 21 * MINUTE_US) == 3


def test_a_fixed_delay_counts_from_the_instant_and_waits_out_excluded_dates():
    calendar = Calendar.of(
        after_each_us=HOUR_US,
        zone="Asia/Tokyo",
        start_us=NOON,
        excluded=["2027-01-14", "2027-01-15"],
    )
    assert calendar.next_after(NOON - 1) == NOON
    assert calendar.next_after(NOON + 5) == NOON + HOUR_US + 5
    assert calendar.next_after(NOON + 2 * HOUR_US) == us("2027-01-16T00:00+09:00")
    assert calendar.count(NOON, NOON + DAY_US) == 0


def test_decades_of_seconds_are_counted_without_a_walk():
    calendar = Calendar.of(cron="* * * * * *", zone="Europe/Berlin", excluded=["2027-10-31"])
    assert calendar.count(NOON, NOON + 10_000 * DAY_US) == 10_000 * 86_400 - 25 * 3600


def test_searches_end():
    always_missing = Calendar.of(cron="* 2 * 3 0#2", zone="America/New_York")
    assert always_missing.next_after(NOON) is None
    assert Calendar.of(cron="0 0 0 1 1 ? 2020").next_after(NOON) is None
    assert Calendar.of(cron="0 0 0 1 1 ? 2199").last_at_or_before(NOON) is None
    assert Calendar.of(cron="* * * * *").next_after(LATEST_TIME_US - 1) is None
    assert upcoming(Calendar.of(cron="0 0 0 29 2 MON"), "2072-03-01T00Z", 1) == [
        "2112-02-29T00:00:00Z"
    ]


@pytest.mark.parametrize(
    ("rule", "up_to_us", "bound_us"),
    [
        ({"cron": "0 * * * *"}, None, 30 * SECOND_US),
        ({"cron": "0,1 12 * * *"}, None, 6 * SECOND_US),
        ({"cron": "* * * * * *", "end_us": NOON}, None, SECOND_US // 10),
        ({"cron": "0 0 12 13 1 ? 2027"}, None, 30 * SECOND_US),
        ({"after_each_us": MINUTE_US}, None, 6 * SECOND_US),
        ({"cron": "0 * * * *"}, 5 * MINUTE_US, 5 * MINUTE_US),
        ({"every_us": MINUTE_US}, HOUR_US, MINUTE_US),
    ],
)
def test_jitter_fills_its_bound_and_stays_below_it(rule, up_to_us, bound_us):
    jitters = [Calendar.of(**rule).jitter_us(NOON, seed, up_to_us) for seed in SEEDS]
    assert 0 <= min(jitters) < 0.05 * bound_us < 0.95 * bound_us < max(jitters) < bound_us


def test_jitter_is_the_same_at_each_tick_and_can_be_off():
    calendar = Calendar.of(cron="@hourly")
    assert calendar.jitter_us(NOON, b"a") == calendar.jitter_us(NOON + HOUR_US, b"a") > 0
    assert calendar.jitter_us(NOON, b"a", 0) == 0


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ({}, "exactly one of"),
        ({"cron": "@daily", "every_us": HOUR_US}, "exactly one of"),
        ({"after_each_us": 0}, "after_each must be from"),
        ({"cron": "@daily", "start_us": 2, "end_us": 1}, "end must not be before start"),
        ({"cron": "@daily", "excluded": ["25/12/2030"]}, "dates such as 2030-12-25"),
        ({"cron": "@daily", "excluded": map(date.fromordinal, range(740_000, 750_000))}, "at most"),
        ({"cron": "@daily", "missing": "never"}, "missing must be one of auto, run, skip"),
    ],
)
def test_a_bad_definition_is_refused(definition, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Calendar.of(**definition)


def test_a_daily_rate_counts_no_tick_for_a_date_that_its_zone_left_out():
    start_us = us("2011-12-26T12:00Z")  # Samoa had no 30 December.
    calendar = Calendar.of(every_us=DAY_US, zone="Pacific/Apia", start_us=start_us)
    for first in range(8):
        for last in range(first, 8):
            span = start_us + first * DAY_US, start_us + last * DAY_US
            assert calendar.count(*span) == len(list(calendar.ticks(*span))) == last - first
