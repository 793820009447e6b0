NIGHT = "schedule next '30 1 * * *' --tz America/New_York --after 2027-11-07T00:00:00Z -n 2"


def test_ticks_are_listed_without_a_cluster(raftctl):
    assert raftctl.json(NIGHT) == ["2027-11-07T05:30:00Z", "2027-11-08T06:30:00Z"]
    assert "2027-11-07T05:30:00Z  Sun 2027-11-07 01:30:00 EDT" in raftctl(NIGHT).stdout
    assert len(raftctl.json("schedule next @hourly")) == 5


def test_flags_qualify_the_rule(raftctl):
    assert raftctl.json(NIGHT, "--repeated", "both")[1] == "2027-11-07T06:30:00Z"
    assert raftctl.json(NIGHT, "--exclude", "2027-11-07, 2027-11-08")[0] == "2027-11-09T06:30:00Z"


def test_every_counts_from_the_given_time(raftctl):
    ticks = raftctl.json("schedule next '@every 7m' --after 2027-01-13T10:01:00Z -n 1")
    assert ticks == ["2027-01-13T10:08:00Z"]


def test_a_rule_with_no_tick_left_is_bad_input(raftctl):
    assert "never fires" in raftctl("schedule next '0 0 0 1 1 ? 2020'", code=2).stderr


def test_a_recurrence_rule_counts_from_its_start(raftctl):
    line = "schedule next --rrule 'FREQ=DAILY;INTERVAL=9' --start 2090-01-01T09:00:00+01:00 -n 2"
    assert raftctl.json(line) == ["2090-01-01T08:00:00Z", "2090-01-10T08:00:00Z"]
    assert "either" in raftctl(line, "@daily", code=2).stderr
    assert "either" in raftctl("schedule next", code=2).stderr


def test_a_tick_rolls_to_a_working_day(raftctl):
    line = "schedule next '0 18 LW * *' --exclude 2030-05-31 --after 2030-05-01T00:00:00Z -n 1"
    assert raftctl.json(line, "--roll", "back") == ["2030-05-30T18:00:00Z"]


def test_h_without_a_name_is_only_an_example(raftctl):
    line = "schedule next 'H H(0-7) H * *' --after 2030-01-01T00:00:00Z -n 1"
    assert raftctl.json(line, "--name", "nightly") == ["2030-01-25T04:40:00Z"]
    assert "--name" in raftctl(line).stderr


def test_files_and_crontabs_take_rules_rolls_and_h(raftctl, client, tmp_path):
    (file := tmp_path / "pay.yaml").write_text(
        "schedules:\n"
        "  - name: pay\n"
        "    rrule: |\n"
        "      DTSTART;TZID=Europe/Paris:20900101T090000\n"
        "      RRULE:FREQ=MONTHLY\n"
        "    roll: forward\n"
        "    task: {type: pay}\n"
    )
    raftctl("apply -f", file)
    assert "unchanged" in raftctl("apply -f", file).output
    assert raftctl.json("schedule describe pay")["next_tick_time"] == "2090-01-02T08:00:00Z"
    assert "FREQ=MONTHLY (roll forward)" in raftctl("schedule list").stdout
    (crontab := tmp_path / "crontab").write_text("H H 31W * * /bin/true\n")
    raftctl("schedule import --tz UTC", crontab)
    [job] = raftctl.json("schedule list --prefix crontab")
    preview = raftctl.json("schedule next -n 1", job["cron"], "--name", job["name"])
    assert preview == [job["next_tick_time"]]
