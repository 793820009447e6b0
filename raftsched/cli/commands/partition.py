"""`raftctl partition`: lists partitions, and moves their leaders."""

import click

from raftsched import limits
from raftsched.cli.commands.cluster.moves import node_id_of
from raftsched.cli.commands.cluster.printers import print_groups
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json, print_json_array, printable


@click.group(cls=Group)
def partition() -> None:
    """Inspect partitions and move their leaders."""


@partition.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the partitions with their leaders and replicas."""
    partitions = invocation.client.cluster_status().partitions
    if invocation.json:
        print_json_array(partitions)
    else:
        print_groups(partitions)


@partition.command()
@click.argument("number", metavar="PARTITION", type=click.IntRange(0, limits.MAX_PARTITIONS))
@click.argument("node")
@pass_invocation
def transfer(invocation: Invocation, number: int, node: str) -> None:
    """Make NODE, given by its id or address, the leader of PARTITION."""
    client = invocation.client
    node_id = node_id_of(invocation, node)
    client.transfer_leadership(number, node_id)
    if invocation.json:
        print_json({"id": number, "leader_node_id": node_id})
    else:
        click.echo(printable(f"Node {node_id} leads partition {number}."))
