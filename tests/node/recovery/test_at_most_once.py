"""What may have started in the history that was lost does not start again by itself."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from jepsen.simulator.backups import Backup
from raftsched.core.backup.lost_history import MAY_HAVE_STARTED
from raftsched.node.cluster.formats import Formats
from raftsched.node.leader import partition_leader
from raftsched.node.recovery import review
from tests.gateway.rig import HOUR_S, Worker, on_cluster, seconds, state_name
from tests.node.recovery.rig import assert_sound, lose, new_cluster, recover

ONCE = {"at_most_once": True}


@asynccontextmanager
async def restored_after(rig, lost_s):
    backup = await Backup.take(rig.send)
    await rig.skip(lost_s)
    async with new_cluster() as new:
        await backup.restore(new.send)
        await asyncio.sleep(2)
        yield new
        await assert_sound(new)


async def in_doubt(rig):
    dead = await rig.list_all(state="STATE_FAILED")
    return {task.id for task in dead if task.error == MAY_HAVE_STARTED}


async def work_for(rig, *leaps_s):
    """The ids of all that a worker is given."""
    worker = Worker(rig, f"w{rig.now_us()}", finishes=True)
    await asyncio.sleep(1.5)
    for leap_s in leaps_s:
        await rig.skip(leap_s)
        await asyncio.sleep(1.5)
    worker.kill()
    return sorted(worker.ids)


def step(name, *depends_on, options=ONCE, **fields):
    return {"name": name, "type": "job", "depends_on": depends_on, "options": options, **fields}


@on_cluster()
async def test_one_that_was_due_is_a_dead_letter_and_a_future_one_stays(rig):
    await rig.submit_all(queued := [f"queued{n}" for n in range(20)], options=ONCE)
    await rig.submit("fell-due", options=ONCE, delay=seconds(30))
    await rig.submit("paused", options=ONCE)
    await rig.call("PauseTask", id="paused")
    await rig.submit("future", options=ONCE, delay=seconds(HOUR_S))
    await rig.submit("ordinary")
    async with restored_after(rig, 60) as new:
        assert await in_doubt(new) == {*queued, "fell-due", "paused"}
        assert await new.state("future") == "SCHEDULED"
        await new.submit("backdated", options=ONCE, scheduled_time=new.after(-HOUR_S))
        await new.call("ReplayDeadLetters", ids=["fell-due"])
        assert await work_for(new, HOUR_S) == ["backdated", "fell-due", "future", "ordinary"]


def test_none_starts_before_the_review_has_reached_it(monkeypatch):
    monkeypatch.setattr(review, "_is_suspect", lambda _: False)

    @on_cluster()
    async def scenario(rig):
        await rig.submit("once", options=ONCE)
        async with restored_after(rig, 1) as new:
            assert await work_for(new) == []
            assert await in_doubt(new) == {"once"}

    scenario()


def test_the_review_goes_in_steps_and_a_new_leader_goes_on_with_it(monkeypatch):
    monkeypatch.setattr(review, "STEP", 2)

    @on_cluster(partitions=1)
    async def scenario(rig):
        await rig.submit_all(ids := {f"t{n}" for n in range(100)}, options=ONCE)
        backup = await Backup.take(rig.send)
        async with new_cluster(partitions=1) as new:
            await backup.restore(new.send)
            while not (so_far := await in_doubt(new)):
                pass
            assert so_far < ids
            await lose(new, new.leader_of(1))
            await asyncio.sleep(5)
            assert await in_doubt(new) == ids

    scenario()


@on_cluster()
async def test_a_recovery_from_a_replica_that_missed_the_run(rig):
    await rig.submit("once", options=ONCE)
    await rig.submit("future", options=ONCE, delay=seconds(HOUR_S))
    await asyncio.sleep(1)
    survivor, *lost = rig.machines
    await lose(rig, survivor)
    await asyncio.sleep(3)
    assert await work_for(rig) == ["once"]
    await lose(rig, *lost)
    survivor.start()
    await asyncio.sleep(3)
    await recover(rig)
    assert await work_for(rig, HOUR_S) == ["future"]
    assert await in_doubt(rig) == {"once"}


@pytest.mark.parametrize(("misfire", "doubted"), [("MISFIRE_ONCE", 1), ("MISFIRE_ALL", 3)])
@on_cluster()
async def test_ticks_of_the_lost_stretch_are_not_run_and_later_ones_are(rig, misfire, doubted):
    hourly = {"name": "s", "type": "job", "every": seconds(HOUR_S), "jitter": seconds(0)}
    rules = {"options": ONCE, "misfire": misfire, "pause_after_failures": 1}
    await rig.call("PutSchedule", definition=hourly | rules)
    async with restored_after(rig, 3.5 * HOUR_S) as new:
        assert await work_for(new) == []
        assert len(await in_doubt(new)) == doubted
        assert len(await work_for(new, HOUR_S / 2)) == 1
        await new.call("BackfillSchedule", name="s", start_time=new.after(-1.5 * HOUR_S))
        await new.call("TriggerSchedule", name="s")
        assert len(await work_for(new)) == 3


@on_cluster()
async def test_a_dependent_is_in_doubt_only_if_its_dependencies_may_have_ended(rig):
    await rig.submit("due")
    await rig.submit("future", delay=seconds(HOUR_S))
    await rig.submit("between", depends_on=["future"])
    await rig.submit("after-due", options=ONCE, depends_on=["due"])
    await rig.submit("after-future", options=ONCE, depends_on=["due", "between"])
    await rig.submit("itself-future", options=ONCE, depends_on=["due"], delay=seconds(HOUR_S))
    await asyncio.sleep(1)
    async with restored_after(rig, 60) as new:
        assert await work_for(new) == ["due"]
        assert await in_doubt(new) == {"after-due"}
        await new.call("ReplayDeadLetters", ids=["after-due"])
        ran = await work_for(new, HOUR_S)
        assert ran == ["after-due", "after-future", "between", "future", "itself-future"]


@on_cluster()
async def test_steps_shards_and_following_runs_that_had_yet_to_be_made(rig):
    flows = [
        {"name": "first", "steps": [step("a", options={})], "on_success": ["second"]},
        {"name": "second", "steps": [step("b")]},
        {"name": "third", "steps": [step("now"), step("delayed", delay=seconds(HOUR_S))]},
    ]
    await rig.call("PutWorkflows", definitions=flows)
    soon, later = {"delay": seconds(30)}, {"delay": seconds(HOUR_S)}
    await rig.call("StartWorkflowRun", run={"id": "r1", "type": "first", **soon})
    await rig.call("StartWorkflowRun", run={"id": "r3", "type": "third", **soon})
    await rig.call("StartWorkflowRun", run={"id": "r2", "type": "second", **later})
    await rig.submit("sharded", options=ONCE | {"shards": 2}, **soon)
    async with restored_after(rig, 60) as new:
        assert await work_for(new) == ["r1~a"]
        assert {each.rpartition("~")[2] for each in await in_doubt(new)} == {
            *("b", "now", "0000", "0001")
        }
        await new.call("RetryTask", id="sharded")
        ran = await work_for(new, HOUR_S)
        assert ran == ["r2~b", "r3~delayed", "sharded~0000", "sharded~0001"]


@on_cluster()
async def test_a_schedule_that_replaces_its_runs_goes_on_after_several_ticks_in_doubt(rig):
    job = {"name": "s", "type": "job", "options": ONCE, "overlap": "OVERLAP_REPLACE"}
    await rig.call("PutSchedule", definition=job | {"every": seconds(10), "jitter": seconds(0)})
    async with restored_after(rig, 35) as new:
        assert "CANCELLED" not in {state_name(task) for task in await new.list_all()}
        assert await in_doubt(new)
        assert (await new.call("GetSchedule", name="s")).schedule.unfinished_count == 0
        assert await work_for(new, 10)


@on_cluster()
async def test_a_leader_that_has_yet_to_hear_of_format_2_waits_with_the_review(rig, monkeypatch):
    await rig.submit_all(ids := {f"t{n}" for n in range(20)}, options=ONCE)
    monkeypatch.setattr(partition_leader, "review_tasks", lambda *_: asyncio.sleep(0))
    async with restored_after(rig, 1) as new:
        monkeypatch.undo()
        monkeypatch.setattr(Formats, "in_use", 1)
        for machine in new.machines:
            machine.kill()
            machine.start()
        await asyncio.sleep(10)
        assert [machine.node.replicas.failures for machine in new.machines] == [{}] * 3
        monkeypatch.undo()
        await asyncio.sleep(2)
        assert await in_doubt(new) == ids
