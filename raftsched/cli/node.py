"""`raftctl node`."""

import click

from raftsched.cli.cluster_printers import print_nodes
from raftsched.cli.invocation import Group, Invocation, pass_invocation
from raftsched.cli.output import print_json_array


@click.group(cls=Group)
def node() -> None:
    """Inspect nodes."""


@node.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the members, and the nodes that have been found but are not members."""
    status = invocation.client.cluster_status()
    if invocation.json:
        print_json_array(status.nodes)
    else:
        print_nodes(status)
