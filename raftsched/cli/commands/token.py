"""`raftctl token`: creates, lists and revokes bearer tokens."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import (
    note,
    print_json,
    print_json_array,
    print_outcome,
    print_table,
)
from raftsched.cli.common.parameters import DURATION
from raftsched.tokens import Role

if TYPE_CHECKING:
    from raftsched.client.access import Token


@click.group(cls=Group)
def token() -> None:
    """Create, list and revoke bearer tokens."""


@token.command()
@click.argument("name")
@click.option(
    "--role",
    "roles",
    type=click.Choice([str(role) for role in Role], case_sensitive=False),
    multiple=True,
    required=True,
    help="Repeatable.",
)
@click.option("--tenant", "tenants", multiple=True, help="Repeatable. Default: the current one.")
@click.option("--all-tenants", is_flag=True, help="Every tenant, and the cluster itself.")
@click.option("--queue", "queues", multiple=True, help="Only this queue. Repeatable.")
@click.option("--lifetime", type=DURATION, help="How long it works. Default: for ever.")
@pass_invocation
def create(
    invocation: Invocation,
    name: str,
    roles: tuple[str, ...],
    tenants: tuple[str, ...],
    all_tenants: bool,
    queues: tuple[str, ...],
    lifetime: timedelta | None,
) -> None:
    """Make a token, and print its secret. The cluster keeps only a hash of that."""
    if tenants and all_tenants:
        raise click.UsageError("--tenant and --all-tenants exclude each other.")
    made = invocation.client.create_token(
        name,
        roles,
        tenants=None if all_tenants else tenants or invocation.settings.tenant,
        queues=queues or None,
        lifetime=lifetime,
    )
    if invocation.json:
        print_json(made)
    else:
        note(f"Token {name} is for {', '.join(made.tenants) or 'all tenants'}. It is shown once:")
        click.echo(made.secret)


@token.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the tokens, expired ones too."""
    if invocation.json:
        print_json_array(invocation.client.tokens())
    else:
        _print_tokens(invocation.client.tokens())


@token.command()
@click.argument("name")
@pass_invocation
def revoke(invocation: Invocation, name: str) -> None:
    """Delete a token. Workers that use it are cut off."""
    invocation.client.revoke_token(name)
    print_outcome(invocation.json, f"Token {name} is revoked.", name=name, revoked=True)


@token.command()
@pass_invocation
def whoami(invocation: Invocation) -> None:
    """Show who the cluster takes you for."""
    caller = invocation.client.whoami()
    if invocation.json:
        print_json(caller)
    else:
        _print_tokens([caller])


def first_admin_token(invocation: Invocation) -> str | None:
    """Creates an admin token and returns its secret, for `cluster init` and `restore`.

    It does so only for an operator's certificate, and only if no valid, unrestricted admin token
    exists.
    """
    if not invocation.settings.operator_cert:
        return None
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


def print_admin_token(secret: str) -> None:
    click.echo(f"\nThe admin token, which is shown once:\nexport RAFTSCHED_TOKEN={secret}")


def _print_tokens(tokens: Iterable["Token"]) -> None:
    rows = (
        [t.name, t.roles, t.tenants or "(all)", t.queues or "(all)", t.expire_time, t.creator]
        for t in tokens
    )
    print_table(["name", "roles", "tenants", "queues", "expires", "made by"], rows)
