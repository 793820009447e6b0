import asyncio
from unittest import mock

import pytest

from raftsched.errors import NotFound, Unavailable
from raftsched.limits import DAY_US, MILLISECOND_US, SECOND_US
from raftsched.node.environment import Tuning
from raftsched.storage.keys import BUCKET_MS
from raftsched.timing.wheel import TimingWheel
from tests.gateway.rig import DAY_S, HOUR_S, Worker, on_cluster, seconds


async def submit_spread(rig, count, first_s, step_s, via=None):
    tasks = [
        {"id": f"t{n:04}", "type": "job", "scheduled_time": rig.after(first_s + n * step_s)}
        for n in range(count)
    ]
    await rig.call("SubmitTasks", via, tasks=tasks)


def assert_on_time(worker, within_ms=20):
    assert 0 <= min(worker.lateness_us()) <= max(worker.lateness_us()) < within_ms * 1000


@pytest.mark.parametrize("offset_us", [0, 250, 500, 750])
@on_cluster(nodes=1, partitions=1)
async def test_rounding_to_milliseconds_takes_no_lease_past_the_lead(rig, offset_us):
    Worker(rig)
    await asyncio.sleep(1 + offset_us / SECOND_US)
    due = rig.after(0)
    due.FromMilliseconds(due.ToMilliseconds() + 51)
    await rig.submit("t", scheduled_time=due)
    while await rig.state("t") != "RUNNING":  # noqa: ASYNC110
        await asyncio.sleep(0.0001)
    assert due.ToMicroseconds() - rig.now_us() <= rig.tuning.lead_us


@on_cluster(nodes=1)
async def test_a_task_years_ahead_survives_a_restart_and_starts_on_time(rig):
    due = rig.after(5 * 365 * DAY_S)
    await rig.submit("t", scheduled_time=due)
    rig.machines[0].kill()
    rig.machines[0].disk.lose_power()
    rig.machines[0].start()
    await asyncio.sleep(3)
    await rig.skip((due.ToMicroseconds() - rig.now_us()) / SECOND_US - 3)
    worker = Worker(rig)
    await worker.gets(1)
    assert_on_time(worker)


@on_cluster(nodes=1)
async def test_tasks_of_next_year_reach_neither_the_wheel_nor_a_worker(rig):
    with mock.patch.object(TimingWheel, "add", autospec=True, side_effect=TimingWheel.add) as add:
        worker = Worker(rig, slots=500)
        await submit_spread(rig, 5000, 365 * DAY_S, 1)
        await rig.submit("soon", delay=seconds(2))
        await asyncio.sleep(10)
    assert (worker.ids, add.call_count) == (["soon"], 1)
    assert_on_time(worker)


@pytest.mark.parametrize("buckets_ahead", [1, 2, 3])
@on_cluster(nodes=1, partitions=1)
async def test_tasks_on_both_sides_of_a_bucket_boundary_start_on_time(rig, buckets_ahead):
    boundary_us = (rig.now_us() // 1000 // BUCKET_MS + buckets_ahead) * BUCKET_MS * 1000
    ahead_s = (boundary_us - rig.now_us()) / SECOND_US
    await submit_spread(rig, 9, ahead_s - 0.002, 0.0005)
    await rig.skip(ahead_s - 2)
    worker = Worker(rig)
    await worker.gets(9)
    assert_on_time(worker)


@on_cluster(nodes=1, partitions=1, tuning=Tuning(wheel_timers=10))
async def test_more_timers_than_the_wheel_may_hold_all_start_on_time(rig):
    worker = Worker(rig, slots=500)
    await rig.submit_all(["far"], delay=seconds(200))
    await asyncio.sleep(1)
    await submit_spread(rig, 300, 2, 0.003)
    await asyncio.sleep(1)
    await rig.submit("behind-the-cursor", delay=seconds(0.2))
    await worker.gets(301)
    assert worker.ids == ["behind-the-cursor", *(f"t{n:04}" for n in range(300))]
    assert_on_time(worker, within_ms=50)


@on_cluster()
async def test_a_task_that_fell_due_while_every_node_was_down_runs(rig):
    await rig.submit("t", delay=seconds(5))
    await rig.submit("too-late", delay=seconds(5), expire_time=rig.after(6))
    for machine in rig.machines:
        machine.kill()
        machine.disk.lose_power()
    await asyncio.sleep(10)
    for machine in rig.machines:
        machine.start()
    worker = Worker(rig)
    await worker.gets(1)
    await rig.reaches("too-late", "EXPIRED")
    assert worker.ids == ["t"]


@on_cluster(nodes=1)
async def test_a_past_time_runs_now_and_a_past_deadline_is_visibly_expired(rig):
    await rig.submit("late", scheduled_time=rig.after(-5))
    await rig.submit("missed", expire_time=rig.after(-1))
    await rig.submit("unserved", type="other", expire_time=rig.after(1))
    assert [task.id for task in await rig.lease(5, types=["job"])] == ["late"]
    assert await rig.state("missed") == "EXPIRED"
    await rig.reaches("unserved", "EXPIRED", within_s=2)


@on_cluster(nodes=1)
async def test_history_is_swept_after_thirty_days_and_frees_the_id(rig):
    await rig.submit("t")
    await rig.complete(*await rig.lease())
    await rig.skip(30 * DAY_S - 5)
    assert await rig.state("t") == "SUCCEEDED"
    await rig.skip(5)
    with pytest.raises(NotFound):
        await rig.get("t")
    assert not (await rig.call("ListQueues")).queues
    assert (await rig.submit("t", payload=b"other")).generation == 1


@on_cluster(nodes=1)
async def test_a_jump_of_the_only_clock_raises_the_alarm_and_sweeps_nothing(rig):
    await rig.submit("t")
    await rig.complete(*await rig.lease())
    rig.machines[0].clock_offset_us = 40 * DAY_US
    await asyncio.sleep(3)
    assert "clock has jumped" in (await rig.status()).alarms[0]
    assert await rig.state("t") == "SUCCEEDED"


@pytest.mark.parametrize("offset_ms", [-150, 150])
@on_cluster()
async def test_a_skewed_node_raises_the_alarm_and_hands_over_until_it_is_set_right(rig, offset_ms):
    skewed = rig.leader_of(1)
    skewed.clock_offset_us = offset_ms * MILLISECOND_US
    await rig.until(lambda: all(rig.leader_of(g) not in (skewed, None) for g in range(4)))
    status = await rig.status(rig.other_than(skewed))
    [alarmed] = [node for node in status.nodes if node.clock_alarm]
    assert alarmed.address == skewed.name
    assert alarmed.clock_offset.ToMilliseconds() == pytest.approx(offset_ms, abs=3)
    assert any("over 100 ms" in alarm for alarm in status.alarms)
    skewed.clock_offset_us = 0
    await rig.until(lambda: rig.leader_of(1) is skewed)
    assert not (await rig.status()).alarms


@on_cluster()
async def test_skew_within_the_limit_raises_no_alarm_and_starts_nothing_early(rig):
    rig.leader_of(1).clock_offset_us = 90 * MILLISECOND_US
    worker = Worker(rig, slots=100, via=rig.leader_of(1))
    await submit_spread(rig, 50, 2, 0.011)
    await worker.gets(50)
    assert_on_time(worker)
    assert not (await rig.status()).alarms


@on_cluster()
async def test_clocks_that_all_differ_start_nothing_before_a_majority_has_passed_its_time(rig):
    for machine, offset_ms in zip(rig.machines, (500, 0, -500), strict=True):
        machine.clock_offset_us = offset_ms * MILLISECOND_US
    worker = Worker(rig, slots=100)
    await submit_spread(rig, 50, 2, 0.05)
    await worker.gets(50)
    assert_on_time(worker)


@pytest.mark.parametrize("step_us", [-DAY_US, 30 * DAY_US])
@on_cluster(partitions=1)
async def test_a_step_of_the_leaders_clock_harms_nothing(rig, step_us):
    await rig.submit("history", options={"retention": seconds(DAY_S)})
    await rig.complete(*await rig.lease())
    await rig.submit("running")
    await rig.submit("future", delay=seconds(HOUR_S), expire_time=rig.after(2 * HOUR_S))
    leader = rig.leader_of(1)
    holder = Worker(rig, "holder", slots=1, via=leader, lease_duration=seconds(2))
    await holder.gets(1)
    worker = Worker(rig, via=leader, finishes=True)
    await submit_spread(rig, 56, 0.1, 0.25)
    leader.clock_offset_us = step_us
    delayed = await rig.submit("delayed", leader, delay=seconds(60))
    assert delayed.scheduled_time.ToMicroseconds() - rig.now_us() == pytest.approx(60e6, abs=2e4)
    await asyncio.sleep(10)
    assert any(node.clock_alarm for node in (await rig.status()).nodes)
    leader.clock_offset_us = 0
    await worker.gets(56)
    assert worker.ids == [f"t{n:04}" for n in range(56)]
    assert_on_time(worker, within_ms=500)
    states = [await rig.state(id) for id in ("history", "running", "future", "delayed")]
    assert states == ["SUCCEEDED", "RUNNING", "SCHEDULED", "SCHEDULED"]
    assert holder.revocations == []


@on_cluster(partitions=1)
async def test_a_delay_is_refused_while_no_majority_of_clocks_agrees(rig):
    leader = rig.leader_of(1)
    rig.other_than(leader).kill()
    leader.clock_offset_us = 30 * DAY_US
    await rig.submit("future", scheduled_time=rig.after(HOUR_S))
    await asyncio.sleep(2)
    with pytest.raises(Unavailable, match="no majority of clocks agrees"):
        await rig.submit("delayed", timeout_s=2, delay=seconds(1))
    await rig.submit("now")
    assert [task.id for task in await rig.lease(5)] == ["now"]


@pytest.mark.parametrize("offset_us", [-DAY_US, DAY_US])
@on_cluster(partitions=1)
async def test_a_long_idle_partition_stamps_the_present_while_clocks_disagree(rig, offset_us):
    rig.stop()
    await asyncio.sleep(2 * HOUR_S)
    for machine in rig.machines[:2]:
        machine.start()
    await rig.until(rig.is_available)
    await asyncio.sleep(1)
    wrong = rig.other_than(rig.leader_of(1))
    wrong.clock_offset_us = offset_us
    await asyncio.sleep(2)
    task = await rig.submit("t")
    # An old stamp would have the attempt timed out, and its history swept, too soon.
    assert task.create_time.ToMicroseconds() == pytest.approx(rig.now_us(), abs=SECOND_US)
