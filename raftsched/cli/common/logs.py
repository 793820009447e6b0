"""The `logs` command, which tasks, schedules and workflow runs each have."""

from typing import TYPE_CHECKING

import click

from raftsched.cli.common.invocation import Invocation, pass_invocation
from raftsched.cli.common.output import format_cell, note, print_json_array, print_lines

if TYPE_CHECKING:
    from raftsched.client.monitoring.records import AttemptLog


def add_logs(group: click.Group, metavar: str, help: str) -> None:
    @group.command(help=help)
    @click.argument("id", metavar=metavar)
    @click.option("--search", metavar="TEXT", help="Only the lines with this, in any letter case.")
    @pass_invocation
    def logs(invocation: Invocation, /, id: str, search: str | None) -> None:
        found = invocation.client.logs(id, search=search)
        if invocation.json:
            print_json_array(found)
            return
        log = None
        for log in found:
            _print_log(log, with_error=not search)
        if log is None:
            note("No line has that text." if search else "Nothing has been logged.")


def _print_log(log: "AttemptLog", with_error: bool) -> None:
    attempt = log.attempt
    facts = log.task_id, f"attempt {attempt.number}", attempt.start_time, attempt.worker
    click.echo("  ".join(map(format_cell, [*facts, attempt.outcome or "RUNNING"])))
    print_lines(log.text)
    if with_error and attempt.error:
        print_lines(attempt.error)
