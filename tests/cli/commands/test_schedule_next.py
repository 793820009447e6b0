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
