"""`raftctl forecast`: prints the tasks that fall due in each queue, and the workers they need."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import format_cell, note, print_json, print_table, warn
from raftsched.cli.common.parameters import DURATION

if TYPE_CHECKING:
    from raftsched.client.monitoring.records import QueueForecast

BAR_WIDTH = 24


@click.command(cls=Command)
@click.option("--horizon", type=DURATION, help="How far ahead, up to 48h. Default: 1h.")
@click.option("--step", type=DURATION, help="Whole minutes. Default: about a 60th of that.")
@click.option("--queue", help="Only this queue.")
@pass_invocation
def forecast(invocation: Invocation, /, horizon: timedelta | None, **options: Any) -> None:
    """Show what falls due in each queue, and the workers that keep it within its lateness budget.

    It counts the tasks that are stored, and those that schedules will make.
    """
    made = invocation.client.forecast(horizon, **options)
    if made.partial:
        warn("there are too many queues or schedules' rules, and some are left out")
    if invocation.json:
        print_json(made)
        return
    if not made.queues:
        note("Nothing falls due.")
    for position, queue in enumerate(made.queues):
        click.echo("\n" * bool(position) + _verdict(queue))
        most = max(1, *(step.tasks for step in queue.steps))
        rows = (
            [
                s.start_time,
                s.tasks,
                s.recurring,
                s.slots,
                s.workers,
                "█" * (BAR_WIDTH * s.tasks // most) or "▏",
            ]
            for s in queue.steps
        )
        print_table(["from", "due", "recurring", "slots", "workers", ""], rows)


def _verdict(queue: "QueueForecast") -> str:
    peak = max(queue.steps, key=lambda step: step.slots)
    run = "1 s (assumed)" if queue.run_time is None else f"{queue.run_time.total_seconds():.3g} s"
    obstacle = ""
    if queue.is_paused:
        obstacle = f"Queue {queue.name} is paused, so none of its tasks will start.\n"
    elif queue.max_running and queue.max_running < peak.slots:
        obstacle = (
            f"Queue {queue.name} may be late: it needs {peak.slots} slots, and max_running is"
            f" {queue.max_running}.\n"
        )
    return (
        f"{obstacle}Queue {queue.name} needs {peak.workers} worker{'s' * (peak.workers != 1)} of"
        f" {queue.slots_per_worker} slots by {format_cell(peak.start_time)}, and has"
        f" {queue.connected_workers}.\nA task takes {run}, and may start"
        f" {format_cell(queue.lateness_budget)} late."
    )
