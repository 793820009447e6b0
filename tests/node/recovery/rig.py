"""Backups and recoveries on virtual time."""

import asyncio
from contextlib import asynccontextmanager

from jepsen.simulator.audit import audit
from raftsched.core.backup import blocks
from tests.gateway.rig import Rig


@asynccontextmanager
async def new_cluster(nodes=3, partitions=3, replicas=0, **options):
    rig = Rig(nodes, seed=1, **options)
    try:
        await rig.start(partitions, replicas)
        yield rig
    finally:
        rig.assert_healthy()
        rig.stop()


def contents(rig, group):
    store = rig.leader_of(group).node.replicas.groups[group].store
    return {key: value for key, value in store.freeze() if key not in blocks.OWN_KEYS}


async def assert_sound(rig):
    await rig.until(rig.replicas_agree, within_s=30)
    for partition in rig.running[0].node.topology.map.partitions:
        assert list(audit(contents(rig, partition))) == []


async def lose(rig, *machines):
    for machine in machines:
        machine.kill()
    await asyncio.sleep(2.5)


async def recover(rig, via=None):
    plan = await rig.call("RecoverCluster", via, dry_run=True)
    await rig.call("RecoverCluster", via, **consent_to(plan))
    return plan


def consent_to(plan):
    return {
        "lost_node_ids": [node.id for node in plan.lost_nodes],
        "lost_groups": [group.id for group in plan.lost_groups],
    }
