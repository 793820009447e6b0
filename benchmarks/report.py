"""Prints benchmark results: a line as each run ends, and tables of medians and targets."""

import click

from benchmarks.results import Results, Run
from raftsched.cli.commands.bench import format_figure
from raftsched.cli.common.output import note, print_table, printable


def note_run(run: Run) -> None:
    figures = " ".join(f"{name}={format_figure(value)}" for name, value in run.figures.items())
    void = f"VOID ({run.void}) " if run.void else ""
    note(f"{run.workload} {run.system} #{run.number} [{run.took_s:.0f} s]: {void}{figures}")


def print_results(results: Results) -> None:
    for workload, systems in results.medians().items():
        names = dict.fromkeys(name for figures in systems.values() for name in figures)
        rows = ([n, *(format_figure(each.get(n)) for each in systems.values())] for n in names)
        print_table([workload, *systems], rows)
        click.echo()
    print_table(
        ["target", "raftsched", "base", "ratio", "wanted", "outcome"],
        (
            [v.target, *map(format_figure, (v.value, v.base, v.ratio)), v.wanted, v.outcome]
            for v in results.verdicts()
        ),
    )
    for run in results.runs:
        if run.void:
            click.echo(printable(f"Not counted: {run.workload} on {run.system}; {run.void}"))
    if results.scale != 1:
        click.echo(f"This ran at {results.scale:g} of the size that the targets are set for.")
    click.echo(f"Every run is in {results.path}")
