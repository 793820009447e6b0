"""Fuzz targets for what people type: schedules' rules, crontabs, durations, ages and rates."""

import json
from datetime import timedelta
from itertools import islice
from pathlib import Path
from random import Random

from msgspec import msgpack

from raftsched import limits
from raftsched.cli.common import parameters
from raftsched.cli.parsers import crontab, crontab_kind
from raftsched.client.values.rates import format_rate, parse_rate
from raftsched.errors import InvalidArgument
from raftsched.timing.calendar import Calendar, Missing, Repeated, Roll

# These have a change at midnight, one of half an hour, and a day that was left out.
ZONES = "UTC", "Europe/Paris", "America/Havana", "Australia/Lord_Howe", "Pacific/Apia"
INSTANTS_US = 0, 1_325_100_000 * 10**6, 1_901_100_000 * 10**6, limits.LATEST_TIME_US - 10**12


def text_of(data):
    """As Python reads an argument of a command, which need not be UTF-8."""
    return data.decode(errors="surrogateescape")


def check_message(message):
    assert 0 < len(message) <= 1000, "the message is empty or too long"
    assert message.isprintable(), f"the message cannot be printed: {message!r}"


def crons():
    lines = (Path(__file__).parents[1] / "timing/cron_cases.jsonl").read_text().splitlines()
    own = ["H H(0-7) * * H", "H/15 * LW-3 * *", "cron(0 9 ? * 2#1 2030-2040)", "@every 1h30m"]
    own += ["CRON_TZ=Asia/Tokyo 0 0 L-2W,15W * *", "@daily", "@every 2d", "0 0 0 ? * 6L 2199"]
    return [each.encode() for each in sorted({json.loads(x)["expr"] for x in lines}) + own * 4]


def read_cron(data):
    dialect = Random(data).choice([None] * 8 + ["unix", "spring", "quartz", "eventbridge"])
    check_calendar(data, cron=text_of(data), dialect=dialect, name="job")


def rrules():
    return [
        b"FREQ=DAILY;BYHOUR=0,2,23;BYMINUTE=30;BYSECOND=0,59",
        b"RRULE:FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=1,-1",
        b"FREQ=YEARLY;BYWEEKNO=1,-1,53;BYDAY=SU;WKST=SU",
        b"FREQ=YEARLY;BYYEARDAY=366,-366;BYMONTH=1,12;UNTIL=99991231T235959Z",
        b"DTSTART:20300131T090000Z\nRRULE:FREQ=MONTHLY;INTERVAL=2;BYMONTHDAY=31,-2;COUNT=10",
        b"DTSTART;TZID=Europe/Paris:20300331T023000\r\nRRULE:FREQ=WEEKLY;INTERVAL=3;BYDAY=SU",
        b"DTSTART:1970-01-01T00:00:00 FREQ=HOURLY;INTERVAL=5;BYSETPOS=1;UNTIL=2031-01-01",
        b"DTSTART;VALUE=DATE:89991225\nFREQ=SECONDLY;INTERVAL=90;COUNT=100000",
        b"FREQ=MINUTELY;INTERVAL=15;BYMONTH=2;BYMONTHDAY=29",
        b"FREQ=YEARLY;BYDAY=20MO,-1FR",
    ]


def read_rrule(data):
    check_calendar(data, rrule=text_of(data))


def check_calendar(data, **rule):
    """The rule must survive storage, and its ticks must be the same forwards and backwards."""
    choose = Random(data).choice
    calendar = Calendar.of(
        **rule,
        zone=choose(ZONES),
        missing=choose(list(Missing)),
        repeated=choose(list(Repeated)),
        roll=choose([None, None, *Roll]),
        excluded=choose([[], ["2030-03-31", "2030-04-01"]]),
    )
    assert msgpack.decode(calendar.stored(), type=Calendar) == calendar
    previous_us = after_us = choose(INSTANTS_US)
    for tick_us in islice(calendar.ticks(after_us), 3):
        assert previous_us < tick_us < limits.LATEST_TIME_US
        assert calendar.last_at_or_before(tick_us) == tick_us
        assert calendar.count(max(previous_us, tick_us - 40 * limits.DAY_US), tick_us) == 1
        assert previous_us == after_us or calendar.last_at_or_before(tick_us - 1) == previous_us
        previous_us = tick_us


def crontabs():
    return [
        b'SHELL=/bin/bash\nMAILTO=""\n# nightly\n0 3 * * * cd /srv && ./backup > log 2>&1\n',
        b"PATH=/bin:$HOME/bin\n17 * * * * root run-parts /etc/cron.hourly\n@daily www-data php a\n",
        b"CRON_TZ='Europe/Paris'\r\n-*/5 9-17 * * mon-fri A=1 mail -s \\%d me%Hi,%bye\r\n",
        b'"A B" = " c "\n@every 90s deploy date +%F\n@every 90s deploy date +%F\n',
    ]


def read_crontab(data):
    for system in False, True:
        read = crontab.read_crontab(data, system=system)
        lines = [each.line for each in (*read.jobs, *read.refused)]
        assert len(set(lines)) == len(lines)
        assert len({job.name for job in read.jobs}) == len(read.jobs)
        for remark in *read.refused, *read.warnings:
            check_message(remark.message)
        for job in read.jobs:
            assert job.command.strip() and json.dumps(job.payload, ensure_ascii=False).encode()
    jobs = crontab.read_crontab(data).jobs
    Random(data).choice([crontab_kind.check_is_system_crontab, check_is_user_crontab])(jobs)


def check_is_user_crontab(jobs):
    crontab_kind.check_is_user_crontab(jobs, None)


def quantities():
    durations = "90", "500ms", "1h 30m", "2.5d", "1w", "1,50E+03", "3d ago", "+90m"
    times = "now", "2030-01-31T09:00:00Z", "2030/01/31 09:00 UTC", "0001-01-01T00:00:00.5+14:00"
    rates = "100/s", "0.5 per 1.5 minutes", "1/10s", "7/30d"
    return [each.encode() for each in (*durations, *times, *rates, "10GiB", "1.5 MB", "yes")]


def read_quantity(data):
    """Gives the text to every parser of a flag's value, and raises if none takes it."""
    text, values = text_of(data), []
    for name, parse in vars(parameters).items():
        if name.startswith("parse_") and name != "parse_label":
            try:
                values.append(parse(text))
            except ValueError as refusal:
                # Python's own errors, which do not say what to write, do not begin with the text.
                assert str(refusal).startswith(("'", '"')), refusal
                check_message(str(refusal))
    assert all(each >= timedelta(0) for each in values if isinstance(each, timedelta))
    try:
        rate = parse_rate(text, "rate")
    except InvalidArgument:
        if not values:
            raise
    else:
        assert parse_rate(format_rate(*rate), "rate") == rate
