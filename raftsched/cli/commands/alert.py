"""`raftctl alert`: lists alerts, and manages the webhooks that receive them."""

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array, print_outcome, print_table
from raftsched.client.enums import WebhookFormat


@click.group(cls=Group)
def alert() -> None:
    """List alerts, and set the webhooks that are told of them."""


@alert.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the alerts that are firing: the nodes', and the tenant's."""
    alerts = invocation.client.alerts()
    if invocation.json:
        print_json_array(alerts)
    else:
        rows = ([a.kind, a.queue, a.node_id, a.start_time, a.summary] for a in alerts)
        print_table(["kind", "queue", "node", "since", "summary"], rows)


@alert.group(cls=Group)
def webhook() -> None:
    """Set where the whole cluster's alerts are posted."""


@webhook.command("set")
@click.argument("name")
@click.argument("url", envvar="RAFTSCHED_WEBHOOK_URL")
@click.option(
    "--format",
    type=click.Choice([each.value for each in WebhookFormat], case_sensitive=False),
    default=WebhookFormat.RAFTSCHED.value,
    show_default=True,
    help="What the calls look like.",
)
@click.option(
    "--routing-key",
    envvar="RAFTSCHED_WEBHOOK_ROUTING_KEY",
    show_envvar=True,
    help="For pagerduty: the service's integration key.",
)
@click.option(
    "--secret",
    envvar="RAFTSCHED_WEBHOOK_SECRET",
    show_envvar=True,
    help="The key with which each call is signed.",
)
@pass_invocation
def set_(
    invocation: Invocation,
    /,
    name: str,
    url: str,
    format: str,
    routing_key: str | None,
    secret: str | None,
) -> None:
    """Create or replace a webhook.

    A URL that is a secret, as Slack's are, may be given in RAFTSCHED_WEBHOOK_URL instead.
    """
    source = click.get_current_context().get_parameter_source("routing_key")
    if format != WebhookFormat.PAGERDUTY and source is click.core.ParameterSource.ENVIRONMENT:
        routing_key = None  # It was exported for another webhook.
    invocation.client.put_webhook(name, url, secret=secret, format=format, routing_key=routing_key)
    print_outcome(invocation.json, f"Webhook {name} is set.", name=name)


@webhook.command("list")
@pass_invocation
def list_webhooks(invocation: Invocation) -> None:
    """List the webhooks, and how their calls go."""
    webhooks = invocation.client.webhooks()
    if invocation.json:
        print_json_array(webhooks)
    else:
        headings = ["name", "format", "origin", "signed", "undelivered", "rejected", "error"]
        print_table(headings, ([getattr(w, each) for each in headings] for w in webhooks))


@webhook.command()
@click.argument("name")
@pass_invocation
def delete(invocation: Invocation, /, name: str) -> None:
    """Stop calling a webhook."""
    invocation.client.delete_webhook(name)
    print_outcome(invocation.json, f"Deleted webhook {name}.", name=name, deleted=True)


@webhook.command()
@pass_invocation
def test(invocation: Invocation) -> None:
    """Have every webhook sent a test alert."""
    invocation.client.test_webhooks()
    text = "A test is on its way. `raftctl alert webhook list` tells how it went."
    print_outcome(invocation.json, text, sent=True)
