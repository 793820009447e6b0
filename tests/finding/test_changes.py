"""Bulk changes of a group of dead letters, or of a range of time."""

import asyncio

import pytest

from raftsched import limits
from tests.finding.rig import FAILED, age, assert_findable, fill, finish_all, found, groups
from tests.gateway.rig import HOUR_S, on_cluster, seconds
from tests.gateway.services.test_bulk_changes import CANCEL, REPLAY, steps, tally
from tests.node.recovery.rig import assert_sound
from tests.node.splits.rig import split_to

PURGE = "BULK_OPERATION_PURGE"


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(limits, "BULK_STEP_TASKS", 2)


async def versions(rig):
    return {task.id: task.version for task in await rig.list_all()}


async def changed_since(rig, before):
    after = await versions(rig)
    return sorted(each for each in before if before[each] != after.get(each))


@pytest.mark.parametrize("operation", [REPLAY, PURGE])
@on_cluster(nodes=1)
async def test_a_change_takes_exactly_what_was_counted(rig, operation):
    await fill(rig, "old")
    await rig.skip(2 * HOUR_S)
    await fill(rig, "new")
    [group] = [each for each in await groups(rig) if each.error.startswith("Timeout")]
    chosen = {"error_group": group.id, "finished_since": age(HOUR_S)}
    counted = await steps(rig, operation, filter=chosen, dry_run=True)
    right = sorted(await found(rig, **chosen))
    assert sorted(each for step in counted for each in step.ids) == right
    assert 0 < len(right) < group.count
    # While someone reads the count, more fail, and those that were counted pass the age.
    await rig.skip(2 * HOUR_S)
    await fill(rig, "late")
    before = await versions(rig)
    done = await tally(rig, operation, filter=chosen, as_of_time=counted[-1].as_of_time)
    assert (done, await changed_since(rig, before)) == ((len(right), 0), right)
    await assert_findable(rig)


@on_cluster(nodes=1)
async def test_a_cancel_spares_what_was_made_after_the_count(rig):
    await rig.submit_all("abcde", delay=seconds(60))
    counted = await steps(rig, CANCEL, filter={"type": "job"}, dry_run=True)
    await asyncio.sleep(0.01)
    await rig.submit_all("fg", delay=seconds(60))
    await steps(rig, CANCEL, filter={"type": "job"}, as_of_time=counted[-1].as_of_time)
    assert await found(rig, state="STATE_SCHEDULED") == ["f", "g"]


@on_cluster(nodes=1, partitions=1)
async def test_a_replay_takes_each_task_once_though_it_fails_again_and_partitions_split(rig):
    await rig.submit_all(f"t{n}" for n in range(16))
    await finish_all(rig, "down")
    request = {"operation": REPLAY, "filter": {"error_group": (await groups(rig))[0].id}}
    count, token = 0, "first"
    while token:
        step = await rig.call("ChangeTasks", page_token=token, **request)
        count, token = count + step.changed_count, step.next_page_token
        await finish_all(rig, "down")
        if count == 4:
            await split_to(rig, 3)
    assert count == 16
    assert [len(task.attempts) for task in await rig.list_all()] == [2] * 16


@pytest.mark.parametrize("operation", [REPLAY, PURGE])
@on_cluster(nodes=1)
async def test_a_parent_counts_as_one_in_an_order_by_time(rig, operation):
    await rig.submit_all("abc", options={"shards": 3})
    await asyncio.sleep(0.5)
    await finish_all(rig, "down")
    await asyncio.sleep(0.5)
    assert len(await found(rig, state=FAILED)) == 12
    chosen = {"filter": {"finished_since": age(60)}}
    assert await tally(rig, operation, dry_run=True, **chosen) == (3, 0)
    assert await tally(rig, operation, **chosen) == (3, 0)
    await asyncio.sleep(0.5)
    assert await assert_findable(rig) == []
    await assert_sound(rig)
