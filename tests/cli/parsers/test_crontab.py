import pytest

from raftsched.cli.parsers.crontab import read_crontab
from raftsched.errors import InvalidArgument
from raftsched.ids import check_name

TABLE = """\
# The greenhouse
0 5 * * * /opt/plants/water --bed 1
SHELL=/bin/bash
  NOTES = ' wet, cold '
HOME=/srv/plants
MAILTO=gardener@example.com
CRON_TZ="Europe/Lisbon"

*/5 6-20 * mar-oct Mon-Fri MODE=dry vent >> "$NOTES" # for the shell
@weekly tar cf beds-$(date +\\%F).tar beds%first%%50\\% humid
@reboot /opt/plants/open
"""


def read(text, **options):
    return read_crontab(text.encode(), **options)


def test_each_job_has_the_variables_and_zone_above_it():
    crontab = read(TABLE, zone="Asia/Tokyo")
    water, vent, tar = crontab.jobs
    assert (water.line, water.calendar.zone, water.zone_is_assumed) == (2, "Asia/Tokyo", True)
    assert water.payload == {
        "command": "/opt/plants/water --bed 1",
        "env": {"SHELL": "/bin/sh"},
        "cwd": "~",
        "shell": "/bin/sh",
    }
    assert (vent.calendar.zone, vent.zone_is_assumed) == ("Europe/Lisbon", False)
    assert vent.command == 'MODE=dry vent >> "$NOTES" # for the shell'
    assert (vent.shell, vent.payload["cwd"]) == ("/bin/bash", "/srv/plants")
    assert vent.environment["NOTES"] == " wet, cold "
    assert (tar.command, tar.stdin) == ("tar cf beds-$(date +%F).tar beds", "first\n\n50% humid\n")
    assert [(line, "@reboot" in why) for line, why in crontab.refused] == [(11, True)]
    assert [(line, "sends nothing" in why) for line, why in crontab.warnings] == [(6, True)]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode(),
        TABLE.replace(" * ", "\t*  ").replace("\n", " \t\n").rstrip().encode(),
        TABLE.replace("The greenhouse", "Gewächshaus").encode("latin-1"),
    ],
    ids=["windows", "cr", "spacing", "latin-1 comment"],
)
def test_the_way_a_file_was_saved_changes_nothing(saved):
    assert read_crontab(saved) == read(TABLE)


def test_names_follow_the_line_and_not_its_place():
    lines = ["@daily /bin/a", "@daily /bin/a", "@hourly /bin/a", "@daily [ -d é ]"]
    names = [job.name for job in read("\n".join(lines)).jobs]
    moved = read("\n".join(["X=1", *reversed(lines)]), zone="Asia/Tokyo")
    assert len(set(names)) == 4 and set(names) == {job.name for job in moved.jobs}
    for name in names:
        check_name(name, "name")


def test_a_system_crontab_names_accounts():
    table = "17 * * * *\troot\tcd / && sweep\n@daily www-data tidy\n@daily /bin/tidy --all"
    crontab = read(table, system=True)
    assert [(job.payload["user"], job.command) for job in crontab.jobs] == [
        ("root", "cd / && sweep"),
        ("www-data", "tidy"),
    ]
    assert "must name an account" in crontab.refused[0].message
    assert "must name an account" in read("@daily tidy --all", system=True).refused[0].message


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"0 5 * * *", "and a command"),
        (b"0 5 * * * %input", "no command"),
        (b"0 5 * * /bin/a b", "the weekday must"),
        (b"0 0 5 * * * /bin/a", "more than five"),
        (b"0 5 31 4 * /bin/a", "never fires"),
        (b"@daily /bin/a \\", "does not join lines"),
        (b"@daily echo caf\xe9", "not UTF-8"),
        (b"export A=1", "must be NAME=value"),
        (b"CRON_TZ=Mars/Olympus\n@daily /bin/a", "CRON_TZ, which line 1"),
        (b'DIR="/tmp\n@daily rm -r $DIR/old', "DIR, which line 1"),
    ],
)
def test_a_line_that_cannot_be_taken_says_why(text, reason):
    crontab = read_crontab(text)
    assert not crontab.jobs and reason in crontab.refused[-1].message


@pytest.mark.parametrize(
    ("text", "warning"),
    [("PATH=$PATH:/opt", "not expanded"), ("TZ=UTC", "CRON_TZ"), ("@daily date +%F", "first %")],
)
def test_what_cron_reads_unexpectedly_gets_a_warning(text, warning):
    assert warning in read(text).warnings[0].message


@pytest.mark.parametrize(
    "content", [TABLE.encode("utf-16"), b"\n" * 10_001, b"#" * 2**21], ids=["utf-16", "long", "big"]
)
def test_what_is_no_crontab_is_refused_whole(content):
    with pytest.raises(InvalidArgument, match="a crontab must"):
        read_crontab(content)


def test_a_message_shortens_and_escapes_the_word_that_it_quotes():
    read = read_crontab(b"A\xff\x1b" + b"B" * 5000 + b"=1\n* * * * * true\n")
    message = read.refused[1].message
    assert message.startswith("it depends on A") and message.isprintable() and len(message) < 100
