"""Recurrence rules, `roll` and H, on a cluster."""

from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched import NewSchedule
from tests.node.leader.schedules.conftest import START

FORTNIGHTLY = "FREQ=WEEKLY;INTERVAL=2;BYDAY=TU;BYHOUR=9"


def ticks_of(client, name):
    return [f"{run.tick_time:%m-%d %H:%M}" for run in client.schedule_runs(name)]


def test_a_rule_runs_until_its_count_is_used_up(cluster, client, app):
    rule = f"DTSTART;TZID=Europe/Paris:20300101T090000\nrrule:{FORTNIGHTLY};count=3"
    stored = client.put_schedule("s", "job", rrule=rule, retention=timedelta(days=99))
    assert stored.definition.options["rrule"] == f"{FORTNIGHTLY};COUNT=3"
    assert stored.definition.options["start"] == datetime(2030, 1, 1, 8, tzinfo=UTC)
    assert [each.effect for each in client.put_schedules([stored.definition])] == ["unchanged"]
    cluster.advance(timedelta(days=60))
    assert ticks_of(client, "s") == ["01-15 08:00", "01-29 08:00"]
    assert (len(app.ran), client.get_schedule("s").state) == (2, "FINISHED")


def test_a_rolled_rule_is_backfilled_and_skipped_by_its_rolled_ticks(cluster, client):
    start = datetime(2029, 12, 11, tzinfo=UTC)
    holidays = ["2029-12-25", "2030-01-08", "2030-01-22"]
    client.put_schedule("s", "job", rrule=FORTNIGHTLY, start=start, exclude=holidays, roll="back")
    assert client.backfill_schedule("s", start) == 2
    client.pause_schedule("s")
    cluster.advance(timedelta(days=16))
    assert f"{client.resume_schedule('s').next_tick_time:%m-%d}" == "02-05"
    assert ticks_of(client, "s") == ["12-11 09:00", "12-24 09:00", "01-07 09:00"]
    skipped = list(client.schedule_runs("s"))[-1]
    assert (skipped.count, f"{skipped.last_tick_time:%m-%d}") == (2, "01-21")


def test_the_forecast_has_the_ticks_of_a_rule(client):
    client.put_schedule("s", "job", rrule="FREQ=MINUTELY;INTERVAL=7;COUNT=4", start=START, jitter=0)
    [queue] = client.forecast(horizon=timedelta(hours=1)).queues
    assert sum(step.tasks for step in queue.steps) == 3


def test_h_follows_the_name_and_is_read_back_as_written(client):
    names = [f"s{number}" for number in range(8)]
    client.put_schedules([NewSchedule(name, "job", cron="H H * * *") for name in names])
    stored = list(client.schedules())
    assert len({each.next_tick_time for each in stored}) == 8
    assert {each.definition.options["cron"] for each in stored} == {"H H * * *"}
    again = client.put_schedule("s0", "job", {"note": "new"}, cron="H H * * *")
    assert again.next_tick_time == stored[0].next_tick_time


def test_a_declared_schedule_rolls():
    app, paid = raftsched.App(), []

    @app.schedule(cron="0 18 LW * *", exclude=["2030-01-31"], roll="back")
    @app.task
    def pay():
        paid.append(f"{raftsched.context().tick:%m-%d}")

    with raftsched.testing.cluster(app, start=START) as cluster:
        cluster.advance(timedelta(days=60))
    assert paid == ["01-30", "02-28"]


def test_all_of_it_waits_for_format_2(cluster, client, monkeypatch):
    formats = type(cluster._machine.node.peers.formats)
    monkeypatch.setattr(formats, "in_use", property(lambda _: 1, lambda *_: None), raising=False)
    for settings in {"rrule": "FREQ=DAILY"}, {"cron": "H * * * *"}, {"cron": "0 0 31W * *"}:
        with pytest.raises(raftsched.FailedPrecondition, match="needs format 2"):
            client.put_schedule("s", "job", **settings)
