"""`raftctl dlq`: lists, replays and purges dead letters, which are the tasks in state FAILED."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.commands.task.command import list_tasks
from raftsched.cli.common.bulk_changes import change_matching, is_by_filter
from raftsched.cli.common.exits import Exit, require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json, progress
from raftsched.cli.common.task_flags import (
    bulk_options,
    filter_options,
    force_option,
    list_options,
)
from raftsched.client.enums import State
from raftsched.errors import OutcomeUnknown, Unavailable
from raftsched.ids import CHILD

if TYPE_CHECKING:
    from raftsched.client.tasks.records import Task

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
        _apply(invocation, operation, dict.fromkeys(ids), "replayed", {})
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
    filtered = any(value is not None for value in filters.values())
    if [bool(ids), filtered, everything].count(True) != 1:
        raise click.UsageError("Give ids, or filters, or --all.")
    client, deletion = invocation.client, _Deletion()
    if ids:
        found = client.get_many(ids)
        missing = [each for each in dict.fromkeys(ids) if each not in found]
        chosen: Iterable[str] = chain(
            missing, deletion.ids_to_send(found[each] for each in sorted(found))
        )
    else:
        chosen = deletion.ids_to_send(client.dead_letters(**filters))
    if not yes:
        # Delete only those that were counted, not any that fail while the user is being asked.
        chosen = list(chosen)
        if deletion.count:
            tenant = invocation.settings.tenant
            require_consent(f"Delete {_dead_letters(deletion.count)} of tenant {tenant}?")
    _apply(invocation, client.purge_dead_letters, chosen, "purged", deletion.parts)


class _Deletion:
    """Counts what a purge will delete.

    A step or a shard is deleted only with its topmost parent.
    """

    def __init__(self) -> None:
        self.count = 0
        # For each topmost parent, how many of the chosen dead letters go with it.
        self.parts: dict[str, int] = {}

    def ids_to_send(self, tasks: Iterable["Task"]) -> Iterator[str]:
        """Yields the ids to purge. `tasks` must be in id order, so that parents come first.

        Tasks that cannot be deleted are sent too, so that the cluster says why.
        """
        for task in tasks:
            if task.state is State.FAILED and task.parent is None:
                self.count += 1
                if task.children is not None:
                    self.parts[task.id] = 0
            elif task.state is State.FAILED and (top := self._chosen_parent(task.id)):
                self.count += 1
                self.parts[top] += 1
                continue
            yield task.id

    def _chosen_parent(self, task_id: str) -> str:
        while task_id and task_id not in self.parts:
            task_id = task_id.rpartition(CHILD)[0]
        return task_id


def _apply(
    invocation: Invocation,
    operation: Callable[[list[str]], object],
    ids: Iterable[str],
    verb: str,
    parts: Mapping[str, int],
) -> None:
    """Runs the operation on the ids in batches, prints the counts, and exits.

    `parts` gives, for a parent's id, how many dead letters below it are affected too.
    """
    from raftsched.client.transport.items import BatchError

    counts = {verb: 0, "refused": 0, "unknown": 0}
    exit_code, parents = Exit.DONE, []
    try:
        with progress(verb.capitalize()) as show:
            for step in _steps(ids):
                try:
                    operation(step)
                    counts[verb] += len(step)
                    parents += [each for each in step if each in parts]
                except BatchError as error:
                    counts[verb] += len(error.accepted)
                    parents += [each for each in error.accepted if each in parts]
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
    counts[verb] += sum(parts[each] for each in parents)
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
