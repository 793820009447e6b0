"""A payload that does not fit its worker, as a worker in any language reports it."""

from tests.gateway.rig import on_cluster, outcome_name, seconds

MISMATCH = {"error": "no argument 'vat'", "payload_mismatch": True}


async def refuse(rig, **fields):
    [task] = await rig.lease(wait_s=40)
    assert await rig.complete(task, "FAILED", **MISMATCH, **fields) == ""
    return task


@on_cluster(nodes=1, partitions=1)
async def test_it_waits_for_the_stated_time_and_then_spends_its_attempts(rig):
    await rig.submit("t", options={"max_attempts": 2})
    first = await refuse(rig)
    began_s = rig.loop.time()
    assert await rig.complete(first, "FAILED", **MISMATCH) == ""  # A repeat is accepted again.
    assert await rig.state("t") == "SCHEDULED"
    message = (await rig.call("ExplainTask", id="t")).message
    assert "no argument 'vat'" in message and "It waits until" in message
    offers = []
    while await rig.state("t") == "SCHEDULED":
        offers.append(await refuse(rig))
    assert 900 <= round(rig.loop.time() - began_s) <= 901 and len(offers) < 50
    assert {(each.attempt, each.scheduled_time.seconds) for each in offers} == {
        (1, first.scheduled_time.seconds)
    }
    assert (await refuse(rig)).attempt == 2
    task = await rig.get("t")
    assert (await rig.state("t"), task.error) == ("FAILED", "no argument 'vat'")
    assert [outcome_name(each) for each in task.attempts[-3:]] == ["RELEASED", "FAILED", "FAILED"]

    await rig.call("RetryTask", id="t")
    await refuse(rig)
    assert await rig.state("t") == "SCHEDULED"


@on_cluster(nodes=1, partitions=1)
async def test_a_later_deploy_gets_a_wait_of_its_own(rig):
    await rig.submit("t", options={"max_attempts": 1})
    await refuse(rig, mismatch_wait=seconds(5))
    [task] = await rig.lease(wait_s=5)
    await rig.complete(task, "SNOOZED", snooze=seconds(20))
    await refuse(rig, mismatch_wait=seconds(5))
    assert await rig.state("t") == "SCHEDULED"
