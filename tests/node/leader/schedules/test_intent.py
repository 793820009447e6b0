"""Schedules tick as their authors meant: through upgrades, clock changes and new zone data."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from raftsched import limits
from raftsched.cli.commands.schedule.printers import print_schedules
from raftsched.core.monitoring import forecast_counters
from raftsched.core.schedules.commands import PutSchedules, ScheduleToPut, Tick
from raftsched.core.schedules.records import StoredDefinition
from raftsched.core.tasks.spec import Spec
from raftsched.errors import FailedPrecondition
from raftsched.node.leader.schedules import plans
from raftsched.testing import virtual_cluster
from raftsched.timing import calendar as calendars
from raftsched.timing import rules, zones
from raftsched.timing.calendar import Calendar, Dialect
from tests.gateway.rig import DAY_S, HOUR_S, on_cluster, seconds
from tests.node.leader.schedules.conftest import START
from tests.node.leader.schedules.test_rules import history, times
from tests.timing.instants import upcoming, us

PARIS = ZoneInfo("Europe/Paris")


def store_as_0_1_0_did(cluster, calendar):
    definition = StoredDefinition(calendar, Spec("default", "job").encode(), jitter_us=0).encode()
    command = PutSchedules("default", "old", [ScheduleToPut("s", definition, b"{}")])
    cluster._run(cluster._machine.node.router.try_leader(1, command))


def run_times(app):
    return [START + timedelta(seconds=second) for second in times(app)]


def test_a_pause_that_has_not_ended_is_the_newest_of_the_runs(cluster, client):
    client.put_schedule("s", "job", every=10, jitter=0)
    cluster.advance(25)
    client.pause_schedule("s")
    cluster.advance(20)
    newest_first = client.schedule_runs("s", newest_first=True)
    assert [run.skip_reason for run in newest_first] == ["paused", None, None]


# EventBridge


def test_a_misread_schedule_keeps_its_times_and_is_flagged(app, cluster, client, capsys):
    store_as_0_1_0_did(cluster, Calendar("0 12 * * ? *", Dialect.SPRING))
    client.put_schedule("sound", "unserved", cron="0 12 * * * ?")
    cluster.advance(2 * HOUR_S)
    assert times(app) == [12 * 60, 72 * 60]
    print_schedules(client.schedules(), as_json=False)
    printed = capsys.readouterr()
    assert printed.out.count("(!)") == printed.err.count("s: it was probably misread") == 1

    mended = client.put_schedule("s", "job", cron="0 12 * * ? *")
    assert (mended.next_tick_time, mended.warning) == (START.replace(hour=12), None)


@pytest.fixture
def format_1(monkeypatch):
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", range(1, 2))


@pytest.mark.usefixtures("format_1")
def test_nothing_is_stored_that_an_older_node_would_read_otherwise(cluster, client):
    with pytest.raises(FailedPrecondition, match="needs format 2"):
        client.put_schedule("s", "job", cron="0 12 * * ? *")
    assert "put it again" in client.put_schedule("s", "job", every=DAY_S, tz="Europe/Paris").warning
    client.put_schedule("c", "unserved", every=60, jitter=0, overlap="allow", source="crontab:a")
    cluster.advance(180)
    assert [state for _, state in history(client, "c")] == ["QUEUED"] * 3


# Imported cron jobs


def test_one_run_of_a_cron_job_waits_for_a_worker_that_is_down(cluster, client):
    for name, source in ("s", "crontab:root"), ("other", None):
        client.put_schedule(name, "unserved", every=60, jitter=0, overlap="allow", source=source)
    cluster.advance(13 * 60)
    assert history(client) == [(60, "QUEUED"), (120, "backlog", 12)]
    assert len(history(client, "other")) == 13


def test_runs_of_a_cron_job_that_had_piled_up_are_skipped_but_triggers_stay(cluster, client):
    settings = {"every": 60, "jitter": 0, "overlap": "allow"}
    client.put_schedule("s", "unserved", **settings)
    cluster.advance(3 * 60 + 1)
    triggered = client.trigger_schedule("s")
    client.put_schedule("s", "unserved", source="crontab:root", **settings)
    cluster.advance(60)
    assert [row[1] for row in history(client)] == [
        "QUEUED",
        "SKIPPED",
        "SKIPPED",
        "QUEUED",
        "backlog",
    ]
    assert client.get(triggered).state == "QUEUED"
    assert client.get_schedule("s").unfinished_count == 2


def test_runs_of_a_cron_job_that_someone_has_retried_or_moved_are_not_skipped(cluster, client):
    client.put_schedule("s", "unserved", every=60, jitter=0, overlap="allow", source="crontab:root")
    for _ in range(3):
        cluster.advance(60)
        client.cancel_matching(all=True)
    assert client.retry_matching(state="cancelled").changed == 3
    cluster.advance(60)
    [*_, latest] = (run.task.id for run in client.schedule_runs("s") if run.task)
    client.reschedule(latest, delay=1)
    cluster.advance(120)
    assert [row[1] for row in history(client)] == ["QUEUED"] * 5 + ["backlog"]


@on_cluster(nodes=1, partitions=1)
async def test_runs_of_a_cron_job_overlap_while_they_run(rig):
    job = {"name": "s", "type": "job", "overlap": "OVERLAP_ALLOW", "source": "crontab:root"}
    await rig.call("PutSchedule", definition=job | {"every": seconds(1), "jitter": seconds(0)})
    for _ in range(3):
        assert len(await rig.lease(wait_s=2)) == 1
    schedule = (await rig.call("GetSchedule", name="s")).schedule
    assert (schedule.unfinished_count, schedule.skip_count) == (3, 0)


# Whole days in a zone


@pytest.mark.parametrize(
    ("rule", "start", "expected"),
    [
        ("1d", "2030-03-30T08:00", ["03-30T08:00", "03-31T07:00", "04-01T07:00"]),
        ("24h", "2030-10-26T07:00", ["10-26T07:00", "10-27T08:00", "10-28T08:00"]),
        ("1w", "2030-03-25T08:00", ["03-25T08:00", "04-01T07:00", "04-08T07:00"]),
        ("1d", "2030-03-30T01:30", ["03-30T01:30", "03-31T01:30", "04-01T00:30"]),  # no 02:30
        ("1d", "2030-10-26T00:30", ["10-26T00:30", "10-27T00:30", "10-28T01:30"]),  # two of them
        ("1d", "2030-10-27T01:30", ["10-27T01:30", "10-28T01:30", "10-29T01:30"]),  # the second
        ("12h", "2030-03-30T20:00", ["03-30T20:00", "03-31T08:00", "03-31T20:00"]),
    ],
)
def test_whole_days_keep_their_local_time(rule, start, expected):
    calendar = Calendar.of(cron=f"@every {rule}", zone="Europe/Paris", start_us=us(f"{start}Z"))
    ticks = [f"2030-{tick}:00Z" for tick in expected]
    assert upcoming(calendar, "2030-01-01T00:00Z", 3) == ticks
    first_us, second_us, third_us = map(us, ticks)
    assert calendar.last_at_or_before(third_us - 1) == second_us
    assert [calendar.count(first_us, end_us) for end_us in (third_us - 1, third_us)] == [1, 2]


def test_a_daily_rate_runs_at_one_local_time_all_year(app, cluster, client):
    client.put_schedule("s", "job", every=timedelta(weeks=4), tz="Europe/Paris", jitter=0)
    cluster.advance(timedelta(weeks=52))
    assert [f"{time.astimezone(PARIS):%H:%M}" for time in run_times(app)] == ["09:00"] * 13


@pytest.mark.parametrize("put_at", ["06:30", "07:30", "08:30"])
def test_a_stored_rate_that_has_drifted_goes_back_with_one_run_a_day(app, cluster, client, put_at):
    store_as_0_1_0_did(cluster, Calendar(zone="Europe/Paris", every_us=7 * limits.DAY_US))
    cluster.advance(datetime.fromisoformat(f"2030-04-08T{put_at}Z") - START)
    assert "local time moves" in client.get_schedule("s").warning
    client.put_schedule("s", "job", every=timedelta(weeks=1), tz="Europe/Paris", jitter=0)
    cluster.advance(timedelta(days=8))
    *_, before, that_day, after = run_times(app)
    assert (before, that_day.day) == (datetime(2030, 4, 1, 8, tzinfo=UTC), 8)
    assert after == datetime(2030, 4, 15, 7, tzinfo=UTC)


# Time-zone data


@pytest.fixture
def tzdata(monkeypatch):
    """Gives Europe/Paris the rules of another zone, or with None takes it away."""
    names, name_of = dict(zones._names()), zones.zone_name

    def forget():
        for module in (zones, rules, calendars, plans, forecast_counters):
            for each in vars(module).values():
                getattr(each, "cache_clear", lambda: None)()

    def install(stand_in):
        kept = {key: name for key, name in names.items() if stand_in or name != "Europe/Paris"}
        monkeypatch.setattr(zones, "_names", lambda: kept)
        monkeypatch.setattr(zones, "zone_name", lambda name: stand_in or name_of(name))
        forget()

    yield install
    monkeypatch.undo()
    forget()


async def put(rig, name, cron, zone="Europe/Paris"):
    definition = {"name": name, "type": "job", "cron": cron, "time_zone": zone}
    definition |= {"jitter": seconds(0), "overlap": "OVERLAP_ALLOW"}
    await rig.call("PutSchedule", definition=definition)


async def restart(rig):
    rig.machines[0].kill()
    rig.machines[0].start()
    await rig.until(rig.is_available)
    await asyncio.sleep(1)


async def ticks_of(rig, name):
    runs = (await rig.call("ListScheduleRuns", name=name)).runs
    return [f"{run.tick_time.ToDatetime():%d %H:%M}" for run in runs if run.HasField("task")]


ONE_NODE = {"nodes": 1, "partitions": 1, "epoch_us": us("2030-01-07T00:00Z")}


@pytest.mark.parametrize(("rules_of", "hour"), [("Europe/Athens", "07"), ("Europe/London", "09")])
@on_cluster(**ONE_NODE)
async def test_stored_ticks_follow_an_update_of_tzdata(rig, tzdata, rules_of, hour):
    for number in range(120):  # more than one step of the review
        await put(rig, f"s{number:03}", "0 9 * * *")
    tzdata(rules_of)
    await restart(rig)
    schedules = (await rig.call("ListSchedules", page_size=1000)).schedules
    assert {f"{each.next_tick_time.ToDatetime():%d %H}" for each in schedules} == {f"07 {hour}"}
    await rig.skip(12 * HOUR_S)
    assert await ticks_of(rig, "s119") == [f"07 {hour}:00"]


@on_cluster(**ONE_NODE)
async def test_a_tick_that_has_run_at_the_old_offset_does_not_run_again(rig, tzdata):
    await put(rig, "s", "0 9 * * *")
    await rig.skip(8.5 * HOUR_S)
    tzdata("Europe/London")
    await restart(rig)
    await rig.skip(HOUR_S)
    await rig.skip(DAY_S)
    assert await ticks_of(rig, "s") == ["07 08:00", "08 09:00"]


@on_cluster(**ONE_NODE)
async def test_a_missing_zone_holds_up_only_its_own_schedules(rig, tzdata):
    for name in ("s", "deleted", "moved"):
        await put(rig, name, "0 9 * * *")
    await put(rig, "utc", "0 8 * * *", "UTC")
    tzdata(None)
    await restart(rig)
    await rig.skip(8 * HOUR_S)
    assert (await ticks_of(rig, "s"), await ticks_of(rig, "utc")) == ([], ["07 08:00"])
    assert "no zone Europe/Paris" in (await rig.call("GetSchedule", name="s")).schedule.warning
    [alarm] = (await rig.status()).alarms
    assert "tzdata has no zone Europe/Paris" in alarm
    await rig.call("GetForecast")
    await rig.call("DeleteSchedule", name="deleted")
    await put(rig, "moved", "0 9 * * *", "Europe/Berlin")

    tzdata("Europe/Paris")
    await restart(rig)
    await rig.skip(10)
    assert await ticks_of(rig, "s") == ["07 08:00"]


@on_cluster(**ONE_NODE)
async def test_one_look_at_the_index_of_ticks_raises_its_floor_only_once(rig, tzdata):
    """A second rise would pass over a schedule that was listed again since the leader looked."""
    await put(rig, "lost", "5 1 * * *")
    await put(rig, "plain", "5 0 * * *", "UTC")
    tzdata(None)
    await restart(rig)
    group = rig.machines[0].node.replicas.running(1)
    proposals, commit, ticks = group.duties.proposals, group.duties.proposals.commit, []

    async def noting(command, **options):
        if isinstance(command, Tick):
            ticks.append(command)
        return await commit(command, **options)

    proposals.commit = noting
    await rig.skip(310)
    await asyncio.sleep(1)
    assert [len(tick.moves) for tick in ticks] == [1, 1]
    assert [bool(tick.segments) for tick in ticks] == [True, False]
