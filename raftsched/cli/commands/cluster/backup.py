"""`raftctl cluster backup`, `verify-backup` and `restore`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from raftsched import limits
from raftsched.cli.commands.token import first_admin_token, print_admin_token
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_fields, print_json, progress

if TYPE_CHECKING:
    from raftsched.client.backup.files import Backup


def _existing_directory() -> click.Path:
    return click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(cls=Command)
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@pass_invocation
def backup(invocation: Invocation, directory: Path) -> None:
    """Copy the running cluster to a new directory on this machine.

    The copy holds every write that was acknowledged before the command began.
    """
    with progress("Copying blocks") as show:
        made = invocation.client.back_up(directory, on_progress=show)
    _print(invocation, "Backed up to", directory, made)


@click.command("verify-backup", cls=Command)
@click.argument("directory", metavar="DIR", type=_existing_directory())
@pass_invocation
def verify_backup(invocation: Invocation, directory: Path) -> None:
    """Read all of a backup and check its checksums. This needs no cluster."""
    from raftsched.client.backup import files

    with progress("Reading blocks") as show:
        verified = files.verify_backup(directory, show)
    _print(invocation, "Verified", directory, verified)


@click.command(cls=Command)
@click.argument("directory", metavar="DIR", type=_existing_directory())
@click.option(
    "--replicas",
    type=click.Choice([1, 3, 5]),
    help=f"Copies of each partition. Default: {limits.DEFAULT_REPLICAS}, or 1 on a single node.",
)
@click.option(
    "--keep-tokens",
    is_flag=True,
    help="Restore the backup's tokens too, even those that have been revoked since.",
)
@pass_invocation
def restore(
    invocation: Invocation, directory: Path, replicas: int | None, keep_tokens: bool
) -> None:
    """Load a backup into new nodes, in place of `cluster init`.

    It also takes a cluster that holds no task or schedule, replaces its settings and deletes its
    tokens. Running it again resumes an interrupted restore. With --operator-cert it prints an admin
    token, unless one that reaches everything exists.
    """
    from raftsched.client.backup.files import read_manifest

    described = read_manifest(directory)
    with progress("Loading blocks", sum(group.blocks for group in described.groups)) as show:
        is_new = invocation.client.restore(
            directory, replicas=replicas, keep_tokens=keep_tokens, on_progress=show
        )
    outcome = "Restored" if is_new else "Nothing was changed: this cluster has already restored"
    secret = first_admin_token(invocation)
    _print(invocation, outcome, directory, described, restored=is_new, admin_token=secret)
    if secret and is_new and not keep_tokens:
        note("The backup's tokens were left out. Give clients and workers new ones.")
    if secret and not invocation.json:
        print_admin_token(secret)


def _print(
    invocation: Invocation, outcome: str, directory: Path, backup: "Backup", **more: object
) -> None:
    fields = {
        "id": backup.id,
        "cluster_id": backup.cluster_id,
        "take_time": backup.take_time,
        "partitions": backup.partitions,
        "bytes": sum(path.stat().st_size for path in directory.glob("group-*.gz")),
    }
    if invocation.json:
        print_json(fields | more)
        return
    click.echo(f"{outcome} {click.format_filename(directory)}.")
    print_fields({name.replace("_", " ").capitalize(): value for name, value in fields.items()})
