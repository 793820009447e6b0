"""Schedules on three nodes, through failovers, splits, outages and wrong clocks."""

import asyncio
from functools import partial

import pytest

from jepsen.simulator.audit import audit
from raftsched.errors import NotFound
from raftsched.limits import DAY_US, SECOND_US
from raftsched.v1 import schedule_service_pb2 as pb
from tests.gateway.rig import DAY_S, Worker, on_cluster, seconds


def definition(name="s", **fields):
    rule = {} if "cron" in fields else {"every": seconds(1)}
    return {"name": name, "type": "job", "jitter": seconds(0), **rule, **fields}


async def put(rig, name="s", request_id="", **fields):
    return await rig.call(
        "PutSchedule", definition=definition(name, **fields), request_id=request_id
    )


async def put_many(rig, count, **fields):
    names = [f"s{number:04}" for number in range(count)]
    for start in range(0, count, 1000):
        definitions = [definition(name, **fields) for name in names[start : start + 1000]]
        results = (await rig.call("PutSchedules", definitions=definitions)).results
        assert {result.effect for result in results} == {pb.PUT_EFFECT_CREATED}
    return names


async def runs_of(rig, name="s", via=None):
    found, token = [], ""
    while True:
        page = await rig.call("ListScheduleRuns", via, name=name, page_token=token, page_size=7)
        found += page.runs
        if not (token := page.next_page_token):
            return found


async def assert_every_second_ran_once(rig, worker, at_least, name="s"):
    runs = await runs_of(rig, name)
    ticks = [run.tick_time.ToMicroseconds() for run in runs]
    assert len(ticks) >= at_least and rig.now_us() - ticks[-1] < 1.1 * SECOND_US
    assert ticks == list(range(ticks[0], ticks[-1] + 1, SECOND_US))
    assert [len(run.task.attempts) for run in runs[:-1]] == [1] * (len(runs) - 1)
    assert min(worker.lateness_us()) >= 0
    for machine in rig.running:
        assert list(audit(dict(machine.node.replicas.running(1).store.freeze()))) == []


async def restart_all(rig, down_s):
    for machine in rig.machines:
        machine.kill()
        machine.disk.lose_power()
    await asyncio.sleep(down_s)
    for machine in rig.machines:
        machine.start()


@pytest.mark.parametrize("skew_s", [0, 0.5])
@on_cluster()
async def test_every_tick_has_one_run_and_one_attempt_and_none_is_early(rig, skew_s):
    for machine, sign in zip(rig.machines, (1, 0, -1), strict=True):
        machine.clock_offset_us = int(sign * skew_s * SECOND_US)
    await asyncio.sleep(3)
    worker = Worker(rig, slots=100, finishes=True)
    names = await put_many(rig, 20)
    await asyncio.sleep(8)
    for name in names:
        await assert_every_second_ran_once(rig, worker, 7, name)
    assert len(set(worker.ids)) == len(worker.ids)
    assert max(worker.lateness_us()) < 50_000


@pytest.mark.parametrize("offset_s", [-0.01, -0.001, 0, 0.001, 0.01])
@on_cluster(partitions=1, sync_delay_s=lambda: 0.002)
async def test_moving_the_lead_around_a_tick_gives_each_schedule_one_run(rig, offset_s):
    worker, tick = Worker(rig, slots=100, finishes=True), rig.after(2)
    await put_many(rig, 60, every=seconds(100), start_time=tick)
    heir = (await rig.status(rig.other_than(rig.leader_of(1)))).node_id
    await asyncio.sleep((tick.ToMicroseconds() - rig.now_us()) / SECOND_US + offset_s)
    await rig.call("TransferLeadership", partition=1, node_id=heir)
    await asyncio.sleep(2)
    assert len(await rig.list_all()) == len(set(worker.ids)) == len(worker.ids) == 60


@on_cluster()
async def test_a_schedule_with_one_instant_runs_once_and_stays_finished(rig):
    worker = Worker(rig, finishes=True)
    await put(rig, cron="10 0 8 15 1 ? 2027")
    await worker.gets(1, within_s=15)
    await asyncio.sleep(1)
    await restart_all(rig, 1)
    await asyncio.sleep(5)
    assert (await rig.call("GetSchedule", name="s")).schedule.state == pb.SCHEDULE_STATE_FINISHED
    assert len(worker.ids) == len(await runs_of(rig)) == 1


@pytest.mark.parametrize("fault", ["kill", "isolate", "freeze"])
@on_cluster(partitions=1, sync_delay_s=lambda: 0.002)
async def test_no_tick_is_lost_or_doubled_by_twenty_failovers(rig, fault):
    worker = Worker(rig, finishes=True)
    await put(rig, misfire="MISFIRE_ALL", overlap="OVERLAP_QUEUE")
    for number in range(20):
        await rig.until(lambda: rig.leader_of(1))
        # From just before a tick until just after its run.
        await asyncio.sleep(2 - rig.now_us() % SECOND_US / SECOND_US + (number - 4) / 1000)
        leader = rig.leader_of(1)
        strike, heal = {
            "kill": (leader.kill, leader.start),
            "isolate": (partial(rig.isolate, leader), rig.network.heal),
            "freeze": (leader.freeze, leader.thaw),
        }[fault]
        strike()
        await asyncio.sleep(2.5)
        assert rig.leader_of(1) is not leader
        heal()
    await asyncio.sleep(5)
    await assert_every_second_ran_once(rig, worker, 60)
    assert max(worker.lateness_us()) < 4 * SECOND_US


@on_cluster(partitions=1)
async def test_in_a_split_only_the_majority_fires(rig):
    await put(rig, overlap="OVERLAP_ALLOW")
    alone = rig.leader_of(1)
    worker = Worker(rig, via=rig.other_than(alone), finishes=True)
    rig.isolate(alone)
    await asyncio.sleep(30)
    assert len(worker.ids) >= 29
    assert await rig.list_all(via=alone, stale=True) == []
    rig.network.heal()
    await asyncio.sleep(3)
    await assert_every_second_ran_once(rig, worker, 32)


@pytest.mark.parametrize(("misfire", "catch_up_runs"), [("SKIP", 0), ("ONCE", 1), ("ALL", 10)])
@on_cluster()
async def test_an_outage_of_ten_ticks_follows_the_misfire_rule(rig, misfire, catch_up_runs):
    await put(rig, every=seconds(200), misfire=f"MISFIRE_{misfire}")
    await rig.submit("one-off", delay=seconds(500))
    await restart_all(rig, 2100)
    worker = Worker(rig, finishes=True)
    await asyncio.sleep(5)
    assert "one-off" in worker.ids and len(worker.ids) == 1 + catch_up_runs
    skips = [run.skipped for run in await runs_of(rig) if run.HasField("skipped")]
    expected = [(pb.SKIP_REASON_MISFIRE, 10 - catch_up_runs)] if catch_up_runs < 10 else []
    assert [(skip.reason, skip.count) for skip in skips] == expected


@on_cluster(nodes=1, partitions=1)
async def test_resuming_after_thirty_days_is_prompt_and_delays_no_other_schedule(rig):
    await put(rig, misfire="MISFIRE_ALL")
    await rig.call("PauseSchedule", name="s")
    await rig.skip(30 * DAY_S)
    worker = Worker(rig, finishes=True)
    await put(rig, "other")
    await rig.call("ResumeSchedule", name="s")
    await asyncio.sleep(3)
    pause, *runs = await runs_of(rig)
    assert (pause.skipped.reason, pause.skipped.count) == (pb.SKIP_REASON_PAUSED, 30 * DAY_S + 1)
    assert len(runs) == 3 and len(worker.ids) == 6 and max(worker.lateness_us()) < 20_000


@on_cluster(nodes=1, partitions=1, sync_delay_s=lambda: 0.02)
async def test_a_long_catch_up_goes_in_steps_behind_other_schedules(rig):
    await put(rig, type="unserved", misfire="MISFIRE_ALL", overlap="OVERLAP_ALLOW")
    await put(rig, "other", every=seconds(DAY_S), start_time=rig.after(3000.1))
    rig.loop.leap(3000 * SECOND_US)
    await asyncio.sleep(0.3)
    assert len(await runs_of(rig, "other")) == 1
    assert 0 < (await rig.call("GetSchedule", name="s")).schedule.run_count < 3000
    await asyncio.sleep(1)
    assert (await rig.call("GetSchedule", name="s")).schedule.run_count >= 3000


@pytest.mark.parametrize("step_us", [-DAY_US, 30 * DAY_US])
@on_cluster(partitions=1)
async def test_stepping_the_leaders_clock_repeats_and_loses_no_tick(rig, step_us):
    worker = Worker(rig, finishes=True)
    await put(rig, overlap="OVERLAP_ALLOW")
    await asyncio.sleep(2.5)
    leader = rig.leader_of(1)
    leader.clock_offset_us = step_us
    await asyncio.sleep(10)
    leader.clock_offset_us = 0
    await asyncio.sleep(3)
    await assert_every_second_ran_once(rig, worker, 15)
    assert max(worker.lateness_us()) < 2 * SECOND_US


@on_cluster(partitions=1)
async def test_a_misfire_is_not_judged_while_the_clocks_disagree(rig):
    await put(rig, every=seconds(200), misfire="MISFIRE_SKIP")
    await restart_all(rig, 300)
    rig.machines[2].kill()
    rig.machines[1].clock_offset_us = DAY_US
    await asyncio.sleep(5)
    assert await runs_of(rig) == []
    rig.machines[2].start()
    await asyncio.sleep(3)
    assert [run.skipped.count for run in await runs_of(rig)] == [1]


@on_cluster(partitions=1)
async def test_after_updates_and_a_failover_only_the_newest_version_runs(rig):
    worker = Worker(rig, finishes=True)
    await put(rig, every=seconds(3), payload=b"0", request_id="first")
    await worker.gets(1)
    for payload in (b"1", b"2", b"3"):
        await put(rig, every=seconds(8), payload=payload)
    rig.leader_of(1).kill()
    repeat = await put(rig, every=seconds(3), payload=b"0", request_id="first")
    assert (repeat.effect, repeat.schedule.version) == (pb.PUT_EFFECT_CREATED, 4)
    await asyncio.sleep(25)
    assert [task.payload for task in worker.tasks] == [b"0", b"3", b"3", b"3"]
    ticks = [task.scheduled_time.seconds for task in worker.tasks]
    assert ticks[3] - ticks[2] == ticks[2] - ticks[1] == 8


@on_cluster(partitions=1)
async def test_losing_the_worker_and_the_leader_mid_run_frees_the_schedule(rig):
    doomed = Worker(rig, lease_duration=seconds(2))
    await put(rig)
    await doomed.gets(1)
    doomed.kill()
    rig.leader_of(1).kill()
    worker = Worker(rig, "heir", finishes=True)
    await worker.gets(3)
    first, skip, *rest = await runs_of(rig)
    assert (worker.ids[0], len(first.task.attempts)) == (doomed.ids[0], 2)
    assert skip.skipped.reason == pb.SKIP_REASON_OVERLAP and len(rest) == 2


@on_cluster(partitions=1)
async def test_replacing_a_run_revokes_its_lease(rig):
    worker = Worker(rig)
    await put(rig, overlap="OVERLAP_REPLACE")
    [first] = await worker.gets(1)
    await rig.until(lambda: worker.revocations)
    assert worker.revocations[0].task_id == first.id
    assert await rig.complete(first) != ""
    await worker.gets(2)


@on_cluster()
async def test_a_herd_of_schedules_beside_submissions_causes_no_election(rig):
    worker = Worker(rig, slots=1000, finishes=True)
    names = await put_many(rig, 2000, every=seconds(100), start_time=rig.after(1))
    terms = [group.term for group in (await rig.status()).partitions]
    await asyncio.sleep(0.999)
    await rig.submit_all([f"t{number}" for number in range(500)])
    await worker.gets(2500)
    assert len(set(worker.ids)) == 2500
    assert terms == [group.term for group in (await rig.status()).partitions]
    listed, token = [], None
    while token != "":
        page = await rig.call("ListSchedules", page_token=token, page_size=900)
        listed, token = listed + list(page.schedules), page.next_page_token
    assert [(each.definition.name, each.run_count) for each in listed] == [(n, 1) for n in names]


@on_cluster(nodes=1)
async def test_a_repeated_trigger_or_delete_takes_effect_once(rig):
    await put(rig, cron="@yearly")
    first = await rig.call("TriggerSchedule", name="s", request_id="r")
    await rig.call("DeleteSchedule", name="s", request_id="r")
    with pytest.raises(NotFound):
        await rig.call("DeleteSchedule", name="s", request_id="other")
    await put(rig, cron="@yearly")
    await rig.call("DeleteSchedule", name="s", request_id="r")
    assert await rig.call("TriggerSchedule", name="s", request_id="r") == first
    assert (await rig.call("GetSchedule", name="s")).schedule.unfinished_count == 0


@on_cluster(nodes=1, partitions=1)
async def test_a_request_id_that_comes_again_with_other_schedules_is_no_repeat(rig):
    await put(rig, request_id="r")
    both = [definition(payload=b"new"), definition("t")]
    results = (await rig.call("PutSchedules", definitions=both, request_id="r")).results
    assert [each.effect for each in results] == [pb.PUT_EFFECT_UPDATED, pb.PUT_EFFECT_CREATED]
