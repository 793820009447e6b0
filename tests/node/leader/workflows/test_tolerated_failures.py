"""Steps whose failure is handled or allowed."""

import pytest

import raftsched
from raftsched import State, StepFailure
from tests.node.leader.workflows.conftest import step

ORDER = [
    step("reserve"),
    step("charge", "reserve", failure="handled"),
    step("ship", "charge"),
    step("notify", "ship"),
    step("refund", "notify", rule="any_failed", payload={"value": "sorry"}),
]


def run(shop, steps, *failing, **settings):
    shop.failing = {f"r~{name}" for name in failing}
    shop.client.put_workflow("w", steps, **settings)
    shop.client.run_workflow("w", id="r")
    shop.advance(1)
    return shop.client.get("r")


def dead_letters(shop):
    return [task.id for task in shop.client.dead_letters()]


def test_a_handled_failure_leaves_a_successful_run_and_no_dead_letter(shop):
    for name in "good", "bad":
        shop.client.put_workflow(name, [step("only")])
    ended = run(shop, ORDER, "charge", on_success=["good"], on_failure=["bad"])
    assert (ended.state, ended.result) == (State.SUCCEEDED, {"refund": "sorry"})
    assert (ended.children.skipped, ended.children.tolerated) == (3, 1)
    assert [shop.client.get(each).type for each in ended.run.followers] == ["good"]
    charge, ship = shop.client.get("r~charge"), shop.client.get("r~ship")
    assert (charge.state, charge.failure_tolerated) == (State.SKIPPED, True)
    assert charge.error.startswith("handled failure: ") and "told to" in charge.error
    assert (ship.state, ship.failure_tolerated, ship.attempts) == (State.SKIPPED, False, [])
    assert dead_letters(shop) == []
    stored = shop.client.get_workflow("w").definition.steps
    assert [each.failure for each in stored[:2]] == [StepFailure.FATAL, StepFailure.HANDLED]


@pytest.mark.parametrize(("failure", "alarmed"), [("fatal", True), ("handled", False)])
def test_alerts_and_a_schedules_failures_follow(shop, failure, alarmed):
    class Failing(set):
        def __contains__(self, task_id):
            return task_id.endswith("~a")

    shop.failing = Failing()
    shop.client.put_workflow("w", [step("a", failure=failure), step("b", "a", rule="any_failed")])
    shop.client.put_schedule("s", workflow="w", every=10, pause_after_failures=1)
    for _ in range(6):
        shop.advance(10)
    assert (shop.client.get_schedule("s").state == "PAUSED") == alarmed
    assert ("dead_letters" in [alert.kind for alert in shop.client.alerts()]) == alarmed


def test_if_the_handler_fails_so_does_the_run_and_a_retry_repeats_only_the_handler(shop):
    assert run(shop, ORDER, "charge", "refund").state is State.FAILED
    assert dead_letters(shop) == ["r", "r~refund"]
    shop.failing.clear()
    shop.client.retry("r")
    shop.advance(1)
    assert shop.client.get("r").state is State.SUCCEEDED
    assert shop.ran == ["r~reserve", "r~charge", "r~refund", "r~refund"]


def test_the_failure_of_another_step_is_not_handled(shop):
    assert run(shop, ORDER, "ship").state is State.FAILED
    assert dead_letters(shop) == ["r", "r~ship"]


def test_redoing_handled_work_needs_force(shop):
    run(shop, ORDER, "charge")
    shop.failing.clear()
    for task_id, why in ("r", "handled or allowed"), ("r~charge", "force"), ("r~reserve", "force"):
        with pytest.raises(raftsched.FailedPrecondition, match=why):
            shop.client.retry(task_id)
    with pytest.raises(raftsched.BatchError, match="SKIPPED"):
        shop.client.replay_dead_letters(["r~charge"])
    shop.client.retry("r~charge", force=True)
    shop.advance(1)
    assert set(shop.states("r").values()) == {"SUCCEEDED"}
    assert shop.client.get("r").children.tolerated == 0


@pytest.mark.parametrize(("first", "retried"), [("reserve", "r"), ("charge", "r~charge")])
def test_a_failure_is_fatal_once_its_handler_has_been_used_up(shop, first, retried):
    run(shop, ORDER, first)
    shop.failing = {"r~charge"}
    shop.client.retry(retried, force=True)
    shop.advance(1)
    assert (dead_letters(shop), shop.ran.count("r~refund")) == (["r", "r~charge"], 1)


def test_steps_run_after_an_allowed_failure_without_its_result(shop):
    steps = [
        step("extra", failure="allowed"),
        step("main", payload={"value": 1}),
        step("report", "extra", "main"),
        step("warn", "extra", rule="any_failed"),
    ]
    assert run(shop, steps, "extra").state is State.SUCCEEDED
    assert shop.seen_by("r~report").inputs == {"main": 1}
    assert shop.states("r")["warn"] == "SUCCEEDED"
    shop.failing.clear()
    shop.client.retry("r~extra")
    shop.advance(1)
    assert shop.client.get("r").children.succeeded == 4
    assert shop.ran.count("r~report") == 1


def test_a_run_whose_only_step_may_fail_succeeds(shop):
    assert run(shop, [step("a", failure="allowed")], "a").result == {}


def test_a_fatal_failure_beside_a_handled_one_decides_a_skip(shop):
    steps = [*ORDER[:2], step("other"), step("ship", "charge", "other"), *ORDER[3:]]
    assert run(shop, steps, "charge", "other").error == "of its 6 steps, 1 failed, 2 skipped"
    shop.failing.clear()
    shop.client.retry("r", force=True)
    shop.advance(1)
    assert (shop.client.get("r").state, shop.states("r")["ship"]) == (State.SUCCEEDED, "SKIPPED")


def test_a_shards_failure_is_its_steps_and_a_retry_repeats_only_that_shard(shop):
    ended = run(shop, [step("a", shards=3, failure="allowed"), step("b", "a")], "a~0001")
    assert (ended.state, dead_letters(shop)) == (State.SUCCEEDED, [])
    assert shop.client.get("r~a").error == "allowed failure: of its 3 shards, 1 failed"
    shop.failing.clear()
    shop.calls.clear()
    shop.client.retry("r~a")
    shop.advance(1)
    assert (shop.ran, shop.client.get("r~a").result) == (["r~a~0001"], [0, 1, 2])


@pytest.mark.parametrize(("shards", "cancelled"), [(None, "r~a"), (2, "r~a~0001")])
def test_a_cancelled_step_or_shard_still_fails_the_run(shop, shards, cancelled):
    run(shop, [raftsched.Step("a", "unserved", shards=shards, failure="allowed")])
    for task_id in {cancelled, "r~a~0000" if shards else cancelled}:
        shop.client.cancel(task_id)
    shop.advance(1)
    assert shop.client.get("r").state is State.FAILED


def test_a_task_outside_the_run_does_not_take_an_allowed_failure_for_success(shop):
    run(shop, [step("a", failure="allowed")], "a")
    shop.client.submit("job", id="after", depends_on=["r~a"])
    shop.advance(1)
    assert shop.client.get("after").error == "its dependency r~a failed"


@pytest.mark.parametrize(
    "after",
    [
        [],
        [step("b", "a", rule="all_done"), step("c", "b", rule="any_failed")],
        [step("b", "a", rule="any_failed", failure="allowed")],
    ],
)
def test_a_handled_failure_needs_a_step_that_handles_it(shop, after):
    with pytest.raises(raftsched.InvalidArgument, match="step 'a': failure is handled"):
        shop.client.put_workflow("w", [step("a", failure="handled"), *after])


def test_it_waits_for_format_2(shop, monkeypatch):
    formats = type(shop.cluster._machine.node.peers.formats)
    monkeypatch.setattr(formats, "in_use", property(lambda _: 1, lambda *_: None), raising=False)
    with pytest.raises(raftsched.FailedPrecondition, match="needs format 2"):
        shop.client.run_workflow("w", steps=[step("a", failure="allowed")])
