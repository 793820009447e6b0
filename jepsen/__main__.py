"""The harness's command line: `python -m jepsen run` and `python -m jepsen check`."""

import logging
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from jepsen import report, runner
from jepsen.checkers import Verdict
from jepsen.nemeses import FAMILIES
from jepsen.rig.cluster import StartError
from jepsen.rig.volumes import VolumeError
from jepsen.workloads import WORKLOADS
from raftsched.cli.common.output import printable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXITS = {Verdict.VALID: 0, Verdict.INVALID: 1, Verdict.UNKNOWN: 3}


class _CannotRun(click.ClickException):
    exit_code = 2


@click.group()
def main() -> None:
    """Put raftsched under faults and check its promises.

    Exits with 0 for valid, 1 for invalid, 2 if it cannot run and 3 for unknown.
    """


@main.command(context_settings={"show_default": True})
@click.option("--workload", default="all", help=f"Any of {', '.join(WORKLOADS)}, with commas.")
@click.option("--faults", default="all", help=f"none, or any of {', '.join(FAMILIES)}, or kinds.")
@click.option("--nodes", default=3, help="3 or 5.")
@click.option("--duration", default=60, type=click.IntRange(min=1), help="In seconds.")
@click.option("--seed", type=int, help="Fixes the order of the faults. Default: a random one.")
@click.option("--out", type=click.Path(path_type=Path), help="Default: a new one in build/jepsen.")
@click.option("--tls", is_flag=True, help="Use TLS and a token everywhere.")
@click.option(
    "--upgrade-from",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of an earlier release. The nodes start on it, and are upgraded under load.",
)
def run(
    workload: str,
    faults: str,
    nodes: int,
    duration: int,
    seed: int | None,
    out: Path | None,
    tls: bool,
    upgrade_from: Path | None,
) -> None:
    """Start a cluster and workers, strike them with faults, and judge what happened."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, _interrupt_once)
    seed = random.randrange(1_000_000) if seed is None else seed
    directory = out or Path("build/jepsen", f"{time.strftime('%Y%m%d-%H%M%S')}-{seed}")
    plan = runner.Plan(
        _names(workload), _names(faults), nodes, duration, seed, tls=tls, upgrade_from=upgrade_from
    )
    logging.info("seed %d, in %s", seed, directory)
    _conclude(lambda: runner.run(plan, directory))


@main.command()
@click.argument("history", type=click.Path(exists=True, path_type=Path))
def check(history: Path) -> None:
    """Judge a run's directory or history file again, and write its report anew."""
    _conclude(lambda: runner.recheck(history))


def _interrupt_once(*_: object) -> None:
    """Ignore further signals, which would interrupt stopping processes and unmounting disks."""
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    logging.info("stopping, once the faults under way are over")
    raise KeyboardInterrupt


def _names(listed: str) -> list[str]:
    return listed.replace(",", " ").split()


def _conclude(judge: Callable[[], runner.Result]) -> None:
    try:
        result = judge()
    except (ValueError, OSError, StartError, VolumeError) as error:
        raise _CannotRun(printable(str(error))) from None
    for name, finding in result.findings.items():
        click.echo(f"{finding.verdict:8} {name:20} {finding.judged:>8,} cases")
        for remark in report.remarks(finding):
            click.echo(f"{'':11}{printable(remark)}")
    click.echo(f"{result.verdict}: {result.report}")
    sys.exit(_EXITS[result.verdict])


if __name__ == "__main__":
    main()
