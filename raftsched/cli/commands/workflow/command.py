"""The `raftctl workflow` group and its subcommands, which start, inspect and change runs."""

from itertools import islice
from typing import Any, BinaryIO

import click

from raftsched import limits
from raftsched.cli.commands.workflow import printers
from raftsched.cli.common.exits import Failure, require_consent
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.logs import add_logs
from raftsched.cli.common.output import print_outcome, warn
from raftsched.cli.common.parameters import DURATION, JSON, Parsed, label_option
from raftsched.cli.common.task_flags import depends_on_option, due_options, force_option
from raftsched.client.enums import State
from raftsched.errors import NotFound

_run_argument = click.argument("id", metavar="RUN")
_limit_option = click.option("--limit", type=click.IntRange(min=1), help="Stop after this many.")


def _parse_param(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"{text[:60]!r} is not a parameter; write it as NAME=VALUE")
    return name, value


@click.group(cls=Group)
def workflow() -> None:
    """Run and manage workflows. `raftctl apply` registers them."""


add_logs(workflow, "RUN", "Show or search what a run's steps have logged.")


@workflow.command()
@click.argument("name")
@click.option("--id", help="Makes the call safe to repeat. Default: a new id.")
@click.option(
    "--param",
    "texts",
    type=Parsed("name=value", _parse_param),
    multiple=True,
    help="A parameter whose value is text. Repeatable.",
)
@click.option("--params", type=JSON, help="Parameters of any type, as a JSON object.")
@click.option(
    "-f",
    "--file",
    type=click.File("rb"),
    help="Run NAME as this YAML file has it, without registering it.",
)
@due_options
@click.option("--key", help="What the run is about, such as a customer.")
@click.option("--queue", help="The run's own queue, for order by key. Its steps keep theirs.")
@depends_on_option
@label_option("A tag to list runs by. Repeatable.")
@click.option("--retention", type=DURATION, help="Kept this long after its end. Default: 30d.")
@click.option("--wait", is_flag=True, help="Wait until it has finished; exit 1 unless it succeeds.")
@pass_invocation
def run(
    invocation: Invocation,
    /,
    name: str,
    texts: tuple[tuple[str, str], ...],
    params: Any,
    file: BinaryIO | None,
    wait: bool,
    **options: Any,
) -> None:
    """Start a run of the workflow NAME."""
    if file is not None:
        from raftsched.cli.apply.workflows import steps_in

        content = file.read(limits.MAX_APPLY_BYTES + 1)
        options["steps"] = steps_in(content, getattr(file, "name", "<stdin>"), name)
    client = invocation.client
    started = client.run_workflow(name, _merged(params, texts), **options)
    if not wait:
        printers.print_started(started, invocation.json)
        return
    try:
        client.wait(started.id)
    except BaseException:
        warn(f"the run was started as {started.id}; only the wait for it has ended")
        raise
    finished = client.get_workflow_run(started.id)
    printers.print_run(finished, invocation.json, created=started.created)
    if (task := finished.task).state is not State.SUCCEEDED:
        raise Failure(f"run {task.id} is {task.state}" + (f": {task.error}" if task.error else ""))


@workflow.command("list")
@click.option("--prefix", help="Only with names that begin with this.")
@_limit_option
@pass_invocation
def list_(invocation: Invocation, /, prefix: str | None, limit: int | None) -> None:
    """List the registered workflows."""
    workflows = islice(invocation.client.workflows(prefix=prefix), limit)
    printers.print_workflows(workflows, invocation.json)


@workflow.command()
@click.argument("name")
@_limit_option
@pass_invocation
def runs(invocation: Invocation, /, name: str, limit: int | None) -> None:
    """List a workflow's runs in the order of their ids."""
    printers.print_runs(islice(invocation.client.workflow_runs(name), limit), invocation.json)


@workflow.command()
@click.argument("id", metavar="RUN|NAME")
@pass_invocation
def describe(invocation: Invocation, /, id: str) -> None:
    """Draw a run's graph with each step's state and time, or a workflow's graph."""
    client = invocation.client
    try:
        printers.print_run(client.get_workflow_run(id), invocation.json)
    except NotFound:
        try:
            found = client.get_workflow(id)
        except (NotFound, ValueError):
            raise Failure(f"there is no run or workflow {id!r}") from None
        printers.print_workflow(found, invocation.json)


@workflow.command()
@_run_argument
@pass_invocation
def cancel(invocation: Invocation, /, id: str) -> None:
    """End a run and all of its steps."""
    printers.print_changed(invocation.client.cancel(_a_run(invocation, id)), invocation.json)


@workflow.command()
@_run_argument
@pass_invocation
def pause(invocation: Invocation, /, id: str) -> None:
    """Start no more of a run's steps. Those that are running go on."""
    printers.print_changed(invocation.client.pause(_a_run(invocation, id)), invocation.json)


@workflow.command()
@_run_argument
@pass_invocation
def resume(invocation: Invocation, /, id: str) -> None:
    """Let a paused run go on."""
    printers.print_changed(invocation.client.resume(_a_run(invocation, id)), invocation.json)


@workflow.command()
@_run_argument
@force_option
@pass_invocation
def retry(invocation: Invocation, /, id: str, force: bool) -> None:
    """Go on from the steps and shards that failed, without repeating those that succeeded."""
    retried = invocation.client.retry(_a_run(invocation, id), force=force)
    printers.print_changed(retried, invocation.json)


@workflow.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@pass_invocation
def delete(invocation: Invocation, /, name: str, yes: bool) -> None:
    """Delete a workflow. Its runs go on."""
    if not yes:
        require_consent(f"Delete workflow {name}?")
    invocation.client.delete_workflow(name)
    print_outcome(invocation.json, f"Deleted workflow {name}.", name=name, deleted=True)


def _a_run(invocation: Invocation, id: str) -> str:
    if invocation.client.get(id).run is None:
        raise Failure(f"{id!r} is a task, not a run; see `raftctl task`")
    return id


def _merged(params: Any, texts: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    import msgspec

    try:  # Values stay encoded, so that numbers keep every digit.
        merged: dict[str, Any] = msgspec.json.decode(params or b"{}", type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        raise click.BadParameter("it must be a JSON object", param_hint="--params") from None
    for name, value in texts:
        if merged.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} has two values", param_hint="--param")
    return dict(sorted(merged.items()))
