import re
from contextlib import nullcontext

import pytest

import raftsched
from raftsched.cli.common import bulk_changes


@pytest.fixture
def tasks(client):
    client.submit_many(raftsched.NewTask("mail", id=f"m{n:02}", delay=3600) for n in range(12))
    client.submit("other", id="o", delay=3600)


def cancelled(client):
    return len(list(client.list(state="cancelled")))


def test_a_cancel_by_filter_rehearses_asks_and_reports(raftctl, client, tasks):
    printed = raftctl("task cancel --type mail --dry-run").stdout
    assert printed.startswith("Would cancel 12 tasks.\n  m") and printed.endswith("and 2 more\n")
    declined = raftctl("task cancel --type mail", stdin="n\n", code=1).stderr
    assert "Cancel 12 tasks of tenant" in declined and "Nothing was changed" in declined
    assert cancelled(client) == 0
    assert raftctl("task cancel --type mail", stdin="y\n").stdout == "Cancelled 12 tasks.\n"
    assert raftctl.json("task cancel --all --yes") == {"cancelled": 1, "skipped": 12}
    assert raftctl.json("task retry --state cancelled --type other -y")["retried"] == 1
    assert raftctl.json("dlq replay --all --dry-run")["replayed"] == 0


def test_an_interrupted_change_tells_how_to_go_on(raftctl, client, tasks, monkeypatch):
    def interrupt(done):
        if done:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(bulk_changes, "progress", lambda *_: nullcontext(interrupt))
        stopped = raftctl("task cancel --all --yes", code=1).stderr
    done, token = re.search(r"Stopped after (\d+)\. .* --resume (\S+)", stopped).groups()
    assert 0 < cancelled(client) == int(done) < 13
    rest = raftctl.json("task cancel --all --yes --resume", token)
    assert rest == {"cancelled": 13 - int(done), "skipped": 0}


@pytest.mark.parametrize(
    "line",
    [
        "task cancel",
        "task cancel --dry-run",
        "task cancel o --type mail",
        "task cancel o --dry-run",
        "task cancel --type mail --all",
        "task cancel --type '' --yes",
        "task cancel --all --expected-version 1",
        "task retry --type mail --yes",
        "dlq replay o --dry-run",
    ],
)
def test_a_command_that_may_not_mean_what_it_says_changes_nothing(raftctl, client, tasks, line):
    raftctl(line, code=2)
    assert cancelled(client) == 0
