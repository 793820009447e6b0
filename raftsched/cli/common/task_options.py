"""The flags that describe a new task, and those that pick stored ones."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from raftsched.cli.common.parameters import DURATION, JSON, TIME, label_option
from raftsched.client.enums import Backoff, Priority, State

F = TypeVar("F", bound=Callable[..., Any])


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


due_options = _together(
    click.option("--at", type=TIME, help="When it is due, such as 2030-01-31T09:00:00Z."),
    click.option("--in", "delay", type=DURATION, help="How long until it is due, such as 90s."),
)

# The command gets these, and the next, under the names of the SDK's options.
run_options = _together(
    click.option("--payload", type=JSON, help="The handler's arguments, as a JSON object."),
    click.option("--queue", help="Default: default."),
    click.option("--priority", type=_choice(Priority), help="Default: normal."),
    label_option("A tag to list tasks by. Repeatable."),
    click.option("--timeout", type=DURATION, help="For one attempt; 0 for none. Default: 1h."),
    click.option("--cancel-grace", type=DURATION, help="Time to stop when told. Default: 10s."),
    click.option("--max-attempts", type=int, help="Default: 4."),
    click.option("--backoff", type=_choice(Backoff), help="Default: exponential."),
    click.option("--retry-delay", type=DURATION, help="The first wait to retry. Default: 1s."),
    click.option("--max-retry-delay", type=DURATION, help="The longest one. Default: 1h."),
    click.option("--retry-jitter", type=float, help="From 0 to 1. Default: 0.1."),
    click.option("--max-lost-leases", type=int, help="Default: 3."),
    click.option("--retention", type=DURATION, help="Kept this long after its end. Default: 30d."),
    _switch("--at-most-once", "Never start it twice."),
    _switch("--exclusive", "Stop its handler before its lease can expire."),
    click.option("--shards", type=int, metavar="N", help="Run it as N children, each by itself."),
    _switch("--broadcast", "Run it once on every worker that serves its queue and type."),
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
    click.option("--expires", type=TIME, help="No attempt starts after this time."),
    _switch("--replace", "Overwrite or follow the task with this id."),
    click.option("--jitter", type=DURATION, help="Make it due later by up to this much."),
    depends_on_option,
    run_options,
)

# The command gets these under the names of the SDK's filters.
filter_options = _together(
    click.option("--queue", help="Only in this queue."),
    click.option("--type", help="Only of this type."),
    label_option("Only with this label. Repeatable."),
    click.option("--key", help="Only with this key."),
    click.option("--parent", metavar="ID", help="Only the children of this task."),
    click.option("--id-prefix", help="Only with ids that begin with this."),
    click.option("--since", type=TIME, help="Only due at or after this time."),
    click.option("--until", type=TIME, help="Only due before this time."),
)

list_options = _together(
    filter_options,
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
