from raftsched import ids, limits
from tests.gateway.rig import on_cluster


@on_cluster(nodes=3, partitions=6)
async def test_each_slot_is_led_by_one_node_and_only_the_others_forward(rig):
    leaders = {}
    for machine in rig.running:
        for led in (await rig.call("GetLedSlots", machine)).ranges:
            assert leaders.keys().isdisjoint(range(led.first, led.end))
            leaders |= dict.fromkeys(range(led.first, led.end), machine)
    assert sorted(leaders) == list(range(limits.SLOTS))
    for partition in range(1, 7):
        [task_id] = rig.ids_in(partition)
        for machine in rig.running:
            answer = await rig.call("SubmitTasks", machine, tasks=[{"id": task_id, "type": "job"}])
            assert answer.forwarded == (machine is not leaders[ids.slot_of("default", task_id)])


@on_cluster(nodes=1, partitions=1)
async def test_a_call_that_stores_nothing_was_not_forwarded(rig):
    for tasks in [], [{"id": "not an id", "type": "job"}]:
        assert not (await rig.call("SubmitTasks", tasks=tasks)).forwarded
