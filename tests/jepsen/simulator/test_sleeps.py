"""A durable function's sleep is never early, even if the log's timestamps are."""

import asyncio

from jepsen.random_functions import Operation, Plan
from jepsen.simulator import simulate
from raftsched.client.enums import EntryKind
from raftsched.limits import MILLISECOND_US
from tests.jepsen.simulator.schedules import THREE, leader


def test_a_leader_whose_clock_is_slightly_ahead_ends_no_sleep_early():
    async def sleep_briefly(sim):
        sim.pool.add_worker()
        sleeps = (Operation(EntryKind.SLEEP, "nap", n, 0.06, until_instant=True) for n in range(3))
        # So small an error raises no alarm, and the leader stamps entries with its own clock.
        with sim.faults.step_clock(leader(sim), 90 * MILLISECOND_US):
            await sim.functions.launch(Plan((tuple(sleeps),)))
            await asyncio.sleep(2)

    result = simulate(0, sleep_briefly, THREE)
    assert result.problems == []
    assert result.totals["judged: sleeps_last"] >= 3
