from datetime import timedelta

import pytest

import raftsched
from raftsched import NewTask, State, limits
from raftsched.storage import keys
from tests.node.leader.workflows.conftest import START


@pytest.mark.parametrize("ids", [("a", "b", "c"), ("r~~a", "r~~b", "r~~c")])
def test_a_task_waits_for_all_of_its_dependencies_and_gets_their_results(shop, ids):
    a, b, c = ids
    shop.client.submit_many(
        [
            NewTask("job", {"value": "A"}, id=a),
            NewTask("job", {"value": "B"}, id=b, delay=60),
            NewTask("job", id=c, depends_on=[a, b]),
        ]
    )
    shop.advance(59)
    waiting = shop.client.get(c)
    assert (waiting.state, waiting.dependencies.unfinished) == (State.WAITING, 1)
    shop.advance(1)
    assert shop.ran == [a, b, c]
    assert shop.seen_by(c).inputs == {a: "A", b: "B"}


def test_it_also_waits_for_its_own_time(shop):
    shop.client.submit("job", id="a")
    shop.client.submit("job", id="b", depends_on="a", delay=3600)
    shop.advance(3599)
    assert shop.client.get("b").state is State.SCHEDULED
    shop.advance(1)
    assert shop.ran == ["a", "b"]


def test_a_failure_skips_all_that_follows_and_a_replay_restarts_it(shop):
    shop.failing = {"a"}
    for task, needs in ("a", []), ("b", ["a"]), ("c", ["b"]):
        shop.client.submit("job", id=task, depends_on=needs)
    shop.advance()
    assert [(t.state, t.error) for t in map(shop.client.get, "bc")] == [
        (State.SKIPPED, "its dependency a failed"),
        (State.SKIPPED, "its dependency b was skipped"),
    ]
    shop.failing = set()
    shop.client.replay_dead_letters(["a"])
    shop.advance()
    assert shop.ran == ["a", "a", "b", "c"]


def test_running_a_dependency_again_does_not_release_its_dependent_again(shop):
    shop.client.submit("job", id="a")
    shop.client.submit("job", id="b", depends_on="a")
    shop.advance()
    shop.client.retry("a")
    shop.advance()
    assert shop.ran == ["a", "b", "a"]


def test_an_unknown_or_swept_dependency_is_refused_by_name_but_a_repeat_is_not(shop):
    shop.client.submit("job", id="a", retention=60)
    shop.client.submit("job", id="b", depends_on="a")
    shop.advance(62)
    shop.cluster.advance(1)
    for missing in "a", "never", "c~~same-root":
        with pytest.raises(raftsched.NotFound, match=repr(missing)):
            shop.client.submit("job", id="c", depends_on=["b", missing])
    assert not shop.client.submit("job", id="b", depends_on="a").created
    with pytest.raises(raftsched.AlreadyExists):
        shop.client.submit("job", id="b")


def test_a_waiting_task_expires_at_its_start_deadline(shop):
    shop.client.submit("job", id="a", delay=3600)
    shop.client.submit("job", id="b", depends_on="a", expires=START + timedelta(seconds=10))
    shop.advance(3600)
    assert (shop.client.get("b").state, shop.ran) == (State.EXPIRED, ["a"])


def test_a_dependent_follows_the_task_that_replaces_its_dependency(shop):
    shop.client.submit("job", {"value": 1}, id="a", delay=10)
    shop.client.submit("job", id="b", depends_on="a")
    shop.client.submit("job", {"value": 2}, id="a", delay=10, replace=True)
    with pytest.raises(raftsched.FailedPrecondition, match="dependencies"):
        shop.client.submit("job", id="b", replace=True)
    shop.advance(10)
    assert shop.seen_by("b").inputs == {"a": 2}


def test_inputs_past_the_limit_fail_only_a_handler_that_reads_them(shop):
    for task in "ab":
        shop.client.submit("job", {"size": limits.MAX_RESULT_BYTES // 2}, id=task)
    shop.client.submit("job", id="c", depends_on=["a", "b"])
    assert shop.client.wait("c").state is State.SUCCEEDED
    with pytest.raises(raftsched.PermanentError, match="bytes together"):
        _ = shop.seen_by("c").inputs


def test_sweeping_leaves_nothing_of_the_links(shop):
    shop.client.submit("job", id="a", shards=3, retention=5)
    shop.client.submit("job", id="b", depends_on="a", retention=5)
    shop.advance(10)
    shop.advance(1)
    assert not [
        k for k in shop.stored() if k.startswith((keys.TASKS, keys.BESIDE_TASKS, keys.ASKS))
    ]
