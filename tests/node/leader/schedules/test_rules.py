"""Each rule of a schedule, through the SDK on one node."""

from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched import NewSchedule, limits
from raftsched.timing.calendar import Calendar
from tests.node.leader.schedules.conftest import START


def at(seconds):
    return START + timedelta(seconds=seconds)


def history(client, name="s"):
    """Each tick's second and state, or a stretch's first second, reason and count."""
    rows = [((run.tick_time - START).total_seconds(), run) for run in client.schedule_runs(name)]
    return [(s, r.task.state) if r.task else (s, r.skip_reason, r.count) for s, r in rows]


def times(app):
    return [second for second, _ in app.ran]


def unfinished(client):
    return [r.task for r in client.schedule_runs("s") if r.task and not r.task.state.finished]


def outage(cluster, seconds):
    cluster._loop.leap(seconds * limits.SECOND_US)
    cluster.advance(0.01)


def test_a_cron_runs_in_its_zone_and_skips_excluded_dates(app, cluster, client):
    options = {"tz": "Europe/Paris", "exclude": ["2030-01-08"], "labels": {"team": "ops"}}
    client.put_schedule("s", "job", cron="30 9 * * *", jitter=0, **options)
    cluster.advance(timedelta(days=3))
    assert times(app) == [1800, 1800 + 2 * 86_400]
    assert [task.id for task in client.list(labels={"team": "ops"})] == [
        task.id for task in client.list(parent="s")
    ]
    assert client.get_schedule("s").last_run_id.startswith("s~20300109T083000-")


def test_jitter_is_forward_fixed_and_shown(app, cluster, client):
    stored = [client.put_schedule(f"s{n}", "job", {"note": n}, cron="* * * * *") for n in range(20)]
    jitters = [(each.next_run_time - at(60)).total_seconds() for each in stored]
    assert len(set(jitters)) > 15 and 0 <= min(jitters) < max(jitters) < 6
    cluster.advance(130)
    assert sorted(app.ran) == sorted(
        (round(tick + jitter, 3), n) for tick in (60, 120) for n, jitter in enumerate(jitters)
    )


def test_a_one_off_task_is_exact_unless_it_asks_for_jitter(client):
    dues = [client.submit("job", id=f"t{n}", at=at(60), jitter=10).scheduled_time for n in range(9)]
    assert len(set(dues)) == 9 and at(60) <= min(dues) < max(dues) < at(70)
    assert not client.submit("job", id="t0", at=at(60), jitter=10).created
    assert client.submit("job", at=at(60)).scheduled_time == at(60)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [({"start": at(25), "end": at(45)}, [25, 35, 45]), ({"max_runs": 2}, [10, 20])],
)
def test_a_schedule_finishes_at_its_end_or_run_count(app, cluster, client, bounds, expected):
    client.put_schedule("s", "job", every=10, jitter=0, **bounds)
    cluster.advance(100)
    assert times(app) == expected
    again = client.put_schedule("s", "job", every=10, jitter=0, **bounds)
    assert (again.state, again.version, again.next_run_time) == ("FINISHED", 1, None)
    client.put_schedule("s", "job", every=10, jitter=0, max_runs=len(expected) + 1)
    cluster.advance(100)
    assert times(app) == [*expected, 110]


def test_a_fixed_rate_may_count_from_the_epoch(client):
    epoch = datetime.fromtimestamp(0, UTC)
    stored = client.put_schedule("s", "job", every=timedelta(hours=3), start=epoch)
    assert (stored.next_tick_time, stored.definition.options["start"]) == (at(3600), epoch)


def test_a_fixed_delay_counts_from_the_end_of_the_last_run(cluster, client):
    client.put_schedule("s", "unserved", after_each=10, jitter=0, end=at(70))
    cluster.advance(47)
    assert client.get_schedule("s").next_run_time is None
    client.cancel(unfinished(client)[0].id)
    assert client.get_schedule("s").next_run_time == at(57)
    cluster.advance(20)
    client.cancel(unfinished(client)[0].id)
    assert history(client) == [(10, "CANCELLED"), (57, "CANCELLED")]
    assert client.get_schedule("s").state == "FINISHED"


def test_a_fixed_delay_waits_out_an_excluded_date(app, cluster, client):
    client.put_schedule("s", "job", after_each=timedelta(hours=10), jitter=0, exclude="2030-01-08")
    cluster.advance(timedelta(hours=11))
    assert client.get_schedule("s").next_run_time == datetime(2030, 1, 9, tzinfo=UTC)
    cluster.advance(timedelta(hours=40))
    assert [second / 3600 for second in times(app)] == [10, 40, 50]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", [(10, "QUEUED"), (20, "overlap", 2)]),
        ("queue", [(10, "QUEUED"), (20, "WAITING"), (30, "WAITING")]),
        ("replace", [(10, "CANCELLED"), (20, "CANCELLED"), (30, "QUEUED")]),
        ("allow", [(10, "QUEUED"), (20, "QUEUED"), (30, "QUEUED")]),
    ],
)
def test_with_no_worker_ticks_follow_the_overlap_rule(cluster, client, overlap, expected):
    client.put_schedule("s", "unserved", every=10, jitter=0, overlap=overlap)
    cluster.advance(35)
    assert history(client) == expected


def test_waiting_runs_go_one_at_a_time_with_the_newest_payload(app, cluster, client):
    client.put_schedule("s", "unserved", every=10, jitter=0, overlap="queue", labels={"v": "1"})
    cluster.advance(45)
    first, second, *_ = unfinished(client)
    client.cancel(second.id)
    client.put_schedule("s", "job", {"note": "new"}, every=10, jitter=0, overlap="queue")
    cluster.advance(1)
    assert app.ran == []
    client.cancel(first.id)
    assert [task.state for task in unfinished(client)] == ["QUEUED", "WAITING"]
    cluster.advance()
    assert app.ran == [(46, "new"), (46, "new")]


def test_a_full_waiting_line_skips_ticks(cluster, client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_RUNS", 1)
    client.put_schedule("s", "unserved", every=10, jitter=0, overlap="queue")
    cluster.advance(45)
    assert history(client) == [(10, "QUEUED"), (20, "WAITING"), (30, "backlog", 2)]
    with pytest.raises(raftsched.FailedPrecondition, match="waiting"):
        client.trigger_schedule("s")


def test_a_run_that_is_set_running_again_counts_for_overlap(cluster, client):
    client.put_schedule("s", "unserved", every=10, jitter=0)
    cluster.advance(15)
    client.retry(client.cancel(unfinished(client)[0].id).id)
    cluster.advance(10)
    assert history(client) == [(10, "QUEUED"), (20, "overlap", 1)]


@pytest.mark.parametrize(
    ("misfire", "expected"),
    [
        ("skip", [(100, "misfire", 5)]),
        ("once", [(100, "too_old", 2), (300, "misfire", 2), (500, "SUCCEEDED")]),
        ("all", [(100, "too_old", 2), *((tick, "SUCCEEDED") for tick in (300, 400, 500))]),
    ],
)
def test_missed_ticks_follow_the_misfire_rule_within_the_window(cluster, client, misfire, expected):
    client.put_schedule("s", "job", every=100, jitter=0, misfire=misfire, catch_up_window=300)
    outage(cluster, 570)
    assert history(client) == expected
    assert client.get_schedule("s").next_run_time == at(600)


def test_a_tick_within_the_grace_period_is_no_misfire(cluster, client):
    client.put_schedule("s", "job", every=100, jitter=0, misfire="skip")
    outage(cluster, 259)
    assert history(client) == [(100, "misfire", 1), (200, "SUCCEEDED")]


def test_a_fixed_delay_goes_on_after_a_skipped_misfire(app, cluster, client):
    client.put_schedule("s", "job", after_each=100, jitter=0, misfire="skip")
    outage(cluster, 500)
    cluster.advance(150)
    assert history(client) == [(100, "misfire", 1), (600, "SUCCEEDED")]


def test_an_unchanged_definition_changes_nothing(cluster, client):
    first = client.put_schedule("s", "job", every=10)
    cluster.advance(3)
    [result] = client.put_schedules([NewSchedule("s", "job", cron="@every 10s", overlap="skip")])
    again = client.get_schedule("s")
    assert (result.effect, again.version) == ("unchanged", 1)
    assert again.next_run_time == first.next_run_time
    [result] = client.put_schedules([again.definition])
    assert result.effect == "unchanged"
    with pytest.raises(raftsched.VersionConflict):
        client.put_schedule("s", "job", every=5, expected_version=2)


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 * * * *", (3600, "SUCCEEDED")),
        ("0 9 * * *", (3600, "SUCCEEDED")),
        ("30 * * * *", (3600, "updated", 1)),
    ],
)
def test_an_update_between_a_tick_and_its_run_loses_nothing(app, cluster, client, cron, expected):
    stored = client.put_schedule("s", "job", {"note": "old"}, cron="0 * * * *")
    assert stored.next_run_time > at(3600.002)
    cluster.advance(3600.001)
    client.put_schedule("s", "job", {"note": "new"}, cron=cron)
    cluster.advance(60)
    assert history(client) == [expected]
    assert {note for _, note in app.ran} <= {"new"}


@pytest.mark.parametrize("act", ["pause_schedule", "delete_schedule"])
def test_nothing_runs_after_a_pause_or_delete_just_before_the_tick(app, cluster, client, act):
    client.put_schedule("s", "job", every=10, jitter=0)
    cluster.advance(9.999)
    getattr(client, act)("s")
    cluster.advance(60)
    assert app.ran == []


def test_a_pause_is_on_record_while_it_lasts_and_after(cluster, client):
    client.put_schedule("s", "unserved", every=10, jitter=0, overlap="queue")
    cluster.advance(25)
    assert client.pause_schedule("s").state == "PAUSED"
    cluster.advance(30)
    expected = [(10, "QUEUED"), (20, "SKIPPED"), (30, "paused", 3)]
    assert history(client) == expected
    assert client.resume_schedule("s").next_run_time == at(60)
    assert history(client) == expected


def test_failures_in_a_row_pause_it(app, cluster, client):
    client.put_schedule("s", "job", {"fails": True}, every=10, jitter=0, pause_after_failures=2)
    cluster.advance(55)
    assert client.get_schedule("s").pause_reason == "2 runs in a row failed"
    client.resume_schedule("s")
    cluster.advance(100)
    assert times(app) == [10, 20, 60, 70]


def test_a_new_schedule_of_the_same_name_has_its_own_runs(cluster, client):
    for _ in range(2):
        client.put_schedule("s", "unserved", every=10, jitter=0, start=at(-20))
        client.backfill_schedule("s", at(-10), at(0))
        cluster.advance()
        client.delete_schedule("s")
    assert history(client) == [(-10, "QUEUED"), (-10, "QUEUED"), (0, "SKIPPED"), (0, "SKIPPED")]
    with pytest.raises(raftsched.NotFound):
        client.get_schedule("s")


def test_a_trigger_runs_now_even_when_paused_and_waits_its_turn(cluster, client):
    client.put_schedule("s", "unserved", cron="@daily")
    client.pause_schedule("s")
    ids = [client.trigger_schedule("s") for _ in range(2)]
    assert [client.get(each).state for each in ids] == ["QUEUED", "WAITING"]
    assert [run.cause for run in client.schedule_runs("s")] == ["trigger", "trigger"]


def test_a_backfill_runs_each_tick_in_order_in_steps(app, cluster, client):
    client.put_schedule("s", "unserved", cron="* * * * *")
    assert client.backfill_schedule("s", at(-60 * 999)) == 1000
    cluster.advance()
    assert 400 < client.get_schedule("s").unfinished_count <= 501
    with pytest.raises(raftsched.FailedPrecondition, match="under way"):
        client.backfill_schedule("s", at(-60))
    assert client.stop_backfill("s").unfinished_count == 1
    client.put_schedule("t", "job", cron="* * * * *")
    assert client.backfill_schedule("t", at(-60 * 120), at(-1)) == 120
    cluster.advance()
    assert history(client, "t") == [(60 * n, "SUCCEEDED") for n in range(-120, 0)]
    assert client.get_schedule("t").backfill_time is None


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [(-1, 5, "future"), (-1, -2, "after its start"), (-200_000, 0, "at most 100000")],
)
def test_a_bad_backfill_is_refused(client, start, end, message):
    client.put_schedule("s", "job", every=1)
    with pytest.raises(raftsched.InvalidArgument, match=message):
        client.backfill_schedule("s", at(start), at(end))


def test_skips_are_swept_with_history(cluster, client):
    client.put_schedule("s", "unserved", every=10, jitter=0, retention=100, end=at(30))
    cluster.advance(125)
    assert history(client) == [(10, "QUEUED"), (20, "overlap", 2)]
    cluster.advance(10)
    assert history(client) == [(10, "QUEUED")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "0 0 31 4 *"}, "never"),
        ({"cron": "0 0 30 2 *"}, "never"),
        ({"every": 10, "end": at(5)}, "never"),
        ({"every": 10, "cron": "@daily"}, "exactly one"),
        ({"every": 0.001}, "every must be"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "Mars"),
        ({"cron": "@daily", "overlap": "sometimes"}, "overlap must be"),
        ({"cron": "@daily", "max_runs": 0}, "max_runs"),
        ({"cron": "@daily", "at": at(1)}, "no option 'at'"),
    ],
)
def test_a_bad_definition_is_refused_with_its_reason(client, options, message):
    with pytest.raises(raftsched.InvalidArgument, match=message):
        client.put_schedule("s", "job", **options)
    assert list(client.schedules()) == []


def test_the_29th_of_february_is_found_in_the_next_leap_year(client):
    stored = client.put_schedule("s", "job", cron="0 0 29 2 *")
    assert stored.next_tick_time == datetime(2032, 2, 29, tzinfo=UTC)


@pytest.mark.parametrize("day", [datetime(2027, 3, 13, 12), datetime(2027, 11, 6, 12)])  # noqa: DTZ001
def test_clock_changes_fire_as_previewed(day):
    app, start, zone = raftsched.App(), day.replace(tzinfo=UTC), "America/New_York"
    counts = {"30 2 * * *": 1, "30 1 * * *": 1, "*/15 * * * *": 96}
    with raftsched.testing.cluster(app, start=start) as cluster:
        for number, cron in enumerate(counts):
            cluster.client.put_schedule(f"s{number}", "job", cron=cron, tz=zone, overlap="allow")
        cluster.advance(timedelta(days=1, minutes=1))
        for number, (cron, count) in enumerate(counts.items()):
            start_us = int(start.timestamp()) * limits.SECOND_US
            preview = Calendar.of(cron=cron, zone=zone).ticks(start_us, start_us + limits.DAY_US)
            runs = list(cluster.client.schedule_runs(f"s{number}"))
            assert [run.tick_time.timestamp() * 1e6 for run in runs] == list(preview)
            assert sum(run.task is not None for run in runs) == count


def test_a_schedule_declared_beside_its_handler_runs_with_the_handlers_options():
    app, teams = raftsched.App(), []

    @app.schedule("weekly", {"team": "ops"}, cron="0 9 * * MON", tz="Europe/Paris", jitter=0)
    @app.task(queue="reports")
    def report(team):
        teams.append((team, raftsched.context().scheduled_time))

    with pytest.raises(TypeError, match="team"):
        app.schedule(every=5)(report)
    with raftsched.testing.cluster(app, start=START) as cluster:
        cluster.advance(timedelta(days=14))
    assert teams == [("ops", START + timedelta(days=7)), ("ops", START + timedelta(days=14))]
