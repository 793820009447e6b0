"""Every node's copy of the settings."""

import asyncio
import itertools

import pytest

from raftsched.core.catalog import changes
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.catalog.settings import QUEUES, QueueSettings
from raftsched.core.catalog.settings_commands import SetQueue
from raftsched.core.machine.requests import Mark
from raftsched.errors import Unavailable, VersionConflict
from tests.gateway.rig import on_cluster

_requests = itertools.count()


async def weigh(rig, queue, weight, via=None, **fields):
    """A weight of 1 is no setting at all."""
    command = SetQueue(("default", queue), QueueSettings(weight=weight), **fields)
    catalog = (via or rig.running[0]).node.catalog
    return await catalog.write(command, rig.loop.time() + 10, request_id=str(next(_requests)))


def weights(machine):
    return {queue: each.weight for (_, queue), each in machine.node.settings.of(QUEUES).items()}


def outside_catalog(rig):
    return next(m for m in rig.running if CATALOG not in m.node.replicas.groups)


@on_cluster(nodes=5)
async def test_a_write_returns_as_soon_as_every_node_goes_by_it(rig):
    outsider, heard = outside_catalog(rig), []
    await outsider.node.settings.loaded()
    outsider.node.settings.listen(heard.append)
    for weight, expected in ((5, {"email": 5}), (1, {})):
        began = rig.loop.time()
        await weigh(rig, "email", weight, outsider)
        assert [weights(machine) for machine in rig.machines] == [expected] * 5
        assert rig.loop.time() - began < 0.1
    assert heard == [[("queue", ("default", "email"))]] * 2


@on_cluster()
async def test_a_refusal_reaches_the_caller_and_a_preview_keeps_nothing(rig):
    _, version = await weigh(rig, "email", 5)
    for machine in rig.machines:
        with pytest.raises(VersionConflict):
            await weigh(rig, "email", 6, machine, expected_version=version + 1)
        command = SetQueue(("default", "email"), QueueSettings(paused=True), ["paused"])
        settings, _ = await machine.node.catalog.preview(command, rig.loop.time() + 1)
        assert settings == QueueSettings(paused=True, weight=5)
    await rig.machines[0].node.catalog.catch_up(rig.loop.time() + 1)
    assert rig.machines[0].node.settings.version_of(QUEUES, ("default", "email")) == version


@on_cluster(nodes=5)
async def test_a_node_that_restarts_alone_still_has_the_settings(rig):
    await weigh(rig, "email", 5)
    await asyncio.sleep(0.1)
    outsider = outside_catalog(rig)
    rig.stop()
    outsider.disk.lose_power()
    outsider.start()
    assert weights(outsider) == {"email": 5}


@on_cluster(nodes=5)
async def test_a_damaged_copy_is_not_taken_for_an_empty_one_and_any_replica_mends_it(rig):
    await weigh(rig, "email", 5)
    await asyncio.sleep(1)
    outsider, holder = outside_catalog(rig), rig.leader_of(CATALOG)
    await holder.node.replicas.groups[CATALOG].store.sync()
    rig.stop()
    outsider.disk.settings = outsider.disk.settings.replace(b"email", b"Email")
    outsider.start()
    with pytest.raises(Unavailable, match="yet to load"):
        await outsider.node.settings.loaded(rig.loop.time() + 3)
    with pytest.raises(Unavailable, match="yet to load"):
        weights(outsider)
    holder.start()
    await outsider.node.settings.loaded(rig.loop.time() + 3)
    assert (weights(outsider), rig.leader_of(CATALOG)) == ({"email": 5}, None)


@on_cluster()
async def test_a_replica_that_may_be_behind_is_no_source_for_a_first_copy(rig):
    behind = rig.other_than(rig.leader_of(CATALOG))
    behind.kill()
    await weigh(rig, "email", 5)
    rig.stop()
    behind.disk.settings = None
    behind.start()
    await asyncio.sleep(3)
    assert not behind.node.settings.is_loaded


@pytest.mark.parametrize("journal", [1000, 3])
def test_a_node_that_was_away_catches_up_in_one_step(journal, monkeypatch):
    monkeypatch.setattr(changes, "JOURNAL_VERSIONS", journal)
    monkeypatch.setattr(changes, "PAGE_BYTES", 60)

    @on_cluster(nodes=5)
    async def run(rig):
        await weigh(rig, "gone", 5)
        outsider, seen = outside_catalog(rig), []
        outsider.node.settings.listen(lambda _: seen.append(weights(outsider)))
        rig.isolate(outsider)
        wanted = {f"q{number}": 2 + number for number in range(10)}
        for queue, weight in {"gone": 1, **wanted}.items():
            await weigh(rig, queue, weight, rig.other_than(outsider))
        assert weights(outsider) == {"gone": 5}
        rig.network.heal()
        await rig.until(lambda: seen)
        assert seen == [wanted]

    run()


@on_cluster(nodes=1, partitions=1)
async def test_a_new_epoch_takes_a_copy_back_to_what_the_catalog_holds(rig):
    [machine] = rig.machines
    await weigh(rig, "kept", 2)
    store = machine.node.replicas.groups[CATALOG].store
    before = dict(store.freeze())
    await weigh(rig, "lost", 3)
    store.write(dict.fromkeys(dict(store.freeze())) | before | changes.new_epoch(rig.now_us()))
    await machine.node.router.try_leader(CATALOG, Mark())  # A state changes only with an entry.
    await rig.until(lambda: weights(machine) == {"kept": 2})
