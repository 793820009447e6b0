"""Surveys, admissions and results that overtake each other."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from raftsched.core.limits.usage import read_holdings
from raftsched.errors import Unavailable
from raftsched.testing.virtual_network import VirtualNetwork
from tests.gateway.rig import Worker, on_cluster

QUOTA = 25
PARTITIONS = range(1, 5)


@pytest.mark.parametrize("seed", range(3))
def test_pending_tasks_never_pass_the_quota_while_others_finish(seed):
    random = Random(seed)
    network = VirtualNetwork(lambda: random.expovariate(200))

    @on_cluster(3, len(PARTITIONS), network=network, sync_delay_s=lambda: random.random() / 50)
    async def run(rig):
        async def produce(name):
            for call in range(40):
                tasks = [{"id": f"{name}-{call}-{n}", "type": "job"} for n in range(6)]
                # Some callers give up while their tasks are on their way into the log.
                timeout_s = random.choice([None, random.random() / 20])
                with suppress(Unavailable):
                    await rig.call(
                        "SubmitTasks", random.choice(rig.machines), timeout_s, tasks=tasks
                    )

        def pending():
            # Each partition as its leader has applied it, which is when tasks begin to exist.
            stores = [rig.leader_of(p).node.replicas.groups[p].store for p in PARTITIONS]
            return sum(read_holdings(store, "default").pending for store in stores)

        await rig.call("UpdateTenantSettings", settings={"max_pending": QUOTA})
        worker, seen = Worker(rig, slots=4, finishes=True), []
        producing = asyncio.gather(*map(produce, "abcdef"))
        while not producing.done():
            seen.append(pending())
            await asyncio.sleep(0.002)
        await producing
        assert max(seen) == QUOTA and len(worker.tasks) > 2 * QUOTA
        await rig.until(lambda: pending() == 0)
        assert (await rig.call("GetHoldings")).pending == 0

    run()
