"""Whoever asked for the fsync of the Raft log that fails, the log is never used again."""

import asyncio

from jepsen.simulator import Shape, simulate
from raftsched.storage.memory import LOG


def test_a_sync_that_fails_while_a_replica_is_built_stops_the_others():
    async def schedule(sim):
        machine = sim.faults.others([sim.world.cluster.leader_of(1)])[0]
        with sim.faults.lose_store(machine, 1):
            pass
        identity, log = machine.node.identity, machine.disk.stores[LOG]
        catalog_replica, write = identity.replicas[0], log.write

        def fail_the_erasure(changes):
            log.fails_next_sync |= bool(changes) and not any(changes.values())
            write(changes)

        log.write = fail_the_erasure
        await sim.world.until(lambda: log.has_failed, "the failure", poll_s=0.001)
        await asyncio.sleep(0.001)
        assert not machine.node.replicas.groups
        await sim.world.until(sim.world.is_whole, "the rebuilding")
        assert identity.replicas[0] != catalog_replica

    assert simulate(0, schedule, Shape()).problems == []
