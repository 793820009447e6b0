"""The flags that several commands share: those that describe a new task, and task filters."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import click

from raftsched.cli.common.output import format_duration
from raftsched.cli.common.parameters import (
    COMING_TIME,
    DURATION,
    JSON,
    TIME_OR_AGE,
    header_option,
    label_option,
)
from raftsched.client.enums import Sort, State
from raftsched.task_options import OPTIONS, Kind, Option

F = TypeVar("F", bound=Callable[..., Any])

_TYPES = {Kind.COUNT: int, Kind.FRACTION: float, Kind.DURATION: DURATION}
# --help lists these first, and then the other options in the order of their table.
_LISTED_FIRST = "queue", "priority", "labels", "timeout", "cancel_grace"


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _choice(members: Any) -> "click.Choice[str]":
    return click.Choice([str(member) for member in members], case_sensitive=False)


def _switch(flag: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, is_flag=True, default=None, help=help)


def _flag_for(option: Option) -> Callable[[Any], Any]:
    flag = "--" + option.name.replace("_", "-")
    if option.kind is Kind.LABELS:
        return label_option(option.help)
    if option.kind is Kind.HEADERS:
        return header_option(option.help)
    if option.kind is Kind.FLAG:
        return _switch(flag, option.help)
    help, default = option.help, option.default
    if default is not None:
        if option.kind is Kind.DURATION:
            default = format_duration(timedelta(microseconds=default))
        help = f"{help} Default: {default}.".lstrip()
    return click.option(
        flag,
        type=_choice(option.choices) if option.choices else _TYPES.get(option.kind),
        metavar="N" if "N" in help.split() else None,  # The help may call the value N.
        help=help,
    )


due_options = _together(
    click.option("--at", type=COMING_TIME, help="When it is due, such as 2030-01-31T09:00:00Z."),
    click.option("--in", "delay", type=DURATION, help="How long until it is due, such as 90s."),
)

# A command receives these flags, and `submit_options`, under the names of the SDK's options.
run_options = _together(
    click.option("--payload", type=JSON, help="The handler's arguments, as a JSON object."),
    *(
        _flag_for(OPTIONS[name])
        for name in dict.fromkeys([*_LISTED_FIRST, *OPTIONS])
        if OPTIONS[name].in_cli
    ),
)

depends_on_option = click.option(
    "--depends-on",
    metavar="ID",
    multiple=True,
    callback=lambda _, __, ids: ids or None,
    help="Start only once this task has succeeded. Repeatable.",
)

force_option = click.option(
    "--force", is_flag=True, help="Go on even though a step of its run has compensated."
)

submit_options = _together(
    due_options,
    click.option("--id", help="Makes the submission safe to repeat. Default: a new id."),
    click.option("--key", help="What the task is about, such as a customer."),
    click.option("--expires", type=COMING_TIME, help="No attempt starts after this time."),
    _switch("--replace", "Overwrite or follow the task with this id."),
    click.option(
        "--max-delay",
        type=DURATION,
        help="With --replace: be due at most this long after the first submission that waits.",
    ),
    _switch("--singleton", "Join the unfinished task with this id, or else start a new one."),
    click.option("--jitter", type=DURATION, help="Make it due later by up to this much."),
    depends_on_option,
    run_options,
)

# A command receives these flags under the names of the SDK's filters.
filter_options = _together(
    click.option("--queue", help="Only in this queue."),
    click.option("--type", help="Only of this type."),
    label_option("Only with this label. Repeatable."),
    click.option("--key", help="Only with this key."),
    click.option("--parent", metavar="ID", help="Only the children of this task."),
    click.option("--id-prefix", help="Only with ids that begin with this."),
    click.option("--id", metavar="ID", help="Only with this id, under any key or none."),
    click.option("--error-group", metavar="GROUP", help="Only this group of `dlq summary`."),
    click.option("--since", type=TIME_OR_AGE, help="Only due at or after this time or age, as 1h."),
    click.option("--until", type=TIME_OR_AGE, help="Only due before this."),
    click.option("--created-since", type=TIME_OR_AGE, help="Only made at or after this."),
    click.option("--created-until", type=TIME_OR_AGE, help="Only made before this."),
    click.option("--finished-since", type=TIME_OR_AGE, help="Only finished at or after this."),
    click.option("--finished-until", type=TIME_OR_AGE, help="Only finished before this."),
)

list_options = _together(
    filter_options,
    click.option(
        "--sort",
        type=_choice(Sort),
        help="Default: newest with --created-*, --finished-* or --error-group, and otherwise id.",
    ),
    click.option("--limit", type=click.IntRange(min=1), help="Stop after this many."),
    click.option("--with-payloads", is_flag=True, help="Include payloads and results."),
    click.option("--stale", is_flag=True, help="Needs no quorum, but may be behind."),
)

state_option = click.option(
    "--state",
    type=_choice(State),
    metavar="STATE",
    help=f"Only in this state: {', '.join(State).lower()}.",
)

bulk_options = _together(
    filter_options,
    click.option("--all", is_flag=True, help="All of the tenant's."),
    click.option("--dry-run", is_flag=True, help="Count them, and change nothing."),
    click.option("--resume", metavar="TOKEN", help="Go on with a command that was interrupted."),
)
