"""`raftctl dlq`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import click

from raftsched.cli.bulk_changes import change_matching, is_by_filter
from raftsched.cli.exits import Exit, require_consent
from raftsched.cli.invocation import Group, Invocation, pass_invocation
from raftsched.cli.output import note, print_json, progress
from raftsched.cli.task import list_tasks
from raftsched.cli.task_options import bulk_options, filter_options, force_option, list_options
from raftsched.client.enums import State
from raftsched.errors import OutcomeUnknown, Unavailable

IDS_PER_STEP = 1000

_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1)
_all_option = click.option("--all", "everything", is_flag=True, help="All of the tenant's.")


@click.group(cls=Group)
def dlq() -> None:
    """List, replay and purge dead letters: the tasks in state FAILED."""


@dlq.command("list")
@list_options
@pass_invocation
def list_(invocation: Invocation, /, **arguments: Any) -> None:
    """List dead letters in the order of their ids."""
    list_tasks(invocation, state=State.FAILED, **arguments)


@dlq.command()
@_ids_argument
@bulk_options
@force_option
@pass_invocation
def replay(invocation: Invocation, /, ids: tuple[str, ...], force: bool, **options: Any) -> None:
    """Run dead letters again, with fresh attempts, and revive what was skipped because of them."""
    if not is_by_filter(bool(ids), options):
        operation = partial(invocation.client.replay_dead_letters, force=force)
        _apply(invocation, operation, dict.fromkeys(ids), "replayed")
    elif force:
        raise click.UsageError("--force goes with ids.")
    else:
        change_matching(invocation, "replay", "dead letter", options)


@dlq.command()
@_ids_argument
@filter_options
@_all_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@pass_invocation
def purge(
    invocation: Invocation, /, ids: tuple[str, ...], everything: bool, yes: bool, **filters: Any
) -> None:
    """Delete dead letters for good."""
    chosen = _chosen(invocation, ids, everything, filters)
    # Only those that were counted are deleted, not any that fail while the question stands.
    if not yes and (chosen := list(chosen)):
        question = f"Delete {_dead_letters(len(chosen))} of tenant {invocation.settings.tenant}?"
        require_consent(question)
    _apply(invocation, invocation.client.purge_dead_letters, chosen, "purged")


def _chosen(
    invocation: Invocation, ids: tuple[str, ...], everything: bool, filters: dict[str, Any]
) -> Iterable[str]:
    filtered = any(value is not None for value in filters.values())
    if [bool(ids), filtered, everything].count(True) != 1:
        raise click.UsageError("Give ids, or filters, or --all.")
    if ids:
        return dict.fromkeys(ids)
    return (task.id for task in invocation.client.dead_letters(**filters))


def _apply(
    invocation: Invocation, operation: Callable[[list[str]], object], ids: Iterable[str], verb: str
) -> None:
    from raftsched.client.items import BatchError

    counts = {verb: 0, "refused": 0, "unknown": 0}
    exit_code = Exit.DONE
    try:
        with progress(verb.capitalize()) as show:
            for step in _steps(ids):
                try:
                    operation(step)
                    counts[verb] += len(step)
                except BatchError as error:
                    counts[verb] += len(error.accepted)
                    for refusal in error.refused:
                        unknown = isinstance(refusal.error, OutcomeUnknown)
                        counts["unknown" if unknown else "refused"] += 1
                        exit_code = max(exit_code, Exit.of(refusal.error))
                        verdict = "may or may not be" if unknown else "was not"
                        note(f"{refusal.id} {verdict} {verb}: {refusal.error}")
                    if isinstance(error, Unavailable):
                        note("Stopped, because the cluster is unavailable.")
                        break
                show(counts[verb])
    except BaseException:
        if counts[verb]:
            note(f"{verb.capitalize()} {_dead_letters(counts[verb])} before stopping.")
        raise
    if invocation.json:
        print_json(counts)
    else:
        click.echo(f"{verb.capitalize()} {_dead_letters(counts[verb])}.")
    raise click.exceptions.Exit(exit_code)


def _steps(ids: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(ids)
    while step := list(islice(remaining, IDS_PER_STEP)):
        yield step


def _dead_letters(count: int) -> str:
    return f"{count} dead letter{'' if count == 1 else 's'}"
