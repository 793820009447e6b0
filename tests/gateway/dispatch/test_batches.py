"""A worker that runs batches, written against the bare protocol as one in another language is."""

import asyncio
from collections import Counter

import pytest

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.gateway.dispatch.batches import WorkerBatches
from raftsched.v1 import monitor_service_pb2 as monitor
from raftsched.v1.worker_service_pb2 import WorkRequest
from tests.gateway.rig import Worker, lease_of, on_cluster, report_on, seconds, state_name


class BatchWorker(Worker):
    """Runs the type `item` in batches, and any other type one task at a time."""

    def __init__(self, rig, max_size=100, *, gathers_without_slot=False, reserved=0, **options):
        super().__init__(rig, **options)
        batch_type = {"type": "item", "max_size": max_size}
        batch_type["gathers_without_slot"] = gathers_without_slot
        self._capacity |= {"batch_types": [batch_type], "reserved": reserved}
        self._done = 0

    def say(self, **fields):
        if hello := fields.get("hello"):
            items = [task for task in self.tasks[self._done :] if task.type == "item"]
            leases = [lease_of(task) for task in items]
            hello["held"] = [each for each in hello["held"] if each not in leases]
            hello["held_items"] = [{"type": "item", "leases": leases}]
        super().say(**fields)

    def describe(self, **usage):
        self._capacity["batch_usage"] = [{"type": "item", **usage}] if usage else []
        self.say(capacity=self._capacity)

    async def holds(self):
        """What it holds, by type, once nothing more is on its way."""
        await asyncio.sleep(1)
        return Counter(task.type for task in self.tasks[self._done :])

    async def ids_held(self):
        """The ids of what it holds once something has come, or none if nothing does."""
        for _ in range(50):
            await asyncio.sleep(0.02)
            if held := self.ids[self._done :]:
                return held
        return []

    def finish_all(self):
        self.say(reports=[report_on(task) for task in self.tasks[self._done :]])
        self._done = len(self.tasks)


async def submit(rig, count, prefix="i", type="item", **fields):
    await rig.submit_all([f"{prefix}{number}" for number in range(count)], type=type, **fields)


@pytest.mark.parametrize(("slots", "prefetch", "held"), [(1, 0, 100), (3, 0, 300), (1, 50, 200)])
@on_cluster()
async def test_a_backlog_fills_a_batch_for_each_slot(rig, slots, prefetch, held):
    await submit(rig, 700)
    worker = BatchWorker(rig, slots=slots, prefetch=prefetch)
    for _ in range(2):
        assert await worker.holds() == {"item": held}
        worker.finish_all()


@on_cluster(nodes=1, partitions=12)
async def test_a_batch_fills_from_more_partitions_than_one_round_asks(rig):
    await submit(rig, 150)
    assert await BatchWorker(rig, 140, slots=1).holds() == {"item": 140}


@on_cluster()
async def test_a_batch_goes_on_filling_until_it_is_full_or_closed(rig):
    worker = BatchWorker(rig, 10, slots=1)
    await submit(rig, 3, "a")
    assert await worker.holds() == {"item": 3}
    await submit(rig, 2, "b")
    assert await worker.holds() == {"item": 5}
    worker.describe(tasks=5, slots=1)
    await submit(rig, 20, "c")
    assert await worker.holds() == {"item": 5}
    worker.finish_all()
    worker.describe()
    assert await worker.holds() == {"item": 10}


@pytest.mark.parametrize(("gathers_without_slot", "plain"), [(True, 1), (False, 0)])
@on_cluster()
async def test_a_batch_may_gather_without_a_slot(rig, gathers_without_slot, plain):
    worker = BatchWorker(rig, 10, slots=1, gathers_without_slot=gathers_without_slot)
    await submit(rig, 3, "a")
    await worker.gets(3)
    await submit(rig, 5, "p", "plain")
    await asyncio.sleep(1)
    await submit(rig, 20, "b")
    assert await worker.holds() == Counter(item=10, plain=plain)


@on_cluster()
async def test_a_batch_that_has_just_filled_takes_the_free_slot(rig):
    worker = BatchWorker(rig, 10, slots=1, gathers_without_slot=True)
    await submit(rig, 3, "a")
    await worker.gets(3)
    await rig.submit_all(rig.ids_in(1, 30), type="item")
    assert await worker.holds() == {"item": 10}


@on_cluster()
async def test_batches_and_plain_tasks_take_turns(rig):
    await submit(rig, 500)
    await submit(rig, 500, "p", "plain")
    worker, turns = BatchWorker(rig, 50, slots=1, gathers_without_slot=True), []
    for _ in range(6):
        turns += (await worker.holds()).items()
        worker.finish_all()
    assert sorted(turns[:2]) == [("item", 50), ("plain", 1)]
    assert turns == turns[:2] * 3


@on_cluster()
async def test_each_tenant_has_batches_of_its_own(rig):
    tasks = [{"id": f"i{number}", "type": "item"} for number in range(30)]
    for tenant in "ab":
        await rig.call("SubmitTasks", tenant=tenant, tasks=tasks)
    worker = BatchWorker(rig, 20, slots=2, tenants=["a", "b"])
    await worker.holds()
    assert Counter(task.tenant for task in worker.tasks) == {"a": 20, "b": 20}


@on_cluster()
async def test_a_worker_can_ask_for_smaller_batches_of_one_kind(rig):
    worker = BatchWorker(rig, slots=2)
    await asyncio.sleep(1)
    worker.describe(max_size=7)
    await submit(rig, 100)
    assert await worker.holds() == {"item": 14}


@on_cluster(nodes=1)
async def test_a_worker_gets_only_the_whole_batches_that_it_can_list_in_a_hello(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKER_TASKS", 250)
    await submit(rig, 600)
    worker = BatchWorker(rig, slots=16)
    for _ in range(2):
        assert await worker.holds() == {"item": 200}
        worker.finish_all()


@on_cluster()
async def test_only_a_critical_batch_gets_a_reserved_slot(rig):
    await submit(rig, 50)
    worker = BatchWorker(rig, 10, slots=2, reserved=1)
    assert await worker.holds() == {"item": 10}
    await submit(rig, 50, "c", options={"priority": "PRIORITY_CRITICAL"})
    assert await worker.holds() == {"item": 20}
    assert all(each.startswith("c") for each in worker.ids[10:])


@pytest.mark.parametrize("gathers_without_slot", [False, True])
@on_cluster()
async def test_a_critical_batch_that_gathers_leaves_the_reserve_to_critical_work(
    rig, gathers_without_slot
):
    await submit(rig, 5, "p", "plain")
    worker = BatchWorker(rig, 10, slots=2, reserved=1, gathers_without_slot=gathers_without_slot)
    await worker.gets(1)
    await submit(rig, 3, "c", options={"priority": "PRIORITY_CRITICAL"})
    assert await worker.holds() == {"plain": 1, "item": 3}
    await submit(rig, 30, "d", options={"priority": "PRIORITY_CRITICAL"})
    assert await worker.holds() == {"plain": 1, "item": 10}


@on_cluster()
async def test_a_draining_worker_gets_nothing_to_fill_its_batch(rig):
    worker = BatchWorker(rig, gathers_without_slot=True)
    await submit(rig, 3, "a")
    await worker.gets(3)
    worker.say(capacity=worker._capacity | {"slots": 0})
    await asyncio.sleep(1)
    await submit(rig, 3, "b")
    assert await worker.holds() == {"item": 3}


@on_cluster()
async def test_a_batch_goes_on_gathering_when_its_gateway_and_leader_die(rig):
    worker = BatchWorker(rig, 10, slots=1, via=rig.leader_of(1))
    await submit(rig, 3, "a")
    await worker.gets(3)
    worker.via.kill()
    await rig.until(rig.is_available)
    await submit(rig, 20, "b")
    await worker.gets(10)
    assert await worker.holds() == {"item": 10}
    assert worker.endings
    assert not worker.revocations


@pytest.mark.parametrize("is_deferred", [True, False])
@on_cluster()
async def test_the_cluster_leaves_a_deferred_timeout_to_the_worker(rig, is_deferred):
    worker = BatchWorker(rig)
    await submit(rig, 1, options={"timeout": seconds(1), "cancel_grace": seconds(1)})
    [task] = await worker.gets(1)
    worker.say(updates=[{**lease_of(task), "deferred": is_deferred, "holdup": "it gathers"}])
    await asyncio.sleep(20)
    assert bool(worker.revocations) is not is_deferred
    if is_deferred:
        told = await rig.call("ExplainTask", id=task.id)
        assert (told.reason, told.message) == (monitor.WAIT_REASON_BATCH, "it gathers")


@on_cluster()
async def test_a_lease_says_what_its_task_has_used_up_and_a_last_one_comes_alone(rig):
    await submit(rig, 5)
    worker = BatchWorker(rig, slots=4)
    for count, outcome in enumerate(["FAILED", "LEASE_LOST", "SNOOZED", "LEASE_LOST"], start=1):
        for task in (await worker.gets(5 * count))[-5:]:
            worker.report(task, outcome)
    await asyncio.sleep(2)
    spent = [(task.failures, task.lost_leases) for task in worker.tasks[::5]]
    assert spent == [(0, 0), (1, 0), (1, 1), (1, 1), (1, 2)]
    assert len(worker.tasks) == 21


@on_cluster(nodes=1, partitions=2)
async def test_an_item_that_crashes_its_worker_is_the_only_dead_letter_of_500(rig):
    await submit(rig, 500)
    crashes = 0
    for session in range(4):
        worker = BatchWorker(rig, 500, session=f"w{session}", lease_duration=seconds(1))
        while (held := await worker.ids_held()) and "i137" not in held:
            worker.finish_all()
        crashes += bool(held)
        worker.kill()
        await asyncio.sleep(3)
    states = {task.id: state_name(task) for task in await rig.list_all(page_size=500)}
    assert (crashes, states.pop("i137")) == (3, "FAILED")
    assert Counter(states.values()) == {"SUCCEEDED": 499}


@on_cluster()
async def test_limits_count_items_and_a_batch_has_one_slot_for_many_keys(rig):
    settings = {"max_running": 40, "key_max_running": 1}
    await rig.call("UpdateQueueSettings", name="default", settings=settings)
    tasks = [{"id": f"i{n}", "type": "item", "key": f"k{n % 60}"} for n in range(120)]
    await rig.call("SubmitTasks", tasks=tasks)
    worker = BatchWorker(rig, slots=1)
    assert await worker.holds() == {"item": 40}
    assert len({each.partition("~")[0] for each in worker.ids}) == 40


@on_cluster()
async def test_a_worker_without_batch_types_needs_no_counting_of_batches(rig, monkeypatch):
    for name in "mark", "_counts_of":
        monkeypatch.delattr(WorkerBatches, name)
    await submit(rig, 30)
    worker = Worker(rig, finishes=True)
    await worker.gets(30)
    [listed] = (await rig.call("ListWorkers")).workers
    assert not listed.HasField("slots_taken")


@on_cluster()
async def test_a_batch_counts_as_one_slot_in_the_list_of_workers(rig):
    await submit(rig, 30)
    await BatchWorker(rig, 20, slots=5).holds()
    [listed] = (await rig.call("ListWorkers")).workers
    assert (listed.leased, listed.slots_taken) == (30, 2)
    assert listed.capacity.batch_types[0].max_size == 20


@pytest.mark.parametrize(
    "capacity",
    [
        {"batch_types": [{"type": "item"}]},
        {"batch_types": [{"type": "item", "max_size": 5001}]},
        {"batch_types": [{"max_size": 5}]},
        {
            "batch_types": [{"type": "item", "max_size": 5}],
            "batch_usage": [{"type": "item", "slots": -1}],
        },
    ],
)
@on_cluster(nodes=1, partitions=1)
async def test_a_bad_capacity_is_refused(rig, capacity):
    requests = asyncio.Queue()
    requests.put_nowait(WorkRequest(hello={"worker": {"session_id": "w"}}, capacity=capacity))

    async def ignore(response): ...

    with pytest.raises(InvalidArgument, match=r"max_size|type|slots"):
        await rig.running[0].work(requests.get, ignore, "")
