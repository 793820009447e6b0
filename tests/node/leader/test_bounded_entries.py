"""Applying an entry is one step of the event loop, so many workers must not share one."""

import asyncio
from collections import Counter

import pytest

from raftsched.core.machine import partition
from raftsched.core.machine.requests import APPLIERS
from raftsched.core.tasks.commands import ChangeTasks, Complete, Submit
from raftsched.gateway.dispatch import dispatcher
from raftsched.limits import KIB
from raftsched.node.leader import sizing
from raftsched.node.replication import proposals
from tests.gateway.rig import Worker, on_cluster, report_on, seconds

WORKERS = 20
SLOTS = 10
ENTRY_TASKS = 3 * SLOTS


@pytest.fixture(autouse=True)
def moved(monkeypatch):
    """How many tasks each applied entry changed."""
    counts, apply = [], partition.apply

    def counting(store, data):
        applied = apply(store, data)
        counts.append(len(applied.tasks))
        return applied

    monkeypatch.setattr(partition, "apply", counting)
    monkeypatch.setattr(proposals, "ENTRY_TASKS", ENTRY_TASKS)
    return counts


async def full_workers(rig):
    await rig.submit_all([f"t{number}" for number in range(WORKERS * SLOTS)])
    workers = [Worker(rig, f"w{n}", slots=SLOTS, lease_duration=seconds(1)) for n in range(WORKERS)]
    for worker in workers:
        await worker.gets(SLOTS)
    return workers


@on_cluster(nodes=1, partitions=1)
async def test_the_leases_of_workers_that_die_together_are_reclaimed_in_steps(rig, moved):
    for worker in await full_workers(rig):
        worker.kill()
    moved.clear()
    await asyncio.sleep(3)
    assert sum(moved) == WORKERS * SLOTS
    assert max(moved) == ENTRY_TASKS


@on_cluster(nodes=1, partitions=1)
async def test_reports_that_come_together_are_applied_in_steps(rig, moved):
    workers = await full_workers(rig)
    moved.clear()
    for worker in workers:
        for task in worker.tasks:
            worker.report(task)
    await rig.until(lambda: all(len(worker.receipts) == SLOTS for worker in workers))
    assert sum(moved) == WORKERS * SLOTS
    assert max(moved) == ENTRY_TASKS


@on_cluster(nodes=1, partitions=1, sync_delay_s=lambda: 0.2)
async def test_reports_that_outrun_the_leader_are_each_committed_once(rig, monkeypatch):
    monkeypatch.setattr(dispatcher, "REPORTS_AT_ONCE", 2 * SLOTS)
    monkeypatch.setattr(proposals, "ENTRY_TASKS", SLOTS)
    monkeypatch.setattr("raftsched.gateway.dispatch.reports.LEADER_TIMEOUT_S", 1)
    workers, applied = await full_workers(rig), []
    complete = APPLIERS[Complete]

    def counting(txn, command):
        applied.extend(command.reports)
        return complete(txn, command)

    monkeypatch.setitem(APPLIERS, Complete, counting)
    for worker in workers:
        for task in worker.tasks:
            worker.report(task)
    await rig.until(lambda: all(len(worker.receipts) == SLOTS for worker in workers))
    assert len(applied) == WORKERS * SLOTS


@pytest.fixture
def named(monkeypatch):
    """How many tasks the commands of each applied entry named."""
    counts = Counter()

    def count(kind, field):
        def counting(txn, command, apply=APPLIERS[kind]):
            counts[txn] += len(getattr(command, field))
            return apply(txn, command)

        monkeypatch.setitem(APPLIERS, kind, counting)

    count(Submit, "tasks")
    count(ChangeTasks, "ids")
    count(Complete, "reports")
    monkeypatch.setattr(sizing, "PART_BYTES", ENTRY_TASKS * sizing.BYTES_A_TASK)
    return counts


LARGE_IDS = [f"t{number:02}" for number in range(60)]
LARGE = bytes(20 * KIB)  # Three of these fill an entry.


@on_cluster(nodes=1, partitions=1)
async def test_a_small_submission_over_large_tasks_is_applied_in_steps(rig, named):
    await rig.submit_all(LARGE_IDS, payload=LARGE)
    named.clear()
    tasks = [{"id": each, "type": "job"} for each in [*LARGE_IDS, "new"]]
    results = (await rig.call("SubmitTasks", tasks=tasks)).results
    assert [each.created for each in results] == [False] * len(LARGE_IDS) + [True]
    assert all(id in each.error.message for id, each in zip(LARGE_IDS, results, strict=False))
    assert (sum(named.values()), max(named.values())) == (len(tasks), 3)


@on_cluster(nodes=1, partitions=1)
async def test_many_small_submissions_over_large_tasks_do_not_share_one_entry(rig, named):
    await rig.submit_all(LARGE_IDS, payload=LARGE)
    named.clear()
    await asyncio.gather(*(rig.submit(each, replace=True) for each in LARGE_IDS))
    assert (sum(named.values()), max(named.values())) == (len(LARGE_IDS), 3)


@on_cluster(nodes=1, partitions=1)
async def test_changes_of_large_tasks_do_not_share_one_entry(rig, named):
    await rig.submit_all(LARGE_IDS, payload=LARGE)
    named.clear()
    await asyncio.gather(*(rig.call("CancelTask", id=each) for each in LARGE_IDS))
    assert (sum(named.values()), max(named.values())) == (len(LARGE_IDS), 3)


@on_cluster(nodes=1, partitions=1)
async def test_fresh_starts_of_large_tasks_are_applied_in_steps(rig, named):
    await rig.submit_all(LARGE_IDS, payload=LARGE)
    reports = [report_on(task, "RESTARTED") for task in await rig.lease(len(LARGE_IDS))]
    named.clear()
    await rig.call("CompleteTasks", reports=reports)
    assert (sum(named.values()), max(named.values())) == (len(LARGE_IDS), 3)


@on_cluster(nodes=1, partitions=1)
async def test_small_reports_over_large_results_are_applied_in_steps(rig, named):
    await rig.submit_all(LARGE_IDS)
    *finished, running = await rig.lease(len(LARGE_IDS))
    for task in finished:
        assert await rig.complete(task, result=LARGE) == ""
    named.clear()
    reports = [report_on(task, "FAILED") for task in (*finished[:10], running, *finished[10:])]
    receipts = (await rig.call("CompleteTasks", reports=reports)).receipts
    assert [place for place, each in enumerate(receipts) if not each.error.reason] == [10]
    assert (sum(named.values()), max(named.values())) == (len(LARGE_IDS), 4)
