"""The `raftctl task` group and its subcommands, which submit, inspect and change tasks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from raftsched import limits
from raftsched.cli.commands.task import journal_printers, printers
from raftsched.cli.common.bulk_changes import change_matching, is_by_filter
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.logs import add_logs
from raftsched.cli.common.output import note, print_outcome, printable, warn
from raftsched.cli.common.parameters import DURATION, JSON
from raftsched.cli.common.task_flags import (
    bulk_options,
    due_options,
    force_option,
    list_options,
    state_option,
    submit_options,
)
from raftsched.client.enums import Sort
from raftsched.errors import NotFound, RaftschedError

if TYPE_CHECKING:
    from raftsched.client.clients import Client

_SUGGESTED_IDS = 5

_id_argument = click.argument("id")
_stale_option = click.option("--stale", is_flag=True, help="Needs no quorum, but may be behind.")
_version_option = click.option(
    "--expected-version",
    type=click.IntRange(1, 2**63 - 1),
    metavar="N",
    help="Refuse unless the task has this version.",
)


def _one_or_many(command: Any) -> Any:
    consent = click.option("-y", "--yes", is_flag=True, help="With filters: do not ask first.")
    options = _version_option(state_option(bulk_options(consent(command))))
    return click.argument("task_id", metavar="[ID]", required=False)(options)


@click.group(cls=Group)
def task() -> None:
    """Submit, inspect and change tasks."""


add_logs(task, "ID", "Show or search what a task's attempts and its children have logged.")


@task.command()
@click.argument("type", required=False)
@click.option(
    "-f",
    "--file",
    type=click.File("rb"),
    help="Submit each row of this JSON Lines or CSV file; - is stdin.",
)
@submit_options
@click.option("--wait", is_flag=True, help="Wait until it has finished; exit 1 unless it succeeds.")
@pass_invocation
def submit(
    invocation: Invocation, /, type: str | None, file: BinaryIO | None, wait: bool, **flags: Any
) -> None:
    """Submit one task of TYPE, or a file of tasks.

    A file's keys are `type` and the flags, with _ for -. TYPE and flags fill in what a row leaves
    out. The whole file is checked first, and one bad row keeps all of it from being submitted.
    """
    options = {name: value for name, value in flags.items() if value is not None}
    if "at" in options and "delay" in options:
        raise click.UsageError("--at and --in exclude each other.")
    if file is not None:
        if wait or "id" in options:
            raise click.UsageError("--id and --wait are for one task, not for a file.")
        from raftsched.cli.commands.task.file_submission import submit_file

        summary = submit_file(invocation, file, options | ({"type": type} if type else {}))
        if not summary.exit_code:
            _warn_unless_served(invocation.client, summary.kinds)
        raise click.exceptions.Exit(summary.exit_code)
    if type is None:
        raise click.UsageError("Give a TYPE, or a file with -f.")
    submitted = invocation.client.submit(type, **options)
    if not submitted.state.finished:
        _warn_unless_served(invocation.client, [(submitted.queue, type)])
    if not wait:
        printers.print_submitted(submitted, invocation.json)
        return
    try:
        finished = invocation.client.wait(submitted.id)
    except BaseException:
        warn(f"the task was submitted as {submitted.id}; only the wait for it has ended")
        raise
    printers.print_finished(finished, invocation.json, created=submitted.created)
    try:
        finished.raise_unless_succeeded()
    except RaftschedError as error:
        raise Failure(printers.headline(error.message)) from None


@task.command()
@_id_argument
@_stale_option
@pass_invocation
def get(invocation: Invocation, id: str, stale: bool) -> None:
    """Show a task."""
    with _naming_keyed_tasks(invocation.client, id):
        printers.print_task(invocation.client.get(id, stale=stale), invocation.json)


@task.command()
@_id_argument
@pass_invocation
def describe(invocation: Invocation, id: str) -> None:
    """Show all about a task: its options, its timeline, and why it waits or how far it has got."""
    client = invocation.client
    with _naming_keyed_tasks(client, id):
        explained = client.explain(id)
    summary = explained.task.journal
    entries = client.journal(id) if summary and summary.entries else ()
    signals = client.waiting_signals(id) if summary and summary.signals else []
    if invocation.json:
        listed = [*map(journal_printers.entry_json, entries)]
        printers.print_description(explained, True, entries=listed, waiting_signals=signals)
    else:
        printers.print_description(explained, False)
        journal_printers.print_overview(entries, signals)


@task.command()
@_id_argument
@pass_invocation
def journal(invocation: Invocation, id: str) -> None:
    """List a durable function's steps, sleeps, signals and children."""
    journal_printers.print_entries(invocation.client.journal(id), invocation.json)


@task.command()
@_id_argument
@click.argument("name")
@click.option("--payload", type=JSON, help="What the function receives, as JSON. Default: null.")
@click.option("--signal-id", help="Makes the command safe to repeat for 30 days.")
@pass_invocation
def signal(invocation: Invocation, /, id: str, name: str, **options: Any) -> None:
    """Send a task the signal NAME. It waits there until the function receives it."""
    invocation.client.signal(id, name, **options)
    print_outcome(invocation.json, printable(f"Sent {name} to task {id}."), id=id, name=name)


@task.command()
@_id_argument
@click.option("--timeout", type=DURATION, help="Give up after this long. Default: never.")
@pass_invocation
def wait(invocation: Invocation, id: str, timeout: timedelta | None) -> None:
    """Wait until a task has finished; exit 1 unless it succeeds."""
    try:
        finished = invocation.client.wait(id, timeout)
    except TimeoutError as error:
        raise Failure(str(error)) from None
    printers.print_finished(finished, invocation.json)
    try:
        finished.raise_unless_succeeded()
    except RaftschedError as error:
        raise Failure(printers.headline(error.message)) from None


@task.command()
@_one_or_many
@click.option("--force", is_flag=True, help="Let a durable function run no compensating steps.")
@pass_invocation
def cancel(invocation: Invocation, /, **arguments: Any) -> None:
    """End a task, or all that match. A running handler is told, and its result is refused."""
    _change(invocation, "cancel", **arguments)


@task.command()
@_id_argument
@_version_option
@pass_invocation
def pause(invocation: Invocation, /, **arguments: Any) -> None:
    """Hold back a task that is not running."""
    printers.print_task(invocation.client.pause(**arguments), invocation.json)


@task.command()
@_id_argument
@_version_option
@pass_invocation
def resume(invocation: Invocation, /, **arguments: Any) -> None:
    """Let a paused task run."""
    printers.print_task(invocation.client.resume(**arguments), invocation.json)


@task.command()
@_one_or_many
@force_option
@click.option(
    "--from-step",
    metavar="ENTRY",
    help="Run a durable function again from this entry of its journal, such as ship or ship#2.",
)
@pass_invocation
def retry(invocation: Invocation, /, **arguments: Any) -> None:
    """Run a finished task again, or cut a retry's wait short; or all that match."""
    _change(invocation, "retry", **arguments)


@task.command()
@_id_argument
@due_options
@_version_option
@pass_invocation
def reschedule(
    invocation: Invocation, /, at: datetime | None, delay: timedelta | None, **arguments: Any
) -> None:
    """Change when a task that is not running is due."""
    if (at is None) == (delay is None):
        raise click.UsageError("Give exactly one of --at and --in.")
    rescheduled = invocation.client.reschedule(at=at, delay=delay, **arguments)
    printers.print_task(rescheduled, invocation.json)


@task.command("list")
@state_option
@list_options
@pass_invocation
def list_(invocation: Invocation, /, **arguments: Any) -> None:
    """List tasks by id or by time.

    For example: raftctl task list --state failed --finished-since 1h --sort newest
    """
    list_tasks(invocation, **arguments)


def list_tasks(invocation: Invocation, limit: int | None, **arguments: Any) -> None:
    page_size = min(limit or limits.MAX_PAGE_SIZE, limits.MAX_PAGE_SIZE)
    tasks = islice(invocation.client.list(page_size=page_size, **arguments), limit)
    printers.print_tasks(tasks, invocation.json, arguments["with_payloads"], _is_by_time(arguments))


def _is_by_time(arguments: dict[str, Any]) -> bool:
    bounds = (value for name, value in arguments.items() if name.endswith(("_since", "_until")))
    is_sorted = arguments["sort"] not in (None, Sort.ID) or arguments["error_group"] is not None
    return is_sorted or any(bound is not None for bound in bounds)


def _change(
    invocation: Invocation,
    verb: str,
    task_id: str | None,
    expected_version: int | None,
    yes: bool,
    force: bool,
    from_step: str | None = None,
    **options: Any,
) -> None:
    if not is_by_filter(task_id is not None, options):
        change = getattr(invocation.client, verb)
        start = {} if from_step is None else {"from_step": from_step}
        changed = change(task_id, expected_version=expected_version, force=force, **start)
        printers.print_task(changed, invocation.json)
        if verb == "cancel" and changed.journal and changed.journal.cancelling:
            note("It ends once it has run its compensating steps; --force ends it at once.")
    elif from_step is not None:
        raise click.UsageError("--from-step goes with an id.")
    elif expected_version or force:
        raise click.UsageError(f"{'--force' if force else '--expected-version'} goes with an id.")
    else:
        change_matching(invocation, verb, "task", options, ask=not yes)


@contextmanager
def _naming_keyed_tasks(client: "Client", task_id: str) -> Iterator[None]:
    """If there is no such task, names those that were given this id under a key."""
    try:
        yield
    except NotFound as error:
        with suppress(RaftschedError):  # This is only advice, and must not hide the real answer.
            if keyed := [each.id for each in islice(client.list(id=task_id), _SUGGESTED_IDS)]:
                raise Failure(f"{error.message}; with a key, there is {', '.join(keyed)}") from None
        raise


def _warn_unless_served(client: "Client", kinds: Iterable[tuple[str, str]]) -> None:
    try:
        workers = client.workers()
    except RaftschedError:
        return  # This is only advice, and must not fail a command that has done its job.
    for queue, kind in sorted(kinds):
        if not any(worker.serves(queue, kind) for worker in workers):
            warn(f"no worker serves type {kind} on queue {queue}; such tasks wait until one does")
