"""`raftctl alert`: lists alerts, and manages the webhooks that receive them."""

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array, print_outcome, print_table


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
@click.argument("url")
@click.option(
    "--secret",
    envvar="RAFTSCHED_WEBHOOK_SECRET",
    show_envvar=True,
    help="The key with which each call is signed.",
)
@pass_invocation
def set_(invocation: Invocation, /, name: str, url: str, secret: str | None) -> None:
    """Create or replace a webhook."""
    invocation.client.put_webhook(name, url, secret=secret)
    print_outcome(invocation.json, f"Webhook {name} is set.", name=name)


@webhook.command("list")
@pass_invocation
def list_webhooks(invocation: Invocation) -> None:
    """List the webhooks, and how their calls go."""
    webhooks = invocation.client.webhooks()
    if invocation.json:
        print_json_array(webhooks)
    else:
        rows = ([w.name, w.origin, w.signed, w.undelivered, w.rejected, w.error] for w in webhooks)
        print_table(["name", "origin", "signed", "undelivered", "rejected", "error"], rows)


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
