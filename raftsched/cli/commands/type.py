"""`raftctl type`: shows and changes the limits of task types."""

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.setting_commands import add_set_and_reset, print_list, print_settings
from raftsched.cli.common.setting_kinds import TYPE


@click.group(cls=Group)
def type() -> None:
    """Limit a task type, over all of the tenant's queues."""


add_set_and_reset(type, TYPE)


@type.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """List the types for which anything is set."""
    print_list(invocation, TYPE, invocation.client.type_settings())


@type.command()
@click.argument("name")
@pass_invocation
def describe(invocation: Invocation, /, name: str) -> None:
    """Show a type's settings."""
    print_settings(invocation, invocation.client.get_type(name))
