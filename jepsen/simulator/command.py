"""The simulator's command line, which runs a range of seeds or traces a single one."""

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
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import FrameType
from typing import NamedTuple

import click

from jepsen.simulator.shape import ELASTIC_SHARE, SPLITTING_SHARE
from jepsen.simulator.simulation import Result, simulate
from raftsched.limits import MIB, SECOND_US
from raftsched.testing.virtual_cluster import DEFAULT_EPOCH_US

MAX_MEMORY_BYTES = 2048 * MIB
MAX_CPU_S = 30  # The most that one seed may take.
PROBLEMS_SHOWN = 3
PROGRESS_SEEDS = 1000


class _Kinds(NamedTuple):
    """What every run is to have, rather than just a share of them."""

    elastic: bool
    splitting: bool

    @property
    def flags(self) -> str:
        return "".join(f" --{name}" for name, is_set in self._asdict().items() if is_set)

    def simulate(self, seed: int) -> Result:
        return simulate(
            seed,
            elastic_share=1 if self.elastic else ELASTIC_SHARE,
            splitting_share=1 if self.splitting else SPLITTING_SHARE,
        )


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


def _run_seed(kinds: _Kinds, seed: int) -> tuple[list[str], Counter[str], float]:
    began_s = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S, MAX_CPU_S)
    try:
        result = kinds.simulate(seed)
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


def _trace(seed: int, kinds: _Kinds) -> bool:
    _limit_process()
    logging.disable(logging.NOTSET)
    logging.basicConfig(level=logging.INFO, handlers=[trace := _Trace()])
    result = kinds.simulate(seed)
    for event in result.events:
        times_us = [getattr(event, name, 0) for name in ("began_us", "at_us", "sent_us")]
        at_s = (max(times_us) - DEFAULT_EPOCH_US) / SECOND_US if any(times_us) else float("inf")
        trace.lines.append((at_s, repr(event)))
    click.echo(result.shape)
    for at_s, line in sorted(trace.lines, key=lambda each: each[0]):
        click.echo(f"{at_s:10.6f} {line}")
    click.echo("\n".join([f"fingerprint {result.fingerprint}", *result.problems]))
    return not result.problems


def _search(seeds: range, jobs: int, kinds: _Kinds) -> bool:
    totals, failed, cpu_s = Counter[str](), 0, 0.0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _limit_process) as pool:
        run_seed = partial(_run_seed, kinds)
        results = zip(seeds, pool.map(run_seed, seeds, chunksize=5), strict=True)
        for done, (seed, (problems, seed_totals, seed_cpu_s)) in enumerate(results, 1):
            totals += seed_totals
            failed, cpu_s = failed + bool(problems), cpu_s + seed_cpu_s
            if problems:
                click.echo("\n  ".join([f"seed {seed} failed", *problems[:PROBLEMS_SHOWN]]))
                click.echo(f"  replay: python -m jepsen.simulator{kinds.flags} --trace {seed}")
            if done % PROGRESS_SEEDS == 0:
                click.echo(f"{done} seeds, {failed} failed", err=True)
    for name, total in sorted(totals.items()):
        click.echo(f"{total:>12,} {name}")
    click.echo(
        f"seeds {seeds[0]} to {seeds[-1]}: {len(seeds) - failed} clean, {failed} failed;"
        f" {cpu_s / len(seeds):.2f} s of CPU a seed"
    )
    return not failed


@click.command()
@click.option("--seeds", type=click.IntRange(1), default=200, help="How many seeds to run.")
@click.option("--first", type=click.IntRange(0), default=0, help="The first seed.")
@click.option("--jobs", type=click.IntRange(1), default=2, help="How many processes share them.")
@click.option("--trace", type=click.IntRange(0), metavar="SEED", help="Replay one seed in full.")
@click.option("--elastic", is_flag=True, help="Change the members in every run, not in one of ten.")
@click.option("--splitting", is_flag=True, help="Split partitions in every run.")
def main(
    seeds: int, first: int, jobs: int, trace: int | None, elastic: bool, splitting: bool
) -> None:
    """Run clusters under random faults on virtual time, and check every promise."""
    kinds, searched = _Kinds(elastic, splitting), range(first, first + seeds)
    is_clean = _search(searched, jobs, kinds) if trace is None else _trace(trace, kinds)
    sys.exit(0 if is_clean else 1)
