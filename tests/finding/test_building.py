"""The indexes through upgrades, failovers, splits and restores."""

import asyncio
from types import SimpleNamespace

import pytest

from jepsen.simulator.backups import Backup
from raftsched.core.finding import building
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.node.replication.proposals import Proposals
from raftsched.testing import virtual_cluster
from tests.finding.rig import FAILED, age, assert_findable, fill, finish_all, found, groups
from tests.gateway.rig import on_cluster
from tests.node.cluster.test_upgrades import NEW, OLD, restart
from tests.node.recovery.rig import assert_sound, new_cluster
from tests.node.splits.rig import assert_divided, split_to


@pytest.fixture
def format_1(monkeypatch):
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", OLD)


@pytest.fixture
def pace(monkeypatch):
    """Indexing takes five tasks at a step, and stands still once it has had `pace.tasks`."""

    pace, commit = SimpleNamespace(tasks=10), Proposals.commit

    async def paced_commit(proposals, command, **options):
        assert len(command.task_keys) <= 5
        while command.progress.tasks > pace.tasks:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return await commit(proposals, command, **options)

    def any_commit(proposals, command, *more, **options):
        if isinstance(command, building.IndexTasks):
            return paced_commit(proposals, command, **options)
        return commit(proposals, command, *more, **options)

    monkeypatch.setattr(building, "STEP_TASKS", 5)
    monkeypatch.setattr(Proposals, "commit", any_commit)
    return pace


async def assert_refused(rig, kind, reason):
    replay = {"operation": "BULK_OPERATION_REPLAY", "filter": {"finished_since": age(60)}}
    for method, fields in [
        ("ListTasks", {"sort": "SORT_NEWEST"}),
        ("ListTasks", {"id": "t-own1"}),
        ("ListDeadLetterGroups", {}),
        ("ChangeTasks", replay),
    ]:
        with pytest.raises(kind) as refusal:
            await rig.call(method, timeout_s=0.1, **fields)
        assert refusal.value.reason == reason, method


async def built(rig):
    async def is_built():
        try:
            await groups(rig)
        except Unavailable:
            return False
        return True

    await rig.until(is_built)


@pytest.mark.usefixtures("format_1")
@on_cluster(partitions=1)
async def test_older_tasks_are_indexed_in_steps_and_no_answer_is_partial(rig, pace):
    await fill(rig)
    await assert_refused(rig, FailedPrecondition, "UPGRADE_PENDING")
    assert [await restart(rig, machine, NEW) for machine in rig.machines] == [1, 1, 2]
    await assert_refused(rig, Unavailable, "INDEX_BUILDING")
    with pytest.raises(Unavailable, match="32% done"):
        await groups(rig, timeout_s=0.1)

    # Tasks change on both sides of the point that the indexing has reached.
    failed = await found(rig, state=FAILED)
    await rig.call("ReplayDeadLetters", ids=[failed[0], failed[-1]])
    await rig.call("PurgeDeadLetters", ids=[failed[1], failed[-2]])
    await rig.submit_all(["a-new", "z-new"])
    await finish_all(rig, "meanwhile")
    await restart(rig, rig.leader_of(1), NEW)
    await assert_refused(rig, Unavailable, "INDEX_BUILDING")

    pace.tasks = 1000
    await built(rig)
    assert len(await assert_findable(rig)) == len(failed)
    await assert_sound(rig)


@pytest.mark.usefixtures("format_1")
@on_cluster(nodes=1, partitions=1)
async def test_indexing_goes_on_in_both_halves_of_a_split_and_after_a_restore(rig, pace):
    await fill(rig)
    failed, old_backup = await rig.list_all(state=FAILED), await Backup.take(rig.send)
    await restart(rig, rig.machines[0], NEW)
    await assert_refused(rig, Unavailable, "INDEX_BUILDING")
    half_indexed = await Backup.take(rig.send)
    await split_to(rig, 2)
    await assert_refused(rig, Unavailable, "INDEX_BUILDING")
    pace.tasks = 1000
    await built(rig)
    assert await assert_findable(rig) == failed
    await assert_divided(rig)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(virtual_cluster, "KNOWN_FORMATS", NEW)
        for backup in old_backup, half_indexed:
            async with new_cluster(1, 1) as new:
                await backup.restore(new.send)
                await built(new)
                assert await assert_findable(new) == failed
                await assert_sound(new)


@on_cluster(nodes=1, partitions=1)
async def test_a_page_token_and_the_groups_hold_through_splits_and_a_restore(rig):
    await fill(rig)
    finished_first, backup = await assert_findable(rig), await Backup.take(rig.send)
    filters = {"finished_since": age(600)}
    right, summary = await found(rig, **filters), await groups(rig)
    first = await rig.call("ListTasks", page_size=9, **filters)
    await split_to(rig, 2)
    rest = await rig.call("ListTasks", page_token=first.next_page_token, **filters)
    assert [task.id for task in (*first.tasks, *rest.tasks)] == right
    assert await groups(rig) == summary
    await asyncio.gather(fill(rig, "u"), split_to(rig, 4))
    assert len(await assert_findable(rig)) > len(finished_first)
    await assert_divided(rig)
    async with new_cluster(1, 1) as new:
        await backup.restore(new.send)
        assert await assert_findable(new) == finished_first
