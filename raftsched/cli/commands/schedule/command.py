"""The `raftctl schedule` group, and all of its subcommands but `import`."""

from collections import deque
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from raftsched import limits
from raftsched.cli.commands.schedule import printers
from raftsched.cli.commands.schedule.importing import import_
from raftsched.cli.common.exits import require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.logs import add_logs
from raftsched.cli.common.output import note, print_json_array, print_outcome, print_table, warn
from raftsched.cli.common.parameters import COMING_TIME, DURATION, TIME, TIME_OR_AGE
from raftsched.cli.common.task_flags import run_options
from raftsched.client.enums import Misfire, Overlap
from raftsched.errors import InvalidArgument
from raftsched.timing.calendar import Calendar, Dialect, Missing, Repeated, Roll
from raftsched.timing.zones import load_zone

if TYPE_CHECKING:
    from raftsched.client.schedules.records import ScheduleRun
    from raftsched.client.values.times import TimeOrAge

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


@click.group(cls=Group)
def schedule() -> None:
    """Preview and manage recurring schedules."""


schedule.add_command(import_)
add_logs(schedule, "NAME", "Show or search what a schedule's runs have logged, oldest first.")


def _one_of(flag: str, kind: Any, help: str) -> Callable[[Any], Any]:
    choices = click.Choice([each.value for each in kind], case_sensitive=False)
    return click.option(flag, type=choices, help=help)


def calendar_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that qualify a rule."""

    options = [
        click.option("--tz", "zone", metavar="ZONE", help="An IANA time zone. Default: UTC."),
        _one_of("--dialect", Dialect, "Default: told from the fields."),
        _one_of("--missing", Missing, "For a time that the clock jumps over. Default: auto."),
        _one_of("--repeated", Repeated, "For a time that the clock shows twice. Default: auto."),
        click.option(
            "--exclude",
            "excluded",
            metavar="DATE,...",
            multiple=True,
            callback=lambda _, __, lists: [day for each in lists for day in each.split(",")],
            help="Dates in the zone that have no ticks, such as 2030-12-25.",
        ),
        _one_of(
            "--roll",
            Roll,
            "Move a tick from a weekend or an excluded date to a working day. Default: skip.",
        ),
        click.option(
            "--start", type=COMING_TIME, help="No tick comes before this. A rule's DTSTART."
        ),
        click.option("--end", type=COMING_TIME, help="No tick comes after this."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@schedule.command("next")
@click.argument("expression", metavar="[EXPR]", required=False)
@click.option("--rrule", metavar="RULE", help="In place of EXPR: a recurrence rule of RFC 5545.")
@click.option("--name", help="The schedule's name, which decides the value of an H.")
@calendar_options
@click.option("--after", type=TIME, default="now", help="List the ticks after this. Default: now.")
@click.option(
    "-n",
    "count",
    type=click.IntRange(1, limits.MAX_BATCH_ITEMS),
    default=5,
    show_default=True,
    help="How many ticks to list.",
)
@pass_invocation
def next_(
    invocation: Invocation,
    /,
    expression: str | None,
    rrule: str | None,
    name: str | None,
    after: datetime,
    count: int,
    **qualifiers: Any,
) -> None:
    """List the next ticks of a cron expression or a rule, before jitter. This needs no cluster.

    Quote the expression, as in: raftctl schedule next '0 9 * * MON' --tz Europe/Paris
    """
    if (expression is None) == (rrule is None):
        raise click.UsageError("Give either a cron expression or --rrule.")
    for bound in "start", "end":
        time = qualifiers.pop(bound)
        qualifiers[f"{bound}_us"] = time and (time - _EPOCH) // _MICROSECOND
    after_us = (after - _EPOCH) // _MICROSECOND
    calendar = Calendar.of(cron=expression, rrule=rrule, name=name or "", **qualifiers)
    calendar = calendar.anchored_at(after_us)
    if calendar.hashed_cron and name is None:
        warn("H depends on the schedule's name, so these ticks are an example; give --name")
    ticks = [_EPOCH + tick * _MICROSECOND for tick in islice(calendar.ticks(after_us), count)]
    if not ticks:
        kind, text = ("rrule", rrule) if rrule else ("cron", expression or "")
        raise InvalidArgument(
            f"{kind}: {text[:60]!r} never fires in {calendar.zone} after {after.isoformat()}"
        )
    if invocation.json:
        print_json_array(ticks)
        return
    zone = load_zone(calendar.zone)
    rows = (
        [tick.isoformat().replace("+00:00", "Z"), f"{tick.astimezone(zone):%a %F %T %Z}"]
        for tick in ticks
    )
    print_table(["tick", f"in {calendar.zone}"], rows)
    if len(ticks) < count:
        note("There are no more ticks.")


@schedule.command()
@click.argument("name")
@click.argument("task_type", metavar="[TYPE]", required=False)
@click.option("--workflow", metavar="NAME", help="In place of TYPE. --payload has its parameters.")
@click.option("--cron", metavar="EXPR", help="Tick by a cron expression.")
@click.option("--rrule", metavar="RULE", help="Tick by a recurrence rule of RFC 5545.")
@click.option("--every", type=DURATION, help="Tick at a fixed rate.")
@click.option("--after-each", type=DURATION, help="Tick this long after each run has ended.")
@calendar_options
@click.option("--max-runs", type=int, help="Finish after this many runs.")
@click.option("--jitter", type=DURATION, help="Default: a tenth of the period, at most 30s.")
@_one_of("--misfire", Misfire, "For missed ticks. Default: once.")
@click.option("--misfire-grace", type=DURATION, help="Later than this is missed. Default: 60s.")
@click.option("--catch-up-window", type=DURATION, help="Later than this never runs. Default: 24h.")
@_one_of("--overlap", Overlap, "For a tick while a run is unfinished. Default: skip.")
@click.option("--pause-after-failures", type=int, help="Pause when this many runs in a row fail.")
@run_options
@pass_invocation
def create(invocation: Invocation, /, name: str, task_type: str | None, **options: Any) -> None:
    """Create a schedule that runs tasks of a TYPE or a workflow, or replace its whole definition.

    For example: raftctl schedule create weekly report --cron '0 9 * * MON' --tz Europe/Paris
    """
    options["tz"], options["exclude"] = options.pop("zone"), options.pop("excluded")
    stored = invocation.client.put_schedule(name, task_type, **options)
    printers.print_schedule(stored, invocation.json)


@schedule.command("list")
@click.option("--prefix", help="Only with names that begin with this.")
@click.option("--limit", type=click.IntRange(min=1), help="Stop after this many.")
@pass_invocation
def list_(invocation: Invocation, /, prefix: str | None, limit: int | None) -> None:
    """List schedules by name, with their last runs. The next run includes its jitter."""
    schedules = islice(invocation.client.schedules(prefix=prefix), limit)
    printers.print_schedules(schedules, invocation.json)


@schedule.command()
@click.argument("name")
@pass_invocation
def describe(invocation: Invocation, /, name: str) -> None:
    """Show a schedule's state and its whole definition."""
    stored = invocation.client.get_schedule(name)
    if invocation.json:
        printers.print_schedule(stored, as_json=True)
    else:
        printers.print_description(stored)


@schedule.command()
@click.argument("name")
@click.option("--since", type=TIME_OR_AGE, help="Only from this tick on.")
@click.option("--last", type=click.IntRange(min=1), help="Only this many, from the end.")
@pass_invocation
def runs(invocation: Invocation, /, name: str, since: "TimeOrAge | None", last: int | None) -> None:
    """List a schedule's runs, and the ticks that it skipped with the reason, oldest first."""
    read = partial(invocation.client.schedule_runs, name)
    found = _last_runs(read, since, last) if last else read(since=since)
    printers.print_runs(found, invocation.json)


def _last_runs(
    read: Callable[..., Iterable["ScheduleRun"]], since: "TimeOrAge | None", count: int
) -> "deque[ScheduleRun]":
    """The last `count` runs. It reads a growing window, to avoid reading a long history whole."""
    if isinstance(since, timedelta):
        return deque(read(since=since), count)
    now, span, since = datetime.now(UTC), timedelta(minutes=1), since or _EPOCH
    while True:
        start = max(since, now - span)
        found = deque(read(since=start), count)
        if len(found) == count or start == since:
            return found
        span *= 8


@schedule.command()
@click.argument("name")
@click.option("--reason", help="Why, for `schedule describe` to show.")
@pass_invocation
def pause(invocation: Invocation, /, name: str, reason: str | None) -> None:
    """Skip a schedule's ticks until it is resumed. Runs that are queued or running go on."""
    printers.print_schedule(invocation.client.pause_schedule(name, reason=reason), invocation.json)


@schedule.command()
@click.argument("name")
@pass_invocation
def resume(invocation: Invocation, /, name: str) -> None:
    """Go on from the next tick. To run those of the pause, use backfill."""
    printers.print_schedule(invocation.client.resume_schedule(name), invocation.json)


@schedule.command()
@click.argument("name")
@pass_invocation
def trigger(invocation: Invocation, /, name: str) -> None:
    """Make one extra run now, and print its task's id. The next tick stays as it is."""
    task_id = invocation.client.trigger_schedule(name)
    print_outcome(invocation.json, task_id, name=name, id=task_id)


@schedule.command()
@click.argument("name")
@click.option("--start", "--from", type=TIME_OR_AGE, help="The range's first instant.")
@click.option("--end", "--to", type=TIME_OR_AGE, help="Its last instant. Default: now.")
@click.option("--stop", is_flag=True, help="End the backfill that is under way.")
@pass_invocation
def backfill(
    invocation: Invocation,
    /,
    name: str,
    start: "TimeOrAge | None",
    end: "TimeOrAge | None",
    stop: bool,
) -> None:
    """Run every tick of a past range, whether or not it has run before."""
    if stop and start is None and end is None:
        printers.print_schedule(invocation.client.stop_backfill(name), invocation.json)
    elif start is not None and not stop:
        count = invocation.client.backfill_schedule(name, start, end)
        print_outcome(invocation.json, f"Ticks to backfill: {count}.", name=name, tick_count=count)
    else:
        raise click.UsageError("Give either --start or --stop.")


@schedule.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@pass_invocation
def delete(invocation: Invocation, /, name: str, yes: bool) -> None:
    """Delete a schedule. Runs that are queued or running go on, and its history stays."""
    if not yes:
        invocation.client.get_schedule(name)
        require_consent(f"Delete schedule {name} of tenant {invocation.settings.tenant}?")
    invocation.client.delete_schedule(name)
    print_outcome(invocation.json, f"Deleted {name}.", name=name, deleted=True)
