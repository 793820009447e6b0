"""The short path: a task is leased in the entry that makes it ready, on a worker's credit."""

import asyncio

import pytest

from raftsched.core.tasks.spec import Priority, lane_of
from raftsched.node.leader.leasing import results
from raftsched.node.network.pushes import Pushes
from tests.gateway.rig import Worker, on_cluster, seconds
from tests.node.leader.limits import rig as limited
from tests.node.leader.limits.rig import Crew, names, peak

CRITICAL, LOW = {"priority": "PRIORITY_CRITICAL"}, {"priority": "PRIORITY_LOW"}


def commits(rig):
    partitions = rig.running[0].node.topology.map.partitions
    return sum(rig.leader_of(p).node.replicas.groups[p].position.index for p in partitions)


async def idle_worker(rig, session="w", **options):
    """A worker that has had time to give credit, at leaders that have stopped moving."""
    await asyncio.sleep(3)
    worker = Worker(rig, session, **{"slots": 16, **options})
    await asyncio.sleep(1)
    return worker


async def trickle(rig, ids, gap_s=0.02, **fields):
    for each in ids:
        await rig.submit(each, **fields)
        await asyncio.sleep(gap_s)


@pytest.mark.parametrize("nodes", [1, 3])
@on_cluster(partitions=6)
async def test_a_task_reaches_a_waiting_worker_in_one_commit(rig, nodes):
    worker = await idle_worker(rig)
    before = commits(rig)
    await trickle(rig, names(8))
    assert worker.ids == names(8)
    assert commits(rig) - before == 8
    assert await rig.replicas_agree()


@on_cluster(partitions=1)
async def test_a_task_on_credit_is_never_offered(rig):
    await idle_worker(rig)
    board = rig.leader_of(1).node.replicas.groups[1].duties._board
    before = board.offers((0, 0, 0))
    await trickle(rig, names(5))
    assert board.offers((0, 0, 0)) == before


@pytest.mark.parametrize("gap_s", [0.02, 0.08])
@on_cluster(partitions=1)
async def test_results_share_the_entries_of_later_submissions(rig, gap_s):
    worker = await idle_worker(rig, finishes=True)
    before = commits(rig)
    await trickle(rig, names(100), gap_s)
    await asyncio.sleep(2 * results.LONGEST_WAIT_S)
    assert len(worker.receipts) == 100
    assert commits(rig) - before <= 105  # The first, the last, and any that a read hurries.


@pytest.mark.parametrize("waits_first", [True, False])
@on_cluster(partitions=1)
async def test_a_result_that_someone_waits_for_is_not_held(rig, waits_first):
    worker = await idle_worker(rig)
    await trickle(rig, names(3))
    wait = rig.call("WaitTask", id="t2", wait=seconds(5))
    if waits_first:
        wait = asyncio.create_task(wait)
        await asyncio.sleep(0.01)
    worker.report(worker.tasks[2])
    await asyncio.sleep(0.005)
    began_s = rig.loop.time()
    await wait
    assert rig.loop.time() - began_s < results.LONGEST_WAIT_S / 6
    assert await rig.state("t2") == "SUCCEEDED"


@pytest.mark.parametrize("slots", [1, 16])
@on_cluster(partitions=6)
async def test_a_step_of_a_chain_costs_one_commit(rig, slots):
    worker = await idle_worker(rig, slots=slots)
    steps = [
        {"name": f"s{n}", "type": f"type{n}", "depends_on": [f"s{n - 1}"] if n else []}
        for n in range(10)
    ]
    await rig.call("StartWorkflowRun", run={"id": "run", "type": "chain"}, steps=steps)
    await worker.gets(1)
    before = commits(rig)
    for done in range(9):
        worker.report(worker.tasks[done])
        await asyncio.sleep(0.008)
    assert worker.ids == [f"run~s{n}" for n in range(10)]
    assert commits(rig) - before == 9


@pytest.mark.parametrize("slots", [1, 6, 13])
@on_cluster(partitions=6)
async def test_credit_at_six_partitions_neither_overfills_a_worker_nor_strands_tasks(rig, slots):
    crew = Crew(rig, slots=slots, work_s=0.1)
    await asyncio.sleep(4)
    await asyncio.gather(*(rig.submit(each) for each in names(30)))
    await crew.starts(30)
    await asyncio.sleep(3)
    await limited.submit(rig, rig.ids_in(2, slots, "same"))
    await asyncio.sleep(0.05)
    assert len(crew.running) == peak(crew.runs) == slots


@on_cluster(partitions=1)
async def test_waiting_workers_take_turns(rig):
    workers = [await idle_worker(rig, f"w{n}", via=via) for n, via in enumerate(rig.machines)]
    await trickle(rig, names(6))
    await rig.submit_all(names(9, "batch"))
    await asyncio.sleep(0.1)
    assert [len(worker.tasks) for worker in workers] == [5, 5, 5]


@pytest.mark.parametrize("backlog_at", [1, 2])
@on_cluster(partitions=2)
async def test_a_new_task_does_not_overtake_a_more_urgent_backlog(rig, backlog_at):
    crew = Crew(rig, slots=4, work_s=0.1)
    await asyncio.sleep(4)
    await rig.submit_all(rig.ids_in(backlog_at, 40, "urgent"), options=CRITICAL)
    await asyncio.sleep(0.01 * (backlog_at != 1))  # Word from another partition takes a moment.
    await trickle(rig, rig.ids_in(1, 10, "low"), gap_s=0.05, options=LOW)
    runs = await crew.starts(50)
    assert all(run.task.id.startswith("urgent") for run in runs[:40])


@on_cluster(partitions=1)
async def test_a_new_task_does_not_overtake_a_backlog_that_is_still_being_committed(rig):
    worker = await idle_worker(rig, slots=4, via=rig.leader_of(1))
    urgent = asyncio.create_task(rig.submit_all(names(40), rig.leader_of(1), options=CRITICAL))
    await asyncio.sleep(0.0005)
    await rig.submit("low", rig.leader_of(1), options=LOW)
    await urgent
    await asyncio.sleep(0.1)
    assert worker.ids == names(4)


@pytest.mark.parametrize(
    ("limit", "most"),
    [
        (lambda rig: limited.set_queue(rig, paused=True), 0),
        (lambda rig: limited.set_queue(rig, max_running=2), 2),
        (lambda rig: limited.set_type(rig, max_running=2), 2),
        (lambda rig: limited.set_tenant(rig, max_running=2), 2),
        (lambda rig: limited.set_key_limits(rig, max_running=2), 2),
    ],
    ids=["paused", "queue", "type", "tenant", "key"],
)
@on_cluster(nodes=1, partitions=1)
async def test_credit_passes_no_limit(rig, limit, most):
    worker = await idle_worker(rig)
    await limit(rig)
    await asyncio.sleep(0.1)
    await trickle(rig, names(6), key="customer")
    await asyncio.sleep(0.5)
    assert len(worker.tasks) == most


@on_cluster(nodes=1, partitions=1)
async def test_an_at_most_once_task_takes_a_free_slot_that_was_lent(rig):
    worker = await idle_worker(rig, slots=2, prefetch=50)
    await trickle(rig, names(5), options={"at_most_once": True})
    assert worker.ids == names(2)


@on_cluster(partitions=3)
async def test_a_worker_that_shrinks_or_leaves_takes_its_credit_back(rig):
    shrunk, gone = await idle_worker(rig, prefetch=100), await idle_worker(rig, "gone")
    shrunk.resize(1)
    gone.kill()
    await asyncio.sleep(0.05)
    await trickle(rig, names(10))
    states = [await rig.state(each) for each in names(10)]
    assert (len(shrunk.tasks), states.count("RUNNING")) == (1, 1)


@pytest.mark.parametrize("later", [0, 1])
@on_cluster(partitions=1)
async def test_a_lost_push_is_sent_again_with_its_lease(rig, later):
    worker = await idle_worker(rig, via=rig.other_than(rig.leader_of(1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pushes, "send", lambda self, gateway, pushed: None)
        await trickle(rig, ["lost"])
    assert worker.ids == []
    await trickle(rig, names(later))
    await worker.gets(1 + later, within_s=0.1 if later else 3)
    assert sorted(worker.ids) == ["lost", *names(later)]
    assert [task.attempt for task in worker.tasks] == [1] * (1 + later)


@on_cluster(partitions=2)
async def test_a_frozen_leader_does_not_keep_a_workers_room(rig):
    await asyncio.sleep(3)
    frozen = rig.leader_of(1)
    assert rig.leader_of(2) is not frozen
    worker = await idle_worker(rig, slots=2, via=rig.leader_of(2))
    frozen.freeze()
    await trickle(rig, rig.ids_in(2, 2), via=rig.leader_of(2))
    await worker.gets(2, within_s=1)
    frozen.thaw()


ROUND_TRIP_S = 0.08


async def far_apart(rig, is_beside_leader, slots):
    rig.network.delay_s = lambda: ROUND_TRIP_S / 2
    await asyncio.sleep(6)
    leader = rig.leader_of(1)
    return await idle_worker(
        rig, slots=slots, via=leader if is_beside_leader else rig.other_than(leader), finishes=True
    )


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize("is_beside_leader", [True, False])
@on_cluster(partitions=3)
async def test_far_apart_a_delayed_task_is_at_most_a_round_trip_late(rig, is_beside_leader, slots):
    worker = await far_apart(rig, is_beside_leader, slots)
    for place, each in enumerate(rig.ids_in(1, 5)):
        await rig.submit(each, scheduled_time=rig.after(2 + 0.7 * place))
    await worker.gets(5)
    assert 0 <= min(worker.lateness_us()) <= max(worker.lateness_us()) <= ROUND_TRIP_S * 1e6


@on_cluster(partitions=3)
async def test_far_apart_nine_in_ten_of_a_stream_of_delayed_tasks_are_at_most_a_round_trip_late(
    rig,
):
    worker = await far_apart(rig, is_beside_leader=False, slots=200)
    tasks = [
        {"id": each, "type": "job", "scheduled_time": rig.after(2 + 0.023 * place)}
        for place, each in enumerate(names(100))
    ]
    await rig.call("SubmitTasks", tasks=tasks)
    await worker.gets(100)
    lateness_s = sorted(late_us / 1e6 for late_us in worker.lateness_us())
    assert 0 <= lateness_s[0] <= lateness_s[90] <= ROUND_TRIP_S
    assert lateness_s[-1] <= 1.5 * ROUND_TRIP_S  # Some wait for the entries already in flight.
    assert await rig.replicas_agree()


@on_cluster(partitions=1)
async def test_far_apart_a_task_is_not_offered_while_its_lease_is_being_committed(rig):
    worker = await far_apart(rig, is_beside_leader=False, slots=200)
    # The third task finds two entries in flight, so its own commits after it has fallen due.
    tasks = [
        {"id": each, "type": "job", "scheduled_time": rig.after(2 + 0.008 * place)}
        for place, each in enumerate(names(3))
    ]
    await rig.call("SubmitTasks", tasks=tasks)
    board, offered = rig.leader_of(1).node.replicas.groups[1].duties._board, []
    for _ in range(500):
        offered += filter(None, board.offers((0, 0, 0)).lanes.values())
        await asyncio.sleep(0.005)
    assert (worker.ids, offered) == (names(3), [])


async def every_second(rig):
    schedule = {"name": "tick", "type": "job", "every": seconds(1)}
    await rig.call("PutSchedule", definition=schedule)


@pytest.mark.parametrize("is_beside_leader", [True, False])
@on_cluster(partitions=1)
async def test_far_apart_a_tick_is_at_most_a_round_trip_late(rig, is_beside_leader):
    worker = await far_apart(rig, is_beside_leader, slots=16)
    await every_second(rig)
    await worker.gets(5)
    assert 0 <= min(worker.lateness_us()) <= max(worker.lateness_us()) <= ROUND_TRIP_S * 1e6


@pytest.mark.parametrize("before_s", [0.2, 0.13, 0.09, 0.07, 0.04, 0.01])
@on_cluster(partitions=1)
async def test_far_apart_no_tick_runs_after_a_pause_was_answered(rig, before_s):
    worker = await far_apart(rig, is_beside_leader=True, slots=16)
    await every_second(rig)
    [first] = await worker.gets(1)
    tick_us = first.tick.ToMicroseconds() + 1_000_000
    await asyncio.sleep((tick_us - rig.now_us()) / 1e6 - before_s)
    await rig.call("PauseSchedule", rig.leader_of(1), name="tick")
    answered_us = rig.now_us()
    await asyncio.sleep(2)
    assert worker.tasks[-1].tick.ToMicroseconds() <= answered_us


@on_cluster(partitions=1)
async def test_no_lease_shows_ahead_of_the_lead_when_the_network_quickens(rig):
    await far_apart(rig, is_beside_leader=True, slots=16)
    leader, due = rig.leader_of(1), rig.after(2)
    await rig.submit("t", scheduled_time=due)
    await asyncio.sleep((due.ToMicroseconds() - rig.now_us()) / 1e6 - 0.2)
    rig.network.delay_s = lambda: 0.001
    while await rig.state("t", leader) != "RUNNING":
        pass
    assert due.ToMicroseconds() - rig.now_us() <= rig.tuning.lead_us


@pytest.mark.parametrize("drift_ms", [0, 2])
@on_cluster(partitions=1)
async def test_far_apart_the_more_urgent_of_two_delayed_tasks_gets_the_only_slot(rig, drift_ms):
    worker = await far_apart(rig, is_beside_leader=True, slots=1)
    board = rig.leader_of(1).node.replicas.groups[1].duties._board
    look_again = board._look_again

    def look_late_at_urgent_lane(lane, wait_ms):
        look_again(lane, wait_ms + drift_ms * (lane_of(lane).priority == Priority.CRITICAL))

    board._look_again = look_late_at_urgent_lane
    due = rig.after(2)
    await rig.submit("low", scheduled_time=due, options=LOW)
    await rig.submit("urgent", scheduled_time=due, options=CRITICAL)
    await worker.gets(2)
    assert worker.ids == ["urgent", "low"]


@on_cluster(partitions=1)
async def test_far_apart_a_former_leader_stops_reading_its_lanes(rig):
    await far_apart(rig, is_beside_leader=True, slots=16)
    group = rig.leader_of(1).node.replicas.groups[1]
    await rig.submit("t", scheduled_time=rig.after(2))
    await rig.until(lambda: group.duties._board._not_yet_due)
    board, reads = group.duties._board, []
    group.replica.renew_term()
    group.wake()
    await asyncio.sleep(0.001)
    board._read_head = reads.append
    await asyncio.sleep(1)
    assert reads == []
