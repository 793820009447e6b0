"""`raftctl audit`: prints the log of administrative changes."""

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array, print_table


@click.group(cls=Group)
def audit() -> None:
    """List administrative changes."""


@audit.command("list")
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the latest so many.")
@pass_invocation
def list_(invocation: Invocation, last: int | None) -> None:
    """List who changed what, oldest first. A ? marks a change that may not have been made."""
    entries = invocation.client.audit_entries(last=last)
    if invocation.json:
        print_json_array(entries)
        return
    rows = (
        [
            e.time,
            e.actor,
            e.host,
            e.tenant,
            e.call.partition("/")[2] + "?" * e.outcome_unknown,
            e.request,
        ]
        for e in entries
    )
    print_table(["time", "actor", "from", "tenant", "call", "request"], rows)
