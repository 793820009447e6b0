"""Finding and fixing with raftctl, against one node on virtual time."""

import json
from datetime import UTC, datetime, timedelta

import click
import pytest

import raftsched
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.parameters import parse_time_or_age
from raftsched.cli.root import COMMANDS
from tests.cli.conftest import raftctl as unconnected_raftctl  # noqa: F401

HOUR = timedelta(hours=1)


@pytest.fixture
def cluster():
    app = raftsched.App()

    @app.task(max_attempts=1)
    def job(error=None):
        if error:
            raise ValueError(error)

    with raftsched.testing.cluster(app, start=datetime(2030, 1, 7, 8, tzinfo=UTC)) as cluster:
        yield cluster


@pytest.fixture
def raftctl(request, cluster, monkeypatch):
    monkeypatch.setattr(Invocation, "client", cluster.client)
    run = request.getfixturevalue("unconnected_raftctl")
    run.ids = lambda line: [task["id"] for task in run.json(line)]
    return run


@pytest.fixture
def fail(cluster):
    def run(id, error, **options):
        cluster.client.submit("job", {"error": error}, id=id, **options)
        cluster.advance(1)

    run("old", "no order 1")
    cluster.advance(2 * HOUR)
    run("a", "no order 2"), run("c", "disk full"), run("b", "no order 3"), run("fine", None)
    return run


@pytest.mark.usefixtures("fail")
def test_tasks_are_listed_by_age_and_in_order(raftctl):
    line = "task list --state failed --finished-since 1h --sort newest"
    assert raftctl.ids(line) == ["b", "c", "a"]
    assert raftctl(line).stdout.split()[6:9] == ["CREATED", "FINISHED", "ERROR"]
    assert raftctl.ids("dlq list --sort oldest --limit 2") == ["old", "a"]
    for flag in "--until", "--created-until", "--finished-until":
        assert raftctl.ids(f"task list {flag} '1h ago'") == ["old"]
    assert raftctl.ids("task list --created-since 2030-01-07T10:00:03Z") == ["fine", "b"]
    assert "or as an age like 1h" in raftctl("task list --since 3600", code=2).stderr


def test_a_group_is_counted_listed_and_purged(raftctl, cluster, fail, monkeypatch):
    orders, disk = raftctl.json("dlq summary")
    assert orders == {
        "id": orders["id"],
        "queue": "default",
        "type": "job",
        "error": "ValueError: no order *",
        "count": 3,
        "first_time": raftctl.json("task get old")["finish_time"],
        "last_time": raftctl.json("task get b")["finish_time"],
        "last_task_id": "b",
    }
    assert f"{disk['id']}  1 " in raftctl("dlq summary").stdout
    group = f"--error-group {orders['id']}"
    assert raftctl.ids(f"dlq list {group}") == ["b", "a", "old"]
    assert "Would purge 3 dead letters" in raftctl(f"dlq purge {group} --dry-run").stdout
    assert "Purge 3 dead letters" in raftctl(f"dlq purge {group}", stdin="n\n", code=1).stderr

    def confirm_slowly(*_, **__):
        cluster.advance(5)
        fail("meanwhile", "no order 4")
        return True

    monkeypatch.setattr(click, "confirm", confirm_slowly)
    purged = raftctl.json(f"dlq purge {group}")
    assert purged == {"purged": 3, "skipped": 0, "refused": 0, "unknown": 0}
    assert raftctl.ids("dlq list") == ["c", "meanwhile"]


@pytest.mark.usefixtures("fail")
def test_a_replay_by_filter_asks_only_at_a_terminal(raftctl, monkeypatch):
    assert raftctl.json("dlq replay --finished-until 1h")["replayed"] == 1
    monkeypatch.setattr(
        "click.testing._NamedTextIOWrapper.isatty", lambda self: self.name == "<stdin>"
    )
    asked = raftctl("dlq replay --finished-since 1h", stdin="n\n", code=1)
    assert "Replay 3 dead letters" in asked.stderr
    assert "Replay 1 dead letter " in raftctl("dlq replay --id-prefix a", stdin="y\n").stderr
    assert raftctl.json("dlq replay --finished-since 1h --yes")["replayed"] == 2


def test_a_dry_run_of_a_purge_counts_as_the_purge_does(raftctl, fail):
    fail("wide", "down", shards=2)
    assert raftctl.json("dlq purge --parent wide --dry-run", code=1)["refused"] == 2
    rehearsed = raftctl.json("dlq purge --id-prefix w --dry-run")
    assert (rehearsed["purged"], rehearsed["sample"]) == (3, ["wide"])
    assert raftctl.json("dlq purge --id-prefix w --yes")["purged"] == 3


def test_a_keyed_task_is_found_by_its_own_id(raftctl):
    raftctl("task submit job --id order-7 --key ada --in 1h")
    assert raftctl.ids("task list --id order-7") == ["ada~~order-7"]
    for verb in "get", "describe":
        assert "there is ada~~order-7" in raftctl(f"task {verb} order-7", code=1).stderr
    assert "with a key" not in raftctl("task get order-8", code=1).stderr
    assert raftctl.json("task cancel --id order-7 --yes")["cancelled"] == 1


def test_paused_tasks_and_tenants_are_counted_and_listed(raftctl):
    raftctl("task submit job --id t --in 1h"), raftctl("task pause t")
    raftctl("tenant set idle --weight 2")
    assert [queue["paused"] for queue in raftctl.json("queue list")] == [1]
    assert raftctl.json("tenant list --all") == [{"name": "default"}, {"name": "idle"}]


def test_schedules_are_listed_with_their_last_outcome(raftctl, cluster):
    every = "--every 1m --jitter 0s"
    raftctl(f"schedule create bad job {every} --payload", json.dumps({"error": "no\nmore"}))
    raftctl(f"schedule create good job {every} --retention 45s")
    raftctl("schedule create go job --cron @yearly")
    cluster.advance(90)
    bad, never, good = raftctl.json("schedule list")
    assert (bad["last_run"]["state"], bad["last_run"]["error"]) == ("FAILED", "ValueError: no")
    assert good["last_run"]["state"] == "SUCCEEDED" and never["last_run"] is None
    assert good["last_run"]["tick_time"].startswith("2030-01-07T08:01:00")
    assert raftctl.json("schedule describe good") == good
    assert "FAILED     ValueError: no" in raftctl("schedule list").stdout
    assert "no schedule" in raftctl("schedule describe goo", code=1).stderr
    cluster.advance(20)
    assert raftctl.json("schedule describe good")["last_run"] is None  # It has been swept.


def test_a_skipped_tick_names_the_run_that_was_in_its_way(raftctl, cluster):
    raftctl("schedule create s unserved --every 1m --jitter 0s")
    cluster.advance(190)
    first = cluster.client.get_schedule("s").last_run_id
    words = f"an earlier run was unfinished: {first}"
    for line in "list", "describe s", "runs s":
        assert words in raftctl(f"schedule {line}").stdout
    second = cluster.client.trigger_schedule("s")
    cluster.client.cancel(first)
    cluster.advance(60)
    skips = [run for run in raftctl.json("schedule runs s") if run["skip_reason"]]
    assert [(run["count"], run["blocking_run_id"]) for run in skips] == [(2, first), (1, second)]
    cluster.client.cancel(second)
    cluster.advance(60)
    assert cluster.client.get_schedule("s").last_skip is None


def test_a_schedule_s_history_and_backfill_take_ages(raftctl, cluster):
    raftctl("schedule create s job --cron @hourly --jitter 0s")
    cluster.advance(HOUR * 3.5)
    assert len(raftctl.json("schedule runs s --since 2h")) == 2
    assert len(raftctl.json("schedule runs s --since 2h --last 1")) == 1
    assert raftctl.json("schedule backfill s --start 6h --end 2h")["tick_count"] == 4


def test_every_time_takes_an_age():
    def times_of(command):
        yield from (each for each in command.params if each.type.name == "time")
        for each in getattr(command, "commands", {}).values():
            yield from times_of(each)

    root = raftsched.cli.main
    commands = [root.get_command(click.Context(root), name) for name in COMMANDS]
    parameters = [each for command in commands for each in times_of(command)]
    assert {"at", "after", "since", "finished_since"} <= {each.name for each in parameters}
    for parameter in parameters:
        before, value = datetime.now(UTC), parameter.type.convert("1h", parameter, None)
        assert value == HOUR or before <= value + HOUR <= datetime.now(UTC), parameter.name


def test_an_age_where_the_future_is_usual_says_how_to_write_that(raftctl):
    assert "write +1h" in raftctl("task submit job --at 1h").stderr
    before = datetime.now(UTC)
    assert before <= parse_time_or_age("+1h") - HOUR <= datetime.now(UTC)
    for bad in "+1h ago", "-1h", "1 hour", "+99999999w":
        raftctl("task submit job --at", bad, code=2)
