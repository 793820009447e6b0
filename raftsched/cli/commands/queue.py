"""`raftctl queue`: counts each queue's tasks, changes its settings, and pauses it."""

from dataclasses import astuple, fields

import click

from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import print_json_array, print_table
from raftsched.cli.common.setting_commands import add_set_and_reset, print_settings
from raftsched.cli.common.setting_kinds import QUEUE


@click.group(cls=Group)
def queue() -> None:
    """Inspect, limit and pause queues. A queue appears on first use."""


add_set_and_reset(queue, QUEUE)


@queue.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """Count each queue's tasks by state. Pending ones are scheduled, queued or retrying."""
    from raftsched.client.cluster.status import QueueStatus

    queues = invocation.client.queues()
    if invocation.json:
        print_json_array(queues)
    else:
        print_table([field.name for field in fields(QueueStatus)], map(astuple, queues))


@queue.command()
@click.argument("name")
@pass_invocation
def describe(invocation: Invocation, /, name: str) -> None:
    """Show a queue's settings."""
    print_settings(invocation, invocation.client.get_queue(name))


@queue.command()
@click.argument("name")
@pass_invocation
def pause(invocation: Invocation, /, name: str) -> None:
    """Start none of its tasks. Submissions are still taken, and running tasks go on."""
    print_settings(invocation, invocation.client.pause_queue(name))


@queue.command()
@click.argument("name")
@pass_invocation
def resume(invocation: Invocation, /, name: str) -> None:
    """Let its tasks start again."""
    print_settings(invocation, invocation.client.resume_queue(name))
