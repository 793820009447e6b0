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
    TestWebhooks,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.services.tasks import views
from raftsched.node.node import Node
from raftsched.v1 import alert_service_pb2 as pb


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
        url = fields.text(request.webhook_url, "webhook_url", limits.MAX_URL_BYTES)
        if not _origin_of(url):
            raise InvalidArgument("webhook_url must be an http or https URL with a host")
        secret = fields.text(request.secret, "secret", limits.MAX_ID_BYTES)
        await self._write(
            PutWebhook(fields.name(request.name, "name"), url, secret),
            request.request_id,
            call,
        )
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


def _origin_of(url: str) -> str:
    """The URL's scheme, host and port, or "" if it is not a valid http or https URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_one_word = url.isprintable() and " " not in url
        if is_one_word and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return ""
