"""Limits on a queue, a tenant and a type hold over all partitions, workers and failovers."""

import asyncio

import pytest

from raftsched.core.catalog.settings import Rate
from raftsched.core.limits.permits.messages import PermitAccount, PermitLedger, PutLedger
from raftsched.core.limits.permits.records import read_ledger
from raftsched.limits import HOUR_US, SECOND_US
from raftsched.node.leader.limits.permit_lender import SILENCE_US
from tests.node.leader.limits.rig import (
    FOREVER_S,
    Crew,
    burst_of,
    names,
    on_cluster,
    peak,
    per_s,
    set_queue,
    set_tenant,
    set_type,
    submit,
    tally,
)

SCOPES = pytest.mark.parametrize("limit", [set_queue, set_tenant, set_type])


def home_of(rig):
    return rig.running[0].node.router.partition_of("default", "")


def away_from_home(rig):
    return home_of(rig) % 3 + 1


def group_of(rig, partition):
    return rig.leader_of(partition).node.replicas.groups[partition]


@SCOPES
@on_cluster(partitions=6)
async def test_a_limit_of_one_is_one_in_the_whole_cluster(rig, limit):
    await limit(rig, max_running=1)
    await submit(rig, names(30))
    crew = Crew(rig, 3, work_s=0.05, prefetch=20)
    assert peak(await crew.starts(30)) == 1


@pytest.mark.parametrize("is_spread", [True, False])
@pytest.mark.parametrize("most", [1, 20])
@on_cluster()
async def test_a_concurrency_limit_is_nine_tenths_used(rig, most, is_spread):
    await set_queue(rig, max_running=most)
    await submit(rig, names(600) if is_spread else rig.ids_in(away_from_home(rig), 600))
    crew = Crew(rig, 3, work_s=0.2)
    await crew.starts(1)
    assert len(await crew.watch(4)) >= 0.9 * most * 4 / 0.2
    assert peak(crew.runs) == most


@on_cluster()
async def test_a_rate_is_nine_tenths_used_from_one_partition(rig):
    await set_type(rig, rate=per_s(100, burst=5))
    await submit(rig, rig.ids_in(away_from_home(rig), 500))
    crew = Crew(rig, 2, work_s=0.01)
    await crew.starts(10)
    assert len(await crew.watch(3)) >= 0.9 * 300
    assert burst_of(crew.runs, 100) <= 5 + 1  # Deliveries differ by less than a token's time.


@on_cluster(partitions=6)
async def test_twenty_a_second_holds_with_one_worker_then_eight_and_a_failover(rig):
    await set_queue(rig, rate=per_s(20))
    await submit(rig, names(600))
    crew = Crew(rig, 1, work_s=0.01)
    await crew.starts(20)
    assert len(await crew.watch(3)) >= 0.9 * 60
    crew.hire(7, work_s=0.01)
    assert len(await crew.watch(3)) >= 0.9 * 60
    rig.leader_of(home_of(rig)).kill()
    await asyncio.sleep(2)
    assert len(await crew.watch(3)) >= 0.9 * 60
    assert burst_of(crew.runs, 20) <= 20 + 1


@on_cluster()
async def test_tasks_that_fall_due_together_are_not_leased_ahead_into_one_burst(rig):
    await set_queue(rig, rate=per_s(200, burst=2))
    await submit(rig, names(50), due_s=1)
    crew = Crew(rig, slots=50, work_s=0)
    assert burst_of(await crew.starts(50), 200) <= 2 + 1


@pytest.mark.parametrize("fault", ["kill", "isolate"])
@pytest.mark.parametrize("partition_of", [home_of, away_from_home])
@on_cluster()
async def test_a_failover_neither_exceeds_a_limit_nor_leaks_its_permits(rig, fault, partition_of):
    await set_queue(rig, max_running=3)
    await submit(rig, names(200))
    crew = Crew(rig, 3, work_s=0.3)
    await crew.starts(8)
    leader = rig.leader_of(partition_of(rig))
    leader.kill() if fault == "kill" else rig.isolate(leader)
    await asyncio.sleep(5)
    assert peak(await crew.watch(2)) == peak(crew.runs) == 3


@on_cluster()
async def test_a_slow_rate_is_neither_reset_nor_held_up_by_a_failover(rig):
    await set_queue(rig, rate=Rate(1, HOUR_US, burst=1))
    await submit(rig, names(5))
    crew = Crew(rig)
    await crew.starts(1)
    await asyncio.sleep(2)
    crew.workers[0].kill()
    await rig.skip(3500)
    rig.leader_of(home_of(rig)).kill()
    await asyncio.sleep(3)
    assert await rig.lease(wait_s=2) == []
    await rig.skip(100)
    assert len(await rig.lease(5, wait_s=5)) == 1


@SCOPES
@on_cluster()
async def test_a_new_limit_counts_what_already_runs_and_can_be_changed(rig, limit):
    async def started():
        await asyncio.sleep(1)
        return len(crew.runs)

    await submit(rig, names(4))
    crew = Crew(rig, slots=50, work_s=FOREVER_S)
    await crew.starts(4)
    await limit(rig, max_running=5)
    await submit(rig, names(30, "later"))
    assert await started() == 5
    await limit(rig, max_running=8)
    assert await started() == 8
    await limit(rig, max_running=6)
    for run in crew.runs[:3]:
        crew.workers[0].report(run.task)
    assert await started() == 9
    await limit(rig)
    assert await started() == 34


@on_cluster()
async def test_a_faster_rate_applies_at_once(rig):
    await set_queue(rig, rate=Rate(1, HOUR_US, burst=1))
    await submit(rig, names(30))
    crew = Crew(rig)
    assert len(await crew.watch(1)) == 1
    await set_queue(rig, rate=per_s(10, burst=1))
    assert 8 <= len(await crew.watch(1)) <= 11


@on_cluster()
async def test_limits_that_cross_each_hold_and_none_waits_for_another(rig):
    await set_tenant(rig, max_running=2)
    for name in "ab":
        await set_queue(rig, name, max_running=1)
        await set_type(rig, name, max_running=1)
    for queue in "ab":
        for type in "ab":
            await submit(rig, names(8, queue + type), queue=queue, type=type)
    runs = await Crew(rig, 2, queues=["a", "b"], work_s=0.05).starts(32)
    assert peak(runs) == 2
    for name in "ab":
        assert peak([run for run in runs if run.task.type == name]) == 1
        assert peak([run for run in runs if run.task.options.queue == name]) == 1


@on_cluster()
async def test_a_backlog_that_nobody_serves_takes_no_permits(rig):
    await set_tenant(rig, max_running=1)
    await submit(rig, names(100), queue="unserved", priority="PRIORITY_CRITICAL")
    await submit(rig, names(5, "served"))
    await Crew(rig, work_s=0.05).starts(5, within_s=0.5)


@on_cluster()
async def test_permits_that_a_dead_worker_asked_for_go_to_others(rig):
    await set_tenant(rig, max_running=1)
    await submit(rig, names(10), queue="a")
    doomed = Crew(rig, queues=["a"], work_s=FOREVER_S, lease_duration={"seconds": 1})
    await doomed.starts(1)
    doomed.workers[0].kill()
    await submit(rig, names(5, "b"), queue="b")
    await Crew(rig, queues=["b"], work_s=0).starts(5, within_s=2.5)


@on_cluster()
async def test_a_tenants_limit_is_shared_among_its_queues_by_weight(rig):
    await set_tenant(rig, max_running=2)
    await set_queue(rig, "a", weight=3)
    crew = Crew(rig, 0)
    for queue in "ab":
        await submit(rig, names(100, queue), queue=queue)
        crew.hire(queues=[queue], work_s=0.02)
    shares = tally((await crew.starts(90))[10:], lambda task: task.options.queue)
    assert abs(shares["a"] - 60) <= 4


@on_cluster()
async def test_a_blocked_backlog_delays_no_other_tenant(rig):
    await set_tenant(rig, "a", max_running=1)
    backlog = [f"batch{n // 5000}~~{n:05}" for n in range(50_000)]
    await submit(rig, backlog, tenant="a", priority="PRIORITY_HIGH")
    crew = Crew(rig, tenants=["a", "b"], slots=4, prefetch=50, work_s=0.2)
    await crew.starts(2)
    await submit(rig, names(10), tenant="b")
    assert tally(await crew.watch(1), lambda task: task.tenant)["b"] == 10
    assert peak([run for run in crew.runs if run.task.tenant == "a"]) == 1


@on_cluster()
async def test_a_paused_queue_starts_nothing_even_under_a_leader_that_was_away(rig):
    away = rig.leader_of(1)
    away.kill()
    await asyncio.sleep(1)
    await set_queue(rig, paused=True)
    await submit(rig, names(10))
    await submit(rig, names(10, "timed"), due_s=1)
    await submit(rig, ["other"], queue="other")
    crew = Crew(rig, queues=["default", "other"], slots=30)
    away.start()
    assert [run.task.id for run in await crew.watch(6)] == ["other"]
    assert rig.leader_of(1) is away
    await set_queue(rig)
    assert len(await crew.watch(0.2)) == 20


@pytest.mark.parametrize("claimed", [0, 2])
@on_cluster()
async def test_a_ledger_from_another_moment_heals(rig, claimed):
    """As after a restore: the home has one partition down for more or less than it runs."""
    home, away = home_of(rig), away_from_home(rig)
    await set_queue(rig, max_running=2)
    await submit(rig, rig.ids_in(away))
    crew = Crew(rig, work_s=FOREVER_S)
    await crew.starts(1)
    await asyncio.sleep(2)
    ledger = read_ledger(group_of(rig, home).store, "default")
    version = ledger.accounts[away].settings_version
    accounts = {p: PermitAccount(settings_version=version) for p in ledger.accounts}
    accounts[away].running = {("default", ""): claimed}
    other = PermitLedger(accounts, counted_from=ledger.counted_from)
    await group_of(rig, home).duties.proposals.commit(PutLedger("default", other))
    rig.leader_of(home).kill()
    await asyncio.sleep(4)
    await submit(rig, names(10, "later"))
    assert len(await crew.watch(3)) == 1


@on_cluster()
async def test_a_new_home_leader_asks_at_once_for_permits_that_its_ledger_shows_as_lent(rig):
    """The ledger lags behind returns, and a borrower that holds nothing has no reason to report."""
    home, away = home_of(rig), away_from_home(rig)
    await set_queue(rig, max_running=2)
    crew = Crew(rig, work_s=0.01)
    await submit(rig, rig.ids_in(away))
    await crew.starts(1)
    await asyncio.sleep(3)
    ledger = read_ledger(group_of(rig, home).store, "default")
    ledger.accounts[away].unspent = {("default", ""): 2}
    await group_of(rig, home).duties.proposals.commit(PutLedger("default", ledger))
    rig.leader_of(home).kill()
    await submit(rig, rig.ids_in(home))
    assert len(await crew.watch(SILENCE_US / SECOND_US / 2)) == 1
