import asyncio
from contextlib import suppress
from random import Random

import pytest

from raftsched import limits
from raftsched.errors import FailedPrecondition, InvalidArgument, NotFound
from raftsched.v1.worker_service_pb2 import WorkRequest
from tests.gateway.rig import Worker, on_cluster, outcome_name, seconds


def names(count, prefix="t"):
    return [f"{prefix}{number:03}" for number in range(count)]


@pytest.mark.parametrize("nodes", [1, 3, 5])
@on_cluster(partitions=6)
async def test_tasks_arrive_once_on_time_and_never_early(rig, nodes):
    workers = [Worker(rig, f"w{n}", via=via, finishes=True) for n, via in enumerate(rig.machines)]
    tasks = [
        {"id": id, "type": "job", "scheduled_time": rig.after(0.5 + place * 0.00731)}
        for place, id in enumerate(names(100))
    ]
    await rig.call("SubmitTasks", tasks=tasks)
    await rig.until(lambda: sum(len(worker.receipts) for worker in workers) == 100)
    assert sorted(id for worker in workers for id in worker.ids) == names(100)
    lateness_us = [late for worker in workers for late in worker.lateness_us()]
    assert 0 <= min(lateness_us) <= max(lateness_us) < 20_000
    assert await rig.replicas_agree()


@on_cluster()
async def test_a_worker_holds_no_more_than_its_capacity(rig):
    await rig.submit_all(names(20))
    worker = Worker(rig, slots=3, prefetch=2)
    await asyncio.sleep(1)
    assert len(worker.tasks) == 5
    worker.report(worker.tasks[0])
    await asyncio.sleep(1)
    assert len(worker.tasks) == 6
    worker.resize(0)
    for task in worker.tasks[1:]:
        worker.report(task)
    await asyncio.sleep(1)
    assert (len(worker.tasks), len(worker.receipts)) == (6, 6)


@on_cluster(nodes=1)
async def test_at_most_once_tasks_are_never_prefetched(rig):
    await rig.submit_all(names(10), options={"at_most_once": True})
    worker = Worker(rig, slots=2, prefetch=50)
    await asyncio.sleep(1)
    assert len(worker.tasks) == 2


@on_cluster(partitions=6)
async def test_priority_then_due_time_orders_a_queue_across_partitions(rig):
    plan = [(f"p{p}-{n}", p, -100 + n) for p in (1, 2, 3, 4) for n in range(10)]
    tasks = [
        {"id": id, "type": "job", "scheduled_time": rig.after(due_s), "options": {"priority": p}}
        for id, p, due_s in rig.random.sample(plan, len(plan))
    ]
    await rig.call("SubmitTasks", tasks=tasks)
    worker = Worker(rig, slots=0, finishes=True)
    await asyncio.sleep(0.5)
    worker.resize(1)
    await worker.gets(40)
    assert worker.ids == [id for id, _, _ in plan]


@on_cluster(nodes=1)
async def test_a_worker_gets_only_its_tenant_queues_and_types(rig):
    await rig.submit("wanted", type="a", options={"queue": "q"})
    await rig.submit("other-type", type="b", options={"queue": "q"})
    await rig.submit("other-queue", type="a")
    task = {"id": "other-tenant", "type": "a", "options": {"queue": "q"}}
    await rig.call("SubmitTask", tenant="acme", task=task)
    worker = Worker(rig, queues=["q"], types=["a"])
    await asyncio.sleep(1)
    assert worker.ids == ["wanted"]


@on_cluster(nodes=1)
async def test_a_backlog_that_nobody_serves_hides_nothing(rig):
    critical = {"priority": "PRIORITY_CRITICAL"}
    await rig.submit_all(names(5000), type="unserved", options=critical)
    worker = Worker(rig, types=["job"])
    await rig.submit_all(names(10, "mine"), options={"priority": "PRIORITY_LOW"})
    await worker.gets(10, within_s=0.1)


@on_cluster()
async def test_a_new_stream_gets_again_only_what_the_worker_does_not_hold(rig):
    await rig.submit_all(["kept", "dropped"])
    worker = Worker(rig)
    [dropped] = [task for task in await worker.gets(2) if task.id == "dropped"]
    worker.forget(dropped)
    worker.hang_up()
    await asyncio.sleep(1)
    assert worker.tasks[2:] == [dropped]


@on_cluster()
async def test_a_lease_whose_receipt_was_lost_is_not_revoked(rig):
    await rig.submit("t")
    worker = Worker(rig)
    [task] = await worker.gets(1)
    assert await rig.complete(task) == ""
    worker.hang_up()
    await asyncio.sleep(1)
    worker.report(task)
    await rig.until(lambda: worker.receipts)
    assert worker.revocations == [] and not worker.receipts[0].HasField("error")


@pytest.mark.parametrize("fault", ["kill", "isolate"])
@pytest.mark.parametrize("is_own_gateway", [True, False])
@on_cluster()
async def test_a_failover_neither_strands_nor_reruns(rig, fault, is_own_gateway):
    leader, ids = rig.leader_of(1), rig.ids_in(1, 6)
    survivor = rig.other_than(leader)
    await rig.submit_all(ids[:3])
    await rig.submit_all(ids[3:], delay=seconds(1))
    worker = Worker(rig, via=leader if is_own_gateway else survivor)
    await worker.gets(3)
    leader.kill() if fault == "kill" else rig.isolate(leader)
    await worker.gets(6)
    await asyncio.sleep(11)
    for task in worker.tasks:
        worker.report(task)
    await rig.until(lambda: len(worker.receipts) == 6)
    assert sorted(worker.ids) == sorted(ids)
    done = await rig.list_all(survivor, state="STATE_SUCCEEDED")
    assert [len(task.attempts) for task in done] == [1] * 6


@on_cluster()
async def test_cancelling_a_running_task_tells_its_worker_and_refuses_the_result(rig):
    await rig.submit("t")
    worker = Worker(rig)
    [task] = await worker.gets(1)
    await rig.call("CancelTask", id="t")
    await rig.until(lambda: worker.revocations, within_s=0.1)
    assert outcome_name(worker.revocations[0]) == "CANCELLED"
    worker.report(task)
    await rig.until(lambda: worker.receipts)
    assert worker.receipts[0].error.reason == "STALE_TOKEN"
    assert await rig.state("t") == "CANCELLED"


@pytest.mark.parametrize("gap_ms", range(8))
@on_cluster(partitions=1)
async def test_a_revocation_that_overtakes_a_request_for_work_hides_no_task(rig, gap_ms):
    leader = rig.leader_of(1)
    await rig.submit_all(["a", "b"])
    worker = Worker(rig, slots=1, via=rig.other_than(leader))
    [first] = await worker.gets(1)
    await asyncio.sleep(0.2)
    cancelling = asyncio.create_task(rig.call("CancelTask", leader, id=first.id))
    await asyncio.sleep(gap_ms / 2000)
    worker.resize(2)
    await cancelling
    await worker.gets(2, within_s=1)


@pytest.mark.parametrize("turns", range(8))
@on_cluster(nodes=1, partitions=1)
async def test_a_worker_that_dies_as_it_asks_for_work_hides_no_task(rig, turns):
    await rig.submit("t")
    dying, other = Worker(rig, "dying", slots=0, lease_duration=seconds(1)), Worker(rig, slots=0)
    await asyncio.sleep(0.6)
    dying.resize(1)
    for _ in range(turns):
        await asyncio.sleep(0)
    dying.kill()
    other.resize(1)
    await other.gets(1, within_s=2)


@on_cluster()
async def test_a_frozen_worker_loses_its_lease_and_is_told_when_it_thaws(rig):
    await rig.submit("t")
    frozen = Worker(rig, "frozen", lease_duration=seconds(2))
    [stale] = await frozen.gets(1)
    frozen.is_frozen, frozen_us = True, rig.now_us()
    other = Worker(rig, "other", finishes=True)
    [fresh] = await other.gets(1)
    assert 1.75e6 <= other.arrived_us["t"] - frozen_us < 3e6
    assert fresh.fencing_token > stale.fencing_token
    assert (fresh.attempt, fresh.idempotency_key) == (2, stale.idempotency_key)
    frozen.is_frozen = False
    await rig.until(lambda: frozen.revocations)
    assert outcome_name(frozen.revocations[0]) == "LEASE_LOST"
    assert await rig.complete(stale) == "STALE_TOKEN"
    attempts = (await rig.get("t")).attempts
    assert [(a.worker, outcome_name(a)) for a in attempts] == [
        ("frozen", "LEASE_LOST"),
        ("other", "SUCCEEDED"),
    ]


@on_cluster()
async def test_leases_are_freed_when_the_worker_and_the_leader_die_together(rig):
    [id] = rig.ids_in(1)
    await rig.submit(id)
    worker = Worker(rig, lease_duration=seconds(2))
    await worker.gets(1)
    worker.kill()
    rig.leader_of(1).kill()
    await Worker(rig, "next", finishes=True).gets(1)
    await rig.reaches(id, "SUCCEEDED")


@on_cluster()
async def test_no_lease_expires_while_there_is_no_quorum(rig):
    await rig.submit("t")
    worker = Worker(rig, lease_duration=seconds(2))
    [task] = await worker.gets(1)
    for machine in rig.machines:
        rig.isolate(machine)
    await asyncio.sleep(8)
    rig.network.heal()
    await rig.until(rig.is_available)
    await asyncio.sleep(3)
    assert (worker.ids, await rig.complete(task)) == (["t"], "")


@on_cluster(nodes=1)
async def test_the_leader_ends_an_attempt_whose_worker_ignores_the_timeout(rig):
    options = {"timeout": seconds(2), "cancel_grace": seconds(1), "max_attempts": 1}
    await rig.submit("t", options=options)
    worker = Worker(rig)
    await asyncio.sleep(3)
    assert await rig.state("t") == "RUNNING"
    await rig.until(lambda: worker.revocations, within_s=11)
    assert outcome_name(worker.revocations[0]) == "TIMED_OUT"
    assert await rig.state("t") == "FAILED"


@on_cluster(nodes=1)
async def test_a_task_that_kills_workers_takes_no_healthy_task_with_it(rig):
    await rig.submit_all(["poison", *names(100)])
    for number in range(3):
        worker = Worker(rig, f"w{number}", slots=20, lease_duration=seconds(1))
        done = 0
        while "poison" not in worker.ids:
            for task in worker.tasks[done:]:
                worker.report(task)
            done = len(worker.tasks)
            await worker.gets(done + 1)
        worker.kill()
        await asyncio.sleep(2)
    Worker(rig, "last", finishes=True)
    await asyncio.sleep(1)
    assert [task.id for task in await rig.list_all(state="STATE_FAILED")] == ["poison"]
    assert len(await rig.list_all(state="STATE_SUCCEEDED")) == 100


@on_cluster()
async def test_a_renewal_lists_the_exclusive_leases_that_are_safe(rig):
    await rig.submit("plain")
    await rig.submit("exclusive", options={"exclusive": True})
    worker = Worker(rig)
    await asyncio.sleep(1)
    assert [lease.task_id for lease in worker.renewals[-1].exclusive] == ["exclusive"]
    for machine in rig.machines:
        rig.isolate(machine)
    await asyncio.sleep(0.3)
    worker.renewals.clear()
    await asyncio.sleep(2)
    assert [lease for renewal in worker.renewals for lease in renewal.exclusive] == []


@on_cluster()
async def test_large_payloads_come_in_messages_that_fit(rig):
    for start in (0, 15, 30):
        await rig.submit_all(names(45)[start:][:15], payload=bytes(limits.MAX_PAYLOAD_BYTES))
    worker = Worker(rig, slots=100)
    await worker.gets(45)
    assert worker.endings == []


@on_cluster()
async def test_workers_at_every_node_are_listed_in_pages(rig):
    await rig.submit("t")
    for number in range(5):
        Worker(rig, f"w{number}", via=rig.machines[number % 3])
    Worker(rig, "stranger", tenant="acme")
    await asyncio.sleep(0.5)
    first = await rig.call("ListWorkers", page_size=3)
    last = await rig.call("ListWorkers", page_size=3, page_token=first.next_page_token)
    listed = [*first.workers, *last.workers]
    assert [each.worker.session_id for each in listed] == [f"w{n}" for n in range(5)]
    assert (sum(each.leased for each in listed), last.next_page_token) == (1, "")


@pytest.mark.parametrize("seed", range(2))
@on_cluster(partitions=4)
async def test_churn_of_every_kind_strands_nothing_and_loses_no_lease(rig, seed):
    random, ids, reported = Random(seed), names(40), set()
    rig.network.delay_s = lambda: random.uniform(0.0002, 0.004)
    workers = [Worker(rig, f"w{n}", slots=2, via=via) for n, via in enumerate(rig.machines)]

    def report_some(outcomes):
        for worker in workers:
            for task in worker.tasks:
                if (task.id, task.fencing_token) not in reported and random.random() < 0.3:
                    reported.add((task.id, task.fencing_token))
                    worker.report(task, random.choice(outcomes))

    async def act():
        id, worker = random.choice(ids), random.choice(workers)
        with suppress(NotFound, FailedPrecondition):
            match random.randrange(8):
                case 0:
                    await rig.call(random.choice(["CancelTask", "RetryTask"]), worker.via, id=id)
                case 1:
                    await rig.call("RescheduleTask", worker.via, id=id, delay=seconds(0.03))
                case 2:
                    worker.resize(random.randint(1, 4), random.randrange(3))
                case 3 if random.random() < 0.2:
                    worker.hang_up()
                case _:
                    options = {"priority": random.randrange(5), "retry_delay": seconds(0.02)}
                    options["at_most_once"] = random.random() < 0.2
                    delay = seconds(random.choice([0, 0.01, 0.06]))
                    await rig.submit(id, worker.via, replace=True, delay=delay, options=options)

    async def all_have_finished():
        report_some(["SUCCEEDED"])
        [queue] = (await rig.call("ListQueues")).queues
        return queue.pending == queue.running == 0

    for _ in range(100):
        await asyncio.gather(act(), act(), act())
        report_some(["SUCCEEDED", "FAILED", "RELEASED", "SNOOZED"])
    await rig.until(all_have_finished, within_s=5)
    leases = [(task.id, task.fencing_token) for worker in workers for task in worker.tasks]
    assert len(set(leases)) == len(leases) > 50
    assert "LEASE_LOST" not in {outcome_name(a) for t in await rig.list_all() for a in t.attempts}


async def stream(rig, *requests):
    incoming = asyncio.Queue()
    for request in requests:
        incoming.put_nowait(WorkRequest(**request))
    await rig.machines[0].work(incoming.get, asyncio.Queue().put)


HELLO = {"hello": {"worker": {"session_id": "w"}, "stream_number": 1}}


@pytest.mark.parametrize(
    ("requests", "rule"),
    [
        ([{"heartbeat": 1}], "first message must have hello"),
        ([HELLO, HELLO], "first message only"),
        ([{"hello": {"worker": {}}}], "session_id must be"),
        ([HELLO, {"capacity": {"slots": -1}}], "slots must be from 0 to 10000"),
        ([HELLO, {"capacity": {"slots": 9999, "prefetch": 2}}], "prefetch must be from 0 to 1"),
        ([HELLO, {"reports": [{"task_id": "t"}]}], "outcome"),
    ],
)
@on_cluster(nodes=1)
async def test_a_stream_that_breaks_the_protocol_is_told_the_rule(rig, requests, rule):
    with pytest.raises(InvalidArgument, match=rule):
        await stream(rig, *requests)


@on_cluster(nodes=1)
async def test_the_newest_stream_of_a_session_wins(rig):
    worker = Worker(rig)
    await asyncio.sleep(0.1)
    worker.hang_up()
    await asyncio.sleep(0.5)
    with pytest.raises(FailedPrecondition, match="newer stream"):
        await stream(rig, HELLO)
    await rig.submit("t")
    await worker.gets(1)
