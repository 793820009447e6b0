"""`raftctl schedule`."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import click

from raftsched import limits
from raftsched.cli.invocation import Group, Invocation, pass_invocation
from raftsched.cli.output import note, print_json_array, print_table
from raftsched.cli.parameters import TIME
from raftsched.errors import InvalidArgument
from raftsched.timing.calendar import Calendar, Dialect, Missing, Repeated
from raftsched.timing.zones import load_zone

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


@click.group(cls=Group)
def schedule() -> None:
    """Preview and manage recurring schedules."""


def calendar_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that qualify a rule. They are named as the arguments of `Calendar.of`."""

    def one_of(flag: str, kind: Any, help: str) -> Callable[[Any], Any]:
        choices = click.Choice([each.value for each in kind], case_sensitive=False)
        return click.option(flag, type=choices, help=help)

    options = [
        click.option("--tz", "zone", metavar="ZONE", help="An IANA time zone. Default: UTC."),
        one_of("--dialect", Dialect, "Default: told from the fields."),
        one_of("--missing", Missing, "For a time that the clock jumps over. Default: auto."),
        one_of("--repeated", Repeated, "For a time that the clock shows twice. Default: auto."),
        click.option(
            "--exclude",
            "excluded",
            metavar="DATE,...",
            multiple=True,
            callback=lambda _, __, lists: [day for each in lists for day in each.split(",")],
            help="Dates in the zone that have no ticks, such as 2030-12-25.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@schedule.command("next")
@click.argument("expression", metavar="EXPR")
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
    invocation: Invocation, /, expression: str, after: datetime, count: int, **qualifiers: Any
) -> None:
    """List the next ticks of a cron expression, before jitter. This needs no cluster.

    Quote the expression, as in: raftctl schedule next '0 9 * * MON' --tz Europe/Paris
    """
    after_us = (after - _EPOCH) // _MICROSECOND
    calendar = Calendar.of(cron=expression, **qualifiers).anchored_at(after_us)
    ticks = [_EPOCH + tick * _MICROSECOND for tick in islice(calendar.ticks(after_us), count)]
    if not ticks:
        raise InvalidArgument(
            f"cron: {expression[:60]!r} never fires in {calendar.zone} after {after.isoformat()}"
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
