import asyncio
import base64

import pytest

from jepsen.simulator.audit import audit
from raftsched import limits
from raftsched.errors import InvalidArgument
from tests.gateway.rig import DAY_S, HOUR_S, Worker, on_cluster, seconds, state_name

CANCEL, RETRY, REPLAY = (f"BULK_OPERATION_{name}" for name in ("CANCEL", "RETRY", "REPLAY"))


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(limits, "BULK_STEP_TASKS", 4)


async def steps(rig, operation, **fields):
    done, token = [], ""
    while token or not done:
        done.append(await rig.call("ChangeTasks", operation=operation, page_token=token, **fields))
        token = done[-1].next_page_token
    return done


async def tally(rig, operation, **fields):
    done = await steps(rig, operation, **fields)
    return sum(step.changed_count for step in done), sum(step.skipped_count for step in done)


async def ids_in_state(rig, state):
    return {task.id for task in await rig.list_all() if state_name(task) == state}


async def fail_all(rig):
    for task in await rig.lease(100):
        await rig.complete(task, "FAILED_PERMANENTLY")


@on_cluster()
async def test_a_cancel_takes_what_matches_in_bounded_steps_and_a_dry_run_only_counts(rig):
    chosen = {f"a{n}" for n in range(30)}
    await rig.submit_all(chosen, options={"labels": {"batch": "7"}}, delay=seconds(60))
    await rig.submit_all((f"b{n}" for n in range(30)), delay=seconds(60))
    await rig.call("CancelTask", id=chosen.pop())
    batch = {"filter": {"labels": {"batch": "7"}}}
    rehearsed = await steps(rig, CANCEL, dry_run=True, **batch)
    assert {each for step in rehearsed for each in step.ids} == chosen
    assert len(await ids_in_state(rig, "CANCELLED")) == 1
    done = await steps(rig, CANCEL, **batch)
    assert max(step.changed_count for step in done) == limits.BULK_STEP_TASKS
    assert [step.changed_count for step in done] == [step.changed_count for step in rehearsed]
    assert await ids_in_state(rig, "SCHEDULED") == {f"b{n}" for n in range(30)}
    assert await tally(rig, CANCEL, **batch) == (0, 30)
    assert await tally(rig, CANCEL, tenant="other", all=True) == (0, 0)
    for partition in (1, 2, 3):
        store = rig.machines[0].node.replicas.groups[partition].store
        assert list(audit(dict(store.freeze()))) == []


@on_cluster()
async def test_cancelling_running_tasks_tells_their_worker(rig):
    await rig.submit_all(f"t{n}" for n in range(6))
    worker = Worker(rig)
    await worker.gets(6)
    assert await tally(rig, CANCEL, filter={"state": "STATE_RUNNING"}) == (6, 0)
    await rig.until(lambda: {each.task_id for each in worker.revocations} == set(worker.ids))


@on_cluster()
async def test_a_replay_takes_only_dead_letters_and_a_retry_the_state_that_it_names(rig):
    await rig.submit_all(["failed1", "failed2"])
    await fail_all(rig)
    await rig.submit("succeeded")
    await rig.complete(*await rig.lease())
    assert await tally(rig, REPLAY, all=True) == (2, 0)
    assert await ids_in_state(rig, "QUEUED") == {"failed1", "failed2"}
    assert await tally(rig, RETRY, filter={"state": "STATE_SUCCEEDED"}) == (1, 0)
    assert await tally(rig, RETRY, filter={"state": "STATE_QUEUED"}) == (0, 3)


@on_cluster(partitions=1)
async def test_a_repeated_step_changes_nothing_twice_even_under_a_new_leader(rig):
    await rig.submit_all(f"t{n}" for n in range(10))
    await fail_all(rig)
    request = {"operation": REPLAY, "all": True}
    first = await rig.call("ChangeTasks", request_id="r", **request)
    second = await rig.call("ChangeTasks", page_token=first.next_page_token, **request)
    await fail_all(rig)
    rig.leader_of(1).kill()
    assert await rig.call("ChangeTasks", request_id="r", **request) == first
    assert await rig.call("ChangeTasks", page_token=first.next_page_token, **request) == second
    await rig.call("ChangeTasks", page_token=second.next_page_token, **request)
    assert await ids_in_state(rig, "QUEUED") == {"t8", "t9"}


@pytest.mark.parametrize(
    ("state", "outcome"), [("FAILED", "FAILED_PERMANENTLY"), ("RETRYING", "FAILED")]
)
@on_cluster(nodes=1, partitions=1)
async def test_a_step_that_is_resumed_much_later_runs_nothing_twice(rig, state, outcome):
    async def end_all():
        for task in await rig.lease(100):
            await rig.complete(task, outcome)

    await rig.submit_all((f"t{n}" for n in range(10)), options={"retry_delay": seconds(DAY_S)})
    await end_all()
    request = {"operation": RETRY, "filter": {"state": f"STATE_{state}"}}
    token = (await rig.call("ChangeTasks", **request)).next_page_token
    await rig.call("ChangeTasks", page_token=token, **request)  # Its answer is lost.
    await asyncio.sleep(1)
    await end_all()
    await rig.skip(HOUR_S)
    await asyncio.sleep(5)
    while token:
        token = (await rig.call("ChangeTasks", page_token=token, **request)).next_page_token
    assert await ids_in_state(rig, "QUEUED") == {"t8", "t9"}
    assert await tally(rig, RETRY, filter=request["filter"]) == (8, 0)


@on_cluster(nodes=1, partitions=1, sync_delay_s=lambda: 0.1)
async def test_a_task_that_stops_matching_before_the_step_commits_is_left_alone(rig):
    await rig.submit_all(["kept", "taken"], delay=seconds(60))
    cancelling = asyncio.create_task(tally(rig, CANCEL, filter={"state": "STATE_SCHEDULED"}))
    # The step is planned once its audit record is synced. The pause is then in the log before it,
    # but not yet applied.
    await asyncio.sleep(0.05)
    await rig.call("PauseTask", id="kept")
    assert await cancelling == (1, 1)
    assert (await rig.state("kept"), await rig.state("taken")) == ("PAUSED", "CANCELLED")


@on_cluster()
async def test_a_request_that_may_not_mean_what_it_says_is_refused(rig):
    await rig.submit_all(f"t{n}" for n in range(30))
    token = (await steps(rig, CANCEL, all=True, dry_run=True))[0].next_page_token
    # The decoder skips items that follow those it knows, unless they are nested too deeply.
    known = b"\xa0\xa0\0\xa0\x90\0\0\x90\0\0"
    deep = base64.urlsafe_b64encode(b"\x9b" + known + b"\x91" * 100_000).decode()
    for message, fields in [
        ("operation must be", {"all": True}),
        ("filter is empty", {"operation": CANCEL}),
        ("needs a state", {"operation": RETRY, "all": True}),
        ("only tasks in state FAILED", {"operation": REPLAY, "filter": {"state": "STATE_PAUSED"}}),
        (
            "another operation, filter or dry run",
            {"operation": CANCEL, "all": 1, "page_token": token},
        ),
        ("not one that a step returned", {"operation": CANCEL, "all": True, "page_token": "é"}),
        ("not one that a step returned", {"operation": CANCEL, "all": True, "page_token": deep}),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            await rig.call("ChangeTasks", **fields)
    assert await ids_in_state(rig, "CANCELLED") == set()
