import asyncio

import pytest

from raftsched.errors import Unavailable
from raftsched.node.environment import Tuning
from raftsched.storage.memory import LOG
from tests.gateway.rig import Worker, on_cluster

SHORT_LOG = Tuning(log_entries=20)


async def submit_steadily(rig, count, over_s):
    tasks = [
        {"id": f"t{n}", "type": "job", "scheduled_time": rig.after(over_s * n / count)}
        for n in range(count)
    ]
    await rig.call("SubmitTasks", tasks=tasks)


def log_keys(machine):
    return len(list(machine.disk.stores[LOG].freeze()))


@on_cluster(partitions=1, tuning=SHORT_LOG)
async def test_the_log_stays_bounded_and_a_lagging_replica_catches_up_by_checkpoint(rig):
    lagging = rig.other_than(rig.leader_of(1))
    lagging.kill()
    await asyncio.sleep(2)
    for number in range(300):
        await rig.submit(f"t{number}")
    await asyncio.sleep(0.5)
    assert all(log_keys(machine) < 40 for machine in rig.running)
    lagging.start()
    await rig.until(rig.replicas_agree)
    assert log_keys(lagging) < 40
    assert len(await rig.list_all(lagging, stale=True)) == 300


@on_cluster(nodes=1, partitions=1, tuning=SHORT_LOG)
async def test_frequent_restarts_lose_nothing_and_keep_the_log_bounded(rig):
    [machine] = rig.machines
    for restart in range(20):
        for number in range(8):
            await rig.submit(f"t{restart}-{number}")
        await asyncio.sleep(0.2)
        machine.kill()
        machine.disk.lose_power()
        machine.start()
    assert len(await rig.list_all()) == 160
    assert log_keys(machine) < 40


@on_cluster()
async def test_in_a_split_the_majority_fires_and_the_minority_does_not(rig):
    minority = rig.machines[0]
    await submit_steadily(rig, 60, over_s=6)
    rig.isolate(minority)
    worker = Worker(rig, via=rig.machines[1], finishes=True)
    with pytest.raises(Unavailable):
        await rig.lease(60, wait_s=1, via=minority)
    await rig.until(lambda: len(worker.receipts) == 60)
    rig.network.heal()
    await rig.until(lambda: rig.leader_of(1) is minority)
    assert len(set(worker.ids)) == len(worker.ids)
    assert await rig.replicas_agree()


@pytest.mark.parametrize("is_graceful", [True, False])
@on_cluster()
async def test_a_rolling_restart_under_load_runs_everything_once(rig, is_graceful):
    workers = [Worker(rig, f"w{n}", via=via, finishes=True) for n, via in enumerate(rig.machines)]
    await submit_steadily(rig, 300, over_s=9)
    for machine in rig.machines:
        await asyncio.sleep(1)
        if is_graceful:
            await machine.node.hand_over()
        machine.kill()
        await asyncio.sleep(1)
        machine.start()
        await asyncio.sleep(1)
    await rig.until(lambda: sum(len(worker.receipts) for worker in workers) == 300)
    [queue] = (await rig.call("ListQueues")).queues
    assert (queue.succeeded, queue.running, queue.pending) == (300, 0, 0)
    assert sum(len(worker.tasks) for worker in workers) == 300
    assert min(late for worker in workers for late in worker.lateness_us()) >= 0


@on_cluster(nodes=5, replicas=5)
async def test_five_replicas_outlive_two_nodes(rig):
    await submit_steadily(rig, 30, over_s=1)
    for machine in rig.machines[:2]:
        machine.kill()
    await Worker(rig, finishes=True).gets(30)
