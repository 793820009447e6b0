"""`raftctl schedule import`: its zone, what it owns, and which kind of crontab it is given."""

from pathlib import Path

import pytest

from tests.node.leader.schedules.test_commands import names, raftctl, unconnected_raftctl  # noqa: F401

# ruff: noqa: F811 - The tests take the imported fixture.

BACKUP, POLL, OLD = "0 3 * * * /opt/backup --all", "*/5 * * * * /opt/poll", "@daily /opt/old"
# What release 0.1.0 called these lines, when it imported them from a file called crontab.
RELEASED_NAMES = {
    BACKUP: "crontab-backup-7752a97a2d",
    OLD: "crontab-old-d3dd6ce343",
    POLL: "crontab-poll-76d403d32b",
}


@pytest.fixture(autouse=True)
def host_zone(monkeypatch):
    monkeypatch.setattr("tzlocal.get_localzone_name", lambda: "Asia/Tokyo")


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def jobs(client):
    stored = client.schedules()
    return sorted((s.definition.options["queue"], s.payload["command"].split()[0]) for s in stored)


def import_as_released(client, queue, *lines):
    for line in lines:
        rule, _, command = line.partition(" /")
        options = {"cron": rule, "source": "crontab:crontab", "queue": queue}
        client.put_schedule(RELEASED_NAMES[line], "shell", {"command": f"/{command}"}, **options)


def test_lines_are_in_the_zone_of_the_host(raftctl, client):
    text = f"{BACKUP}\nCRON_TZ=Europe/Lisbon\n{POLL}\n"
    assert "Asia/Tokyo, the zone of this host" in raftctl("schedule import -", stdin=text).stderr
    backup, poll = client.schedules()
    assert (backup.next_tick_time.hour, poll.definition.options["tz"]) == (18, "Europe/Lisbon")
    assert raftctl.json("schedule import - --tz utc", stdin=text)["tz"] == "UTC"
    raftctl("schedule import - --tz ''", stdin=text, code=2)


def test_a_host_that_names_no_zone_is_not_taken_to_be_in_utc(raftctl, monkeypatch):
    monkeypatch.setattr("tzlocal.get_localzone_name", lambda: None)
    assert "--tz" in raftctl("schedule import -", stdin=BACKUP, code=2).stderr
    raftctl("schedule import -", stdin=f"CRON_TZ=UTC\n{BACKUP}")


def test_hosts_with_a_file_of_one_name_keep_their_own_jobs(raftctl, client, monkeypatch):
    for host, lines in [("a", [BACKUP, POLL]), ("b", [BACKUP, OLD]), ("b", [OLD])]:
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        write("crontab", *lines)
        raftctl("schedule import crontab --prune --queue", host)
    assert jobs(client) == [("a", "/opt/backup"), ("a", "/opt/poll"), ("b", "/opt/old")]


@pytest.mark.parametrize("other", ["a/root --host b", "b/root", "a/root --queue b"])
def test_another_host_file_or_queue_prunes_nothing(raftctl, client, other):
    write("a/root", BACKUP)
    raftctl("schedule import a/root")
    write(other.split()[0], POLL)
    raftctl(f"schedule import {other} --prune")
    assert sorted(command for _, command in jobs(client)) == ["/opt/backup", "/opt/poll"]


def test_a_job_is_not_doubled_in_its_queue_by_a_move_or_a_new_host_name(raftctl, client):
    long_path = f"{'é' * 100}/crontab"
    for path in ("1/crontab", long_path):
        write(path, BACKUP, POLL)
        raftctl("schedule import --host ci-1", path)
    first_names = names(client)
    assert len(first_names) == 2
    write("3/crontab", BACKUP)
    said = raftctl("schedule import 3/crontab --host ci-2 --prune", code=2).stderr
    assert "give --name crontab --host ci-1" in said and names(client) == first_names
    raftctl("schedule import 3/crontab --name crontab --host ci-1 --prune")
    assert names(client) == first_names[:1]


def firing(client):
    return sorted(s.definition.options["cron"] for s in client.schedules() if s.state == "ACTIVE")


LATER = BACKUP.replace("0 3", "0 4")


def test_an_edited_line_takes_the_place_of_its_old_job_and_can_be_put_back(raftctl, client):
    for line, effects in [
        (BACKUP, ["created"]),
        (LATER, ["paused", "created"]),
        (BACKUP, ["paused", "resumed"]),
    ]:
        write("crontab", line)
        for flag in ("--dry-run", ""):
            done = raftctl.json(f"schedule import crontab {flag}")
            assert [change["effect"] for change in done["changes"]] == effects
        assert firing(client) == [line[:9]]
    write("moved/crontab", BACKUP)
    raftctl("schedule import moved/crontab")
    assert len(names(client)) == 2


def test_an_edit_beside_a_refused_line_changes_nothing(raftctl, client):
    raftctl("schedule import -", stdin=f"{BACKUP}\n{POLL}")
    said = raftctl("schedule import -", stdin=f"{LATER}\n61 * * * * /opt/poll", code=1).stderr
    assert "Line 2" in said and firing(client) == ["*/5 * * * *", "0 3 * * *"]


def test_another_crontab_on_stdin_does_not_stop_the_first(raftctl, client):
    raftctl("schedule import -", stdin=BACKUP)
    assert "--name crontab" in raftctl("schedule import -", stdin=POLL, code=2).stderr
    assert firing(client) == ["0 3 * * *"]
    raftctl("schedule import - --name crontab", stdin=POLL)
    assert firing(client) == ["*/5 * * * *"]


def test_a_lone_line_that_was_edited_since_the_first_release_is_not_doubled(raftctl, client):
    import_as_released(client, "default", BACKUP)
    write("crontab", LATER)
    assert "give --name crontab." in raftctl("schedule import crontab", code=2).stderr
    raftctl("schedule import crontab --name crontab")
    assert firing(client) == ["0 4 * * *"]


def test_what_the_first_release_imported_is_taken_over(raftctl, client):
    import_as_released(client, "a", BACKUP, POLL, OLD)
    client.pause_schedule(RELEASED_NAMES[POLL])
    write("crontab", BACKUP, POLL)
    for effects in (["paused", "updated", "updated"], ["unchanged"] * 2):
        done = raftctl.json("schedule import crontab --queue a")
        assert [change["effect"] for change in done["changes"]] == effects
        assert done["leftovers"] == [RELEASED_NAMES[OLD]]
    raftctl("schedule import crontab --queue a --prune")
    assert names(client) == [RELEASED_NAMES[BACKUP], RELEASED_NAMES[POLL]]
    assert client.get_schedule(RELEASED_NAMES[POLL]).state == "PAUSED"


def test_what_the_first_release_imported_for_another_host_is_left(raftctl, client):
    import_as_released(client, "a", BACKUP, POLL)
    import_as_released(client, "b", OLD)
    write("crontab", BACKUP)
    assert "still fire" in raftctl("schedule import crontab --queue b --prune").stderr
    assert jobs(client) == [
        ("a", "/opt/backup"),
        ("a", "/opt/poll"),
        ("b", "/opt/backup"),
        ("b", "/opt/old"),
    ]


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("jobs", "root cd / && sweep"),
        ("jobs", "postgres vacuumdb --all"),
        ("jobs", "postgres some-script"),
        ("jobs", "shop-app /srv/shop/bin/report"),
        ("jobs", "shop-app RAILS_ENV=production rake report"),
        ("cron.d/shop", "shop-app report"),
    ],
)
def test_what_may_be_a_system_crontab_needs_a_flag(raftctl, client, path, command):
    write(path, f"0 3 * * * {command}")
    assert "give --system" in raftctl("schedule import", path, code=2).stderr
    assert names(client) == []
    raftctl("schedule import --no-system", path)
    assert [each.payload["command"] for each in client.schedules()] == [command]
    raftctl("schedule import --system --prune", path)
    [job] = client.schedules()
    assert [job.payload["user"], job.payload["command"]] == command.split(maxsplit=1)


@pytest.mark.parametrize(
    "command",
    [
        "php /srv/cron.php",
        "cd /srv && make",
        "tidy --all",
        "/opt/tidy now",
        "echo done",
        "tidy > log",
    ],
)
def test_a_users_crontab_needs_no_flag_and_is_refused_as_a_systems(raftctl, client, command):
    said = raftctl("schedule import - --system", stdin=f"@daily {command}", code=2).stderr
    assert "leave out --system" in said and names(client) == []
    raftctl("schedule import -", stdin=f"@daily {command}")
    assert [each.payload["command"] for each in client.schedules()] == [command]


@pytest.mark.parametrize("flag", ["--dry-run", ""])
def test_an_import_that_would_pass_the_quota_changes_nothing(raftctl, client, flag):
    client.set_tenant("default", max_schedules=1)
    said = raftctl(f"schedule import - {flag}", stdin=f"{BACKUP}\n{POLL}", code=1).stderr
    assert "max_schedules is 1" in said and names(client) == []
