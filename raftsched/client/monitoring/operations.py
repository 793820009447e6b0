"""Client calls for explanations, attempt logs, forecasts, alerts and webhooks."""

from raftsched.client.enums import WebhookFormat, member_of, wire_name
from raftsched.client.monitoring.records import Alert, AttemptLog, Explanation, Forecast, Webhook
from raftsched.client.tasks.options import Id, id_of, name_of, text_of
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps
from raftsched.client.values.times import Seconds, set_duration
from raftsched.ids import new_id
from raftsched.v1 import alert_service_pb2 as alert_api
from raftsched.v1 import monitor_service_pb2 as pb

_MONITOR = "/raftsched.v1.MonitorService/"
_ALERTS = "/raftsched.v1.AlertService/"


class MonitorOperations:
    _nodes: Nodes
    _tenant: str

    def explain(self, id: Id) -> Steps[Explanation]:
        """Return a task with the reason that it is waiting, or with its handler's progress."""
        request = pb.ExplainTaskRequest(tenant=self._tenant, id=id_of(id))
        return Explanation.of((yield from self._nodes.read(_MONITOR + "ExplainTask", request)))

    def logs(self, id: Id, *, search: str | None = None) -> Pages[AttemptLog]:
        """Iterate over the attempt logs of a task and its children.

        Given a schedule's name, iterate over the logs of its runs. With `search`, keep only the
        lines that contain that text, in any letter case.
        """
        request = pb.ListLogsRequest(
            tenant=self._tenant, id=id_of(id), search=text_of(search or "", "search")
        )
        return pages(
            self._nodes, _MONITOR + "ListLogs", request, lambda page: map(AttemptLog.of, page.logs)
        )

    def forecast(
        self,
        horizon: Seconds | None = None,
        *,
        queue: str | None = None,
        step: Seconds | None = None,
    ) -> Steps[Forecast]:
        """Forecast the tasks that fall due in each queue, and the workers that they will need.

        `horizon` is how far to look ahead, by default an hour, and `step` is the length of each
        interval.
        """
        request = pb.GetForecastRequest(tenant=self._tenant)
        if queue is not None:
            request.queue = name_of(queue, "queue")
        if horizon is not None:
            set_duration(request.horizon, horizon, "horizon")
        if step is not None:
            set_duration(request.step, step, "step")
        tries = Tries(self._nodes, 2 * self._nodes.timeout_s, hold_s=self._nodes.timeout_s)
        return Forecast.of((yield from self._nodes.read(_MONITOR + "GetForecast", request, tries)))

    def alerts(self) -> Steps[list[Alert]]:
        """Return the alerts that are firing for the nodes and for this client's tenant."""
        request = alert_api.ListAlertsRequest(tenant=self._tenant)
        response = yield from self._nodes.read(_ALERTS + "ListAlerts", request)
        return [Alert.of(alert) for alert in response.alerts]

    def put_webhook(
        self,
        name: str,
        url: str,
        *,
        secret: str | None = None,
        format: WebhookFormat | str = WebhookFormat.RAFTSCHED,
        routing_key: str | None = None,
        source: str | None = None,
        dry_run: bool = False,
    ) -> Steps[list[str]]:
        """Create or replace a webhook, so that all of the cluster's alerts are posted to `url`.

        With a `secret`, each request is signed. The format `pagerduty` needs a `routing_key`.
        A dry run returns the names of the settings that would change.
        """
        request = alert_api.PutWebhookRequest(
            name=name_of(name, "name"),
            webhook_url=text_of(url, "url"),
            secret=text_of(secret or "", "secret"),
            format=alert_api.WebhookFormat.Value(
                wire_name(member_of(WebhookFormat, format, "format"))
            ),
            routing_key=text_of(routing_key or "", "routing_key"),
            source=text_of(source or "", "source"),
            dry_run=dry_run,
            request_id=new_id(),
        )
        response = yield from self._nodes.write(_ALERTS + "PutWebhook", request)
        return list(response.changed_settings)

    def webhooks(self) -> Steps[list[Webhook]]:
        """Return the webhooks, each with the state of its deliveries."""
        response = yield from self._nodes.read(
            _ALERTS + "ListWebhooks", alert_api.ListWebhooksRequest()
        )
        return [Webhook.of(hook) for hook in response.webhooks]

    def delete_webhook(self, name: str) -> Steps[None]:
        """Delete a webhook."""
        request = alert_api.DeleteWebhookRequest(name=name_of(name, "name"), request_id=new_id())
        yield from self._nodes.write(_ALERTS + "DeleteWebhook", request)

    def test_webhooks(self) -> Steps[None]:
        """Send an alert of the kind `test` to every webhook."""
        request = alert_api.TestWebhooksRequest(request_id=new_id())
        yield from self._nodes.write(_ALERTS + "TestWebhooks", request)
