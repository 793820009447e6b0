"""Webhooks for Slack, PagerDuty and Alertmanager. Every receiver is a stand-in or on loopback."""

import asyncio
import html
import json
import shutil
import ssl
import subprocess
import time
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import httpx
import pagerduty
import pytest
import trustme
from msgspec import structs
from slack_sdk.models.blocks import Block

from raftsched.core.catalog.alerts import Alert, AlertKind, Webhook, WebhookFormat
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.errors import InvalidArgument
from raftsched.local_cluster import free_port
from raftsched.node.monitoring.webhook_client import post
from raftsched.node.monitoring.webhook_formats import ALERTMANAGER_LIFETIME_US, FORMATS, Delivery
from tests.gateway.rig import on_cluster
from tests.node.monitoring.receiver import receiver
from tests.node.monitoring.test_alerts import URL, Pager, make_dead_letters
from tests.processes.rig import until

KEY = "0123456789abcdef" * 2
SLACK, PAGERDUTY, ALERTMANAGER = (
    {"format": "WEBHOOK_FORMAT_SLACK"},
    {"format": "WEBHOOK_FORMAT_PAGERDUTY", "routing_key": KEY},
    {"format": "WEBHOOK_FORMAT_ALERTMANAGER"},
)
LATE = Alert(AlertKind.LATE, "acme", "email", "3 of 9 started late", 10**15, 10**15)
ALERTMANAGER_PROGRAM = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")


def body_of(format, *alerts, cluster="c1", now_us=0):
    webhook = Webhook(URL, "", format=WebhookFormat(format), routing_key=KEY)
    return FORMATS[format].body(Delivery(cluster, webhook, [*enumerate(alerts)], now_us))


def bodies(pager):
    return [json.loads(body) for *_, body in pager.calls]


def test_slack_gets_valid_blocks_in_which_text_stays_text():
    odd = structs.replace(LATE, subject="_a_:smile:", summary="<!channel> *b* &lt; " + "&" * 4000)
    message = json.loads(body_of("slack", *[odd] * FORMATS["slack"].notices_a_call))
    assert len(message["blocks"]) <= 50
    # Slack's library checks each block against Slack's rules, and drops keys that it does not know.
    assert [Block.parse(each).to_dict() for each in message["blocks"]] == message["blocks"]
    text = message["blocks"][0]["text"]
    assert (text["type"], text["emoji"], message["mrkdwn"]) == ("plain_text", False, False)
    assert "_a_:smile: of tenant acme: <!channel> *b* &lt; &" in html.unescape(text["text"])
    assert "<" not in json.dumps(message)


def test_pagerduty_gets_the_events_that_its_own_library_sends():
    fired, resolved = (
        json.loads(body_of("pagerduty", structs.replace(LATE, is_resolved=is_resolved)))
        for is_resolved in (False, True)
    )
    authority = trustme.CA()
    serving, trusting = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    with receiver(202, b'{"dedup_key": "k"}', serving) as hook:
        client = pagerduty.EventsApiV2Client(
            KEY, base_url=hook.url, verify=trusting, trust_env=False
        )
        client.trigger(
            "late in queue email of tenant acme: 3 of 9 started late",
            "raftsched cluster c1",
            dedup_key=fired["dedup_key"],
            severity="warning",
            payload={"class": "late", "component": "email", "group": "acme"},
            custom_details={"cluster_id": "c1", "tenant": "acme", "queue": "email"},
        )
        client.resolve(fired["dedup_key"])
    assert fired["payload"].pop("timestamp") == "2001-09-09T01:46:40Z"
    assert fired.pop("client") == "raftsched"
    assert [fired, resolved] == hook.bodies


@pytest.mark.parametrize("kind", AlertKind)
def test_every_kind_of_alert_keeps_the_rules_of_pagerdutys_schema(kind):
    """These are the rules for /enqueue in the OpenAPI description of Events v2."""
    optional = {"timestamp", "component", "group", "class", "custom_details"}
    for tenant, subject in ("acme", "email"), ("", "n3"), ("", ""):
        alert = structs.replace(LATE, kind=kind, tenant=tenant, subject=subject)
        event = json.loads(body_of("pagerduty", alert))
        payload = event.pop("payload")
        assert event.keys() - {"client", "dedup_key"} == {"routing_key", "event_action"}
        assert payload.keys() - optional == {"summary", "severity", "source"}
        assert payload["severity"] in ("critical", "error", "warning", "info")
        assert datetime.fromisoformat(payload["timestamp"]).tzinfo
        assert isinstance(payload.pop("custom_details"), dict)
        assert all(isinstance(each, str) and each for each in (*event.values(), *payload.values()))


def test_a_dedup_key_belongs_to_one_alert_of_one_cluster():
    def key(cluster="c1", **changes):
        event = json.loads(body_of("pagerduty", structs.replace(LATE, **changes), cluster=cluster))
        assert len(event["dedup_key"]) <= 255 and len(event["payload"]["summary"]) <= 1024
        return event["dedup_key"]

    assert key() == key(summary="x" * 2000, notice_us=7)
    keys = [key(), key("c2"), key(tenant="a/b", subject="c"), key(tenant="a", subject="b/c")]
    keys += [key(tenant="t" * 200, subject="q" * 200), key(kind=AlertKind.FAILURE_RATE)]
    keys += [key(kind=AlertKind.TEST, start_us=each) for each in (1, 2)]
    assert len(set(keys)) == len(keys)


@pytest.mark.skipif(not ALERTMANAGER_PROGRAM, reason="Alertmanager is not installed")
def test_a_real_alertmanager_fires_updates_resolves_and_expires(tmp_path):
    def send(*alerts, at_us):
        body = body_of("alertmanager", *alerts, now_us=at_us)
        asyncio.run(post(url, {"Content-Type": "application/json"}, body))

    def firing():
        assert process.poll() is None, "Alertmanager has ended"
        with suppress(httpx.TransportError):
            found = httpx.get(url, trust_env=False).json()
            return {each["labels"]["kind"]: each["annotations"]["summary"] for each in found}

    def passed_on():
        alerts = (alert for body in hook.bodies for alert in body["alerts"])
        return {(each["labels"]["alertname"], each["status"]) for each in alerts}

    address, now_us = f"127.0.0.1:{free_port()}", time.time_ns() // 1000
    url, config = f"http://{address}/api/v2/alerts", tmp_path / "config.yaml"
    late = structs.replace(LATE, start_us=now_us - 10**9)
    lost = Alert(AlertKind.NODE_LOST, "", "n3", "gone", late.start_us, now_us)
    with receiver() as hook:
        route = {"receiver": "hook", "group_wait": "0s", "group_interval": "1s"}
        receivers = [{"name": "hook", "webhook_configs": [{"url": hook.url}]}]
        config.write_text(json.dumps({"route": route, "receivers": receivers}))
        flags = [f"--config.file={config}", f"--storage.path={tmp_path}"]
        flags += [f"--web.listen-address={address}", "--cluster.listen-address="]
        with subprocess.Popen([ALERTMANAGER_PROGRAM, *flags], env={}) as process:
            try:
                until(lambda: firing() == {})
                send(late, at_us=now_us)
                until(lambda: ("RaftschedLate", "firing") in passed_on())
                send(structs.replace(late, summary="worse"), at_us=now_us)
                assert firing() == {"late": "late in queue email of tenant acme: worse"}
                send(structs.replace(late, is_resolved=True, notice_us=now_us), at_us=now_us)
                assert firing() == {}
                until(lambda: ("RaftschedLate", "resolved") in passed_on())
                # Of two alerts whose time is nearly up, only the one that is repeated lasts.
                again = structs.replace(late, start_us=now_us + 1)
                now_us = time.time_ns() // 1000
                send(again, lost, at_us=now_us - ALERTMANAGER_LIFETIME_US + 2 * 10**6)
                send(lost, at_us=now_us)
                until(lambda: list(firing()) == ["node_lost"])
            finally:
                process.kill()


@on_cluster(1)
async def test_pagerduty_gets_one_event_a_call_and_its_key_is_never_shown(rig):
    pager = await Pager.on(rig, **PAGERDUTY)
    pager.down.add(URL)
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: pager.refusals, 60)
    await rig.call("PurgeDeadLetters", ids=["t"])
    await asyncio.sleep(10)
    pager.down.clear()
    await rig.until(lambda: len(pager.calls) == 2, 90)
    fired, resolved = bodies(pager)
    assert (fired["event_action"], resolved["event_action"]) == ("trigger", "resolve")
    assert (fired["dedup_key"], fired["routing_key"]) == (resolved["dedup_key"], KEY)
    shown = f"{await rig.call('ListWebhooks')}{await rig.call('ListAuditEntries')}"
    assert "WEBHOOK_FORMAT_PAGERDUTY" in shown and KEY not in shown and "hush" not in shown


@on_cluster()
async def test_alertmanager_is_reminded_across_a_failover_until_the_alert_resolves(rig):
    def ends():
        alerts = (each for body in bodies(pager) for each in body)
        own = (each for each in alerts if each["labels"]["kind"] == "dead_letters")
        return [datetime.fromisoformat(each["endsAt"]).timestamp() for each in own]

    pager = await Pager.on(rig, **ALERTMANAGER)
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: len(ends()) == 2, 90)
    (leader := rig.leader_of(CATALOG)).kill()
    await asyncio.sleep(5)
    leader.start()
    await rig.until(lambda: len(ends()) == 4, 130)
    assert all(0 <= later - earlier <= 70 for earlier, later in pairwise(ends()))
    await rig.call("PurgeDeadLetters", ids=["t"])
    await rig.until(lambda: ends()[-1] < ends()[-2], 60)
    told = ends()
    await asyncio.sleep(70)
    assert ends() == told


@on_cluster()
async def test_only_alertmanager_is_reminded_of_a_lost_majority(rig):
    pager = await Pager.on(rig, **ALERTMANAGER)
    await rig.call("PutWebhook", name="chat", webhook_url="https://chat.test", **SLACK)
    await asyncio.sleep(1)
    for machine in rig.machines[1:]:
        machine.kill()
    await rig.until(lambda: len(pager.calls) == 4, 150)
    assert sum(url == URL for url, *_ in pager.calls) == 3
    assert all(b"no_quorum" in body for *_, body in pager.calls)


@on_cluster(1)
async def test_a_failed_reminder_shows_until_one_succeeds(rig):
    pager = await Pager.on(rig, **ALERTMANAGER)
    await make_dead_letters(rig, ["t"])
    await rig.until(lambda: pager.calls, 60)
    for down, error in ({URL}, "it answered with status 502"), (set(), ""):
        pager.down = down
        await asyncio.sleep(65)
        assert (await rig.call("ListWebhooks")).webhooks[0].error == error


@on_cluster(1)
async def test_a_new_receiver_is_told_what_is_firing_and_the_same_one_is_not(rig):
    pager = await Pager.on(rig)
    await make_dead_letters(rig, ["t"])
    await pager.hears("dead_letters")
    moved = PAGERDUTY | {"routing_key": "other"}
    for settings, calls in (SLACK, 2), (SLACK, 2), (PAGERDUTY, 3), (moved, 4), ({}, 5):
        await rig.call("PutWebhook", name="pager", webhook_url=URL, **settings)
        await asyncio.sleep(1)
        assert len(pager.calls) == calls


@on_cluster(1)
async def test_the_address_of_an_alertmanager_is_enough(rig):
    pager = Pager(rig)
    await rig.call("PutWebhook", name="a", webhook_url="http://a.test:9093/", **ALERTMANAGER)
    await rig.call("TestWebhooks")
    await rig.until(lambda: pager.calls, 10)
    assert pager.calls[0][0] == "http://a.test:9093/api/v2/alerts"


@on_cluster(1)
async def test_settings_that_do_not_go_together_are_refused(rig):
    for settings in PAGERDUTY | {"routing_key": " "}, PAGERDUTY | SLACK, {"format": 99}:
        with pytest.raises(InvalidArgument):
            await Pager.on(rig, **settings)
    assert not (await rig.call("ListWebhooks")).webhooks
