import asyncio

from raftsched.limits import SECOND_US
from raftsched.node.environment import Tuning
from tests.gateway.rig import Worker, on_cluster, outcome_name, seconds


@on_cluster(tuning=Tuning(lead_us=5 * SECOND_US))
async def test_a_heartbeat_that_awaits_a_delivery_dies_with_its_stream(rig):
    await rig.submit("on-its-way", scheduled_time=rig.after(4))
    worker = Worker(rig, lease_duration=seconds(1))
    await rig.reaches("on-its-way", "RUNNING")
    worker.resize(0)
    await asyncio.sleep(0.5)
    worker.kill()
    await asyncio.sleep(3)
    assert [outcome_name(each) for each in (await rig.get("on-its-way")).attempts] == ["LEASE_LOST"]
