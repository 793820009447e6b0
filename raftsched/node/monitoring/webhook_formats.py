"""The body of a webhook call, in each format that a webhook may have."""

import hashlib
import html
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import json

from raftsched.core.catalog.alerts import Alert, AlertKind, Webhook, WebhookFormat
from raftsched.limits import MINUTE_US, SECOND_US

Notices = list[tuple[int, Alert]]  # each with its number

# Alertmanager takes an alert as resolved unless it is sent again, here within several tries.
REPEAT_S = 60
ALERTMANAGER_LIFETIME_US = 5 * MINUTE_US

_SEVERITIES = {
    AlertKind.NO_QUORUM: "critical",
    AlertKind.NODE_LOST: "critical",
    AlertKind.LOW_DISK: "critical",
    AlertKind.DAMAGED_REPLICA: "critical",
    AlertKind.TEST: "info",
}
# PagerDuty takes a summary of 1,024 characters. Slack takes a section of 3,000, and escaping can
# make a text five times as long.
_LINE_CHARACTERS = 600


class Delivery(NamedTuple):
    cluster_id: str
    webhook: Webhook
    notices: Notices
    now_us: int


class Format(NamedTuple):
    content: Callable[[Delivery], object]
    notices_a_call: int
    needs_repeats: bool = False

    def body(self, delivery: Delivery) -> bytes:
        return json.encode(self.content(delivery))


def _raftsched(delivery: Delivery) -> object:
    return {
        "cluster_id": delivery.cluster_id,
        "text": "\n".join(_line(alert) for _, alert in delivery.notices),
        "alerts": [
            {
                "notice": number,
                "status": _status(alert),
                "kind": alert.kind,
                **{"tenant": None, "queue": None, "node_id": None} | _subject(alert),
                "summary": alert.summary,
                "start_time": _time(alert.start_us),
            }
            for number, alert in delivery.notices
        ],
    }


def _slack(delivery: Delivery) -> object:
    """Uses no markup, in which a name could become italics, an emoji, a link or a mention."""

    def plain(text: str) -> object:
        return {"type": "plain_text", "text": text, "emoji": False}

    # Slack needs &, < and > escaped in all text, and knows no other entity.
    lines = [html.escape(_line(a)[:_LINE_CHARACTERS], quote=False) for _, a in delivery.notices]
    return {
        "text": "\n".join(lines),  # for notifications
        "mrkdwn": False,
        "blocks": [
            *({"type": "section", "text": plain(line)} for line in lines),
            {"type": "context", "elements": [plain(f"raftsched cluster {delivery.cluster_id}")]},
        ],
    }


def _pagerduty(delivery: Delivery) -> object:
    [(_, alert)] = delivery.notices
    # A test never resolves, so each needs a key of its own, or only the first would page.
    identity = [*alert.name, alert.start_us if alert.kind == AlertKind.TEST else 0]
    digest = hashlib.sha256(json.encode(identity)).hexdigest()[:32]  # The names may be too long.
    event = {
        "routing_key": delivery.webhook.routing_key,
        "dedup_key": f"raftsched/{delivery.cluster_id}/{alert.kind}/{digest}",
    }
    if alert.is_resolved:
        return event | {"event_action": "resolve"}
    return {
        **event,
        "event_action": "trigger",
        "client": "raftsched",
        "payload": {
            "summary": _description(alert)[:_LINE_CHARACTERS],
            "source": f"raftsched cluster {delivery.cluster_id}",
            "severity": _severity(alert),
            "timestamp": _time(alert.start_us),
            "class": alert.kind,
            **({"component": alert.subject} if alert.subject else {}),
            **({"group": alert.tenant} if alert.tenant else {}),
            "custom_details": {"cluster_id": delivery.cluster_id, **_subject(alert)},
        },
    }


def _alertmanager(delivery: Delivery) -> object:
    def end_us(alert: Alert) -> int:
        firing_until_us = delivery.now_us + ALERTMANAGER_LIFETIME_US
        # An end before the start is refused, and the two may come from different nodes' clocks.
        return max(alert.start_us, alert.notice_us if alert.is_resolved else firing_until_us)

    return [
        {
            # The labels are the alert's identity, so nothing that changes may be among them.
            "labels": {
                "alertname": f"Raftsched{alert.kind.title().replace('_', '')}",
                "kind": alert.kind,
                "severity": _severity(alert),
                "cluster_id": delivery.cluster_id,
                **_subject(alert),
            },
            "annotations": {"summary": _description(alert)},
            "startsAt": _time(alert.start_us),
            "endsAt": _time(end_us(alert)),
        }
        for _, alert in delivery.notices
    ]


FORMATS = {
    WebhookFormat.RAFTSCHED: Format(_raftsched, 100),
    WebhookFormat.SLACK: Format(_slack, 20),  # A message has at most 50 blocks.
    WebhookFormat.PAGERDUTY: Format(_pagerduty, 1),
    WebhookFormat.ALERTMANAGER: Format(_alertmanager, 100, needs_repeats=True),
}


def _subject(alert: Alert) -> dict[str, str]:
    if alert.tenant:
        return {"tenant": alert.tenant, "queue": alert.subject}
    return {"node_id": alert.subject} if alert.subject else {}


def _description(alert: Alert) -> str:
    about = (
        f" in queue {alert.subject} of tenant {alert.tenant}"
        if alert.tenant
        else alert.subject and f" on node {alert.subject}"
    )
    return f"{alert.kind}{about}: {alert.summary}"


def _line(alert: Alert) -> str:
    return f"[{_status(alert)}] {_description(alert)}"


def _status(alert: Alert) -> str:
    return "resolved" if alert.is_resolved else "firing"


def _severity(alert: Alert) -> str:
    return _SEVERITIES.get(alert.kind, "warning")


def _time(time_us: int) -> datetime:
    return datetime.fromtimestamp(time_us // SECOND_US, UTC)
