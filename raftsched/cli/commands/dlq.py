"""`raftctl dlq`: summarises, lists, replays and purges dead letters, the tasks in state FAILED."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.commands.task.command import list_tasks
from raftsched.cli.common.bulk_changes import change_matching, is_by_filter, report
from raftsched.cli.common.exits import Exit, require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json, print_json_array, print_table, progress
from raftsched.cli.common.task_flags import (
    bulk_options,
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
_yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


@click.group(cls=Group)
def dlq() -> None:
    """Summarise, list, replay and purge dead letters: the tasks in state FAILED."""


@dlq.command()
@click.option("--queue", help="Only in this queue.")
@click.option("--type", help="Only of this type.")
@click.option("--limit", type=click.IntRange(min=1), help="Only this many of the largest groups.")
@pass_invocation
def summary(invocation: Invocation, /, limit: int | None, **filters: Any) -> None:
    """Count dead letters by queue, type and error, the largest group first.

    To list, replay or purge a group, give its id as --error-group.
    """
    groups = invocation.client.dead_letter_summary(**filters)[:limit]
    if invocation.json:
        print_json_array(groups)
    else:
        rows = (
            [g.id, g.count, g.queue, g.type, g.first_time, g.last_time, g.error] for g in groups
        )
        print_table(["group", "count", "queue", "type", "first", "last", "error"], rows)


@dlq.command("list")
@list_options
@pass_invocation
def list_(invocation: Invocation, /, **arguments: Any) -> None:
    """List dead letters by id or by time."""
    list_tasks(invocation, state=State.FAILED, **arguments)


@dlq.command()
@_ids_argument
@bulk_options
@force_option
@_yes_option
@pass_invocation
def replay(
    invocation: Invocation, /, ids: tuple[str, ...], force: bool, yes: bool, **options: Any
) -> None:
    """Run dead letters again, with fresh attempts, and revive what was skipped because of them."""
    if not is_by_filter(bool(ids), options):
        operation = partial(invocation.client.replay_dead_letters, force=force)
        _apply(invocation, operation, dict.fromkeys(ids), "replayed", {})
    elif force:
        raise click.UsageError("--force goes with ids.")
    else:
        ask = not yes and sys.stdin.isatty()
        change_matching(invocation, "replay", "dead letter", options, ask=ask)


@dlq.command()
@_ids_argument
@bulk_options
@_yes_option
@pass_invocation
def purge(invocation: Invocation, /, ids: tuple[str, ...], yes: bool, **options: Any) -> None:
    """Delete dead letters for good. A run's steps and a task's shards go with it."""
    is_by_filter(bool(ids), options)
    # A task that is replayed and fails again can leave a group or a range of time. So with such a
    # filter the cluster must check each task as it deletes it.
    if _has_newer_filter(options) or options["resume"]:
        change_matching(invocation, "purge", "dead letter", options, ask=not yes)
    elif options["dry_run"]:
        _rehearse_purge_by_id(invocation, _filters_in(options))
    else:
        _purge_by_id(invocation, ids, _filters_in(options), yes)


def _filters_in(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in ("all", "dry_run", "resume")}


def _has_newer_filter(options: dict[str, Any]) -> bool:
    from raftsched.client.tasks.filters import is_newer_than_first_release, list_request

    return is_newer_than_first_release(list_request(None, _filters_in(options)))


def _purge_by_id(
    invocation: Invocation, ids: tuple[str, ...], filters: dict[str, Any], yes: bool
) -> None:
    """Unlike a bulk change, this works in format 1 and with a token for only some queues."""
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


def _rehearse_purge_by_id(invocation: Invocation, filters: dict[str, Any]) -> None:
    from raftsched.client.tasks.bulk_changes import SAMPLE_IDS, BulkTally

    deletion, sample, refused = _Deletion(), list[str](), 0
    for task_id in deletion.ids_to_send(invocation.client.dead_letters(**filters)):
        if task_id == deletion.latest:
            sample += [task_id][: SAMPLE_IDS - len(sample)]
        else:
            refused += 1
    counts = BulkTally(deletion.count, refused, tuple(sample), refused=refused)
    report(invocation, counts, "purge", "dead letter", dry_run=True)


class _Deletion:
    """Counts what a purge will delete.

    A step or a shard is deleted only with its topmost parent.
    """

    def __init__(self) -> None:
        self.count = 0
        self.latest = ""  # the id of the last task that can be deleted by itself
        # For each topmost parent, how many of the chosen dead letters go with it.
        self.parts: dict[str, int] = {}

    def ids_to_send(self, tasks: Iterable["Task"]) -> Iterator[str]:
        """Yields the ids to purge. `tasks` must be in id order, so that parents come first.

        Tasks that cannot be deleted are sent too, so that the cluster says why.
        """
        for task in tasks:
            if task.state is State.FAILED and task.parent is None:
                self.count, self.latest = self.count + 1, task.id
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
