"""Power may fail at any point of `init`. Running it again makes one whole cluster."""

import asyncio
from random import Random

import pytest

from jepsen.simulator import Shape, Simulation
from raftsched.testing.virtual_loop import VirtualLoop

SYNCS_OF_AN_INIT = 30


async def interrupt(after_syncs, victims):
    sim = Simulation(Shape(), Random(after_syncs))
    world = sim.world
    for machine in world.machines:
        machine.start()
    first = asyncio.create_task(world.machines[0].node.formation.initialize(1, 3, deadline=30))
    for _ in range(after_syncs):
        await world.syncing.wait(0.1)
    first.cancel()
    with sim.faults.lose_power(world.random.sample(world.machines, victims)):
        await asyncio.sleep(0.5)
    await world.any_machine().node.formation.initialize(1, 3, deadline=60)
    world.map = next(m.node.topology.map for m in world.machines if m.node.identity.cluster_map)
    await world.until(world.is_whole, "all replicas")
    assert len({machine.node.identity.cluster_id for machine in world.machines}) == 1
    assert world.cluster.crashes == []


@pytest.mark.parametrize("victims", [1, 2, 3])
def test_init_resumes_after_a_power_failure(victims):
    for after_syncs in range(SYNCS_OF_AN_INIT):
        loop = VirtualLoop()
        try:
            loop.run_until_complete(interrupt(after_syncs, victims))
        finally:
            loop.dispose()
