"""Slow syncs give the cluster a capacity, since nothing else takes virtual time."""

import asyncio
import itertools
from collections import Counter

import pytest

from raftsched import limits
from raftsched.errors import ResourceExhausted
from raftsched.gateway.dispatch import dispatcher, work_stream
from raftsched.node.replication import proposals
from raftsched.v1.worker_service_pb2 import WorkRequest
from tests.gateway.rig import Worker, on_cluster, report_on, seconds

SYNC_S = 0.05
slow_disks = {"sync_delay_s": lambda: SYNC_S}


async def fate_of(call):
    try:
        answer = await call
    except ResourceExhausted as refusal:
        assert refusal.retryable and refusal.retry_after
        return refusal.reason
    results = getattr(answer, "results", None)
    return results[0].error.reason if results else ""


def schedule(rig, name, **fields):
    return {"name": name, "cron": "* * * * *", "jitter": seconds(0), "type": "tick", **fields}


async def terms(rig):
    status = await rig.status()
    return [group.term for group in (status.catalog, *status.partitions)]


def leader(rig):
    return rig.leader_of(1).node.replicas.groups[1].duties


@on_cluster(partitions=1, **slow_disks)
async def test_a_herd_of_schedules_runs_while_submissions_come_at_ten_times_capacity(
    rig, monkeypatch
):
    # Two entries of two calls for each sync: at most 80 calls a second.
    monkeypatch.setattr(proposals, "ENTRY_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_SUBMITTING_ITEMS", 400)
    count, before = 2000, await terms(rig)
    for start in range(0, count, 1000):
        definitions = [schedule(rig, f"s{n}") for n in range(start, start + 1000)]
        assert await fate_of(rig.call("PutSchedules", definitions=definitions)) == ""
    await rig.submit("long", type="long")
    holder = Worker(rig, "holder", types=["long"], lease_duration=seconds(1))
    worker = Worker(rig, types=["tick", "job"], slots=500, finishes=True)
    tick_us = (rig.now_us() // limits.MINUTE_US + 1) * limits.MINUTE_US
    await asyncio.sleep((tick_us - rig.now_us()) / limits.SECOND_US - 1)
    fates, accepted, refusal_waits_s = Counter(), [], []

    async def submit(number, via):
        tasks = [{"id": f"t{number}~~{n}", "type": "job", "payload": bytes(100)} for n in range(5)]
        began = rig.loop.time()
        fates[fate := await fate_of(rig.call("SubmitTasks", via, tasks=tasks))] += 1
        if fate:
            refusal_waits_s.append(rig.loop.time() - began)
        else:
            accepted.extend(task["id"] for task in tasks)

    flood = []
    for number, via in zip(range(4 * 800), itertools.cycle(rig.machines)):
        flood.append(asyncio.create_task(submit(number, via)))
        await asyncio.sleep(1 / 800)
    ticks = [task for task in worker.tasks if task.type == "tick"]
    assert len({task.id for task in ticks}) == count, "the herd ran while the flood was on"
    await asyncio.gather(*flood)
    assert fates["OVERLOADED"] > 8 * fates[""] > 0 and len(fates) == 2
    assert max(refusal_waits_s) < SYNC_S
    await rig.until(lambda: len(worker.receipts) == count + len(accepted))
    assert sorted(task.id for task in worker.tasks if task.type == "job") == sorted(accepted)
    assert (len(holder.tasks), holder.revocations) == (1, [])
    assert await terms(rig) == before


@on_cluster(partitions=1, **slow_disks)
async def test_leases_and_results_do_not_wait_behind_queued_submissions(rig):
    await rig.submit("urgent", type="urgent")
    flood = [
        asyncio.create_task(rig.submit(f"t{n}", payload=bytes(limits.MAX_PAYLOAD_BYTES)))
        for n in range(15)
    ]
    await rig.until(lambda: leader(rig).proposals.queued_bytes)
    [task] = await rig.lease(wait_s=1, types=["urgent"])
    assert await rig.complete(task) == ""
    assert leader(rig).proposals.queued_bytes > limits.MAX_PAYLOAD_BYTES
    await asyncio.gather(*flood)


@on_cluster(partitions=1, **slow_disks)
async def test_schedule_writes_are_refused_and_hold_up_no_tick(rig):
    await rig.call("PutSchedule", definition=schedule(rig, "fast", cron=None, every=seconds(1)))
    worker = Worker(rig, finishes=True)
    puts = [rig.call("PutSchedule", definition=schedule(rig, f"s{n}")) for n in range(300)]
    fates = Counter(await asyncio.gather(*map(fate_of, puts)))
    assert set(fates) == {"", "OVERLOADED"}
    listed = await rig.call("ListSchedules", page_size=1000)
    assert len(listed.schedules) == 1 + fates[""]
    assert len(worker.tasks) > 2
    assert max(worker.lateness_us()) < 10 * SYNC_S * limits.SECOND_US


@on_cluster(partitions=1, **slow_disks)
async def test_unary_completions_reach_the_leader_a_window_at_a_time(rig):
    reports = [{"task_id": f"t{n}", "outcome": "OUTCOME_SUCCEEDED"} for n in range(1000)]
    calls = [asyncio.create_task(rig.call("CompleteTasks", reports=reports)) for _ in range(12)]
    commands = []
    while not all(call.done() for call in calls):
        await asyncio.sleep(SYNC_S / 5)
        queue = leader(rig).proposals
        commands.append(len(queue._queued) + sum(map(len, queue._in_flight.values())))
    assert max(commands) == dispatcher.REPORTS_AT_ONCE // len(reports)
    assert {r.error.reason for call in calls for r in call.result().receipts} == {"STALE_TOKEN"}


@on_cluster(nodes=1, partitions=1)
async def test_a_flood_of_one_kind_of_call_leaves_room_for_the_others(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_CALLS", 20)
    await rig.submit("t")
    waits = [asyncio.create_task(rig.call("WaitTask", id="t")) for _ in range(20)]
    await asyncio.sleep(0.1)
    with pytest.raises(ResourceExhausted, match="too many WaitTask calls"):
        await rig.call("WaitTask", id="t")
    [task] = await rig.lease()
    await rig.complete(task)
    await asyncio.gather(*waits)
    await rig.call("WaitTask", id="t")


@on_cluster(partitions=1)
async def test_waits_that_callers_abandon_do_not_pile_up_at_the_leader(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITERS", 5)
    await rig.submit("t")
    via = rig.other_than(rig.leader_of(1))
    for _ in range(5):
        wait = asyncio.create_task(rig.call("WaitTask", via, id="t"))
        await asyncio.sleep(0.1)
        wait.cancel()
    with pytest.raises(ResourceExhausted):
        await rig.call("WaitTask", via, id="t")


def open_stream(rig, send):
    requests = asyncio.Queue()
    requests.put_nowait(WorkRequest(hello={"worker": {"session_id": "w"}}, capacity={"slots": 500}))
    return requests, asyncio.create_task(rig.machines[0].work(requests.get, send))


@on_cluster(nodes=1, partitions=1)
async def test_a_worker_that_stops_reading_is_leased_little_more(rig):
    for number in range(100):
        await rig.submit(f"t{number}", payload=bytes(limits.MAX_PAYLOAD_BYTES))
    is_reading, received = asyncio.Event(), []

    async def read_slowly(response):
        await is_reading.wait()
        received.extend(response.tasks)

    _, stream = open_stream(rig, read_slowly)
    await asyncio.sleep(1)
    [queue] = (await rig.call("ListQueues")).queues
    most_bytes = work_stream.MAX_UNSENT_BYTES + limits.ANSWER_BUDGET_BYTES
    assert 0 < queue.running * limits.MAX_PAYLOAD_BYTES <= most_bytes
    is_reading.set()
    await rig.until(lambda: len(received) == 100)
    stream.cancel()


@on_cluster(nodes=1, partitions=1, **slow_disks)
async def test_large_results_are_read_no_faster_than_they_are_committed(rig, monkeypatch):
    monkeypatch.setattr(work_stream, "MAX_OPEN_BYTES", 4 * limits.MIB)
    await rig.submit_all(f"t{n}" for n in range(100))
    tasks, receipts = [], []

    async def read(response):
        tasks.extend(response.tasks)
        receipts.extend(response.receipts)

    requests, stream = open_stream(rig, read)
    await rig.until(lambda: len(tasks) == 100)
    for task in tasks:
        report = report_on(task, result=bytes(limits.MAX_RESULT_BYTES))
        requests.put_nowait(WorkRequest(reports=[report]))
    await asyncio.sleep(SYNC_S / 2)
    taken = 100 - requests.qsize()
    assert taken == work_stream.MAX_OPEN_BYTES // limits.MAX_RESULT_BYTES + 1
    await rig.until(lambda: len(receipts) == 100)
    stream.cancel()
