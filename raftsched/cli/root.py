"""The top of raftctl's command tree.

A command's module is imported only when the command is used, so that raftctl starts quickly.
"""

import os
from importlib import import_module
from typing import Any, cast

import click

from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Group
from raftsched.errors import RaftschedError

# For each command: the module in `commands/` that defines it under that name, and its line of help.
COMMANDS = {
    "dev": ("dev", "Run a durable local cluster in the foreground."),
    "serve": ("serve", "Run one node."),
    "cluster": ("cluster.command", "Form, inspect, back up and recover the cluster."),
    "node": ("node", "List, drain and remove nodes."),
    "partition": ("partition", "Inspect partitions and move their leaders."),
    "worker": ("worker", "Run and list workers."),
    "task": ("task.command", "Submit, inspect and change tasks."),
    "schedule": ("schedule.command", "Preview and manage recurring schedules."),
    "workflow": ("workflow.command", "Run and manage workflows."),
    "apply": ("apply", "Create or update the settings, workflows and schedules in a file."),
    "dlq": ("dlq", "List, replay and purge dead letters."),
    "outbox": ("outbox", "Deliver the tasks that were submitted with a database transaction."),
    "forecast": ("forecast", "Show what falls due, and the workers that it needs."),
    "alert": ("alert", "List alerts, and set the webhooks that are told of them."),
    "queue": ("queue", "Inspect, limit and pause queues."),
    "type": ("type", "Limit task types."),
    "tenant": ("tenant", "Set tenants' limits and quotas, and report their usage."),
    "token": ("token", "Create, list and revoke bearer tokens."),
    "cert": ("cert", "Make and renew certificates."),
    "audit": ("audit", "List administrative changes."),
    "bench": ("bench", "Put load on a cluster and measure it."),
}


class Root(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module_name, _ = COMMANDS[cmd_name]
        module = import_module(f"raftsched.cli.commands.{module_name}")
        return cast(click.Command, getattr(module, cmd_name))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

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
