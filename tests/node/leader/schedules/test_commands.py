"""`raftctl schedule`, `schedule import` and `apply`, against one node on virtual time."""

import pytest

from raftsched.cli.common.invocation import Invocation
from tests.cli.conftest import raftctl as unconnected_raftctl  # noqa: F401

FILE = """\
schedules:
  - name: weekly-report
    cron: "0 9 * * MON"
    tz: Europe/Paris
    jitter: 0s
    misfire: once
    overlap: skip
    exclude: [2030-12-25]
    task: {type: job, payload: {note: no}, timeout: 5m, labels: {build: 007}}
  - {name: poll, every: 30s, start: 2030-01-01T00:00:00Z, task: {type: job}}
"""
CRONTAB = "MAILTO=ops\n0 3 * * * backup --all\n*/5 * * * * poll\n"


@pytest.fixture
def raftctl(request, client, monkeypatch, tmp_path):
    monkeypatch.setattr(Invocation, "client", client)
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue("unconnected_raftctl")


def names(client):
    return [schedule.name for schedule in client.schedules()]


def test_a_schedule_goes_through_its_life(raftctl, cluster):
    created = raftctl.json("schedule create s job --every 1m --payload '{\"note\": 1}'")
    assert (created["every_s"], created["task"]["payload"]) == (60, {"note": 1})
    assert created["next_run_time"] > created["next_tick_time"].removesuffix("Z")
    cluster.advance(70)
    assert raftctl.json("schedule pause s")["state"] == "PAUSED"
    cluster.advance(120)
    assert "ACTIVE" in raftctl("schedule resume s").stdout
    assert "-trigger-" in raftctl("schedule trigger s").stdout
    assert raftctl.json("schedule backfill s --start 2030-01-07T08:03:00Z")["tick_count"] == 1
    cluster.advance()
    runs = raftctl.json("schedule runs s")
    assert [(run["cause"], run["state"], run["count"]) for run in runs] == [
        ("tick", "SUCCEEDED", 1),
        ("tick", "SKIPPED", 2),
        ("backfill", "SUCCEEDED", 1),
        ("trigger", "SUCCEEDED", 1),
    ]
    assert "the schedule was paused (2 ticks" in raftctl("schedule runs s").stdout
    assert "next jitter:" in raftctl("schedule describe s").stdout
    assert "every 1m" in raftctl("schedule list").stdout
    assert "--yes" in raftctl("schedule delete s", code=1).stderr
    raftctl("schedule delete s --yes")
    assert "no schedule" in raftctl("schedule describe s", code=1).stderr
    assert "never" in raftctl("schedule create s job --cron '0 0 31 4 *'", code=2).stderr


def test_the_last_runs_are_found_however_long_ago_they_were(raftctl, cluster):
    raftctl("schedule create s job --cron @yearly")
    raftctl("schedule backfill s --start 2020-01-01T00:00:00Z --end 2023-01-01T00:00:00Z")
    cluster.advance()

    def years(flags):
        return [int(run["tick_time"][:4]) for run in raftctl.json(f"schedule runs s {flags}")]

    assert years("--last 2") == [2022, 2023]
    assert years("--last 9") == [2020, 2021, 2022, 2023]
    assert years("--last 9 --since 2022-06-01T00:00:00Z") == [2023]


def test_applying_twice_changes_nothing_and_a_dry_run_shows_the_difference(raftctl, client):
    assert "+ cron: 0 9 * * MON" in raftctl("apply -f - --dry-run", stdin=FILE).stdout
    assert names(client) == []
    for effect in ("created", "unchanged"):
        assert [each["effect"] for each in raftctl.json("apply -f -", stdin=FILE)] == [effect] * 2
    stored = client.get_schedule("weekly-report")
    assert (stored.payload, stored.definition.options["labels"]) == (
        {"note": "no"},
        {"build": "007"},
    )
    assert raftctl("apply -f - --dry-run", stdin=FILE.replace("30s", "1m")).stdout == (
        "= weekly-report: unchanged\n~ poll: would be updated\n    - every: 30s\n    + every: 1m\n"
    )
    assert client.get_schedule("poll").version == 1


def test_pruning_deletes_only_what_the_same_set_applied(raftctl, client):
    client.put_schedule("by-hand", "job", every=60)
    raftctl("apply -f - --set other", stdin=FILE.replace("name: ", "name: other-"))
    raftctl("apply -f - --set own", stdin=FILE)
    shorter = FILE.rpartition("  - ")[0]
    assert "--prune" in raftctl("apply -f - --set own", stdin=shorter).stderr
    rehearsal = raftctl("apply -f - --set own --prune --dry-run", stdin=shorter)
    assert "poll: would be deleted" in rehearsal.stdout
    raftctl("apply -f - --set own --prune", stdin="# schedules were here\n", code=2)
    assert "poll" in names(client)
    raftctl("apply -f - --set own --prune", stdin=shorter)
    assert names(client) == ["by-hand", "other-poll", "other-weekly-report", "weekly-report"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0 9 * * MON", "0 9 * * MOO", "line 3: cron"),
        ('"0 9 * * MON"', "*/5 * * * *", "line 3: "),
        ("Europe/Paris", "Europe/Pariss", "line 4: "),
        ("0s", "soon", "line 5: jitter"),
        ("misfire: once", "misfire: twice", "line 6: misfire"),
        (
            "overlap:",
            "overlapp:",
            "line 7: a schedule has no key 'overlapp'; did you mean overlap?",
        ),
        ("overlap: skip", "jitter: 1s", "line 7: found duplicate key"),
        ("2030-12-25", "2030-13-25", "line 8: exclude"),
        (
            "name: poll",
            "name: weekly-report",
            "line 10: the name 'weekly-report' is also on line 2",
        ),
        ("task: {type: job}", "params: {a: 1}", "line 10: params go with workflow"),
        ("schedules:", "workflows: [{name: w}]\nschedules:", "line 1: no steps"),
    ],
)
def test_an_error_gives_its_line_and_nothing_is_applied(raftctl, client, old, new, message):
    assert message in raftctl("apply -f -", stdin=FILE.replace(old, new), code=2).stderr
    assert names(client) == []


def test_a_file_may_have_a_mark_other_line_ends_and_shared_parts(raftctl, client):
    text = "schedules:\n- &a {name: a, every: 1m, task: {type: job}}\n- {<<: *a, name: b}\n"
    raftctl("apply -f -", stdin=text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert names(client) == ["a", "b"]


def test_imported_lines_behave_as_under_cron_and_are_not_copied(raftctl, client):
    for _ in range(2):
        said = raftctl("schedule import - --queue box1 --tz Europe/Paris", stdin=CRONTAB).stderr
    assert all(words in said for words in ("at most once", "Europe/Paris", "MAILTO sends nothing"))
    backup, _ = client.schedules()
    options = backup.definition.options
    assert (backup.version, backup.payload["command"]) == (1, "backup --all")
    assert (options["queue"], options["overlap"], options["at_most_once"]) == (
        "box1",
        "allow",
        True,
    )
    assert not options["timeout"] and backup.next_run_time == backup.next_tick_time
    assert "both fire" in raftctl("schedule import - --name again", stdin=CRONTAB).stderr


def test_an_edited_line_is_noticed_and_pruned_only_from_a_sound_file(raftctl, client):
    raftctl("schedule import -", stdin=CRONTAB)
    edited = CRONTAB.replace("0 3", "0 4")
    assert "paused" in raftctl("schedule import -", stdin=edited).stdout
    for unsound in ("", edited + "61 * * * * late\n"):
        said = raftctl("schedule import - --prune", stdin=unsound, code=1).stderr
        assert "nothing was pruned" in said and len(names(client)) == 3
    assert "Line 4 was not imported" in said
    raftctl("schedule import - --prune", stdin=edited)
    assert [each.definition.options["cron"] for each in client.schedules()] == [
        "0 4 * * *",
        "*/5 * * * *",
    ]
