"""Quotas, over several partitions and gateways."""

import asyncio
from collections import Counter

import pytest

import raftsched
from raftsched import limits
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.errors import QuotaExceeded
from tests.gateway.rig import on_cluster, seconds

SCHEDULE = {"type": "job", "every": seconds(3600)}


async def set_quotas(rig, **quotas):
    await rig.call("UpdateTenantSettings", settings=quotas)


async def outcomes(rig, ids, via=None, **fields):
    tasks = [{"id": each, "type": "job", **fields} for each in ids]
    results = (await rig.call("SubmitTasks", via, tasks=tasks)).results
    return [result.error.reason or "ok" for result in results]


async def flood(rig, prefix, **fields):
    """300 tasks, in 30 calls at once through all the gateways."""
    calls = [
        outcomes(
            rig,
            [f"{prefix}{n}-{m}" for m in range(10)],
            rig.running[n % len(rig.running)],
            **fields,
        )
        for n in range(30)
    ]
    return Counter(each for answers in await asyncio.gather(*calls) for each in answers)


async def refusal(submitting):
    with pytest.raises(QuotaExceeded) as caught:
        await submitting
    return caught.value


def home_leader(rig):
    return rig.leader_of(rig.running[0].node.router.partition_of("default", ""))


@on_cluster(partitions=6)
async def test_pending_tasks_fill_the_quota_exactly_whatever_the_gateway_or_partition(rig):
    await rig.submit("from-before")
    await set_quotas(rig, max_pending=101)
    assert await flood(rig, "a") == {"ok": 100, "QUOTA_MAX_PENDING": 200}
    error = await refusal(rig.submit("more"))
    assert (error.code, error.quota, error.retry_after.total_seconds()) == (8, "max_pending", 1)
    assert (await rig.call("SubmitTask", tenant="other", task={"type": "job"})).created
    [task] = await rig.lease(wait_s=1)
    await refusal(rig.submit("more"))
    await rig.complete(task)
    assert await flood(rig, "b") == {"ok": 1, "QUOTA_MAX_PENDING": 299}
    assert (await rig.call("GetHoldings")).pending == 101


@on_cluster(partitions=6)
async def test_a_quota_holds_across_the_loss_of_the_node_that_keeps_it(rig):
    await set_quotas(rig, max_pending=400)
    assert await flood(rig, "a") == {"ok": 300}
    home_leader(rig).kill()
    assert await flood(rig, "b") == {"ok": 100, "QUOTA_MAX_PENDING": 200}


@on_cluster(nodes=5, partitions=1)
async def test_quotas_and_defaults_hold_while_the_catalog_has_no_leader(rig):
    await set_quotas(rig, max_pending=1)
    await rig.call("UpdateQueueSettings", name="default", settings={"max_attempts": 9})
    await asyncio.sleep(0.1)
    rig.stop()
    for machine in rig.machines:
        machine.start()
        if replica := machine.node.replicas.groups.get(CATALOG):
            replica.receive = lambda _: None
    await rig.until(lambda: rig.leader_of(1))
    assert (await rig.submit("a")).options.max_attempts == 9
    await refusal(rig.submit("b"))
    assert rig.leader_of(CATALOG) is None


@on_cluster()
async def test_a_repeat_is_never_refused_and_uses_up_nothing(rig):
    await set_quotas(
        rig, max_pending=4, submit_rate={"count": 1, "period": seconds(3600), "burst": 4}
    )
    assert await outcomes(rig, "ab") == ["ok"] * 2
    assert await outcomes(rig, "abababcd") == ["ok"] * 8
    assert await outcomes(rig, "aeb") == ["ok", "QUOTA_MAX_PENDING", "ok"]
    assert await outcomes(rig, "a", payload=b"other") == ["ALREADY_EXISTS"]


@on_cluster()
async def test_copies_that_race_for_the_last_place_are_all_told_that_they_have_it(rig):
    await set_quotas(rig, max_pending=1)
    answers = await asyncio.gather(*(outcomes(rig, "aa", machine) for machine in rig.machines))
    assert answers == [["ok", "ok"]] * 3


@on_cluster()
async def test_debouncing_goes_on_at_the_pending_quota_but_counts_against_the_rate(rig):
    await set_quotas(
        rig, max_pending=1, submit_rate={"count": 1, "period": seconds(3600), "burst": 2}
    )

    async def replace(request_id):
        task = {"id": "a", "type": "job", "replace": True, "payload": request_id.encode()}
        return (await rig.call("SubmitTask", task=task, request_id=request_id)).task.generation

    assert [await replace(each) for each in "122"] == [1, 2, 2]
    error = await refusal(replace("3"))
    assert error.quota == "submit_rate"
    await rig.skip(error.retry_after.total_seconds())
    assert await replace("3") == 3


@on_cluster(partitions=6)
async def test_the_submit_rate_is_one_bucket_for_the_cluster(rig):
    await set_quotas(rig, submit_rate={"count": 50, "burst": 20})
    began, accepted = rig.loop.time(), 0
    for turn in range(8):
        accepted += (await flood(rig, f"{turn}-"))["ok"]
        allowed = 20 + 50 * (rig.loop.time() - began)
        assert allowed - 4 <= accepted <= allowed
        await asyncio.sleep(0.25)


@on_cluster()
async def test_waiting_as_long_as_told_is_enough_and_half_of_it_is_not(rig):
    await set_quotas(rig, submit_rate={"count": 1, "period": seconds(3)})
    await rig.submit("a")
    [result] = (await rig.call("SubmitTasks", tasks=[{"id": "b", "type": "job"}])).results
    wait_s = result.error.retry_delay.ToTimedelta().total_seconds()
    await asyncio.sleep(wait_s / 2)
    await refusal(rig.submit("b"))
    await asyncio.sleep(wait_s / 2)
    await rig.submit("b")


@on_cluster()
async def test_stored_bytes_are_freed_by_the_sweep_and_not_by_finishing(rig):
    size = 1000 + limits.TASK_OVERHEAD_BYTES
    task = {"payload": bytes(1000), "options": {"retention": seconds(60)}}
    await set_quotas(rig, max_stored_bytes=10 * size)
    assert await flood(rig, "a", **task) == {"ok": 10, "QUOTA_MAX_STORED_BYTES": 290}
    [leased] = await rig.lease(wait_s=1)
    assert await rig.complete(leased, result=b"past the quota") == ""
    assert (await rig.call("GetHoldings")).stored_bytes == 10 * size + 14
    assert (await refusal(rig.submit("b"))).retry_after is None
    await rig.skip(61)
    await asyncio.sleep(5)
    assert await outcomes(rig, ["b~~1", "b~~2"], **task) == ["ok", "QUOTA_MAX_STORED_BYTES"]


@on_cluster(partitions=6)
async def test_a_lane_counts_once_in_all_partitions_and_only_while_it_has_pending_tasks(rig):
    await set_quotas(rig, max_lanes=2)
    assert await flood(rig, "a", delay=seconds(3600)) == {"ok": 300}
    racing = [outcomes(rig, [f"b{n}"], type=f"type{n}") for n in range(12)]
    answers = [answer for [answer] in await asyncio.gather(*racing)]
    assert Counter(answers) == {"ok": 1, "QUOTA_MAX_LANES": 11}
    assert await outcomes(rig, "c", options={"priority": "PRIORITY_LOW"}) == ["QUOTA_MAX_LANES"]
    assert await outcomes(rig, "d", key="customer") == ["ok"]
    await rig.call("CancelTask", id=f"b{answers.index('ok')}")
    assert await outcomes(rig, "c", options={"queue": "other"}) == ["ok"]
    assert (await rig.call("GetHoldings")).lanes == 2


@on_cluster()
async def test_schedules_can_be_updated_at_the_quota_and_deleting_one_makes_room(rig):
    await set_quotas(rig, max_schedules=3)
    definitions = [{"name": f"s{number}", **SCHEDULE} for number in range(10)]
    results = (await rig.call("PutSchedules", definitions=definitions)).results
    assert Counter(each.error.reason for each in results) == {"": 3, "QUOTA_MAX_SCHEDULES": 7}
    kept = next(d for d, result in zip(definitions, results, strict=True) if result.effect)
    await rig.call("PutSchedule", definition={**kept, "payload": b"new"})
    await refusal(rig.call("PutSchedule", definition={"name": "new", **SCHEDULE}))
    await rig.call("DeleteSchedule", name=kept["name"])
    await rig.call("PutSchedule", definition={"name": "new", **SCHEDULE})


def test_accepted_work_goes_on_above_a_quota(app, cluster, client):
    client.put_schedule("s", "job", every=60, jitter=0)
    client.submit("job", {"fails": True}, id="dead")
    client.submit_many(raftsched.NewTask("job", delay=150) for _ in range(5))
    client.set_tenant("default", max_pending=1, max_stored_bytes=1, max_schedules=1)
    cluster.advance(1)
    client.replay_dead_letters(["dead"])
    with pytest.raises(raftsched.QuotaExceeded, match="max_pending of 1"):
        client.trigger_schedule("s")
    cluster.advance(180)
    assert len(app.ran) == 2 + 5 + 3
