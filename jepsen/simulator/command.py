"""The simulator's command line, which runs seeds, traces one, or searches for planted bugs."""

import asyncio
import gc
import logging
import multiprocessing
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from types import FrameType

import click

from jepsen.simulator.mix import FAULTS, FEATURES
from jepsen.simulator.moments import Moment
from jepsen.simulator.planted import BUGS
from jepsen.simulator.planted.search import DirtySeed, catching_seeds
from jepsen.simulator.simulation import simulate
from raftsched.limits import MIB, SECOND_US
from raftsched.testing.virtual_cluster import DEFAULT_EPOCH_US

MAX_MEMORY_BYTES = 2048 * MIB
MAX_CPU_S = 30  # The most that one seed may take.
PROBLEMS_SHOWN = 3
PROGRESS_SEEDS = 1000


class _OutOfTime(SystemExit):
    """Ends a seed that runs too long. Neither asyncio nor a node catches a SystemExit."""


def _interrupt(_: int, frame: FrameType | None) -> None:
    raise _OutOfTime(f"still running after {MAX_CPU_S} s of CPU")


def _limit_process() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, _interrupt)
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)


def _processes(jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _limit_process)


def _run_seed(always: tuple[str, ...], seed: int) -> tuple[list[str], Counter[str], float]:
    began_s = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S, MAX_CPU_S)
    try:
        result = simulate(seed, always=always)
    except (Exception, _OutOfTime):
        return [traceback.format_exc()], Counter(), time.process_time() - began_s
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return result.problems, result.totals, time.process_time() - began_s


class _Trace(logging.Handler):
    """Collects the nodes' log lines with their virtual times."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[float, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((asyncio.get_running_loop().time(), record.getMessage()))


def _trace(seed: int, always: tuple[str, ...]) -> bool:
    _limit_process()
    logging.disable(logging.NOTSET)
    logging.basicConfig(level=logging.INFO, handlers=[trace := _Trace()])
    result = simulate(seed, always=always)
    for event in result.events:
        times_us = [getattr(event, name, 0) for name in ("began_us", "at_us", "sent_us")]
        at_s = (max(times_us) - DEFAULT_EPOCH_US) / SECOND_US if any(times_us) else float("inf")
        trace.lines.append((at_s, repr(event)))
    click.echo(f"{result.shape}\nwith {result.mix}")
    for at_s, line in sorted(trace.lines, key=lambda each: each[0]):
        click.echo(f"{at_s:10.6f} {line}")
    click.echo("\n".join([f"fingerprint {result.fingerprint}", *result.problems]))
    return not result.problems


def _search(seeds: range, jobs: int, always: tuple[str, ...]) -> bool:
    totals, failed, cpu_s = Counter[str](), 0, 0.0
    flags = "".join(f" --with {name}" for name in always)
    with _processes(jobs) as pool:
        run_seed = partial(_run_seed, always)
        results = zip(seeds, pool.map(run_seed, seeds, chunksize=5), strict=True)
        for done, (seed, (problems, seed_totals, seed_cpu_s)) in enumerate(results, 1):
            totals += seed_totals
            failed, cpu_s = failed + bool(problems), cpu_s + seed_cpu_s
            if problems:
                click.echo("\n  ".join([f"seed {seed} failed", *problems[:PROBLEMS_SHOWN]]))
                click.echo(f"  replay: python -m jepsen.simulator{flags} --trace {seed}")
            if done % PROGRESS_SEEDS == 0:
                click.echo(f"{done} seeds, {failed} failed", err=True)
    _print_totals(totals)
    click.echo(
        f"seeds {seeds[0]} to {seeds[-1]}: {len(seeds) - failed} clean, {failed} failed;"
        f" {cpu_s / len(seeds):.2f} s of CPU a seed"
    )
    return not failed


def _print_totals(totals: Counter[str]) -> None:
    for name, total in sorted(totals.items()):
        if not name.startswith(("reached: ", "struck: ")):
            click.echo(f"{total:>12,} {name}")
    click.echo(f"\n{'reached':>12} {'struck':>8}  moment")
    for moment in Moment:
        reached, struck = totals[f"reached: {moment}"], totals[f"struck: {moment}"]
        click.echo(f"{reached:>12,} {struck:>8,}  {moment}")


def _catch(seeds: range, catches: int, name: str) -> list[int] | str:
    """The first seeds that catch a planted bug, or else what went wrong."""

    def each_in_time() -> Iterator[int]:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S, MAX_CPU_S)
            yield seed

    try:
        return list(islice(catching_seeds(BUGS[name], each_in_time()), catches))
    except (DirtySeed, _OutOfTime) as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _search_for_bugs(names: list[str], seeds: range, jobs: int, catches: int) -> bool:
    click.echo("| Planted bug | Seeds to the first catch | Seeds per catch |\n|---|---|---|")
    missed = 0
    with _processes(jobs) as pool:
        searches = pool.map(partial(_catch, seeds, catches), names)
        for name, caught in zip(names, searches, strict=True):
            if isinstance(caught, str) or not caught:
                cells, missed = f"{caught or f'not within {len(seeds)}'} | -", missed + 1
            else:
                tried = seeds.index(caught[-1]) + 1 if len(caught) == catches else len(seeds)
                cells = f"{seeds.index(caught[0]) + 1} | {round(tried / len(caught))}"
            click.echo(f"| {BUGS[name].description} | {cells} |")
    click.echo(f"\n{len(names) - missed} of {len(names)} planted bugs were caught")
    return not missed


@click.command(context_settings={"show_default": True})
@click.option("--seeds", type=click.IntRange(1), default=200, help="How many seeds to run.")
@click.option("--first", type=click.IntRange(0), default=0, help="The first seed.")
@click.option("--jobs", type=click.IntRange(1), default=2, help="How many processes share them.")
@click.option("--trace", type=click.IntRange(0), metavar="SEED", help="Replay one seed in full.")
@click.option(
    "--with",
    "always",
    type=click.Choice([*FEATURES, *FAULTS]),
    multiple=True,
    help="Have this feature or fault in every run.",
)
@click.option(
    "--planted",
    type=click.Choice(["all", *BUGS]),
    multiple=True,
    help="Plant this bug, and report how many seeds it takes to catch it.",
)
@click.option("--catches", type=click.IntRange(1), default=3, help="How often to catch each bug.")
def main(
    seeds: int,
    first: int,
    jobs: int,
    trace: int | None,
    always: tuple[str, ...],
    planted: tuple[str, ...],
    catches: int,
) -> None:
    """Run clusters under random faults on virtual time, and check every promise."""
    searched, names = range(first, first + seeds), [*BUGS] if "all" in planted else [*planted]
    if trace is not None:
        with ExitStack() as bugs:
            for name in names:
                bugs.enter_context(BUGS[name].planted())
            is_good = _trace(trace, always)
    elif names and always:
        raise click.UsageError("a search for planted bugs uses plain seeds, so it takes no --with")
    elif names:
        is_good = _search_for_bugs(names, searched, jobs, catches)
    else:
        is_good = _search(searched, jobs, always)
    sys.exit(0 if is_good else 1)
