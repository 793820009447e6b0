"""`raftctl apply`."""

from typing import BinaryIO

import click

from raftsched import limits
from raftsched.cli import reconciling
from raftsched.cli.exits import Exit, Failure
from raftsched.cli.invocation import Command, Invocation, pass_invocation
from raftsched.cli.output import note, print_json_array
from raftsched.cli.reconciling import Change
from raftsched.ids import check_name


@click.command(cls=Command)
@click.option("-f", "--file", type=click.File("rb"), required=True, help="YAML; - for stdin.")
@click.option("--prune", is_flag=True, help="Delete the set's schedules that the file lacks.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before pruning.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--set",
    "set_name",
    metavar="NAME",
    default="default",
    help="Give each file a set of its own, so that --prune keeps to that file's schedules.",
)
@pass_invocation
def apply(
    invocation: Invocation, /, file: BinaryIO, prune: bool, yes: bool, dry_run: bool, set_name: str
) -> None:
    """Create or update the schedules in a file. The same file twice changes nothing.

    The whole file is checked first, so one with an error changes nothing.
    """
    from raftsched.cli.apply_file import read_schedules

    check_name(set_name, "--set")
    source, content = f"apply:{set_name}", file.read(limits.MAX_APPLY_BYTES + 1)
    name = getattr(file, "name", "<stdin>")
    listed = read_schedules(content, name, source)
    entries = {entry.schedule.name: entry for entry in listed or ()}
    if prune and listed is None:
        raise Failure(
            f"{name} is empty; to prune every schedule, write `schedules: []`", Exit.BAD_INPUT
        )
    schedules = [entry.schedule for entry in entries.values()]
    comparison = reconciling.compare(invocation.client, schedules, source)
    for refused, error in comparison.refused.items():
        note(f"{name}, line {entries[refused].line_of(error.message)}: {error.message}")
    if comparison.refused:
        raise Failure("Nothing was changed.", Exit.BAD_INPUT)
    changes = comparison.changes
    if prune:
        changes += [Change(schedule.name, "deleted") for schedule in comparison.leftovers]
    elif comparison.leftovers:
        count, example = len(comparison.leftovers), comparison.leftovers[0].name
        note(f"Applied earlier, and not in this file: {count}, such as {example}. See --prune.")
    reconciling.finish(invocation, schedules, changes, dry_run, yes)
    if invocation.json:
        print_json_array(changes)
