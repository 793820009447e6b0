"""Order by key on real nodes, with workers on streams, failovers, splits and restores."""

import asyncio
import itertools

import pytest

from jepsen.simulator.backups import Backup
from raftsched.core.ordering import commands
from raftsched.core.splits import division
from raftsched.gateway.routing import scatter
from raftsched.node.leader import ordering, sizing
from tests.gateway.dispatch.test_credit import commits, idle_worker
from tests.gateway.rig import HOUR_S, Worker, seconds
from tests.node.leader.limits.rig import Crew, names, on_cluster, peak, submit
from tests.node.monitoring.test_alerts import Pager
from tests.node.monitoring.test_explanations import why
from tests.node.monitoring.test_metrics import Scrape
from tests.node.recovery.rig import assert_sound, new_cluster
from tests.node.splits.rig import assert_divided, split_to

KEYS = names(8, "k")


async def set_queue(rig, **settings):
    mask = {"paths": list(settings)}
    await rig.call("UpdateQueueSettings", name="default", settings=settings, update_mask=mask)


def countdown(count):
    """Ids that sort against the order in which they are submitted."""
    return names(count)[::-1]


def by_key(task_ids):
    found = {}
    for key, name in (each.split("~~") for each in task_ids):
        found.setdefault(key, []).append(name)
    return found


def started(crew):
    return by_key(run.task.id for run in crew.runs)


def leader_of_key(rig, key):
    return rig.leader_of(rig.running[0].node.router.partition_of("default", key))


async def errors_of(rig, tasks):
    tasks = [{"type": "job", **each} for each in tasks]
    return [each.error.reason for each in (await rig.call("SubmitTasks", tasks=tasks)).results]


@pytest.mark.parametrize("limits", [{}, {"key_max_running": 3}, {"max_running": 5}], ids=str)
@on_cluster()
async def test_fifty_tasks_of_a_key_never_overlap_and_are_all_listed(rig, limits):
    await set_queue(rig, ordered=True, **limits)
    crew = Crew(rig, 3, work_s=0.02, slots=10)
    await submit(rig, countdown(50), key="a")
    await crew.starts(10)
    assert len(await rig.list_all(key="a")) == 50
    await crew.starts(50)
    assert (started(crew), peak(crew.runs)) == ({"a": countdown(50)}, 1)


@on_cluster()
async def test_a_task_waits_for_one_that_is_due_later_and_a_cancel_frees_it_at_once(rig):
    await set_queue(rig, ordered=True)
    worker = Worker(rig)
    await rig.submit("A", key="k", delay=seconds(HOUR_S))
    await rig.submit("B", key="k", options={"priority": "PRIORITY_HIGH"})
    await rig.submit("C", key="other")
    await asyncio.sleep(1)
    answer = await rig.call("ExplainTask", id="k~~B")
    assert (worker.ids, answer.blockers) == (["other~~C"], ["k~~A"])
    assert (await why(rig, "k~~B"))[0] == "EARLIER_TASK"
    assert "behind k~~A, the first of the 2 tasks of key k, which is SCHEDULED" in answer.message
    await rig.call("CancelTask", id="k~~A")
    assert (await worker.gets(2, within_s=0.1))[1].id == "k~~B"


@on_cluster()
async def test_a_cancelled_handler_that_still_runs_is_waited_for_and_named(rig):
    await set_queue(rig, ordered=True)
    worker = Worker(rig)
    await submit(rig, ["1", "2"], key="k")
    [first] = await worker.gets(1)
    await rig.call("CancelTask", id=first.id)
    await asyncio.sleep(2)
    message = "it is next for key k, once these have stopped: k~~1"
    assert (worker.ids, await why(rig, "k~~2")) == (["k~~1"], ("EARLIER_TASK", message))
    worker.report(first, "CANCELLED")
    await worker.gets(2)


@on_cluster(partitions=1)
async def test_each_task_of_a_busy_key_takes_one_commit(rig):
    await set_queue(rig, ordered=True)
    worker = await idle_worker(rig, finishes=True)
    before = commits(rig)
    await submit(rig, countdown(40), key="a")
    await rig.reaches("a~~t0", "SUCCEEDED")
    assert by_key(worker.ids) == {"a": countdown(40)}
    assert commits(rig) - before == 2 + 40  # The others are the submission and the first lease.


@on_cluster()
async def test_a_failover_and_a_lost_lease_keep_the_order(rig):
    await set_queue(rig, ordered=True)
    await submit(rig, countdown(20), key="a")
    lost = Worker(rig, "lost", lease_duration=seconds(1))
    await lost.gets(1)
    lost.kill()
    crew = Crew(rig, 3, work_s=0.05)
    await crew.starts(5)
    leader_of_key(rig, "a").kill()
    await crew.starts(20)
    assert (started(crew), peak(crew.runs)) == ({"a": countdown(20)}, 1)


@on_cluster()
async def test_a_held_key_is_explained_counted_and_alerted_on_until_it_is_replayed(rig):
    pager = await Pager.on(rig)
    await set_queue(rig, ordered=True)
    await submit(rig, ["1", "2", "3"], key="k")
    await rig.complete((await rig.lease(wait_s=1))[0], "FAILED_PERMANENTLY")
    advice = "replay, purge or replace it"
    assert [await why(rig, each) for each in ("k~~1", "k~~3")] == [
        ("KEY_HELD", f"it holds key k, with 2 tasks behind it: {advice}"),
        ("KEY_HELD", f"key k is held by the dead letter k~~1: {advice}"),
    ]
    [queue] = (await rig.call("GetActivity")).queues
    assert (queue.held_keys, queue.held_by) == (1, ["k~~1"])
    assert (await rig.call("GetActivity", tenant="another")).queues == []
    scrape = await Scrape.of(rig)
    assert (scrape.sum("held_keys"), scrape.sum("tasks", state="queued")) == (1, 2)
    await pager.hears("held_keys")
    assert pager.told("held_keys") == [("firing", "the dead letter k~~1 holds its key")]
    assert pager.told("late") == []
    worker = Worker(rig, finishes=True)
    await rig.call("ReplayDeadLetters", ids=["k~~1"])
    await pager.hears("held_keys", "resolved")
    assert worker.ids == ["k~~1", "k~~2", "k~~3"]


@on_cluster()
async def test_continue_frees_the_keys_that_are_held_already(rig):
    await set_queue(rig, ordered=True)
    await submit(rig, ["1", "2"], key="k")
    await rig.complete((await rig.lease(wait_s=1))[0], "FAILED_PERMANENTLY")
    await set_queue(rig, on_dead_letter="ON_DEAD_LETTER_CONTINUE")
    assert [each.id for each in await rig.lease(wait_s=1)] == ["k~~2"]
    assert await why(rig, "k~~1") == ("UNSPECIFIED", "")


@on_cluster(partitions=1)
async def test_a_backlog_is_sorted_even_through_a_failover_and_freed_again(rig, monkeypatch):
    for module in commands, ordering:
        monkeypatch.setattr(module, "STEP_TASKS", 3)
    for key in KEYS:
        await submit(rig, countdown(6)[:3], key=key, priority="PRIORITY_LOW")
        await submit(rig, countdown(6)[3:], key=key, priority="PRIORITY_HIGH")
    await set_queue(rig, ordered=True)
    rig.leader_of(1).kill()
    crew = Crew(rig, work_s=1, slots=50)
    await crew.starts(4 * len(KEYS))
    assert started(crew) == dict.fromkeys(KEYS, countdown(6)[:4])
    await set_queue(rig, ordered=False)
    await crew.starts(6 * len(KEYS), within_s=0.5)


@on_cluster(partitions=1)
async def test_splits_and_a_restore_keep_places_and_held_keys(rig, monkeypatch):
    monkeypatch.setattr(division, "STEP_ROWS", 3)
    await set_queue(rig, ordered=True)
    await submit(rig, ["1", "2"], key="held")
    await rig.complete((await rig.lease(wait_s=1))[0], "FAILED_PERMANENTLY")
    for key in KEYS:
        await submit(rig, countdown(6)[:4], key=key)
    await split_to(rig, 2)
    for key in KEYS:
        await submit(rig, countdown(6)[4:], key=key)
    backup = await Backup.take(rig.send)
    crew = Crew(rig, work_s=0.2)
    await split_to(rig, 4)
    await crew.starts(6 * len(KEYS))
    assert started(crew) == dict.fromkeys(KEYS, countdown(6))
    await assert_divided(rig)
    async with new_cluster(partitions=2) as new:
        await backup.restore(new.send)
        for key in KEYS:
            await submit(new, ["new"], key=key)
        crew = Crew(new, work_s=0.01)
        await crew.starts(7 * len(KEYS))
        assert started(crew) == {key: [*countdown(6), "new"] for key in KEYS}
        assert (await why(new, "held~~2"))[0] == "KEY_HELD"
        await assert_sound(new)


@on_cluster(nodes=1)
async def test_a_call_keeps_its_order_when_a_task_depends_on_one_in_another_partition(rig):
    await set_queue(rig, ordered=True)
    tasks = [{"id": "x"}, {"id": "1", "key": "k", "depends_on": ["x"]}, {"id": "2", "key": "k"}]
    assert await errors_of(rig, tasks) == [""] * 3
    worker = Worker(rig, finishes=True)
    assert [each.id for each in await worker.gets(3)] == ["x", "k~~1", "k~~2"]


@pytest.mark.parametrize("parted_by", ["nobody", "the gateway", "the leader"])
@pytest.mark.parametrize("ordered", [True, False])
@on_cluster(nodes=1, partitions=1)
async def test_no_task_overtakes_one_that_a_quota_refuses(rig, ordered, parted_by, monkeypatch):
    if parted_by == "the gateway":
        monkeypatch.setattr(scatter, "COMMAND_ITEMS", 1)
    elif parted_by == "the leader":
        monkeypatch.setattr(sizing, "PART_BYTES", 1)
    await set_queue(rig, ordered=ordered)
    await rig.call("UpdateTenantSettings", settings={"max_stored_bytes": 50_000})
    await rig.submit("stored")
    large = {"id": "2", "key": "k", "payload": b'"%b"' % (b"x" * 60_000)}
    tasks = [{"id": "1", "key": "k"}, large, {"id": "stored"}, {"id": "3", "key": "k"}]
    over = "QUOTA_MAX_STORED_BYTES"
    expected = ["", over, "", over * ordered, ""]
    assert await errors_of(rig, [*tasks, {"id": "1", "key": "other"}]) == expected


@on_cluster(nodes=1)
async def test_a_task_that_is_refused_for_good_holds_nothing_up(rig):
    await set_queue(rig, ordered=True)
    await rig.submit("1", key="k")
    tasks = [{"id": "1", "key": "k", "payload": b"2"}, {"id": "2", "key": "k"}]
    assert list(map(bool, await errors_of(rig, tasks))) == [True, False]


@on_cluster(nodes=1)
async def test_an_answer_names_the_queues_that_order_its_tasks(rig):
    await set_queue(rig, ordered=True)
    for key, queue in itertools.product(["", "k"], ["default", "other"]):
        tasks = [{"type": "job", "key": key, "options": {"queue": queue}}]
        answer = await rig.call("SubmitTasks", tasks=tasks)
        assert answer.ordered_queues == ["default"] * (key == "k" and queue == "default")
