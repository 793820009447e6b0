import re
from collections import Counter
from datetime import timedelta

import pytest

import raftsched
from raftsched import context
from raftsched.testing import CrashFailure, explore

app = raftsched.App()
effects = Counter()


def charge(is_safe: bool):
    if is_safe:
        effects[context().idempotency_key] = 1
    else:
        effects["charge"] += 1


@app.task
def plain(is_safe: bool):
    charge(is_safe)


@app.batch(max_size=2)
def batch(safeties: list[bool]):
    for is_safe, item in zip(safeties, context().items, strict=True):
        effects[item.idempotency_key] = 1 if is_safe else effects[item.idempotency_key] + 1


@app.task
def fulfil(is_safe: bool):
    ctx = context()
    ctx.step("charge", charge, True)
    ctx.sleep(timedelta(days=3))
    try:
        ctx.step("charge", charge, is_safe)
    except Exception:
        effects["refund"] += 1
    ctx.join([ctx.start(plain.new_task(True))])


@app.task
async def fulfil_async(is_safe: bool):
    await context().step_async("charge", charge, is_safe)


def scenario_of(handler, is_safe, tasks=1, total=1):
    def scenario(cluster):
        submitted = [handler.submit(is_safe) for _ in range(tasks)]
        cluster.advance(timedelta(days=4))
        assert {cluster.client.get(each.id).state for each in submitted} == {"SUCCEEDED"}
        assert effects.total() == total

    return scenario


def test_every_point_of_a_safe_function_is_tried():
    runs = []
    points = explore(
        app, scenario_of(fulfil, True, total=3), reset=lambda: runs.append(effects.clear())
    )
    assert points == [
        "fulfil:step:charge",
        "fulfil:suspension",
        "fulfil:step:charge#2",
        "fulfil:suspension#2",
        "plain:result",
        "fulfil:result",
    ]
    assert len(runs) == 1 + len(points)


@pytest.mark.parametrize(
    ("handler", "tasks", "total", "point"),
    [
        (plain, 1, 1, "plain:result"),
        (batch, 2, 2, "batch:result"),
        (fulfil, 1, 3, "fulfil:step:charge#2"),
        (fulfil_async, 1, 1, "fulfil_async:step:charge"),
    ],
)
def test_an_effect_that_is_not_safe_to_repeat_is_found_and_run_alone(handler, tasks, total, point):
    assert point in explore(app, scenario_of(handler, True, tasks, total), reset=effects.clear)
    scenario = scenario_of(handler, False, tasks, total)
    with pytest.raises(CrashFailure, match=re.escape(f"only={point!r}")) as failure:
        explore(app, scenario, reset=effects.clear)
    assert failure.value.point == point and isinstance(failure.value.__cause__, AssertionError)
    runs = []
    with pytest.raises(CrashFailure, match=re.escape(f"dies at {point}, when")):
        explore(app, scenario, reset=lambda: runs.append(effects.clear()), only=point)
    assert len(runs) == 1


def test_a_fake_that_is_not_reset_is_not_blamed_on_a_crash():
    effects.clear()
    with pytest.raises(AssertionError, match=r"run again with no crash\. Reset your fakes"):
        explore(app, scenario_of(plain, True))


def test_a_scenario_that_differs_from_run_to_run_is_refused():
    handlers = iter([plain, fulfil_async])
    with pytest.raises(AssertionError, match="reached plain:result, and a later one did not"):
        explore(app, lambda cluster: cluster.client.wait(next(handlers).submit(True).id, 60))


def test_a_failure_without_a_crash_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError) as failure:
        explore(app, lambda cluster: 1 / 0)
    assert "no worker dies" in failure.value.__notes__[-1]


def test_a_scenario_that_could_show_nothing_is_refused():
    with pytest.raises(raftsched.InvalidArgument, match="runs no handler"):
        explore(app, lambda cluster: plain.submit(True))
    with pytest.raises(raftsched.InvalidArgument, match="no point 'typo'; it has plain:result"):
        explore(app, scenario_of(plain, True), reset=effects.clear, only="typo")


def test_an_async_scenario_may_fail_by_pytest():
    async def scenario(cluster):
        effects.clear()
        await plain.wait_async(await plain.submit_async(False), 60)
        if effects.total() > 1:
            pytest.fail("charged twice")

    with pytest.raises(CrashFailure, match="charged twice"):
        explore(app, scenario)
