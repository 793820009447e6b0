"""`raftctl cluster`."""

from datetime import UTC, datetime

import click

from raftsched import limits
from raftsched.cli.backup import backup, restore, verify_backup
from raftsched.cli.cluster_changes import configure, rebalance, wait
from raftsched.cli.cluster_printers import print_status, print_verification
from raftsched.cli.exits import Failure
from raftsched.cli.invocation import Group, Invocation, pass_invocation
from raftsched.cli.output import as_json_data, note, print_json, progress
from raftsched.cli.recover import recover
from raftsched.tokens import Role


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
    help=f"Copies of each partition. Default: {limits.DEFAULT_REPLICAS}, or 1 on a single node.",
)
@pass_invocation
def init(invocation: Invocation, partitions: int | None, replicas: int | None) -> None:
    """Make a cluster of the nodes that have found each other.

    It waits until every group has a leader. Running it again resumes or confirms the same cluster.
    With --operator-cert it also prints an admin token, unless one that reaches everything exists.
    """
    with progress("Waiting for nodes and leaders"):
        formed = invocation.client.init_cluster(partitions=partitions, replicas=replicas)
    secret = _first_admin_token(invocation) if invocation.settings.operator_cert else None
    if invocation.json:
        print_json(as_json_data(formed) | {"admin_token": secret})
        return
    print_status(formed, as_json=False)
    if secret:
        click.echo(f"\nThe admin token, which is shown once:\nexport RAFTSCHED_TOKEN={secret}")


def _first_admin_token(invocation: Invocation) -> str | None:
    now, tokens = datetime.now(UTC), list(invocation.client.tokens())
    for token in tokens:
        is_whole = Role.ADMIN in token.roles and not (token.tenants or token.queues)
        if is_whole and (token.expire_time is None or token.expire_time > now):
            note(
                f"There is an admin token, {token.name}. If it is lost, run `raftctl token create"
                " NAME --role admin --all-tenants` with --operator-cert."
            )
            return None
    name = f"admin-{now:%Y%m%d%H%M%S}" if any(t.name == "admin" for t in tokens) else "admin"
    return invocation.client.create_token(name, Role.ADMIN, tenants=None).secret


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
