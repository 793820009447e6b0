"""`raftctl bench`: runs one of the workloads in `raftsched.bench` against a cluster."""

import tempfile
from datetime import timedelta
from pathlib import Path

import click

from raftsched import ids
from raftsched.bench.rig import ClusterRig
from raftsched.bench.sdk_roles import Options
from raftsched.bench.workloads import WORKLOADS, Load
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json, print_table, progress
from raftsched.cli.common.parameters import DURATION

# The benchmark holds its tasks in memory.
MAX_TASKS = 2_000_000
MAX_WORKERS = 64
MAX_WORK = timedelta(seconds=10)
RETENTION_S = 600

_HELP = "\n".join(f"{name:<19}{measure.__doc__}" for name, (measure, _) in WORKLOADS.items())


@click.command(cls=Command, epilog=f"\b\n{_HELP}")
@click.argument("workload", type=click.Choice(list(WORKLOADS)), metavar="WORKLOAD")
@click.option("--tasks", type=click.IntRange(1, MAX_TASKS), help="Default: by the workload.")
@click.option(
    "--workers", type=click.IntRange(1, MAX_WORKERS), default=1, help="Processes. Default: 1."
)
@click.option(
    "--rate",
    type=click.IntRange(1),
    default=200,
    help="Tasks a second, in everyday and lateness. Default: 200.",
)
@click.option("--work", type=DURATION, default="0s", help="How long a handler takes. Default: 0s.")
@click.option("--threads", is_flag=True, help="Make the handler a plain function, not a coroutine.")
@click.option(
    "--lead",
    type=click.FloatRange(1, 100),
    default=1.0,
    help="Allow this many times as long for submitting before the due time.",
)
@pass_invocation
def bench(
    invocation: Invocation,
    workload: str,
    tasks: int | None,
    workers: int,
    rate: int,
    work: timedelta,
    threads: bool,
    lead: float,
) -> None:
    """Put load on a cluster and measure it.

    The client and the workers run on this machine, whose clock judges lateness. They use a new
    queue and, unless interrupted, run all its tasks, which are then kept for ten minutes.
    """
    if work > MAX_WORK:
        raise click.BadParameter(f"it must be at most {MAX_WORK.seconds}s", param_hint="--work")
    invocation.client.queues()  # Fail here, with the usual message, if no node answers.
    measure, usual_tasks = WORKLOADS[workload]
    options = Options(f"bench-{ids.new_id()}", RETENTION_S, work.total_seconds(), threads)
    note(f"Using the queue {options.queue}")
    with (
        tempfile.TemporaryDirectory(prefix="raftsched-bench-") as directory,
        ClusterRig(invocation.settings, options, Path(directory), progress) as rig,
    ):
        measured = measure(rig, Load(tasks or usual_tasks, workers, rate, ahead_s=0, lead=lead))
        rig.empty_queue(workers)
    if invocation.json:
        heading = {"workload": workload, "queue": options.queue, "void": measured.void}
        print_json(heading | measured.figures)
    else:
        rows = ([name, format_figure(value)] for name, value in measured.figures.items())
        print_table(["figure", "value"], rows)
    if measured.void:
        raise Failure(f"the run is void: {measured.void}")


def format_figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
