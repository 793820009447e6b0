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
    ],
)
def test_the_dialect_is_told_from_the_fields(expression, dialect):
    assert Calendar.of(cron=expression).dialect == dialect


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("0 0 12 ? * 2", "give the dialect"),
        ("0 0 12 ? * MON-6", "give the dialect"),
        ("0 0 12 ? * 6L", "give the dialect"),
        ("0 0 12 1 * 2 *", r"needs \?"),
        ("H/15 * * * *", "use jitter"),
        ("0 r(1-5) * * *", "use jitter"),
        ("0~30 * * * *", "use jitter"),
        ("@reboot", "does not boot"),
        ("@fortnightly", "a macro must be"),
        ("@every", "needs a duration"),
        ("@every -5m", "needs a duration"),
        ("@every 0s", "every must be from 100 ms"),
        ("0 0 29W * *", "use LW"),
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
