import asyncio

import pytest

from raftsched import limits
from tests.gateway.rig import HOUR_S, lease_of, on_cluster, outcome_name, report_on, seconds


@on_cluster()
async def test_each_call_of_a_lease_may_go_to_another_node(rig):
    first, second, third = rig.machines
    await rig.submit("t", payload=b"in")
    [task] = await rig.lease(via=first, session_id="s", name="bare", lease_duration=seconds(1))
    assert (task.payload, task.attempt, task.options.max_attempts) == (b"in", 1, 4)
    for _ in range(10):
        await asyncio.sleep(0.3)
        beat = await rig.call("Heartbeat", second, session_id="s", leases=[lease_of(task)])
        assert not beat.revocations
    assert await rig.complete(task, via=third, result=b"out") == ""
    assert await rig.complete(task, via=first, result=b"out") == ""
    assert await rig.complete(task, via=first, result=b"other") == "STALE_TOKEN"
    done = await rig.get("t")
    assert (done.result, done.attempts[0].worker) == (b"out", "bare")


@on_cluster()
async def test_a_long_poll_answers_when_a_task_is_due_or_the_wait_is_over(rig):
    began = rig.loop.time()
    assert await rig.lease(wait_s=2) == []
    assert rig.loop.time() - began == pytest.approx(2, abs=0.05)
    due = rig.after(12)  # longer than an idle session lasts
    await rig.submit("t", scheduled_time=due)
    assert len(await rig.lease(wait_s=30)) == 1
    assert 0 <= rig.now_us() - due.ToMicroseconds() < 20_000


@on_cluster(nodes=1)
async def test_a_long_poll_is_cut_to_the_deadline(rig):
    began = rig.loop.time()
    assert not (await rig.call("LeaseTasks", timeout_s=2)).tasks
    assert 1 < rig.loop.time() - began < 2


@pytest.mark.parametrize("node", range(3))
@on_cluster()
async def test_a_repeated_call_gets_the_same_leases_at_any_node(rig, node):
    await rig.submit_all([id for partition in (1, 2, 3) for id in rig.ids_in(partition, 2)])
    leased = await rig.lease(6, session_id="s")
    await rig.submit_all(f"later{number}" for number in range(20))
    again = await rig.lease(6, via=rig.machines[node], session_id="s")
    assert len(leased) == 6
    assert sorted((t.id, t.fencing_token) for t in again) == sorted(
        (t.id, t.fencing_token) for t in leased
    )


@pytest.mark.parametrize("partition", [1, 2, 3])
@on_cluster()
async def test_a_nodes_first_call_gets_the_most_urgent_task_of_any_partition(rig, partition):
    await rig.submit_all(f"normal{number}" for number in range(20))
    [urgent] = rig.ids_in(partition)
    await rig.submit(urgent, options={"priority": "PRIORITY_HIGH"})
    assert [task.id for task in await rig.lease()] == [urgent]


@on_cluster(nodes=1)
async def test_a_heartbeat_names_the_leases_that_have_ended(rig):
    await rig.submit_all(["cancelled", "lost"])
    leases = [lease_of(t) for t in await rig.lease(2, session_id="s", lease_duration=seconds(1))]
    await rig.call("CancelTask", id="cancelled")
    await asyncio.sleep(2)
    ended = (await rig.call("Heartbeat", session_id="s", leases=leases)).revocations
    assert {each.task_id: outcome_name(each) for each in ended} == {
        "cancelled": "CANCELLED",
        "lost": "LEASE_LOST",
    }


@on_cluster(nodes=1, partitions=1)
async def test_heartbeats_keep_a_lease_for_hours(rig):
    await rig.submit("t", options={"timeout": seconds(0)})
    [task] = await rig.lease(session_id="s")
    for _ in range(60):
        await rig.skip(HOUR_S / 10)
        await rig.call("Heartbeat", session_id="s")
    assert await rig.complete(task) == ""


@on_cluster(nodes=1)
async def test_a_large_result_makes_a_dead_letter_and_a_long_error_is_cut(rig):
    await rig.submit_all(["result", "error"])
    tasks = {task.id: task for task in await rig.lease(2)}
    await rig.complete(tasks["result"], result=bytes(limits.MAX_RESULT_BYTES + 1))
    await rig.complete(tasks["error"], "FAILED", error="€" * limits.MAX_ERROR_BYTES)
    assert await rig.state("result") == "FAILED"
    assert f"the limit is {limits.MAX_RESULT_BYTES}" in (await rig.get("result")).error
    assert (await rig.get("error")).error == "€" * (limits.MAX_ERROR_BYTES // 3)


@on_cluster(nodes=1)
async def test_a_report_counts_only_in_its_own_tenant(rig):
    await rig.submit("t")
    [task] = await rig.lease()
    answer = await rig.call("CompleteTasks", tenant="acme", reports=[report_on(task)])
    assert answer.receipts[0].error.reason == "STALE_TOKEN"
    assert await rig.state("t") == "RUNNING"


@on_cluster(nodes=1, partitions=12)
async def test_a_lease_of_large_payloads_fits_in_one_answer(rig):
    for batch in range(4):
        ids = [f"t{batch}-{number}" for number in range(15)]
        await rig.submit_all(ids, payload=bytes(limits.MAX_PAYLOAD_BYTES))
    leased = []
    while tasks := await rig.lease(100):
        leased += tasks
    assert len({task.id for task in leased}) == len(leased) == 60
