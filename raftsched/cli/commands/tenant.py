"""`raftctl tenant`: sets tenants' limits and quotas, and reports their usage."""

import csv
import re
import sys
from collections.abc import Iterable
from datetime import date
from typing import TYPE_CHECKING

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array, print_table
from raftsched.cli.common.parameters import Parsed
from raftsched.cli.common.setting_commands import add_set_and_reset, print_list, print_settings
from raftsched.cli.common.setting_kinds import TENANT

if TYPE_CHECKING:
    from raftsched.client.tenancy.records import Usage

_USAGE_HEADINGS = ["day", "tenant", "tasks", "attempts", "run_seconds", "bytes"]
# Names that a spreadsheet would turn into a number, a date or a truth value. None can be a
# formula, since a name begins with a letter, a digit or _.
_NOT_READ_AS_TEXT = re.compile(
    r"[0-9].*|true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[./-]?[0-9].*",
    re.IGNORECASE,
)


def _parse_day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip().replace("/", "-"))
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a day; write it like 2030-01-31") from None


_DAY = Parsed("day", _parse_day)


@click.group(cls=Group)
def tenant() -> None:
    """Set tenants' limits and quotas, and report their usage."""


add_set_and_reset(tenant, TENANT)


@tenant.command("list")
@click.option("--all", "everyone", is_flag=True, help="Name every tenant that you may see.")
@pass_invocation
def list_(invocation: Invocation, /, everyone: bool) -> None:
    """List the tenants for which anything is set, with their settings."""
    if not everyone:
        print_list(invocation, TENANT, invocation.client.tenant_settings())
    elif invocation.json:
        print_json_array({"name": name} for name in invocation.client.tenants())
    else:
        print_table(["name"], ([name] for name in invocation.client.tenants()))


@tenant.command()
@click.argument("name", required=False)
@pass_invocation
def describe(invocation: Invocation, /, name: str | None) -> None:
    """Show a tenant's settings, and what it holds against its quotas. Default: your own."""
    client = invocation.client
    print_settings(invocation, client.get_tenant(name), holdings=client.holdings(name))


@tenant.command()
@click.argument("name", required=False)
@click.option("--all", "everyone", is_flag=True, help="Every tenant.")
@click.option("--from", "first_day", type=_DAY, help="The first day. Default: 30 before the last.")
@click.option("--to", "last_day", type=_DAY, help="The last day, included. Default: today.")
@click.option("-o", "--output", type=click.Choice(["table", "json", "csv"]), help="Default: table.")
@pass_invocation
def usage(
    invocation: Invocation,
    /,
    name: str | None,
    everyone: bool,
    first_day: date | None,
    last_day: date | None,
    output: str | None,
) -> None:
    """Report what a tenant used on each day, in UTC. Default: your own tenant."""
    if everyone and name is not None:
        raise click.UsageError("Give a tenant or --all, not both.")
    if everyone:
        listed = invocation.client.cluster_usage(first_day=first_day, last_day=last_day)
    else:
        listed = invocation.client.usage(name, first_day=first_day, last_day=last_day)
    # Read every page before printing, so that a failure cannot leave a report that looks complete.
    rows = list(listed)
    if output == "csv":
        _print_csv(rows)
    elif output == "json" or (output is None and invocation.json):
        print_json_array(rows)
    else:
        print_table(_USAGE_HEADINGS, (_cells(row, row.tenant) for row in rows))


def _print_csv(rows: Iterable["Usage"]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_USAGE_HEADINGS)
    for row in rows:
        mark = "'" if _NOT_READ_AS_TEXT.fullmatch(row.tenant) else ""
        writer.writerow(_cells(row, mark + row.tenant))


def _cells(row: "Usage", name: str) -> list[object]:
    return [row.day, name, row.tasks, row.attempts, f"{row.run_seconds:.3f}", row.bytes]
