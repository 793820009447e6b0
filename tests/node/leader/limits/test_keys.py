"""Limits for each task key, and the turns that keys take."""

import asyncio
from itertools import groupby

import pytest

from jepsen.simulator.audit import audit
from raftsched.core.catalog.settings import Limits, Rate
from raftsched.limits import HOUR_US
from raftsched.storage import keys
from tests.node.leader.limits.rig import (
    FOREVER_S,
    Crew,
    burst_of,
    names,
    on_cluster,
    peak,
    per_s,
    set_key_limits,
    set_queue,
    submit,
)


def by_key(runs):
    ordered = sorted(runs, key=lambda run: run.key)
    return {key: list(own) for key, own in groupby(ordered, lambda run: run.key)}


async def submit_keys(rig, count, each=1):
    tasks = [{"type": "job", "key": key} for key in names(count, "k") for _ in range(each)]
    await rig.call("SubmitTasks", tasks=tasks)


def stored(rig):
    """Each partition's state, which must not contradict itself."""
    groups = rig.running[0].node.replicas.groups
    states = [dict(group.store.freeze()) for number, group in groups.items() if number]
    assert [problem for state in states for problem in audit(state)] == []
    return states


def rows_of_keys(rig):
    kinds = keys.KEY_LANES, keys.KEY_STATES, keys.READY
    return [key for state in stored(rig) for key in state if key.startswith(kinds)]


@on_cluster()
async def test_each_key_has_its_own_concurrency_over_all_types_and_priorities(rig):
    await set_key_limits(rig, max_running=2)
    for key in "abc":
        await submit(rig, names(5), key=key)
        await submit(rig, names(5, "other"), key=key, type="other", priority="PRIORITY_HIGH")
    runs = await Crew(rig, 2, prefetch=20).starts(30)
    assert {key: peak(own) for key, own in by_key(runs).items()} == dict.fromkeys("abc", 2)
    assert [run.task.type for run in by_key(runs)["a"]] == ["other"] * 5 + ["job"] * 5
    await asyncio.sleep(0.5)
    assert rows_of_keys(rig) == []


@on_cluster()
async def test_each_key_has_its_own_rate_through_a_failover(rig):
    await set_key_limits(rig, rate=per_s(10, burst=3))
    await submit_keys(rig, 4, each=100)
    crew = Crew(rig, 2, work_s=0.01)
    await crew.starts(12)
    assert all(len(own) >= 18 for own in by_key(await crew.watch(2)).values())
    rig.leader_of(1).kill()
    await asyncio.sleep(3)
    assert len(await crew.watch(2)) >= 4 * 18
    assert all(burst_of(own, 10) <= 3 + 1 for own in by_key(crew.runs).values())


@on_cluster()
async def test_one_key_alone_reaches_a_high_limit_at_once(rig):
    await set_key_limits(rig, max_running=100)
    await submit(rig, names(300), key="only")
    crew = Crew(rig, slots=200, work_s=FOREVER_S)
    await crew.starts(100, within_s=0.1)
    assert await crew.watch(1) == []


@pytest.mark.parametrize("slots", [1, 12])
@on_cluster()
async def test_keys_take_turns_however_long_their_backlogs(rig, slots):
    await set_key_limits(rig, max_running=100)
    await submit(rig, names(3000), key="hog", due_s=-60)
    await submit_keys(rig, 5, each=20)
    runs = await Crew(rig, slots=slots, work_s=0.01).starts(60)
    assert all(8 <= len(own) <= 12 for own in by_key(runs).values())
    assert [run.task.id for run in by_key(runs)["hog"]][:8] == names(8, "hog~~t")


@on_cluster()
async def test_tasks_without_a_key_have_no_key_limit(rig):
    await set_key_limits(rig, max_running=1)
    await submit(rig, names(10))
    assert peak(await Crew(rig).starts(10)) == 10


@on_cluster()
async def test_a_queues_own_limit_holds_beside_its_key_limits(rig):
    await set_queue(rig, max_running=3, key_limits=Limits(max_running=2))
    await submit_keys(rig, 3, each=10)
    runs = await Crew(rig, 2).starts(30)
    assert peak(runs) == 3
    assert max(map(peak, by_key(runs).values())) <= 2


@on_cluster()
async def test_stored_tasks_come_under_key_limits_and_out_of_them_again(rig):
    await submit(rig, names(600), key="a")
    await submit(rig, names(5), key="b", due_s=2)
    await set_key_limits(rig, max_running=1)
    crew = Crew(rig, slots=1000, work_s=FOREVER_S)
    assert [run.key for run in await crew.watch(3)] == ["a", "b"]
    [queue] = (await rig.call("ListQueues")).queues
    assert (queue.queued, queue.running) == (603, 2)
    for task_id in "a~~t7", "b~~t3":
        await rig.call("CancelTask", id=task_id)
    await set_key_limits(rig, max_running=3)
    assert sorted(run.key for run in await crew.watch(1)) == ["a", "a", "b", "b"]
    stored(rig)
    await set_queue(rig)
    assert len(await crew.watch(1)) == 597
    for run in crew.runs:
        crew.workers[0].report(run.task)
    await asyncio.sleep(1)
    assert rows_of_keys(rig) == []


@on_cluster(nodes=1)
async def test_a_keys_rate_is_remembered_while_it_is_idle_and_then_swept(rig):
    await set_key_limits(rig, rate=Rate(1, HOUR_US, burst=1))
    await submit(rig, ["first"], key="a")
    await rig.complete(*await rig.lease(wait_s=1))
    await submit(rig, ["second"], key="a")
    assert await rig.lease(wait_s=1) == []
    await rig.skip(3600)
    await rig.complete(*await rig.lease(wait_s=1))
    assert len(rows_of_keys(rig)) == 1
    await rig.skip(3602)
    assert rows_of_keys(rig) == []


@on_cluster(nodes=1, partitions=1)
async def test_keys_are_neither_offered_nor_kept_in_memory(rig):
    await set_key_limits(rig, max_running=1)
    await submit_keys(rig, 2000)
    board = rig.running[0].node.replicas.groups[1].duties._board
    await asyncio.sleep(0.1)
    assert len(board.offers((0, 0, 0)).lanes) == len(board._latest) == 1
    assert len(by_key(await Crew(rig, slots=500, work_s=0).starts(2000))) == 2000


@on_cluster(nodes=1, partitions=1)
async def test_large_tasks_of_many_keys_are_leased_in_answers_that_fit(rig):
    await set_key_limits(rig, max_running=5)
    for key in names(30, "k"):
        await rig.submit("t", key=key, payload=bytes(250_000))
    await Crew(rig, slots=100).starts(30)
