"""`raftctl node`: lists, drains and removes nodes."""

from typing import Any

import click

from raftsched.cli.commands.cluster.moves import follow_plan, node_id_of, plan_options
from raftsched.cli.commands.cluster.printers import print_nodes
from raftsched.cli.common.exits import require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array


@click.group(cls=Group)
def node() -> None:
    """Inspect, drain and remove nodes."""


@node.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the members, the gateways, and the nodes that have yet to be admitted."""
    status = invocation.client.cluster_status()
    if invocation.json:
        print_json_array(status.nodes)
    else:
        print_nodes(status)


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--cancel", is_flag=True, help="Let it hold replicas again.")
@plan_options
@pass_invocation
def drain(invocation: Invocation, /, name: str, cancel: bool, **waiting: Any) -> None:
    """Move every replica off NODE, given by its id or address.

    It stays a member, and goes on passing calls.
    """
    client, node_id = invocation.client, node_id_of(invocation, name)
    change = client.cancel_drain if cancel else client.drain_node
    plan = change(node_id, dry_run=waiting["dry_run"])
    follow_plan(
        invocation, plan, f"Node {node_id} {'is active' if cancel else 'is drained'}.", **waiting
    )


@node.command()
@click.argument("name", metavar="NODE")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@plan_options
@pass_invocation
def remove(invocation: Invocation, /, name: str, yes: bool, **waiting: Any) -> None:
    """Drain NODE, given by its id or address, and then refuse it for good.

    If it runs, it deletes its replicas and stops. If it is dead, they are built anew from the
    others.
    """
    client, node_id = invocation.client, node_id_of(invocation, name)
    plan = client.remove_node(node_id, dry_run=True)
    if not waiting["dry_run"]:
        if not yes:
            require_consent(f"Remove node {node_id} for good, and move {len(plan.moves)} replicas?")
        plan = client.remove_node(node_id)
    follow_plan(invocation, plan, f"Node {node_id} is removed.", **waiting)
