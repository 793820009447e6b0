"""Damage to a state's files that no call happens to read."""

import asyncio

from raftsched.node.environment import Tuning
from tests.gateway.rig import on_cluster
from tests.node.cluster.rig import join, settled, under_load

DAMAGE = "block checksum mismatch"
OFTEN, NEVER = Tuning(scrub_rest_s=0.5), Tuning(scrub_rest_s=10**6)


def is_sound(rig):
    stores = [store for machine in rig.machines for store in machine.disk.stores.values()]
    return not any(store.damage for store in stores)


@on_cluster(partitions=1, tuning=OFTEN)
async def test_damage_is_found_and_mended_in_the_background(rig):
    async with under_load(rig):
        rig.leader_of(1).disk.stores[1].damage = DAMAGE
        await rig.until(lambda: is_sound(rig))
        await settled(rig)
    assert await rig.replicas_agree()


@on_cluster(partitions=1, tuning=OFTEN)
async def test_two_damaged_replicas_are_mended_in_turn_without_losing_the_quorum(rig):
    async with under_load(rig):
        for machine in rig.machines[:2]:
            machine.disk.stores[1].damage = DAMAGE
        await rig.until(lambda: is_sound(rig), within_s=20)
        await settled(rig)


@on_cluster(partitions=1, tuning=NEVER)
async def test_a_damaged_leader_gives_way_to_a_sound_one_instead_of_sending_its_checkpoint(rig):
    leader = rig.leader_of(1)
    wiped = rig.other_than(leader)
    await rig.submit("t", options={"queue": "other"})
    leader.disk.stores[1].damage = DAMAGE
    wiped.kill()
    wiped.disk.wipe()
    wiped.start()
    await rig.until(lambda: is_sound(rig), within_s=20)
    await settled(rig)
    assert await rig.state("t") == "QUEUED" and await rig.replicas_agree()


@on_cluster(nodes=1, partitions=1, tuning=OFTEN)
async def test_the_only_replica_goes_on_serving_with_an_alarm_and_is_not_copied(rig):
    rig.machines[0].disk.stores[1].damage = DAMAGE
    await asyncio.sleep(20)
    [alarm] = (await rig.status()).alarms
    assert alarm.endswith(f"replica of partition 1 is damaged: {DAMAGE}")
    assert [alert.kind for alert in (await rig.call("ListAlerts")).alerts] == ["damaged_replica"]
    await rig.submit("t")

    others = [join(rig), join(rig)]
    await asyncio.sleep(2)
    await rig.call("ConfigureCluster", replicas=3)
    await asyncio.sleep(5)
    assert [machine.node.replicas.groups[1].position.index for machine in others] == [0, 0]
