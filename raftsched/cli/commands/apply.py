"""`raftctl apply`: makes the cluster match a YAML file. Most of the work is in `cli/apply`."""

from typing import TYPE_CHECKING, BinaryIO

import click

from raftsched import limits
from raftsched.cli.apply import reconciling
from raftsched.cli.apply.reconciling import PlannedChange
from raftsched.cli.common.exits import Exit, Failure
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json_array
from raftsched.ids import check_name

if TYPE_CHECKING:
    from raftsched.cli.apply.schedules import ScheduleEntry

# Whatever is applied without --set goes into this set, from however many files.
_SHARED_SET = "default"


@click.command(cls=Command)
@click.option("-f", "--file", type=click.File("rb"), required=True, help="YAML; - for stdin.")
@click.option("--prune", is_flag=True, help="With --set: delete what the file's lists have lost.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before pruning.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--set",
    "set_name",
    metavar="NAME",
    help="Marks what this file makes, so that --prune keeps to it. Give each file its own.",
)
@pass_invocation
def apply(
    invocation: Invocation,
    /,
    file: BinaryIO,
    prune: bool,
    yes: bool,
    dry_run: bool,
    set_name: str | None,
) -> None:
    """Create or update the tenants, queues, types, workflows, schedules and webhooks in a file.

    The same file twice changes nothing. The whole file is checked first, so one with an error
    changes nothing either.
    """
    from raftsched.cli.apply.schedules import SECTIONS, read_schedules
    from raftsched.cli.apply.settings import KINDS, SettingsList
    from raftsched.cli.apply.webhooks import WebhookList
    from raftsched.cli.apply.workflows import WorkflowList
    from raftsched.cli.parsers.yaml_file import YamlFile

    set_name = _SHARED_SET if set_name is None else set_name
    check_name(set_name, "--set")
    if prune and set_name == _SHARED_SET:
        raise click.UsageError(
            f"--prune needs --set NAME, with a name that only this file uses. The set {_SHARED_SET}"
            " holds what every file without a set has made, so it is never pruned."
        )
    source, content = f"apply:{set_name}", file.read(limits.MAX_APPLY_BYTES + 1)
    given = YamlFile(content, getattr(file, "name", "<stdin>"), SECTIONS)
    settings: list[SettingsList | WorkflowList | WebhookList] = [
        SettingsList(given, key, source) for key in KINDS if key in given.sections
    ]
    if "workflows" in given.sections:
        settings.append(WorkflowList(given, source))
    if "webhooks" in given.sections:
        settings.append(WebhookList(given, source))
    entries = read_schedules(given, source)
    if prune and not given.sections:
        raise Failure(
            f"{given.name} is empty; to prune every schedule, write `schedules: []`", Exit.BAD_INPUT
        )
    # A list that the file lacks altogether is left alone, even by --prune.
    comparisons = [each.compare(invocation) for each in settings]
    if "schedules" in given.sections:
        comparisons.append(_compare_schedules(invocation, given.name, entries, source))
    changes = [change for listed, _ in comparisons for change in listed]
    leftovers = [change for _, unlisted in comparisons for change in unlisted]
    if prune:
        changes += leftovers
    elif leftovers:
        count, example = len(leftovers), leftovers[0].label
        advice = "See --set and --prune." if set_name == _SHARED_SET else "See --prune."
        note(f"Applied earlier, and not in this file: {count}, such as {example}. {advice}")
    schedules = [entry.schedule for entry in entries.values()]
    # These come first, so that new schedules find their limits and workflows from the start.
    first = [each.carry_out for each in settings]
    added_bytes = sum(each.added_bytes for each in settings if isinstance(each, WorkflowList))
    reconciling.apply_changes(invocation, schedules, changes, dry_run, yes, first, added_bytes)
    if invocation.json:
        print_json_array(changes)


def _compare_schedules(
    invocation: Invocation, file_name: str, entries: dict[str, "ScheduleEntry"], source: str
) -> tuple[list[PlannedChange], list[PlannedChange]]:
    schedules = [entry.schedule for entry in entries.values()]
    owned = invocation.client.schedules(source=source)
    comparison = reconciling.compare(invocation.client, schedules, owned)
    for refused, error in comparison.refused.items():
        note(f"{file_name}, line {entries[refused].line_of(error.message)}: {error.message}")
    if comparison.refused:
        raise Failure("Nothing was changed.", Exit.BAD_INPUT)
    return comparison.changes, [
        PlannedChange(each.name, "deleted") for each in comparison.leftovers
    ]
