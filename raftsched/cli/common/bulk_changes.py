"""What `task cancel`, `task retry`, `dlq replay` and `dlq purge` do when they are given filters."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.common.exits import Exit, require_consent
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import note, print_json, printable, progress

if TYPE_CHECKING:
    from raftsched.client.tasks.bulk_changes import BulkTally

_PAST = {"cancel": "cancelled", "retry": "retried", "replay": "replayed", "purge": "purged"}


def is_by_filter(has_ids: bool, options: dict[str, Any]) -> bool:
    """Whether the command was given filters or --all instead of ids. A mixture is refused.

    `options` has the filters and the flags of `task_options.bulk_options`.
    """
    given = {name for name, value in options.items() if value is not None and value is not False}
    if [has_ids, bool(given - {"all", "dry_run", "resume"}), "all" in given].count(True) != 1:
        raise click.UsageError("Give ids, or filters, or --all.")
    if has_ids and given:
        raise click.UsageError("--dry-run and --resume go with filters, not with ids.")
    return not has_ids


def change_matching(
    invocation: Invocation,
    verb: str,
    noun: str,
    options: dict[str, Any],
    *,
    ask: bool = False,
) -> None:
    change: Callable[..., BulkTally] = getattr(invocation.client, f"{verb}_matching")
    dry_run, counted = options["dry_run"], None
    if ask and not dry_run:
        counted = _run(change, options | {"dry_run": True}, "Counting", None)
    if counted is None:
        counts = _run(change, options, "Counting" if dry_run else _PAST[verb].capitalize(), None)
    elif counted.changed:
        those = f"{_count(counted.changed, noun)} of tenant {invocation.settings.tenant}"
        require_consent(f"{verb.capitalize()} {those}?", "Nothing was changed.")
        # Tasks that come to match while the user is being asked are left alone.
        as_counted = options | {"as_of": counted.as_of}
        counts = _run(change, as_counted, _PAST[verb].capitalize(), counted.changed)
    else:
        counts = counted
    report(invocation, counts, verb, noun, dry_run)


def report(
    invocation: Invocation, counts: "BulkTally", verb: str, noun: str, dry_run: bool
) -> None:
    """Prints the counts, and ends the command with an error if any task was refused."""
    for reason in counts.reasons:
        note(reason)
    if invocation.json:
        refused = {"refused": counts.refused} if counts.refused else {}
        sample = {"dry_run": True, "sample": counts.sample} if dry_run else {}
        if verb == "purge":  # A purge prints the same keys however its tasks were chosen.
            refused = {"refused": counts.refused, "unknown": 0}
        print_json({_PAST[verb]: counts.changed, "skipped": counts.skipped} | refused | sample)
    else:
        _print_counts(counts, verb, noun, dry_run)
    if counts.refused:
        raise click.exceptions.Exit(Exit.REFUSED)


def _print_counts(counts: "BulkTally", verb: str, noun: str, dry_run: bool) -> None:
    outcome = f"Would {verb}" if dry_run else _PAST[verb].capitalize()
    sentences = [f"{outcome} {_count(counts.changed, noun)}."]
    if counts.refused:
        sentences.append(f"{'Would refuse' if dry_run else 'Refused'} {counts.refused}.")
    if left_alone := counts.skipped - counts.refused:
        sentences.append(f"{left_alone} more matched, in states that cannot be {_PAST[verb]}.")
    click.echo(" ".join(sentences))
    for task_id in counts.sample:
        click.echo(f"  {printable(task_id)}")
    if dry_run and counts.changed > len(counts.sample):
        click.echo(f"  and {counts.changed - len(counts.sample)} more")


def _run(
    change: Callable[..., "BulkTally"], options: dict[str, Any], title: str, total: int | None
) -> "BulkTally":
    latest: BulkTally | None = None

    def on_progress(counts: "BulkTally") -> None:
        nonlocal latest
        latest = counts
        show(counts.changed)

    try:
        with progress(title, total) as show:
            return change(**options, on_progress=on_progress)
    except BaseException:
        if latest is not None and latest.resume and not options["dry_run"]:
            note(f"Stopped after {latest.changed}. To go on, add --resume {latest.resume}")
        raise


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
