"""Each case's `oracle` names the programs that computed it: Debian's cron daemon on a simulated
clock, Quartz 2.3.2, Spring 4.3, robfig/cron, cronsim, croner or cron-parser."""

import json
from pathlib import Path

import pytest

from raftsched.errors import InvalidArgument
from raftsched.timing.calendar import Calendar
from tests.timing.instants import upcoming, us

LINES = Path(__file__).with_name("cron_cases.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", list(map(json.loads, LINES)), ids=lambda case: case["expr"][:30])
def test_ticks_agree_with_other_crons(case):
    definition = {"cron": case["expr"], "dialect": case["dialect"], "zone": case["zone"]}
    if case.get("error"):
        with pytest.raises(InvalidArgument):
            Calendar.of(**definition)
    else:
        calendar = Calendar.of(**definition).anchored_at(us(case["after"]))
        assert upcoming(calendar, case["after"], len(case["next"])) == case["next"]


@pytest.mark.parametrize(
    ("expression", "dialect"),
    [
        ("0 9 * * 1", "unix"),
        ("@daily", "unix"),
        ("0 0 9 * * 1", "spring"),
        ("0 0 9 ? * ?", "spring"),
        ("0 0 9 ? * MON#2", "quartz"),
        ("0 0 9 ? * */2", "quartz"),
        ("0 0 9 1 * ?", "quartz"),
        ("0 0 9 ? * 2 *", "quartz"),
        ("0 12 * * ? *", "eventbridge"),
        ("0 12 ? * 2 2030", "eventbridge"),
        ("cron(0 12 * * ? *)", "eventbridge"),
    ],
)
def test_the_dialect_is_told_from_the_fields(expression, dialect):
    assert Calendar.of(cron=expression).dialect == dialect


@pytest.mark.parametrize("dialect", [None, "eventbridge"])
@pytest.mark.parametrize("form", ["{}", "cron({})"])
@pytest.mark.parametrize(
    ("expression", "ticks"),
    [
        ("0 12 * * ? *", ["2030-01-01T12:00", "2030-01-02T12:00"]),
        ("15 10 ? * 2 *", ["2030-01-07T10:15", "2030-01-14T10:15"]),  # 2 is Monday.
        ("0/20 8 1 JUN ? 2031", ["2031-06-01T08:00", "2031-06-01T08:20"]),
        ("0 18 ? * 3#2 *", ["2030-01-08T18:00", "2030-02-12T18:00"]),
        ("0 6 L * ? 2030-2031", ["2030-01-31T06:00", "2030-02-28T06:00"]),
    ],
)
def test_eventbridge_begins_with_the_minute_and_ends_with_the_year(
    expression, ticks, form, dialect
):
    calendar = Calendar.of(cron=form.format(expression), dialect=dialect)
    assert upcoming(calendar, "2030-01-01T00:00:00Z", 2) == [f"{tick}:00Z" for tick in ticks]


@pytest.mark.parametrize("expression", ["0 12 * * ? *", "cron(0 12 * * ? *)"])
def test_an_eventbridge_expression_is_refused_in_another_dialect(expression):
    with pytest.raises(InvalidArgument, match="eventbridge"):
        Calendar.of(cron=expression, dialect="spring")


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("0 0 12 ? * 2", r"give the dialect \(--dialect"),
        ("? 12 * * *", "this one is the minute"),
        ("0 ?/2 * * *", "this one is the hour"),
        ("0 0 12 * * ? ?", "this one is the year"),
        ("0 12 ? ? * *", "this one is the month"),
        ("0 12 ? * ? *", r"needs \?"),
        ("cron(0 12 * * * *)", r"needs \?"),
        ("cron(0 12 * * ?)", "has 6 fields"),
        ("cron(0 12 ? * 0 *)", "from 1 to 7"),
        ("rate(5 minutes)", "@every 5m"),
        ("0 0 12 ? * MON-6", "give the dialect"),
        ("0 0 12 ? * 6L", "give the dialect"),
        ("0 0 12 1 * 2 *", r"needs \?"),
        ("H/15 * * * *", "needs the name of a schedule"),
        ("0 r(1-5) * * *", "use jitter"),
        ("0~30 * * * *", "use jitter"),
        ("@reboot", "does not boot"),
        ("@fortnightly", "a macro must be"),
        ("@every", "needs a duration"),
        ("@every -5m", "needs a duration"),
        ("@every 0s", "every must be from 100 ms"),
        ("0 0 32W * *", "from 1 to 31"),
        ("0 0 30W 2 *", "never fires"),
        ("0 0 LW-31 * *", "at most 30 days"),
        ("0 0 1W,2W,3W,4W,5W,6W,7W,8W,9W,10W,11W * *", "can have 10 terms with W"),
        ("0 0 L-31 * *", "at most 30 days"),
        ("0 0 L-30 2,4 *", "never fires"),
        ("0 0 31 4 *", "never fires"),
        ("0 0 0 29 2 ? 2029-2031", "never fires"),
        ("0 0 0 1-7 * MON#2", "never fires"),
        ("0 0 0 1 1 ? 2031-2029", "lower bound first"),
        ("0," * 512 + "0 * * * *", "at most 1024 bytes"),
        ("", "must have 5 fields"),
        ("1,,2 * * * *", "the minute must list"),
        ("\u0663 * * * *", "the minute must list"),
        ("0 0 * * 8", "the weekday must be from 0 to 7 or SUN to SAT"),
        ("0 0 * MON *", "the month must be"),
        ("TZ=../../etc/passwd @daily", "IANA time zone"),
        ("TZ=localtime @daily", "IANA time zone"),
    ],
    ids=lambda text: text[:30],
)
def test_a_refusal_gives_the_reason(expression, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Calendar.of(cron=expression)
