"""Do we have enough workers for midnight?"""

import heapq
import random
from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from jepsen.simulator.audit import audit
from raftsched.cli.commands.forecast import _verdict
from raftsched.node.monitoring.capacity_planning import slots_by_minute
from tests.gateway.rig import on_cluster, seconds
from tests.node.leader.limits.rig import Crew, names, submit

START = datetime(2030, 1, 7, 23, tzinfo=UTC)
MIDNIGHT = START + timedelta(hours=1)


@pytest.fixture
def client():
    with raftsched.testing.cluster(start=START) as cluster:
        yield cluster.client
        store = cluster._machine.node.replicas.running(1).store
        assert list(audit(dict(store.freeze()))) == []


def coming(client, **options):
    return {
        (queue.name, f"{step.start_time:%H:%M}"): step.tasks
        for queue in client.forecast(timedelta(hours=2), step=60, **options).queues
        for step in queue.steps
    }


def test_stored_tasks_count_in_their_queue_and_minute_for_as_long_as_they_are_due_then(client):
    client.submit_many(
        raftsched.NewTask("job", id=f"t{n}", queue="billing", at=MIDNIGHT) for n in range(500)
    )
    client.submit("job", queue="email")
    client.submit("job", queue="email", delay=timedelta(hours=3))
    assert coming(client) == {("billing", "00:00"): 500, ("email", "23:00"): 1}
    client.cancel("t0")
    client.pause("t1")
    client.reschedule("t2", delay=600)
    assert coming(client, queue="billing") == {("billing", "00:00"): 497, ("billing", "23:10"): 1}


def test_schedules_are_projected_by_their_zone_and_shards_until_they_are_paused(client):
    client.put_schedule("half", "job", cron="*/30 * * * *", jitter=0)
    client.put_schedule(
        "berlin", "job", cron="15 1 * * *", tz="Europe/Berlin", shards=16, queue="q", jitter=0
    )
    halves = {("default", time): 1 for time in ("23:30", "00:00", "00:30", "01:00")}
    assert coming(client) == halves | {("q", "00:15"): 16}
    client.pause_schedule("half")
    client.delete_schedule("berlin")
    assert coming(client) == {}


def test_a_looser_budget_needs_fewer_workers(client):
    client.submit_many(raftsched.NewTask("job", at=MIDNIGHT) for _ in range(3200))

    def need():
        [step] = client.forecast(timedelta(hours=2)).queues[0].steps
        return step.slots, step.workers

    assert need() == (1600, 100)  # Each slot starts one at once, and one a second later.
    client.set_queue("default", lateness_budget=99)
    assert need() == (32, 2)


@pytest.mark.parametrize("bad", [{"horizon": 30}, {"horizon": 49 * 3600}, {"step": 90}])
def test_a_span_past_the_limits_is_refused(client, bad):
    with pytest.raises(raftsched.InvalidArgument, match=next(iter(bad))):
        client.forecast(**bad)


@on_cluster()
async def test_run_times_are_measured_and_all_partitions_and_workers_are_counted(rig):
    crew = Crew(rig, 2, work_s=4, slots=5)
    await submit(rig, names(30))
    await crew.starts(30, within_s=30)
    await crew.watch(10)
    await submit(rig, names(100, "later"), due_s=600)
    [queue] = (await rig.call("GetForecast", horizon=seconds(3600))).queues
    assert queue.run_time.ToMilliseconds() == pytest.approx(4000, abs=200)
    assert (queue.connected_workers, queue.slots_per_worker) == (2, 5)
    assert [(step.tasks, step.slots, step.workers) for step in queue.steps] == [(100, 100, 20)]


def worst_lateness_s(due, slots, run_s):
    free, worst = [0.0] * slots, 0
    for due_s in due:
        start_s = max(due_s, free[0])
        heapq.heapreplace(free, start_s + run_s)
        worst = max(worst, start_s - due_s)
    return worst


@pytest.mark.parametrize("seed", range(40))
def test_the_slots_are_about_what_a_simulated_queue_needs(seed):
    rng = random.Random(seed)
    run_s, budget_s = rng.choice([0.05, 1, 7, 90]), rng.choice([1, 10, 300])
    due = sorted(
        at_s + rng.randrange(width_s)
        for at_s, width_s in ((rng.randrange(400), rng.choice([1, 20, 200])) for _ in range(3))
        for _ in range(rng.randrange(50, 600))
    )
    minutes = {minute: [due.count(60 * minute + s) for s in range(60)] for minute in range(10)}
    slots = max(count for _, count in slots_by_minute(minutes, 10, run_s, budget_s))
    assert worst_lateness_s(due, 2 * slots, run_s) <= budget_s
    assert slots == 1 or worst_lateness_s(due, slots - 1, run_s) > budget_s


def test_it_says_when_no_number_of_workers_would_be_enough(client):
    client.set_queue("paused", paused=True)
    client.set_queue("limited", max_running=2)
    for queue in "paused", "limited", "free":
        client.submit_many(raftsched.NewTask("job", queue=queue, delay=600) for _ in range(50))
    queues = {queue.name: queue for queue in client.forecast().queues}
    assert {name: (each.is_paused, each.max_running) for name, each in queues.items()} == {
        "paused": (True, None),
        "limited": (False, 2),
        "free": (False, None),
    }
    assert "is paused" in _verdict(queues["paused"])
    assert "max_running is 2" in _verdict(queues["limited"])
