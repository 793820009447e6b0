import asyncio
import hmac
import json

import pytest

from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.node.monitoring.webhook_client import post
from tests.gateway.rig import Worker, on_cluster, seconds
from tests.node.leader.limits.rig import names, set_queue
from tests.node.monitoring.receiver import receiver

URL = "https://pager.test/hook?key=hush"
LOOKS_S = 25


class Pager:
    """What a cluster on virtual time posts to. Nothing leaves the process."""

    def __init__(self, rig):
        self.calls, self.refusals, self.down = [], 0, set()
        self.rejects = self.fails_on = lambda body: False
        self._rig = rig
        rig.post = self._take

    @classmethod
    async def on(cls, rig, **more):
        pager = cls(rig)
        await rig.call("PutWebhook", name="pager", webhook_url=URL, **more)
        return pager

    def told(self, kind):
        alerts = (alert for *_, body in self.calls for alert in json.loads(body)["alerts"])
        return [(each["status"], each["summary"]) for each in alerts if each["kind"] == kind]

    async def hears(self, kind, status="firing", within_s=60):
        await self._rig.until(lambda: status in dict(self.told(kind)), within_s)

    async def _take(self, url, headers, body):
        if url in self.down or self.fails_on(body):
            self.refusals += 1
            raise Unavailable("it answered with status 502")
        if self.rejects(body):
            self.refusals += 1
            raise InvalidArgument("it answered with status 400")
        self.calls.append((url, headers, body))


async def make_dead_letters(rig, ids):
    await rig.submit_all(ids, options={"max_attempts": 1})
    left = len(ids)
    while left:
        tasks = await rig.lease(min(left, 1000), wait_s=1)
        reports = [
            {"task_id": t.id, "fencing_token": t.fencing_token, "outcome": "OUTCOME_FAILED"}
            for t in tasks
        ]
        await rig.call("CompleteTasks", reports=reports)
        left -= len(tasks)


@on_cluster()
async def test_a_healthy_cluster_and_a_quick_restart_call_nobody(rig):
    pager = await Pager.on(rig)
    Worker(rig, finishes=True)
    await rig.submit_all(names(100))
    (restarted := rig.other_than(rig.leader_of(CATALOG), rig.machines[0])).kill()
    await asyncio.sleep(4)
    restarted.start()
    await asyncio.sleep(LOOKS_S)
    assert pager.calls == []


@on_cluster()
async def test_ten_thousand_dead_letters_are_two_notices_and_none_goes_uncounted(rig):
    pager = await Pager.on(rig)
    await make_dead_letters(rig, ["first"])
    await pager.hears("dead_letters")
    await make_dead_letters(rig, names(10_000))
    await asyncio.sleep(LOOKS_S)
    await rig.skip(250)
    await asyncio.sleep(2 * LOOKS_S)
    assert pager.told("dead_letters") == [
        ("firing", "1 new dead letter"),
        ("firing", "10000 new dead letters"),
    ]


@on_cluster()
async def test_an_emptied_dead_letter_queue_resolves_its_alert(rig):
    pager = await Pager.on(rig)
    await make_dead_letters(rig, ["t"])
    await pager.hears("dead_letters")
    [alert] = (await rig.call("ListAlerts")).alerts
    assert (alert.kind, alert.tenant, alert.queue) == ("dead_letters", "default", "default")
    assert not (await rig.call("ListAlerts", tenant="other")).alerts
    await rig.call("PurgeDeadLetters", ids=["t"])
    await pager.hears("dead_letters", "resolved")
    assert not (await rig.call("ListAlerts")).alerts


@on_cluster()
async def test_only_a_queue_past_its_own_budget_is_late(rig):
    pager = await Pager.on(rig)
    await set_queue(rig, "paused", paused=True)
    await set_queue(rig, "patient", lateness_budget_us=3600 * 10**6)
    for queue in "paused", "patient", "default":
        await rig.submit(queue, options={"queue": queue})
    await pager.hears("late")
    await asyncio.sleep(LOOKS_S)
    assert [alert.queue for alert in (await rig.call("ListAlerts")).alerts] == ["default"]
    await rig.call("CancelTask", id="default")
    await pager.hears("late", "resolved")


@on_cluster()
async def test_failures_that_will_be_retried_raise_the_failure_rate(rig):
    pager, worker = await Pager.on(rig), Worker(rig, slots=100)
    await rig.submit_all(names(40), options={"retry_delay": seconds(3000)})
    for place, task in enumerate(await worker.gets(40)):
        worker.report(task, "FAILED" if place < 10 else "SUCCEEDED")
    await pager.hears("failure_rate")
    assert pager.told("failure_rate") == [("firing", "10 of 40 attempts failed")]


@pytest.mark.parametrize("kind", ["node_lost", "clock_skew", "low_disk"])
@on_cluster()
async def test_a_fault_in_a_node_fires_and_resolves(rig, kind):
    pager, machine = await Pager.on(rig), rig.other_than(rig.leader_of(CATALOG), rig.machines[0])
    free_bytes = machine.disk.free_bytes
    match kind:
        case "node_lost":
            machine.kill()
        case "clock_skew":
            machine.clock_offset_us = 5_000_000
        case "low_disk":
            machine.disk.free_bytes = 1000
    await pager.hears(kind)
    machine.clock_offset_us, machine.disk.free_bytes = 0, free_bytes
    if machine.node is None:
        machine.start()
    await pager.hears(kind, "resolved")
    assert [status for status, _ in pager.told(kind)] == ["firing", "resolved"]


@on_cluster()
async def test_a_notice_outlives_a_webhook_that_is_down_and_the_leader_that_made_it(rig):
    pager = await Pager.on(rig)
    pager.down.add(URL)
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: pager.refusals >= 3, 60)
    [hook] = (await rig.call("ListWebhooks")).webhooks
    assert (hook.undelivered, hook.error) == (1, "it answered with status 502")
    rig.leader_of(CATALOG).kill()
    pager.down.clear()
    await pager.hears("node_lost")
    assert pager.told("dead_letters") == [("firing", "1 new dead letter")]


@on_cluster()
async def test_a_webhook_that_is_down_holds_up_no_other(rig):
    pager = await Pager.on(rig)
    pager.down.add(broken := "https://broken.test/")
    await rig.call("PutWebhook", name="broken", webhook_url=broken)
    await rig.call("TestWebhooks")
    await pager.hears("test", within_s=1)


async def summaries(rig):
    return {alert.kind: alert.summary for alert in (await rig.call("ListAlerts")).alerts}


@on_cluster()
async def test_an_alert_that_is_listed_has_the_present_numbers_and_calls_nobody_for_them(rig):
    pager = await Pager.on(rig)
    await make_dead_letters(rig, ["first"])
    await rig.submit("one", options={"queue": "unserved"})
    await pager.hears("late")
    await make_dead_letters(rig, names(9))
    await rig.call("PurgeDeadLetters", ids=["first"])
    await rig.submit_all(names(40, "more"), options={"queue": "unserved"})
    await asyncio.sleep(60)
    now = await summaries(rig)
    assert now["dead_letters"] == "9 dead letters"
    assert now["late"].startswith("41 due, the oldest for 0:01:")
    assert len(pager.told("late")) == len(pager.told("dead_letters")) == 1


@on_cluster()
async def test_a_notice_that_is_rejected_is_counted_and_hides_no_other(rig):
    pager = await Pager.on(rig)
    pager.down.add(URL)  # So that both notices come in one call.
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: pager.refusals, 60)
    await rig.call("TestWebhooks")
    pager.down.clear()
    pager.rejects = lambda body: b"dead_letters" in body
    await pager.hears("test")
    refusals = pager.refusals
    await asyncio.sleep(LOOKS_S)
    [hook] = (await rig.call("ListWebhooks")).webhooks
    assert (hook.undelivered, hook.rejected, pager.refusals) == (0, 1, refusals)

    pager.rejects = lambda body: False
    await rig.call("PutWebhook", name="pager", webhook_url=URL)
    await pager.hears("dead_letters")


@on_cluster(1, partitions=1)
async def test_a_notice_that_a_webhook_always_fails_on_hides_no_other(rig):
    pager = await Pager.on(rig)
    pager.fails_on = lambda body: b"dead_letters" in body
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: pager.refusals, 60)
    await rig.call("TestWebhooks")
    await pager.hears("test", within_s=70)
    await asyncio.sleep(1)
    [hook] = (await rig.call("ListWebhooks")).webhooks
    assert (hook.undelivered, hook.rejected) == (0, 1)


@pytest.mark.parametrize("is_back_for_the_later_one", [False, True])
@on_cluster(1, partitions=1)
async def test_a_long_outage_of_a_webhook_loses_no_notice(rig, is_back_for_the_later_one):
    def fails_on(body):
        is_later = json.loads(body)["alerts"][0]["notice"] > 1
        return not pager.calls and (pager.refusals < 10 or is_later != is_back_for_the_later_one)

    pager = await Pager.on(rig)
    pager.fails_on = fails_on
    for _ in range(3):
        await rig.call("TestWebhooks")
    await rig.until(lambda: pager.calls, 300)
    await asyncio.sleep(1)
    told = [alert["notice"] for *_, body in pager.calls for alert in json.loads(body)["alerts"]]
    assert told[is_back_for_the_later_one:] == [1, 2, 3]


@on_cluster(1)
async def test_a_notice_that_is_rejected_once_is_not_lost(rig):
    pager = await Pager.on(rig)
    pager.rejects = lambda body: not pager.refusals
    await rig.call("TestWebhooks")
    await pager.hears("test")
    assert pager.refusals == 1


@on_cluster()
async def test_the_last_node_tells_of_a_lost_majority_and_of_its_return(rig):
    pager, lost = await Pager.on(rig), rig.machines[1:]
    pager.down.add(URL)
    for machine in lost:
        machine.kill()
    await rig.until(lambda: pager.refusals, 60)
    pager.down.clear()
    await pager.hears("no_quorum")
    await asyncio.sleep(LOOKS_S)
    for machine in lost:
        machine.start()
    await pager.hears("no_quorum", "resolved")
    await asyncio.sleep(LOOKS_S)
    assert [status for status, _ in pager.told("no_quorum")] == ["firing", "resolved"]


@on_cluster()
async def test_calls_are_signed_and_no_secret_is_shown(rig):
    pager = await Pager.on(rig, secret="sesame")
    await rig.call("TestWebhooks")
    await pager.hears("test")
    [(url, headers, body)] = pager.calls
    assert url == URL
    assert (
        headers["Raftsched-Signature"] == "sha256=" + hmac.digest(b"sesame", body, "sha256").hex()
    )
    shown = f"{await rig.call('ListWebhooks')}{await rig.call('ListAuditEntries')}"
    assert "PutWebhook" in shown and "https://pager.test" in shown
    assert "hush" not in shown and "sesame" not in shown


@pytest.mark.parametrize("url", ["", "pager.test", "ftp://pager.test", "https://", "http://a b/"])
@on_cluster(1)
async def test_what_is_no_web_address_is_refused(rig, url):
    with pytest.raises(InvalidArgument):
        await rig.call("PutWebhook", name="pager", webhook_url=url)


@pytest.mark.parametrize("status", [302, 400, 401, 404, 413, 429, 500])
def test_a_real_call_counts_only_if_it_is_accepted(status):
    error = InvalidArgument if status in (400, 413) else Unavailable
    with receiver(status) as hook, pytest.raises(error, match=str(status)):
        asyncio.run(post(hook.url, {}, b"{}"))
    assert hook.bodies == [{}]
