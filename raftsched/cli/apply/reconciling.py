"""Plans and makes the changes by which the cluster comes to match a file.

`raftctl apply` and `raftctl schedule import` share it. `compare` plans the changes to schedules
with a dry run, and `apply_changes` makes or prints the whole plan.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from raftsched.cli.commands.schedule.printers import flat_settings
from raftsched.cli.common.exits import Failure, require_consent
from raftsched.cli.common.invocation import Invocation
from raftsched.cli.common.output import printable
from raftsched.errors import NotFound, QuotaExceeded, RaftschedError

if TYPE_CHECKING:
    from raftsched.client.clients import Client
    from raftsched.client.schedules.new_schedule import NewSchedule
    from raftsched.client.schedules.records import Schedule

_SIGNS = {
    "created": "+",
    "updated": "~",
    "unchanged": "=",
    "deleted": "-",
    "paused": "-",
    "resumed": "+",
}
_SHOWN_CHARACTERS = 300
NO_LONGER_IN_FILE = "retired: it is no longer in its file"


@dataclass
class PlannedChange:
    name: str
    effect: str  # one of _SIGNS
    # Each setting's old and new text. For a new schedule, only the settings that its file gives.
    diff: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    kind: str = "schedule"

    @property
    def label(self) -> str:
        return self.name if self.kind == "schedule" else f"{self.kind} {self.name}"


# Makes the changes of one kind, such as queues, and passes each to the callback once it is made.
CarryOut = Callable[[Invocation, list[PlannedChange], Callable[[PlannedChange], None]], None]


@dataclass
class Comparison:
    changes: list[PlannedChange]  # one for each schedule that can be put
    refused: dict[str, RaftschedError]
    leftovers: list["Schedule"]  # stored schedules that came from the file, and are no longer in it


def compare(
    client: "Client", schedules: list["NewSchedule"], owned: Iterable["Schedule"]
) -> Comparison:
    stored = {schedule.name: schedule for schedule in owned}
    comparison = Comparison([], {}, [])
    results = client.put_schedules(schedules, dry_run=True)
    for given, result in zip(schedules, results, strict=True):
        old = stored.pop(given.name, None)
        # The quota is checked later, for the file as a whole.
        if result.error is not None and not isinstance(result.error, QuotaExceeded):
            if result.error.retryable:
                raise result.error
            comparison.refused[given.name] = result.error
            continue
        assert result.effect is not None and result.definition is not None
        change, after = PlannedChange(given.name, result.effect), flat_settings(result.definition)
        if result.effect == "created":
            stated = {"type", "payload", *given.options} - {"source"}
            change.diff = {
                name: (None, text)
                for name, text in after.items()
                if name.removeprefix("task.") in stated
            }
        elif result.effect == "updated":
            before = flat_settings((old or client.get_schedule(given.name)).definition)
            pairs = {name: (before.get(name), after.get(name)) for name in before | after}
            change.diff = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        if old is not None and old.pause_reason == NO_LONGER_IN_FILE:
            change.effect = "resumed"
        comparison.changes.append(change)
    comparison.leftovers = list(stored.values())
    return comparison


def apply_changes(
    invocation: Invocation,
    schedules: list["NewSchedule"],
    changes: list[PlannedChange],
    dry_run: bool,
    yes: bool,
    before_schedules: Sequence[CarryOut] = (),
    added_bytes: int = 0,
) -> None:
    """Make the changes, unless it is a dry run, and print each as a person would read it."""

    def show(change: PlannedChange) -> None:
        if not invocation.json:
            _print_change(change, dry_run)

    effects = Counter(change.effect for change in changes if change.kind == "schedule")
    if effects["created"]:
        _check_quota(invocation, changes, "schedules", effects["created"] - effects["deleted"])
    if added_bytes:
        _check_quota(invocation, changes, "stored_bytes", added_bytes)
    if dry_run:
        for change in changes:
            show(change)
        return
    to_delete = [change.label for change in changes if change.effect == "deleted"]
    # In a script, --prune is consent enough.
    if to_delete and not yes and sys.stdin.isatty():
        require_consent(f"Delete {', '.join(to_delete)}?")
    for carry_out in before_schedules:
        carry_out(invocation, changes, show)
    _carry_out(invocation.client, schedules, [c for c in changes if c.kind == "schedule"], show)


def _check_quota(
    invocation: Invocation, changes: list[PlannedChange], holding: str, growth: int
) -> None:
    """Checks a quota against the whole file.

    The cluster's dry run cannot, since the file may also delete things or change the quota itself.
    """
    client, tenant, name = invocation.client, invocation.settings.tenant, f"max_{holding}"
    quota = getattr(client.get_tenant(), name)
    for change in changes:
        if (change.kind, change.name) == ("tenant", tenant):
            if change.effect == "deleted":
                quota = None
            elif name in change.diff:
                quota = int(change.diff[name][1] or 0)
    if quota and (total := getattr(client.holdings(), holding) + growth) > quota:
        raise Failure(
            f"Tenant {tenant} would have {total} {holding.replace('_', ' ')}, and its quota {name}"
            f" is {quota}. Nothing was changed."
        )


def _carry_out(
    client: "Client",
    schedules: list["NewSchedule"],
    changes: list[PlannedChange],
    done: Callable[[PlannedChange], None],
) -> None:
    """Deletes and pauses first, so that an old schedule and its replacement never both fire."""
    for change in changes:
        with suppress(NotFound):
            if change.effect == "deleted":
                client.delete_schedule(change.name)
                done(change)
            elif change.effect == "paused":
                client.pause_schedule(change.name, reason=NO_LONGER_IN_FILE)
                done(change)
    by_name = {change.name: change for change in changes}
    results = client.put_schedules(each for each in schedules if each.name in by_name)
    for result in results:
        if result.effect is not None:
            if (change := by_name[result.name]).effect == "resumed":
                client.resume_schedule(change.name)
            else:
                change.effect = result.effect
            done(change)
    for result in results:
        if (error := result.error) is not None:
            raise type(error)(f"schedule {result.name!r}: {error.message}", error.reason)


def _print_change(change: PlannedChange, dry_run: bool) -> None:
    would = "would be " if dry_run and change.effect != "unchanged" else ""
    click.echo(f"{_SIGNS[change.effect]} {change.label}: {would}{change.effect}")
    for name, texts in change.diff.items() if dry_run or change.effect != "created" else ():
        for sign, text in zip("-+", texts, strict=True):
            if text is not None:
                cut = "..." if len(text) > _SHOWN_CHARACTERS else ""
                click.echo(printable(f"    {sign} {name}: {text[:_SHOWN_CHARACTERS]}{cut}"))
