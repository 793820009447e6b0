"""What one tenant, or a token for some queues, does cannot spoil what another sees."""

import asyncio
import base64
import json

import pytest

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.node.monitoring.metrics import Metrics
from tests.gateway.auth.rig import token_for
from tests.gateway.rig import HOUR_S, lease_of, on_cluster, seconds
from tests.node.leader.limits.rig import names
from tests.node.monitoring.test_alerts import URL, Pager, make_dead_letters


async def logs_of(rig, id, **fields):
    texts, token = [], ""
    while True:
        page = await rig.call("ListLogs", id=id, page_token=token, **fields)
        texts += [log.text for log in page.logs]
        if not (token := page.next_page_token):
            return texts


async def start_with_log(rig, count, log):
    tasks = await rig.lease(count, wait_s=1, session_id="holder")
    updates = [{**lease_of(task), "log": log} for task in tasks]
    await rig.call("Heartbeat", session_id="holder", updates=updates)
    return tasks


@on_cluster(1, 1)
async def test_only_the_holder_of_a_lease_writes_its_live_log(rig):
    await rig.submit("t")
    [task] = await start_with_log(rig, 1, "real")
    await rig.call("Heartbeat", session_id="other", updates=[{**lease_of(task), "log": "forged"}])
    assert await logs_of(rig, "t") == ["real"]


@on_cluster(1, 1)
async def test_a_flood_of_live_logs_pushes_out_only_its_own_tenants(rig):
    await rig.submit("t")
    await start_with_log(rig, 1, "real")
    log = "x" * limits.MAX_LOG_BYTES
    for round in range(limits.MAX_LIVE_BYTES // len(log) // 200 + 1):
        updates = [{"task_id": f"t{round}", "fencing_token": n, "log": log} for n in range(200)]
        await rig.call("Heartbeat", tenant="other", session_id="s", updates=updates)
    assert await logs_of(rig, "t") == ["real"]


@on_cluster(1, 1)
async def test_a_search_finds_every_running_attempt_however_long_their_logs(rig):
    await rig.submit("wide", options={"shards": 100})
    await asyncio.sleep(1)
    await start_with_log(rig, 100, "x\n" * 8000 + "declined\n")
    assert await logs_of(rig, "wide", search="declined") == ["declined\n"] * 100


@on_cluster()
async def test_page_tokens_name_no_task_of_another_queue_and_work_at_any_node(rig):
    await rig.submit_all(["a-secret", "c-secret"], options={"queue": "hidden"})
    await rig.submit_all(["b", "d"])
    asked = {"token": await token_for(rig, "viewer", queues=["default"]), "page_size": 1}
    listed, tokens = [], [""]
    while tokens[-1] or len(tokens) == 1:
        via = rig.running[len(tokens) % 3]
        page = await rig.call("ListTasks", via, page_token=tokens[-1], **asked)
        listed += [task.id for task in page.tasks]
        tokens.append(page.next_page_token)
    assert listed == ["b", "d"]
    plain = (await rig.call("ListTasks", page_size=1)).next_page_token
    assert base64.urlsafe_b64decode(plain) == b"a-secret"
    for decoded in map(base64.urlsafe_b64decode, tokens):
        assert b"secret" not in decoded and plain.encode() not in decoded
    with pytest.raises(InvalidArgument, match="page_token"):
        await rig.call("ListTasks", page_token=plain, **asked)


@on_cluster(1, 1)
async def test_a_tenant_with_too_many_lanes_hides_no_other_tenants_alert(rig):
    pager = await Pager.on(rig)
    tasks = [{"id": name, "type": name} for name in names(limits.MAX_WATCHED_QUEUES + 100)]
    await rig.call("SubmitTasks", tenant="aaa", tasks=tasks)
    await rig.submit("stuck")
    await asyncio.sleep(60)
    assert sorted((status, summary.split()[0]) for status, summary in pager.told("late")) == [
        ("firing", "1"),
        ("firing", str(limits.MAX_WATCHED_QUEUES)),
    ]


@on_cluster(1, 1)
async def test_every_stalled_queue_has_an_age_however_many_were_partly_drained(rig):
    queues = names(120)
    for round in range(2):
        tasks = [{"id": f"{q}-{round}", "type": "job", "options": {"queue": q}} for q in queues]
        await rig.call("SubmitTasks", tasks=tasks)
        await asyncio.sleep(0.1)
    for queue in queues:
        await rig.complete(*await rig.lease(1, wait_s=1, queues=[queue]))
    await asyncio.sleep(10)
    ages = [each.oldest_age.seconds for each in (await rig.call("GetActivity")).queues]
    assert len(ages) == len(queues) and min(ages) >= 10


@on_cluster(3, 6)
async def test_the_forecast_of_many_tenants_reaches_a_later_scrape(rig):
    for tenant in names(60):
        await rig.call("SubmitTask", tenant=tenant, task={"type": "job", "delay": seconds(120)})
    metrics = Metrics(rig.leader_of(0).node)
    await metrics.exposition()
    await asyncio.sleep(15)
    assert (await metrics.exposition()).count(b"raftsched_forecast_tasks{") == 60 * 3


@on_cluster(1, 1)
async def test_a_tenants_forecasts_hold_up_no_other_tenants(rig):
    every_minute = {"name": "s", "type": "job", "cron": "* * * * *"}
    await rig.call("PutSchedules", tenant="busy", definitions=[every_minute])
    answered = []

    async def ask(tenant):
        await rig.call("GetForecast", tenant=tenant, horizon=seconds(24 * HOUR_S))
        answered.append(tenant)

    await asyncio.gather(*map(ask, ["busy"] * 3 + ["quiet"]))
    assert answered[0] == "quiet"


@on_cluster(1, 1)
async def test_a_new_webhook_hears_what_is_firing_and_the_others_do_not_again(rig):
    pager = await Pager.on(rig)
    await make_dead_letters(rig, ["dead"])
    await pager.hears("dead_letters")
    await rig.call("PutWebhook", name="second", webhook_url="https://second.test/")
    await asyncio.sleep(5)
    told = [(url, len(json.loads(body)["alerts"])) for url, _, body in pager.calls]
    assert told == [(URL, 1), ("https://second.test/", 1)]
