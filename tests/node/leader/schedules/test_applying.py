"""`raftctl apply`: what it may prune, and that a file's values arrive as they were typed."""

import pytest

from tests.node.leader.schedules.test_commands import names, raftctl, unconnected_raftctl  # noqa: F401

# ruff: noqa: F811 - The tests take the imported fixture.


def file_of(name):
    return (
        f"queues: [{{name: {name}, weight: 2}}]\n"
        f"workflows: [{{name: {name}, steps: [{{name: s, type: job}}]}}]\n"
        f"schedules: [{{name: {name}, every: 1h, task: {{type: job}}}}]\n"
    )


def applied(client):
    kinds = client.queue_settings(), client.workflows(), client.schedules()
    return [[each.name for each in kind] for kind in kinds]


def with_payload(text):
    return f"schedules:\n- name: s\n  every: 1h\n  task:\n    type: job\n    payload: {text}\n"


@pytest.mark.parametrize("flags", ["", "--dry-run", "--set default"])
def test_the_set_that_files_share_is_never_pruned(raftctl, client, flags):
    raftctl("apply -f -", stdin=file_of("a"))
    assert "--set NAME" in raftctl(f"apply -f - --prune {flags}", stdin=file_of("b"), code=2).stderr
    assert applied(client) == [["a"]] * 3


def test_a_named_set_takes_over_only_what_its_file_has(raftctl, client):
    for name in "ab":
        raftctl("apply -f -", stdin=file_of(name))
    moved = raftctl.json("apply -f - --set b --prune", stdin=file_of("b"))
    assert [change["diff"] for change in moved] == [{"source": ["apply:default", "apply:b"]}] * 3
    raftctl("apply -f - --set b --prune", stdin=file_of("c"))
    assert applied(client) == [["a", "c"]] * 3


def test_a_dry_run_counts_against_the_quota_as_the_file_leaves_it(raftctl, client):
    client.set_tenant("default", max_schedules=1)
    raftctl("apply -f - --set s", stdin=file_of("a"))
    for flag in ("--dry-run", ""):
        raftctl(f"apply -f - --set s {flag}", stdin=file_of("b"), code=1)
    assert applied(client) == [["a"]] * 3
    for flag in ("--dry-run", ""):
        raftctl(f"apply -f - --set s --prune {flag}", stdin=file_of("b"))
    raised = file_of("c") + "tenants: [{name: default, max_schedules: 2}]"
    for flag in ("--dry-run", ""):
        raftctl(f"apply -f - --set s {flag}", stdin=raised)
    assert names(client) == ["b", "c"]


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("{a: 1.10, b: 12345678901234567890.12}", '{"a":1.10,"b":12345678901234567890.12}'),
        ("{1.1: a, 1.10: b, 007: c, null: d}", '{"1.1":"a","1.10":"b","007":"c","null":"d"}'),
        ("{a: [.5, -2., 3E+00, '007', 0]}", '{"a":[0.5,-2.0,3E+00,"007",0]}'),
        ("{a: [no, True, ~, 12:30, =]}", '{"a":["no",true,null,"12:30","="]}'),
        ("{<<: {a: 1, b: 2}, b: 2030-01-31}", '{"a":1,"b":"2030-01-31"}'),
    ],
)
def test_a_payload_keeps_every_character(raftctl, client, written, sent):
    raftctl("apply -f -", stdin=with_payload(written))
    assert client.get_schedule("s").definition.payload.decode() == sent


@pytest.mark.parametrize(
    "value",
    [
        "01234",
        "+4917012345",
        "0x1F",
        "2030_01",
        ".inf",
        ".nan",
        "123e456",
        "!!binary YQ==",
        "{n: 1,500}",
        "{{ unset }}",
    ],
)
def test_a_value_that_json_would_change_is_refused_by_its_line(raftctl, value):
    said = raftctl("apply -f -", stdin=with_payload(f"\n      a: 1\n      b: {value}"), code=2)
    assert said.stderr.count("line ") == 1 and "line 8: " in said.stderr


def test_names_and_labels_stay_text(raftctl, client):
    task = "{type: 1e3, queue: 0x10, labels: {1.1: 1.10, 1.10: 007}}"
    raftctl("apply -f -", stdin=f"schedules: [{{name: 1.10, every: 9E+01, task: {task}}}]")
    stored = client.get_schedule("1.10").definition
    assert (stored.type, stored.options["queue"]) == ("1e3", "0x10")
    assert stored.options["labels"] == {"1.1": "1.10", "1.10": "007"}
    assert stored.options["every"].total_seconds() == 90


@pytest.mark.parametrize("line", ["tz:", "tz: ''", "end:", "overlap: ' '"])
def test_a_setting_without_a_value_is_not_taken_for_the_default(raftctl, client, line):
    text = with_payload("") + "  exclude:\n"
    assert "line 8: " in raftctl("apply -f -", stdin=f"{text}  {line}\n", code=2).stderr
    assert names(client) == []
    raftctl("apply -f -", stdin=f"{text}  tz: null\n")
