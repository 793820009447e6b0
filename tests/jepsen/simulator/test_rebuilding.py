"""A replica whose disk has failed it is built anew from the others."""

import asyncio

import pytest

from jepsen.simulator import simulate
from tests.jepsen.simulator import schedules

GROUPS = 2  # the catalog and one partition


@pytest.mark.parametrize(
    ("schedule", "rebuilt"),
    [
        (schedules.leaders_fsync_fails, GROUPS),
        (schedules.leader_loses_its_state, 1),
        (schedules.each_node_is_wiped_in_turn, 3 * GROUPS),
    ],
)
def test_damaged_replicas_come_back_as_new_members(schedule, rebuilt):
    result = simulate(0, schedule, schedules.THREE)
    assert result.problems == []
    assert result.totals["replicas rebuilt"] == rebuilt
    assert result.totals["checkpoints installed"] >= rebuilt


def test_a_run_waits_for_the_check_that_finds_a_flipped_bit():
    async def flip_a_bit(sim):
        with sim.faults.flip_bit(sim.world.machines[0], schedules.PARTITION):
            await asyncio.sleep(0)

    assert simulate(1, flip_a_bit, schedules.THREE).problems == []
