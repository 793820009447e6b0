"""What a command counts beforehand, in a dry run or in its question, is what it then does."""

import pytest

import raftsched
from raftsched import limits
from raftsched.cli.common.invocation import Invocation
from tests.node.leader.workflows.conftest import shop, step  # noqa: F401

# ruff: noqa: F811 - The tests take the imported fixture.


@pytest.fixture
def client(shop, monkeypatch):
    monkeypatch.setattr(Invocation, "client", shop.client)
    return shop.client


@pytest.fixture
def fail(shop, client):
    """Runs a workflow whose step `pay` fails."""

    def run(id, *more_steps):
        shop.failing.add(f"{id}~pay")
        client.run_workflow("w", id=id, steps=[step("pay"), *more_steps])
        shop.advance()

    return run


def rehearsed_and_done(raftctl, client, line, code=0):
    before = [(task.id, task.state, task.version) for task in client.list()]
    rehearsed = raftctl.json(f"{line} --dry-run", code=code)
    assert [(task.id, task.state, task.version) for task in client.list()] == before
    done = raftctl.json(line, code=code)
    assert {key: rehearsed[key] for key in rehearsed.keys() - {"dry_run", "sample"}} == done
    return done


def test_a_replay_that_is_refused_says_so_both_times(raftctl, client, fail):
    fail("paid-back", step("refund", "pay", rule="any_failed"))
    fail("plain")
    for flag in ("--dry-run", ""):
        said = raftctl(f"dlq replay --id-prefix paid {flag}", code=1)
        assert " 0 dead letters." in said.stdout and "has run to compensate" in said.stderr
    done = rehearsed_and_done(raftctl, client, "dlq replay --all", code=1)
    assert done == {"replayed": 1, "skipped": 2, "refused": 2}


def test_a_step_of_a_cancelled_run_goes_again_only_with_its_run(raftctl, client):
    client.run_workflow("w", id="r", steps=[step("pay", delay=60)])
    client.cancel("r")
    client.wait("r~pay")
    line = "task retry --state cancelled --yes"
    alone = rehearsed_and_done(raftctl, client, f"{line} --type job", code=1)
    assert alone == {"retried": 0, "skipped": 1, "refused": 1}
    assert "retry that" in raftctl("task retry --state cancelled --type job", code=1).stderr
    assert rehearsed_and_done(raftctl, client, line) == {"retried": 1, "skipped": 0}


@pytest.mark.parametrize("step_size", [1, 7, 500])
def test_a_parent_counts_as_one_wherever_the_steps_end(
    raftctl, shop, client, monkeypatch, step_size
):
    monkeypatch.setattr(limits, "BULK_STEP_TASKS", step_size)
    for id, shards in [("big", 30), ("big-2", 3), ("big-3", None)]:  # These sort before big~0000.
        client.submit("unserved", id=id, shards=shards)
    shop.advance()
    assert len(list(client.list(id_prefix="big"))) == 36
    done = rehearsed_and_done(raftctl, client, "task cancel --id-prefix big --yes")
    assert done == {"cancelled": 3, "skipped": 0}
    shop.advance()
    assert len(list(client.list(state="cancelled"))) == 36
    done = rehearsed_and_done(raftctl, client, "task retry --state cancelled --yes")
    assert done == {"retried": 3, "skipped": 0}
    shop.advance()
    assert list(client.list(state="cancelled")) == []


def test_a_question_counts_only_what_is_left_after_an_interruption(client, monkeypatch):
    monkeypatch.setattr(limits, "BULK_STEP_TASKS", 2)
    client.submit_many(raftsched.NewTask("job", id=f"t{n}") for n in range(5))
    for n in range(5):
        client.wait(f"t{n}")

    def interrupt(tally):
        raise KeyboardInterrupt(tally.resume)

    with pytest.raises(KeyboardInterrupt) as stopped:
        client.retry_matching(state="succeeded", on_progress=interrupt)
    client.wait("t0"), client.wait("t1")
    rest = {"state": "succeeded", "resume": stopped.value.args[0]}
    assert client.retry_matching(**rest, dry_run=True).changed == 3
    assert client.retry_matching(**rest).changed == 3


@pytest.mark.parametrize(
    ("chosen", "count", "code"),
    [("--all", 4, 0), ("a~pay a", 2, 0), ("a b~pay absent", 1, 1), ("--id-prefix a", 2, 0)],
)
def test_a_purge_deletes_as_many_as_it_asked_about(
    raftctl, client, fail, monkeypatch, chosen, count, code
):
    monkeypatch.setattr("raftsched.cli.commands.dlq.IDS_PER_STEP", 1)
    fail("a"), fail("b")
    said = raftctl(f"dlq purge {chosen}", stdin="y\n", code=code)
    assert f"Delete {count} dead" in said.stderr and f"Purged {count} dead" in said.stdout
