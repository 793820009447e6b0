"""The `raftctl cluster` group, with `init`, `status` and `verify`."""

import click

from raftsched import limits
from raftsched.cli.commands.cluster.backup import backup, restore, verify_backup
from raftsched.cli.commands.cluster.changes import configure, rebalance, wait
from raftsched.cli.commands.cluster.printers import print_status, print_verification
from raftsched.cli.commands.cluster.recover import recover
from raftsched.cli.commands.token import first_admin_token, print_admin_token
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import as_json_data, print_json, progress


@click.group(cls=Group)
def cluster() -> None:
    """Form, inspect and change the cluster."""


for command in (rebalance, configure, wait, backup, verify_backup, restore, recover):
    cluster.add_command(command)


@cluster.command()
@click.option(
    "--partitions",
    type=click.IntRange(1, limits.MAX_PARTITIONS),
    metavar="N",
    help=f"Default: {limits.DEFAULT_PARTITIONS}.",
)
@click.option(
    "--replicas",
    type=click.Choice(limits.REPLICA_COUNTS),
    help=f"Copies of each partition. Default: {limits.DEFAULT_REPLICAS}, or 1 for a lone serve.",
)
@pass_invocation
def init(invocation: Invocation, partitions: int | None, replicas: int | None) -> None:
    """Make a cluster of the nodes that have found each other.

    It waits until every group has a leader. Running it again resumes or confirms the same cluster.
    With --operator-cert it also prints an admin token, unless one that reaches everything exists.
    """
    with progress("Waiting for nodes and leaders"):
        formed = invocation.client.init_cluster(partitions=partitions, replicas=replicas)
    secret = first_admin_token(invocation)
    if invocation.json:
        print_json(as_json_data(formed) | {"admin_token": secret})
        return
    print_status(formed, as_json=False)
    if secret:
        print_admin_token(secret)


@cluster.command()
@pass_invocation
def status(invocation: Invocation) -> None:
    """Show the cluster as one node sees it. This needs no quorum."""
    print_status(invocation.client.cluster_status(), invocation.json)


@cluster.command()
@pass_invocation
def verify(invocation: Invocation) -> None:
    """Check that the replicas of each group hold the same state.

    Every replica reads all its data, while tasks keep firing. It exits with 1 if any replica
    differs or does not answer.
    """
    with progress("Comparing replicas"):
        verification = invocation.client.verify_cluster()
    print_verification(verification, invocation.json)
    if failed := sum(not group.consistent for group in verification.groups):
        raise Failure(f"{failed} of {len(verification.groups)} groups did not verify")
