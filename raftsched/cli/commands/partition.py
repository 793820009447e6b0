"""`raftctl partition`: lists and splits partitions, and moves their leaders."""

from typing import Any

import click

from raftsched import limits
from raftsched.cli.commands.cluster.moves import follow_plan, node_id_of, plan_options
from raftsched.cli.commands.cluster.printers import key_notices, print_groups
from raftsched.cli.common.exits import require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json, print_json_array, printable


@click.group(cls=Group)
def partition() -> None:
    """Inspect and split partitions, and move their leaders."""


@partition.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the partitions with their leaders and replicas."""
    partitions = invocation.client.cluster_status().partitions
    if invocation.json:
        print_json_array(partitions)
    else:
        print_groups(partitions)
        for notice in key_notices(partitions):
            note(f"{notice}.")


@partition.command()
@click.argument("number", metavar="PARTITION", type=click.IntRange(1, limits.SLOTS))
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even if one key is most of it.")
@plan_options
@pass_invocation
def split(invocation: Invocation, /, number: int, yes: bool, **waiting: Any) -> None:
    """Give half of PARTITION's slots to a new partition, while both keep serving.

    A split cannot be cancelled or undone.
    """
    client = invocation.client
    notices = list(key_notices(client.cluster_status().partitions[number - 1 : number]))
    for notice in notices:
        note(f"{notice}.")
    if notices and not (yes or waiting["dry_run"]):
        require_consent("Split it all the same?", "Nothing was changed.")
    plan = client.split_partition(number, dry_run=waiting["dry_run"])
    follow_plan(invocation, plan, f"Partition {number} has been split.", **waiting)


@partition.command()
@click.argument("number", metavar="PARTITION", type=click.IntRange(0, limits.SLOTS))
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
