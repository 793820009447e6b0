"""`raftctl queue`."""

from dataclasses import astuple, fields

import click

from raftsched.cli.invocation import Group, Invocation, pass_invocation
from raftsched.cli.output import print_json_array, print_table


@click.group(cls=Group)
def queue() -> None:
    """Inspect queues."""


@queue.command("list")
@pass_invocation
def list_(invocation: Invocation) -> None:
    """Count each queue's tasks by state. Pending ones are scheduled, queued or retrying."""
    from raftsched.client.status import QueueStatus

    queues = invocation.client.queues()
    if invocation.json:
        print_json_array(queues)
    else:
        print_table([field.name for field in fields(QueueStatus)], map(astuple, queues))
