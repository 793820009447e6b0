"""AlertService: lists the alerts that are firing, and manages the webhooks that receive them."""

from contextlib import suppress
from urllib.parse import urlsplit

from raftsched import limits
from raftsched.core.api import (
    CatalogCommand,
    DeleteWebhook,
    ListAlerts,
    ListWebhooks,
    PutWebhook,
    SetWebhook,
    TestWebhooks,
    Webhook,
    WebhookFormat,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import alert_service_pb2 as pb

_WIRE_FORMATS = {
    WebhookFormat.RAFTSCHED: pb.WEBHOOK_FORMAT_RAFTSCHED,
    WebhookFormat.SLACK: pb.WEBHOOK_FORMAT_SLACK,
    WebhookFormat.PAGERDUTY: pb.WEBHOOK_FORMAT_PAGERDUTY,
    WebhookFormat.ALERTMANAGER: pb.WEBHOOK_FORMAT_ALERTMANAGER,
}
_FORMATS = {wire: each for each, wire in _WIRE_FORMATS.items()}
_SETTINGS = "url", "secret", "format", "routing_key", "source"


class AlertService:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def list_alerts(self, request: pb.ListAlertsRequest, call: Call) -> pb.ListAlertsResponse:
        access, response = call.access, pb.ListAlertsResponse()
        tenants = [
            *([] if access.tenants or access.queues else [""]),
            fields.tenant(request.tenant),
        ]
        for alert in await self._node.catalog.read(ListAlerts(tenants), call.deadline()):
            if access.has_queue(alert.subject):
                response.alerts.add(
                    kind=alert.kind,
                    tenant=alert.tenant,
                    queue=alert.subject if alert.tenant else "",
                    node_id="" if alert.tenant else alert.subject,
                    summary=alert.summary,
                    start_time=views.timestamp(alert.start_us),
                )
        return response

    async def put_webhook(self, request: pb.PutWebhookRequest, call: Call) -> pb.PutWebhookResponse:
        name, new = fields.name(request.name, "name"), _webhook_of(request)
        fits_format_1 = new == Webhook(new.url, new.secret)
        command = PutWebhook(name, new.url, new.secret) if fits_format_1 else SetWebhook(name, new)
        if request.dry_run:
            self._node.peers.formats.require(command)
            stored = await self._node.catalog.read(ListWebhooks(), call.deadline())
            old = next((each for other, each, _ in stored if other == name), Webhook("", ""))
            changed = (key for key in _SETTINGS if getattr(old, key) != getattr(new, key))
            return pb.PutWebhookResponse(changed_settings=changed)
        await self._write(command, request.request_id, call)
        return pb.PutWebhookResponse()

    async def list_webhooks(
        self, request: pb.ListWebhooksRequest, call: Call
    ) -> pb.ListWebhooksResponse:
        found = await self._node.catalog.read(ListWebhooks(), call.deadline())
        return pb.ListWebhooksResponse(
            webhooks=(
                pb.Webhook(
                    name=name,
                    origin=_origin_of(each.url),
                    signed=bool(each.secret),
                    undelivered=undelivered,
                    error=each.error,
                    rejected=each.rejected,
                    format=_WIRE_FORMATS[each.format],
                    source=each.source,
                )
                for name, each, undelivered in found
            )
        )

    async def delete_webhook(
        self, request: pb.DeleteWebhookRequest, call: Call
    ) -> pb.DeleteWebhookResponse:
        await self._write(
            DeleteWebhook(fields.name(request.name, "name")), request.request_id, call
        )
        return pb.DeleteWebhookResponse()

    async def test_webhooks(
        self, request: pb.TestWebhooksRequest, call: Call
    ) -> pb.TestWebhooksResponse:
        await self._write(TestWebhooks(), request.request_id, call)
        return pb.TestWebhooksResponse()

    async def _write(self, command: CatalogCommand[None], given_id: str, call: Call) -> None:
        request_id = request_id_for(self._node, given_id)
        await self._node.catalog.write(command, call.deadline(), request_id=request_id)


def _webhook_of(request: pb.PutWebhookRequest) -> Webhook:
    """No error quotes a value, since most of them are secrets."""
    url = fields.text(request.webhook_url, "webhook_url", limits.MAX_URL_BYTES)
    if not _origin_of(url):
        raise InvalidArgument("webhook_url must be an http or https URL with a host")
    if (format := _FORMATS.get(request.format or pb.WEBHOOK_FORMAT_RAFTSCHED)) is None:
        raise InvalidArgument(f"format must be one of {', '.join(WebhookFormat)}")
    routing_key = fields.text(request.routing_key, "routing_key", limits.MAX_ID_BYTES).strip()
    if format == WebhookFormat.PAGERDUTY and not routing_key:
        raise InvalidArgument("the format pagerduty needs a routing_key")
    if format != WebhookFormat.PAGERDUTY and routing_key:
        raise InvalidArgument("routing_key is only for the format pagerduty")
    if format == WebhookFormat.ALERTMANAGER and (parts := urlsplit(url)).path in ("", "/"):
        url = parts._replace(path="/api/v2/alerts").geturl()
    return Webhook(
        url,
        fields.text(request.secret, "secret", limits.MAX_ID_BYTES),
        format=format,
        routing_key=routing_key,
        source=fields.text(request.source, "source", limits.MAX_ID_BYTES),
    )


def _origin_of(url: str) -> str:
    """The URL's scheme, host and port, or "" if it is not a valid http or https URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_one_word = url.isprintable() and " " not in url
        if is_one_word and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return ""
