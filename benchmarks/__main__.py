"""The command line of the benchmarks."""

import signal
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from benchmarks.durable.workloads import ENGINES
from benchmarks.peers import servers
from benchmarks.report import note_run, print_results
from benchmarks.results import Results
from benchmarks.suite import COMPARISONS, TRIALS, Suite
from benchmarks.systems import CONTENDERS
from raftsched.cli.common.exits import Failure
from raftsched.cli.common.output import print_json
from raftsched.errors import RaftschedError

WORKLOADS = [*COMPARISONS, *TRIALS]
SYSTEMS = list(dict.fromkeys([*CONTENDERS, *ENGINES]))


def _systems(context: click.Context, option: click.Parameter, text: str) -> list[str]:
    choice = click.Choice(SYSTEMS)
    return [choice.convert(name, option, context) for name in text.replace(",", " ").split()]


@click.command(context_settings={"show_default": True}, epilog=f"Workloads: {' '.join(WORKLOADS)}")
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOADS), metavar="[WORKLOAD]...")
@click.option(
    "--systems",
    default="",
    callback=_systems,
    help=f"To compare: some of {','.join(SYSTEMS)}. raftsched-1 has one node, not three."
    " pgqueuer-3 has a Postgres with two standbys. The last three are only for durable,"
    " where raftsched-def has plain functions in place of coroutines.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Of each comparison and fault.")
@click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Of sizes and durations."
)
@click.option("--tasks", type=click.IntRange(1), help="The size of every comparison.")
@click.option(
    "--workers",
    type=click.IntRange(1),
    help="raftsched's, in comparisons. Default: 2, or 1 for one node.",
)
@click.option(
    "--threads", is_flag=True, help="Make raftsched's handler a plain function, as in everyday."
)
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/var/tmp",
    help="Where data goes. It must be a real disk, or syncs cost nothing.",
)
@click.option(
    "--results",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON file, rewritten after each run. Default: a new one in build/bench.",
)
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table")
def main(workloads: tuple[str, ...], path: Path | None, output: str, **choices: Any) -> None:
    """Run these workloads, or all, and print medians and targets."""
    suite = Suite(workloads or WORKLOADS, **choices)
    path = path or servers.BUILD / f"results-{datetime.now(UTC):%Y%m%dT%H%M%S}.json"
    results = Results(path, suite.scale)
    try:
        for server in suite.servers():
            servers.locate(server)
    except RaftschedError as error:
        raise Failure.of(error) from error
    try:
        for run in suite.run():
            results.add(run)
            note_run(run)
    finally:
        if output == "json":
            print_json(results.document())
        elif results.runs:
            print_results(results)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
