"""The top of the command tree. A command's module is imported only when the command is used."""

import os
from importlib import import_module
from typing import Any, cast

import click

from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Group
from raftsched.errors import RaftschedError

# Each is the click command of that name in `commands/NAME.py` or `commands/NAME/command.py`.
COMMANDS = {
    "dev": "Run a durable local cluster in the foreground.",
    "serve": "Run one node.",
    "cluster": "Form, inspect, back up and recover the cluster.",
    "node": "List, drain and remove nodes.",
    "partition": "Inspect partitions and move their leaders.",
    "worker": "Run and list workers.",
    "task": "Submit, inspect and change tasks.",
    "schedule": "Preview and manage recurring schedules.",
    "workflow": "Run and manage workflows.",
    "apply": "Create or update the settings, workflows and schedules in a file.",
    "dlq": "List, replay and purge dead letters.",
    "forecast": "Show what falls due, and the workers that it needs.",
    "alert": "List alerts, and set the webhooks that are told of them.",
    "queue": "Inspect, limit and pause queues.",
    "type": "Limit task types.",
    "tenant": "Set tenants' limits and quotas, and report their usage.",
    "token": "Create, list and revoke bearer tokens.",
    "cert": "Make and renew certificates.",
    "audit": "List administrative changes.",
    "bench": "Put load on a cluster and measure it.",
}


class Root(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"raftsched.cli.commands.{cmd_name}")
        if hasattr(module, "__path__"):
            module = import_module(f"{module.__name__}.command")
        return cast(click.Command, getattr(module, cmd_name))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RaftschedError as error:
            raise Failure.of(error) from error


@click.group(
    "raftctl",
    cls=Root,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 refused or failed, 2 usage or bad input, 3 unreachable,"
    " 4 outcome unknown.",
)
@click.version_option(package_name="raftsched")
def main() -> None:
    """Run and use raftsched, a replicated task scheduler."""
    # Otherwise gRPC writes a line to stderr whenever a node stops. It reads this on import.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
