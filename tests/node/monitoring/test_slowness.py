"""A node that is much slower than the others leads nothing, and is named."""

import asyncio
from contextlib import contextmanager

import pytest

from raftsched.node.identity import node_name
from raftsched.node.monitoring.slowness import SHORTEST_RECOVERY_US
from tests.gateway.rig import Worker, on_cluster

GROUPS = range(2)
RECOVERY_S = SHORTEST_RECOVERY_US / 1e6


@contextmanager
def slow_disk(rig, machine, delay_s=1):
    machine.disk.extra_sync_s = delay_s
    yield
    machine.disk.extra_sync_s = 0


@contextmanager
def slow_links(rig, machine, delay_s=0.6):
    rig.network.extra_delay_s[machine.name] = delay_s
    yield
    del rig.network.extra_delay_s[machine.name]


@contextmanager
def slow_loop(rig, machine, delay_s=0.6):
    stuttering = asyncio.create_task(machine.stutter(delay_s))
    yield
    stuttering.cancel()


FAULTS = {"disk": slow_disk, "links": slow_links, "event loop": slow_loop}


def led_by(rig, machine):
    return [group for group in GROUPS if rig.leader_of(group) is machine]


def elections(rig):
    return sum(machine.node.host.meters.elections_won for machine in rig.machines)


async def schedule_steadily(rig, over_s):
    tasks = [
        {"id": f"t{n}", "type": "job", "scheduled_time": rig.after(1 + n / 5)}
        for n in range(5 * over_s)
    ]
    await rig.call("SubmitTasks", tasks=tasks)


@pytest.mark.parametrize("what", FAULTS)
@on_cluster(partitions=1)
async def test_a_slow_node_hands_over_within_seconds_and_leads_again_once_it_is_well(rig, what):
    slow = rig.leader_of(1)
    well = rig.other_than(slow)
    led, worker = led_by(rig, slow), Worker(rig, via=well, finishes=True)
    await schedule_steadily(rig, over_s=12)
    with FAULTS[what](rig, slow):
        await asyncio.sleep(7)
        assert led and not led_by(rig, slow)
        on_time_from, elected = len(worker.tasks), elections(rig)
        await worker.gets(60)
        await asyncio.sleep(RECOVERY_S + 5)  # It is idle now, and still slow.
        assert elections(rig) == elected
        assert max(worker.lateness_us()[on_time_from:]) < 100_000
        name = node_name(slow.node.identity.node)
        [alarm] = (await rig.status(well)).alarms
        assert alarm.startswith(f"node {name}'s {what}") and "slow" in alarm
        alerts = (await rig.call("ListAlerts", well)).alerts
        assert [each.node_id for each in alerts if each.kind == "slow_node"] == [name]
    await rig.until(lambda: led_by(rig, slow) == led, within_s=RECOVERY_S + 10)
    assert not (await rig.status(well)).alarms
    assert len(worker.ids) == len(set(worker.ids))


@pytest.mark.parametrize("what", FAULTS)
@on_cluster(partitions=1)
async def test_a_cluster_that_is_slow_everywhere_moves_nothing(rig, what):
    Worker(rig, finishes=True)
    await schedule_steadily(rig, over_s=12)
    elected, (a, b, c) = elections(rig), rig.machines
    delay_s = 0.15 if what == "links" else 0.4  # A link is slowed at both its ends.
    slow = FAULTS[what]
    with slow(rig, a, delay_s), slow(rig, b, delay_s * 1.3), slow(rig, c, delay_s * 0.8):
        await asyncio.sleep(12)
    await asyncio.sleep(5)
    assert elections(rig) == elected and not (await rig.status()).alarms


@on_cluster(partitions=1)
async def test_no_leadership_goes_back_to_a_slow_node_when_the_others_become_as_slow(rig):
    first = rig.leader_of(1)
    second, third = (machine for machine in rig.machines if machine is not first)
    await schedule_steadily(rig, over_s=12)
    with slow_disk(rig, first):
        await asyncio.sleep(8)
        leaders, elected = list(map(rig.leader_of, GROUPS)), elections(rig)
        with slow_disk(rig, second), slow_disk(rig, third):
            await asyncio.sleep(2 * RECOVERY_S)
            assert list(map(rig.leader_of, GROUPS)) == leaders and elections(rig) == elected
    await rig.until(lambda: rig.leader_of(1) is first, within_s=20)


@on_cluster(partitions=1)
async def test_one_stall_is_not_slowness(rig):
    await schedule_steadily(rig, over_s=5)
    rig.machines[0].freeze()
    await asyncio.sleep(5)
    rig.machines[0].thaw()
    for _ in range(6):
        await asyncio.sleep(1)
        assert not (await rig.status()).alarms


@on_cluster(partitions=1)
async def test_a_node_that_is_slow_whenever_it_leads_is_tried_ever_more_rarely(rig):
    machine, waits_s = rig.leader_of(1), []
    me = machine.node.identity.node
    for _ in range(2):
        with slow_loop(rig, machine):
            await rig.until(lambda: machine.node.topology.statuses[me].slowness)
            await rig.until(lambda: rig.leader_of(1) not in (machine, None))
        began = rig.loop.time()
        await rig.until(lambda: rig.leader_of(1) is machine, within_s=60)
        waits_s.append(rig.loop.time() - began)
    assert RECOVERY_S <= waits_s[0] < 2 * RECOVERY_S <= waits_s[1]


@on_cluster(partitions=1)
async def test_a_slow_node_is_not_given_the_lead_after_a_restart_but_is_if_no_other_can(rig):
    slow = rig.leader_of(1)
    leaving, down = (machine for machine in rig.machines if machine is not slow)
    slow.kill()
    await asyncio.sleep(2)
    with slow_disk(rig, slow, 0.3):
        slow.start()
        for _ in range(20):
            await asyncio.sleep(0.5)
            assert not led_by(rig, slow)
        down.kill()
        await rig.until(lambda: len(led_by(rig, leaving)) == len(GROUPS), within_s=20)
        await asyncio.sleep(2)
        await leaving.hand_over()
        await rig.until(lambda: len(led_by(rig, slow)) == len(GROUPS), within_s=2)
