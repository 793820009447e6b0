"""Recurrence rules. Random ones are compared with dateutil walking them from their start."""

from datetime import UTC, date, datetime, timedelta
from itertools import islice
from random import Random

import pytest
from dateutil import rrule as library
from msgspec import msgpack

from raftsched.errors import InvalidArgument
from raftsched.limits import DAY_US
from raftsched.timing import rrule_days
from raftsched.timing.calendar import Calendar
from tests.timing.instants import upcoming, us

START = "2030-01-01T09:00:00Z"
WEEKDAYS = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]


def calendar_of(rule, start=START, **settings):
    return Calendar.of(rrule=rule, start_us=start and us(start), **settings)


def dates(calendar, count, after="2029-12-01T00:00Z"):
    return [tick[:10] for tick in upcoming(calendar, after, count)]


def draw_rule(random):
    """A rule that fires often enough for dateutil to be quick."""

    def some(values, most=3):
        return ",".join(map(str, random.sample(list(values), random.randint(1, most))))

    frequency = random.choice(library.FREQNAMES)
    is_long = frequency in ("YEARLY", "MONTHLY")
    parts = {"FREQ": frequency, "INTERVAL": random.choice([1, 1, 2, 3, 5, 7, 11, 25, 36])}
    days = {
        "BYDAY": some(WEEKDAYS, 5),
        "BYMONTHDAY": some([*range(1, 29), 31, -1, -2, -28], 6),
        "BYMONTH": some(range(1, 13), 6),
    }
    if is_long and random.random() < 0.3:
        days["BYDAY"] = some(f"{number}{day}" for number in (1, 2, -1) for day in WEEKDAYS)
    if frequency == "YEARLY":
        days |= {"BYYEARDAY": some([1, 60, 200, -1, -306]), "BYWEEKNO": some([1, 2, 20, -2])}
    parts |= dict(random.sample(sorted(days.items()), random.randint(0, 1)))
    for name, size in ("BYHOUR", 24), ("BYMINUTE", 60), ("BYSECOND", 60):
        if random.random() < 0.3:
            parts[name] = some(range(size), 8)
    if random.random() < 0.3:
        parts["BYSETPOS"] = f"{random.choice([1, -1])},{some([2, 3, -2, 7, -9])}"
    parts["WKST"] = random.choice(WEEKDAYS)
    if random.random() < 0.3:
        parts["COUNT"] = random.randint(1, 30)
    return ";".join(f"{name}={value}" for name, value in parts.items())


@pytest.mark.parametrize("seed", range(4))
def test_random_rules_agree_with_dateutil(seed):
    random, compared = Random(seed), 0
    for _ in range(50):
        rule = draw_rule(random)
        start = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=random.randrange(10**8))
        if "WEEKLY" in rule and "BYSETPOS" in rule:  # dateutil cuts the first week short.
            start -= timedelta((start.weekday() - WEEKDAYS.index(rule.split("WKST=")[1][:2])) % 7)
        try:
            calendar = calendar_of(rule, start.isoformat())
        except InvalidArgument as error:
            if "use UNTIL" in error.message:
                continue
            assert "never fires" in error.message
            with pytest.raises((ValueError, StopIteration)):
                # Moved by whole 400-year cycles, so that the search ends at the year 9999 soon.
                next(iter(library.rrulestr(rule, dtstart=start.replace(year=start.year + 7600))))
            continue
        found = list(islice(calendar.ticks(0), 25))
        walked = islice(library.rrulestr(rule, dtstart=start), 25)
        expected = [us(each.isoformat()) for each in walked]
        if len(found) < len(expected):
            assert expected[len(found)] - found[-1] > 50 * 365 * DAY_US, rule
        assert found == expected[: len(found)] and len(found) <= len(expected), (rule, start)
        assert [calendar.last_at_or_before(tick - 1) for tick in found] == [None, *found[:-1]]
        within = [tick for tick in found if tick < found[0] + 3000 * DAY_US]
        assert calendar.count(found[0] - DAY_US, within[-1]) == len(within), rule
        compared += 1
    assert compared > 40


def test_every_other_tuesday_and_the_last_working_day():
    assert dates(calendar_of("FREQ=WEEKLY;INTERVAL=2;BYDAY=TU"), 3) == [
        "2030-01-01",
        "2030-01-15",
        "2030-01-29",
    ]
    last = calendar_of("FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1", zone="Europe/Paris")
    assert upcoming(last, "2030-03-01T00:00Z", 2) == [
        "2030-03-29T09:00:00Z",
        "2030-04-30T08:00:00Z",
    ]


def test_plain_and_numbered_weekdays_add_up():
    expected = ["2030-01-04", "2030-01-07", "2030-01-14"]
    assert dates(calendar_of("FREQ=MONTHLY;BYDAY=MO,1FR"), 3) == expected


def test_positions_count_from_the_start_of_the_first_week_and_across_a_new_year():
    # The start is a Tuesday, and its week begins on 31 December.
    assert dates(calendar_of("FREQ=WEEKLY;BYDAY=MO,WE,FR;BYSETPOS=2"), 1) == ["2030-01-02"]


@pytest.mark.parametrize("week", [1, 52, 53])
def test_week_numbers_are_those_of_iso_8601(week):
    days = [date(2030, 1, 1) + timedelta(count) for count in range(80 * 365)]
    expected = [str(day) for day in days if day.isocalendar().week == week]
    assert dates(calendar_of(f"FREQ=YEARLY;BYWEEKNO={week}"), len(expected)) == expected


@pytest.mark.parametrize(
    ("end", "last"),
    [
        ("COUNT=3", "2030-01-03"),
        ("UNTIL=20300103", "2030-01-03"),
        ("UNTIL=20300103T090000Z", "2030-01-03"),
        ("UNTIL=20300103T085959Z", "2030-01-02"),
        ("UNTIL=20300103T175959", "2030-01-02"),
        ("UNTIL=2030-01-03T18:00:00", "2030-01-03"),
    ],
)
def test_count_and_until_end_a_rule(end, last):
    calendar = calendar_of(f"FREQ=DAILY;{end}", zone="Asia/Tokyo")
    assert dates(calendar, 9)[-1] == last
    assert calendar.last_at_or_before(us("2500-01-01T00:00Z")) == us(f"{last}T09:00Z")


def test_an_excluded_date_uses_up_one_of_the_count():
    calendar = calendar_of("FREQ=DAILY;COUNT=3", excluded=["2030-01-02"])
    assert dates(calendar, 9) == ["2030-01-01", "2030-01-03"]


def test_until_is_exact_while_the_clock_repeats_an_hour():
    rule = "FREQ=MINUTELY;INTERVAL=30;UNTIL=20301027T010000Z"
    ticks = upcoming(calendar_of(rule, zone="Europe/Paris"), "2030-10-26T23:59Z", 9)
    assert [tick[11:16] for tick in ticks] == ["00:00", "00:30", "01:00"]


@pytest.mark.parametrize("settings", [{}, {"missing": "skip"}, {"repeated": "both"}])
@pytest.mark.parametrize("after", ["2030-03-30T20:00Z", "2030-10-26T20:00Z"])
@pytest.mark.parametrize(
    ("rule", "cron"),
    [
        ("FREQ=DAILY;BYHOUR=2;BYMINUTE=30", "30 2 * * *"),
        ("FREQ=HOURLY;BYHOUR=2;BYMINUTE=30", "30 2 * * *"),
        ("FREQ=HOURLY;BYMINUTE=30", "30 * * * *"),
        ("FREQ=MINUTELY;INTERVAL=20", "*/20 * * * *"),
    ],
)
def test_clock_changes_are_handled_as_for_cron(rule, cron, after, settings):
    ours = calendar_of(rule, None, zone="Europe/Paris", **settings)
    theirs = Calendar.of(cron=cron, zone="Europe/Paris", **settings)
    assert upcoming(ours, after, 30) == upcoming(theirs, after, 30)
    span = us(after), us(after) + 400 * DAY_US
    assert ours.count(*span) == theirs.count(*span)


@pytest.mark.parametrize(
    "pasted",
    [
        "DTSTART;TZID=Europe/Paris:20300101T100000\nRRULE:FREQ=WEEKLY;BYDAY=TU,TH",
        "DTSTART;TZID=Europe/Paris:20300101T100000\r\nRRULE:FREQ=WEEKLY;BY\r\n DAY=TU,TH\r\n",
        "dtstart;tzid=europe/paris:20300101t100000 rrule:freq=weekly; byday=tu, th;",
        r'DTSTART;VALUE=DATE-TIME;TZID="Europe/Paris":20300101T100000\nRRULE:FREQ=WEEKLY;BYDAY=TU,TH',
        "\ufeffRRULE:FREQ=WEEKLY;BYDAY=TU,TH\nDTSTART:20300101T090000Z",
        "FREQ=WEEKLY;DTSTART=20300101T100000;BYDAY=TU,TH",
    ],
)
def test_a_pasted_rule_is_the_clean_one(pasted):
    clean = calendar_of("FREQ=WEEKLY;BYDAY=TU,TH", zone="Europe/Paris")
    assert calendar_of(pasted, None, zone=None if "TZID" in pasted.upper() else clean.zone) == clean
    assert calendar_of(pasted, zone=clean.zone) == clean


def test_a_start_within_a_second_is_still_the_first_tick():
    assert dates(calendar_of("FREQ=DAILY;COUNT=1", "2030-01-01T09:00:00.5Z"), 2) == ["2030-01-01"]


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30", "never fires"),
        ("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30;COUNT=1", "never fires"),
        ("FREQ=MONTHLY;BYDAY=MO;BYSETPOS=6", "never fires"),
        ("FREQ=SECONDLY;BYSETPOS=2", "never fires"),
        ("FREQ=DAILY;INTERVAL=7;BYDAY=MO", "never fires"),
        ("FREQ=MINUTELY;INTERVAL=120;BYHOUR=10", "never fires"),
        ("FREQ=YEARLY;INTERVAL=4;BYMONTH=2;BYMONTHDAY=29", "never fires"),
        ("FREQ=MONTHLY;BYDAY=53MO", "never fires"),
        ("FREQ=DAILY;UNTIL=20291231", "UNTIL is before"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL must be from 1"),
        ("FREQ=YEARLY;INTERVAL=51", "INTERVAL must be from 1 to 50"),
        ("FREQ=SECONDLY;INTERVAL=86401", "use every"),
        ("FREQ=DAILY;COUNT=0", "COUNT must be"),
        ("FREQ=DAILY;COUNT=10001", "use UNTIL"),
        ("FREQ=YEARLY;COUNT=9000", "use UNTIL"),
        ("FREQ=DAILY;COUNT=2;UNTIL=20400101", "exclude each other"),
        ("FREQ=DAILY;UNTIL=20300230", "UNTIL must be like"),
        ("FREQ=MONTHLY;BYMONTHDAY=0", "BYMONTHDAY must be"),
        ("FREQ=MONTHLY;BYMONTHDAY=", "BYMONTHDAY must be"),
        ("FREQ=DAILY;BYHOUR=24", "from 0 to 23"),
        ("FREQ=WEEKLY;BYDAY=MON", "BYDAY must list"),
        ("FREQ=WEEKLY;BYDAY=2TU", "needs FREQ=MONTHLY"),
        ("FREQ=WEEKLY;BYWEEKNO=2", "needs FREQ=YEARLY"),
        ("FREQ=WEEKLY;WKST=1", "WKST must be"),
        ("FREQ=YEARLY;BYSETPOS=" + ",".join(map(str, range(1, 33))), "31 positions"),
        ("FREQ=DAILY;BYHOUR=1;BYHOUR=2", "given twice"),
        ("FREQ=YEARLY;BYEASTER=0", "each part must be"),
        ("0 9 * * *", "each part must be"),
        ("", "each part must be"),
        ("BYDAY=MO", "FREQ must be"),
        ("RRULE:FREQ=DAILY\nRRULE:FREQ=WEEKLY", "one RRULE"),
        ("RRULE:FREQ=DAILY\nEXDATE:20300102T090000Z", "in exclude"),
        ("DTSTART:20300102T090000Z\nRRULE:FREQ=DAILY", "differs from start"),
        ("DTSTART;TZID=Romance Standard Time:20300102T090000\nRRULE:FREQ=DAILY", "IANA"),
        ("FREQ=DAILY;BYHOUR=" + "1," * 512 + "1", "at most 1024 bytes"),
    ],
    ids=lambda text: text[:50],
)
def test_a_refusal_gives_the_reason(rule, reason):
    with pytest.raises(InvalidArgument, match=reason):
        calendar_of(rule)


@pytest.mark.parametrize("rule", ["FREQ=WEEKLY", "FREQ=DAILY;INTERVAL=2", "FREQ=DAILY;COUNT=2"])
def test_a_rule_that_depends_on_its_start_needs_one(rule):
    with pytest.raises(InvalidArgument, match="give start"):
        calendar_of(rule, None)


@pytest.fixture
def years_read(monkeypatch):
    """The years that are looked at, each of which dateutil is asked about at most once."""
    years, sample_year = [], rrule_days._sample_year
    monkeypatch.setattr(
        rrule_days, "_sample_year", lambda year: years.append(year) or sample_year(year)
    )
    return years


@pytest.mark.parametrize("rule", ["FREQ=SECONDLY;INTERVAL=7", "FREQ=MINUTELY;COUNT=9000000"])
def test_the_next_tick_of_an_old_rule_reads_only_this_year(rule, years_read):
    calendar = msgpack.decode(calendar_of(rule, "2015-01-01T00:00Z").stored(), type=Calendar)
    years_read.clear()
    assert 0 < calendar.next_after(us("2030-06-01T00:00Z")) - us("2030-06-01T00:00Z") <= 60e6
    assert years_read == [2030]


def test_the_search_of_a_rule_that_never_fires_is_bounded(years_read):
    with pytest.raises(InvalidArgument):
        calendar_of("FREQ=SECONDLY;BYMONTH=4;BYMONTHDAY=31")
    assert years_read == list(range(2030, 2081))
