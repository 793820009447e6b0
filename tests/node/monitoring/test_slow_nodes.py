import asyncio

import pytest

from raftsched.errors import Unavailable
from raftsched.node.identity import node_name
from tests.gateway.rig import on_cluster


@on_cluster(nodes=3, partitions=1)
async def test_a_node_does_not_blame_its_peers_for_its_own_stall(rig):
    links = list(rig.network.links)
    rig.loop.leap(4_000_000)
    await asyncio.sleep(1)
    assert list(rig.network.links) == links


@on_cluster(nodes=3, partitions=1)
async def test_a_replica_that_is_still_applying_its_log_is_not_handed_the_lead(rig):
    leader = rig.leader_of(1)
    slow = next(machine for machine in rig.machines if machine is not leader)
    group = slow.node.replicas.groups[1]
    stuck = group.status()
    group.status = lambda: stuck
    await rig.submit("a")
    await asyncio.sleep(1.5)
    transfer = {"partition": 1, "node_id": node_name(slow.node.identity.node)}
    with pytest.raises(Unavailable, match="behind"):
        await rig.call("TransferLeadership", timeout_s=1, **transfer)
    del group.status
    await rig.call("TransferLeadership", **transfer)
    assert rig.leader_of(1) is slow
