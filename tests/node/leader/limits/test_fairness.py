"""Who goes next when the workers are too few, and the slots that are kept for critical work."""

import asyncio

import pytest

from raftsched.errors import InvalidArgument
from raftsched.node.leader.leasing import offers
from raftsched.node.leader.leasing.messages import NO_VERSION
from tests.gateway.rig import lease_of, outcome_name
from tests.node.leader.limits.rig import (
    FOREVER_S,
    Crew,
    names,
    on_cluster,
    per_s,
    set_queue,
    set_tenant,
    set_type,
    submit,
    tally,
)

SLOTS = pytest.mark.parametrize("slots", [1, 40])
CRITICAL, HIGH, LOW = "PRIORITY_CRITICAL", "PRIORITY_HIGH", "PRIORITY_LOW"


@SLOTS
@on_cluster()
async def test_tenants_that_share_a_worker_get_turns_by_weight(rig, slots):
    await set_tenant(rig, "b", weight=3)
    for queue in "pq":  # More queues, older tasks and a higher priority earn it nothing.
        await submit(rig, names(200, queue), tenant="a", queue=queue, due_s=-60, priority=HIGH)
    await submit(rig, names(200), tenant="b", queue="p")
    crew = Crew(rig, tenants=["a", "b"], queues=["p", "q"], slots=slots, work_s=0.01)
    assert abs(tally(await crew.starts(160), lambda task: task.tenant)["b"] - 120) <= 6


@SLOTS
@on_cluster()
async def test_a_workers_queues_get_turns_by_weight(rig, slots):
    await set_queue(rig, "b", weight=3)
    await submit(rig, names(200, "a"), queue="a", due_s=-60, priority=HIGH)
    await submit(rig, names(200, "b"), queue="b")
    runs = await Crew(rig, queues=["a", "b"], slots=slots, work_s=0.01).starts(160)
    assert abs(tally(runs, lambda task: task.options.queue)["b"] - 120) <= 6


@on_cluster()
async def test_a_queues_types_get_turns_by_weight_within_a_priority_even_by_plain_calls(rig):
    await set_type(rig, "b", weight=3)
    await submit(rig, names(50, "a"), type="a", due_s=-60)
    await submit(rig, names(50, "b"), type="b")
    await submit(rig, names(50, "c"), type="c", due_s=-90, priority=LOW)
    await submit(rig, names(4, "d"), type="d", priority=HIGH)
    await asyncio.sleep(0.1)
    types = [task.type for _ in range(44) for task in await rig.lease(wait_s=1)]
    assert types[:4] == ["d"] * 4
    assert abs(types.count("b") - 30) <= 1 and "c" not in types


@on_cluster()
async def test_a_queue_that_was_idle_has_saved_up_no_turns(rig):
    await submit(rig, names(300, "a"), queue="a")
    crew = Crew(rig, queues=["a", "b"], slots=1, work_s=0.01)
    await crew.starts(100)
    await submit(rig, names(100, "b"), queue="b")
    shares = tally(await crew.watch(0.5), lambda task: task.options.queue)
    assert abs(shares["a"] - shares["b"]) <= 2 < shares["b"]


@on_cluster()
async def test_a_limited_queue_keeps_its_rate_beside_a_prefetched_backlog(rig):
    await set_queue(rig, "limited", rate=per_s(10, burst=2))
    await submit(rig, names(100, "l"), queue="limited")
    await submit(rig, names(3000))
    crew = Crew(rig, queues=["default", "limited"], slots=4, prefetch=8, work_s=0.02)
    shares = tally(await crew.watch(3), lambda task: task.options.queue)
    assert shares["limited"] >= 27 and shares["default"] >= 400


@pytest.mark.parametrize("max_running", [0, 2])
@on_cluster(partitions=6)
async def test_lower_priorities_stop_starting_soon_after_a_higher_one_is_ready(rig, max_running):
    await set_queue(rig, max_running=max_running)
    await submit(rig, rig.ids_in(1, 300), priority=LOW, due_s=-60)
    crew = Crew(rig, 3, slots=2, work_s=0.05)
    await crew.starts(10)
    await submit(rig, names(40, "high"), priority=HIGH)
    ready_s, runs = rig.loop.time(), await crew.watch(2)
    high = [run for run in runs if run.task.id.startswith("high")]
    overtaking = [run for run in runs if run not in high and run.began_s < high[-7].began_s]
    assert len(high) == 40
    assert [run.task.id for run in overtaking if run.began_s > ready_s + 0.02] == []


@on_cluster()
async def test_reserved_slots_are_for_critical_tasks_only(rig):
    await submit(rig, names(20), priority=HIGH)
    crew = Crew(rig, slots=5, reserved=2, work_s=FOREVER_S)
    assert len(await crew.watch(1)) == 3
    await submit(rig, names(5, "critical"), priority=CRITICAL)
    await asyncio.sleep(1)
    [worker], critical = crew.workers, crew.runs[3:]
    assert [run.task.id[:-1] for run in critical] == ["critical"] * 2
    worker.hang_up()
    assert await crew.watch(1) == []
    worker.report(crew.runs[0].task)  # An ordinary slot takes critical work too.
    assert [run.task.id[:-1] for run in await crew.watch(1)] == ["critical"]


@on_cluster()
async def test_a_shared_worker_keeps_its_tenants_equal_ids_apart(rig):
    for tenant in "abc":
        await submit(rig, ["same"], tenant=tenant)
    crew = Crew(rig, tenants=["a", "b"], work_s=FOREVER_S)
    leased = {run.task.tenant: run.task for run in await crew.starts(2)}
    [worker] = crew.workers
    [listed] = (await rig.call("ListWorkers", tenant="a")).workers
    assert (listed.worker.tenant, listed.worker.tenants, listed.leased) == ("a", [], 1)
    # Whoever may work for one of its tenants cannot take over the session.
    assert await rig.lease(5, tenant="a", session_id=listed.worker.session_id) == []

    await rig.call("CancelTask", tenant="b", id="same")
    await rig.until(lambda: worker.revocations)
    assert [(each.tenant, outcome_name(each)) for each in worker.revocations] == [
        ("b", "CANCELLED")
    ]
    leases = [{**lease_of(task), "tenant": tenant} for tenant, task in leased.items()]
    session_id = listed.worker.session_id
    beat = await rig.call("Heartbeat", tenants=["b", "a"], session_id=session_id, leases=leases)
    assert [each.tenant for each in beat.revocations] == ["b"]

    worker.report(leased["a"], tenant="a")
    await rig.until(lambda: worker.receipts)
    assert [(each.tenant, each.HasField("error")) for each in worker.receipts] == [("a", False)]
    assert len(crew.runs) == 2


@on_cluster(nodes=1)
async def test_a_worker_cannot_speak_for_a_tenant_that_it_does_not_serve(rig):
    lease = {"task_id": "t", "fencing_token": 1, "tenant": "c"}
    with pytest.raises(InvalidArgument, match="one of the worker's"):
        await rig.call("Heartbeat", tenants=["a", "b"], session_id="s", leases=[lease])
    with pytest.raises(InvalidArgument, match="not both"):
        await rig.lease(tenant="a", tenants=["b", "c"])


@on_cluster(nodes=1, partitions=1)
async def test_many_lanes_reach_a_gateway_a_page_at_a_time(rig):
    count = 3 * offers.LANES_AN_ANSWER
    await rig.call("SubmitTasks", tasks=[{"type": type} for type in names(count)])
    first = rig.running[0].node.replicas.groups[1].duties._board.offers(NO_VERSION)
    assert (len(first.lanes), first.has_more) == (offers.LANES_AN_ANSWER, True)
    assert len(await rig.lease(types=[f"t{count - 1}"])) == 1


@on_cluster(nodes=1, partitions=1)
async def test_no_lane_is_missed_when_emptied_ones_are_forgotten(rig):
    count = 2 * offers.MAX_EMPTIED_LANES + 100
    await rig.call("SubmitTasks", tasks=[{"type": type} for type in names(count)])
    runs = await Crew(rig, slots=300, work_s=0).starts(count)
    assert len(tally(runs, lambda task: task.type)) == count
    assert rig.running[0].node.replicas.groups[1].duties._board._era > 0
