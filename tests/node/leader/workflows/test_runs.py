from datetime import timedelta

import pytest

import raftsched
from raftsched import State, limits
from tests.node.leader.workflows.conftest import START, step

BILLING = [
    step("extract", payload={"value": "rows"}),
    step("charge", "extract", shards=3),
    step("report", "charge"),
]


def test_steps_get_their_parents_results_and_the_runs_parameters(shop):
    shop.client.put_workflow("billing", BILLING)
    shop.client.run_workflow("billing", {"month": 1}, id="r")
    assert shop.client.wait("r").result == {"report": 0}
    assert shop.seen_by("r~charge~0002").inputs == {"extract": "rows"}
    report = shop.seen_by("r~report")
    assert report.inputs == {"charge": [0, 1, 2]}
    assert report.run == raftsched.RunContext("r", "billing", {"month": 1}, START)
    assert [task.id for task in shop.client.list(parent="r")] == [
        "r~charge",
        "r~extract",
        "r~report",
    ]
    assert [task.id for task in shop.client.workflow_runs("billing")] == ["r"]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([step("a", "c"), step("b", "a"), step("c", "b")], "cycle: a -> b -> c -> a"),
        ([step("a", "a")], "cycle: a -> a"),
        ([step("a", "z")], "'z', which is no step"),
        ([step("a"), step("a")], "another step has this name"),
        ([step("a", rule="any_failed")], "needs depends_on"),
        ([step("a", shards=2, broadcast=True)], "exclude each other"),
        ([step(f"s{n}") for n in range(limits.MAX_CHILDREN + 1)], "at most 10000"),
        ([], "at least one step"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph_is_refused_with_its_cause(shop, steps, cause):
    with pytest.raises(raftsched.InvalidArgument, match=cause):
        shop.client.put_workflow("bad", steps)
    assert list(shop.client.workflows()) == []


def test_a_run_keeps_the_version_that_it_began_with(shop):
    assert [shop.client.put_workflow("w", [step("old")]) for _ in range(2)] == [1, 1]
    shop.client.run_workflow("w", id="r", delay=10)
    assert shop.client.put_workflow("w", [step("new")]) == 2
    assert not shop.client.run_workflow("w", id="r", delay=10).created
    shop.client.delete_workflow("w")
    assert shop.client.wait("r").run.version == 1
    assert shop.ran == ["r~old"]
    with pytest.raises(raftsched.NotFound, match="no workflow 'w'"):
        shop.client.run_workflow("w")


def test_a_delay_counts_from_the_last_parent(shop):
    shop.client.run_workflow("w", id="r", steps=[step("a", delay=5), step("b", "a", delay=60)])
    shop.advance(100)
    assert [(each.due_time - START).seconds for each in shop.calls] == [5, 65]
    assert [each.scheduled_time for each in shop.calls] == [START, START]


WITH_RULES = [
    step("pay"),
    step("ship", "pay"),
    step("refund", "pay", rule="any_failed"),
    step("tidy", "ship", "refund", rule="all_done"),
]


@pytest.mark.parametrize(
    ("failing", "ran", "state"),
    [(set(), "ship", State.SUCCEEDED), ({"r~pay"}, "refund", State.FAILED)],
)
def test_rules_choose_between_going_on_and_compensating(shop, failing, ran, state):
    shop.failing = failing
    shop.client.run_workflow("w", id="r", steps=WITH_RULES)
    assert shop.client.wait("r").state is state
    assert shop.ran == ["r~pay", f"r~{ran}", "r~tidy"]


@pytest.mark.parametrize("target", ["r", "r~pay"])
def test_after_a_compensation_a_retry_needs_force(shop, target):
    shop.failing = {"r~pay"}
    shop.client.run_workflow("w", id="r", steps=WITH_RULES)
    shop.advance()
    shop.failing = set()
    with pytest.raises(raftsched.FailedPrecondition, match="r~refund"):
        shop.client.retry(target)
    with pytest.raises(raftsched.BatchError, match="force"):
        shop.client.replay_dead_letters([target])
    shop.client.retry(target, force=True)
    assert shop.client.wait("r").state is State.SUCCEEDED
    assert shop.ran[3:] == ["r~pay", "r~ship"]


@pytest.mark.parametrize("target", ["r", "r~charge", "r~charge~0001"])
def test_a_retry_repeats_only_what_failed_under_the_same_key(shop, target):
    shop.failing = {"r~charge~0001"}
    shop.client.run_workflow("w", id="r", steps=BILLING)
    assert shop.client.wait("r").error == "of its 3 steps, 1 failed, 1 skipped"
    key, shop.failing = shop.seen_by("r~charge~0001").idempotency_key, set()
    assert len({each.idempotency_key for each in shop.calls}) == len(shop.calls) == 4
    shop.client.retry(target)
    assert shop.client.wait("r").state is State.SUCCEEDED
    assert shop.ran[4:] == ["r~charge~0001", "r~report"]
    assert shop.seen_by("r~charge~0001").idempotency_key == key


@pytest.mark.parametrize("width", [2, 600])
def test_cancel_pause_resume_and_retry_reach_every_step(shop, width):
    steps = [step("first"), step("wide", "first", shards=width, delay=0), step("last", "wide")]
    shop.app.handlers, handlers = {}, shop.app.handlers
    shop.client.run_workflow("w", id="r", steps=[*steps, step("side", shards=width)])
    assert shop.client.pause("r").state is State.PAUSED
    shop.app.handlers = handlers
    shop.advance(10)
    shop.client.resume("r")
    shop.client.cancel("r")
    shop.advance(10)
    assert shop.ran == []
    assert {task.state for task in shop.client.list()} == {State.CANCELLED}
    shop.client.retry("r")
    assert shop.client.get("r").state is State.RUNNING
    [queue] = shop.client.queues()
    assert (queue.queued, queue.cancelled) == (1 + width, 0)


def test_no_part_of_a_live_run_is_swept(shop):
    steps = [step("a", retention=1), step("b", "a", delay=timedelta(days=90))]
    shop.client.run_workflow("w", id="r", steps=steps, retention=60)
    shop.advance(timedelta(days=90, seconds=59))
    assert shop.states("r") == {"a": "SUCCEEDED", "b": "SUCCEEDED"}
    shop.advance(2)
    shop.advance(1)
    assert list(shop.client.list()) == []


def test_a_failed_run_is_purged_whole_and_never_in_part(shop):
    shop.failing = {"r~extract"}
    shop.client.run_workflow("w", id="r", steps=BILLING)
    shop.advance()
    with pytest.raises(raftsched.BatchError, match="kept as long as 'r'"):
        shop.client.purge_dead_letters(["r~extract"])
    shop.client.purge_dead_letters(["r"])
    assert list(shop.client.list()) == []


def test_a_schedules_overlap_rule_covers_the_whole_run(shop):
    shop.client.put_workflow("slow", [step("a", shards=2), step("b", "a", delay=90)])
    shop.client.put_schedule("s", payload={"n": 1}, workflow="slow", every=60, jitter=0)
    shop.advance(200)
    runs = list(shop.client.schedule_runs("s"))
    assert [run.skip_reason or run.task.state for run in runs] == [
        "SUCCEEDED",
        "overlap",
        "RUNNING",
    ]
    assert shop.calls[0].run.params == {"n": 1}
    assert shop.calls[0].run.scheduled_time == runs[0].tick_time
    assert shop.client.get_schedule("s").definition.options["workflow"] == "slow"


def test_a_run_starts_the_workflows_that_follow_it_and_a_cycle_of_them_ends(shop):
    shop.client.put_workflow("first", [step("a")], on_success=["second"], on_failure=["alarm"])
    shop.client.put_workflow("second", [step("b")], on_success=["first"])
    shop.client.run_workflow("first", {"n": 1}, id="r")
    shop.advance(1)
    [second] = shop.client.get("r").run.followers
    assert shop.ran == ["r~a", f"{second}~b"]
    assert shop.calls[1].run.params == {"n": 1}
    [third] = shop.client.get(second).run.followers
    assert "first -> second -> first" in shop.client.get(third).error


def test_an_app_declares_a_workflow_whose_handlers_take_the_parameters_they_name():
    app = raftsched.App()

    @app.task(queue="bills", shards=2)
    def charge(month="none", currency="EUR"):
        return f"{month} {currency}"

    app.workflow("bill", [charge.step(payload={"currency": "USD"})], schedule={"cron": "@monthly"})
    with raftsched.testing.cluster(app) as cluster:
        run = cluster.client.run_workflow("bill", {"month": "May", "currency": "GBP", "other": 1})
        assert cluster.client.wait(run.id).result == {"charge": ["May USD"] * 2}
        assert cluster.client.wait(cluster.client.trigger_schedule("bill")).result == {
            "charge": ["none USD"] * 2
        }


def test_steps_and_shards_count_against_quotas(shop):
    shop.client.set_tenant("default", max_pending=10, max_stored_bytes=20_000)
    with pytest.raises(raftsched.QuotaExceeded, match="max_pending"):
        shop.client.run_workflow("w", steps=[step("a", shards=10)])
    with pytest.raises(raftsched.QuotaExceeded, match="max_stored_bytes"):
        shop.client.put_workflow("w", [step("a", payload={"value": "x" * 20_000})])
