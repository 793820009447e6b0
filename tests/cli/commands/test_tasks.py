from concurrent.futures import ThreadPoolExecutor

import pytest

from raftsched import NewTask
from tests.client.by_hand import finish

pytestmark = pytest.mark.usefixtures("client")


def test_the_flags_of_a_submission_come_back_as_json(raftctl):
    submitted = raftctl.json(
        """task submit remind --payload '{"n": 7}' --at 2090-01-01T09:00+01:00 --id a --key k
        --queue email --priority high --max-attempts 3 --label x=1 --label y=a=b --timeout 5m
        --expires 2091-01-01T00:00Z --exclusive --backoff fixed --retry-delay 1m30s"""
    )
    assert (submitted["id"], submitted["state"], submitted["created"]) == (
        "k~~a",
        "SCHEDULED",
        True,
    )
    expected = {
        "type": "remind",
        "payload": {"n": 7},
        "result": None,
        "scheduled_time": "2090-01-01T08:00:00Z",
        "expire_time": "2091-01-01T00:00:00Z",
        "queue": "email",
        "priority": "high",
        "max_attempts": 3,
        "labels": {"x": "1", "y": "a=b"},
        "timeout_s": 300,
        "retry_delay_s": 90,
        "backoff": "fixed",
        "exclusive": True,
        "at_most_once": False,
        "attempts": [],
    }
    stored = raftctl.json("task get k~~a")
    assert {name: stored[name] for name in expected} == expected


def test_a_submission_that_no_worker_serves_warns_on_stderr(raftctl):
    warning = "no worker serves type remind on queue email"
    result = raftctl("task submit remind --queue email")
    assert warning in result.stderr
    assert warning not in result.stdout


def test_a_task_is_changed_step_by_step(raftctl):
    raftctl("task submit t --id a --in 1h")
    assert raftctl.json("task pause a")["state"] == "PAUSED"
    assert raftctl.json("task resume a")["state"] == "SCHEDULED"
    moved = raftctl.json("task reschedule a --at 2090-01-01T00:00:00Z")
    assert moved["scheduled_time"] == "2090-01-01T00:00:00Z"
    assert raftctl.json("task cancel a")["state"] == "CANCELLED"
    assert raftctl.json("task retry a")["finish_time"] is None


def test_a_refusal_exits_with_1(raftctl):
    raftctl("task submit t --id a --in 1h")
    raftctl("task submit other --id a", code=1)
    raftctl("task get missing", code=1)
    raftctl("task pause a --expected-version 99", code=1)
    assert "still SCHEDULED" in raftctl("task wait a --timeout 50ms", code=1).stderr


def test_waiting_exits_with_0_only_for_success(raftctl, client):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(finish, client, result=b"42")
        assert raftctl.json("task submit t --wait")["result"] == 42
    client.submit("t", id="b")
    finish(client, error="no such user")
    assert raftctl.json("task wait b", code=1)["error"] == "no such user"


def test_describe_tells_the_story_and_keeps_stored_text_harmless(raftctl, client):
    client.submit("t", id="a", labels={"note": "[bold]x[/]"})
    finish(client, error="\x1b[2Jgone\nforged line")
    text = raftctl("task describe a").stdout
    assert "note=[bold]x[/]" in text
    assert r"attempt 1 FAILED_PERMANENTLY: \x1b[2Jgone\nforged line" in text
    assert text.index("submitted by") < text.index("leased to by-hand") < text.index("finished as")


def test_a_traceback_is_shown_once_and_only_by_describe(raftctl, client):
    client.submit("t", id="a")
    finish(client, error="KeyError: 7\n\nTraceback (most recent call last):\n  File x.py")
    described = raftctl("task describe a").stdout
    assert described.endswith("  Traceback (most recent call last):\n    File x.py\n")
    assert described.count("Traceback") == 1
    for shown in (raftctl("task list").output, raftctl("task wait a", code=1).output):
        assert "KeyError: 7" in shown
        assert "Traceback" not in shown


def test_a_payload_that_is_not_json_is_shown_in_base64(raftctl, client):
    client.submit("t", b"\xff", id="a")
    assert raftctl.json("task get a")["payload_base64"] == "/w=="


def test_a_list_is_filtered_and_its_ids_are_whole(raftctl, client):
    long_id = "a" * 200
    client.submit_many([NewTask("x", id=long_id, delay=3600), NewTask("y", id="b", queue="q")])

    def ids(flags):
        return [task["id"] for task in raftctl.json(f"task list {flags}")]

    assert ids("") == [long_id, "b"]
    assert ids("--state scheduled --type x") == ids("--limit 1") == [long_id]
    assert ids("--queue q") == ids("--id-prefix b") == ["b"]
    assert ids("--label no=such") == []
    lines = raftctl("task list").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["ID", long_id, "b"]
    assert [queue["name"] for queue in raftctl.json("queue list")] == ["default", "q"]


def test_dead_letters_are_replayed_by_id_or_filter(raftctl, client):
    client.submit_many(NewTask(name, id=name) for name in "abc")
    finish(client, 3, error="broken")
    raftctl("dlq replay", code=2)
    assert raftctl.json("dlq replay --type a")["replayed"] == 1
    assert raftctl.json("dlq replay a b", code=1) == {"replayed": 1, "refused": 1, "unknown": 0}
    assert [task["id"] for task in raftctl.json("dlq list")] == ["c"]


def test_a_purge_asks_first(raftctl, client):
    client.submit_many(NewTask("t", id=name) for name in "abc")
    finish(client, 3, error="broken")
    assert "Delete 3 dead letters" in raftctl("dlq purge --all", stdin="n\n", code=1).stderr
    assert "--yes" in raftctl("dlq purge --all", stdin="", code=1).stderr
    raftctl("dlq purge --queue '' --yes", code=2)
    assert raftctl("dlq purge a", stdin="y\n").stdout == "Purged 1 dead letter.\n"
    assert raftctl.json("dlq purge --all --yes")["purged"] == 2
    assert raftctl.json("task list") == []
