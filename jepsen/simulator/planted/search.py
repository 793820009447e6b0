"""Runs random seeds with a planted bug until they catch it."""

from collections.abc import Iterable, Iterator
from functools import cache

from jepsen.simulator.planted.bug import Bug
from jepsen.simulator.simulation import simulate


class DirtySeed(Exception):
    """A seed fails even with no planted bug."""


def catching_seeds(bug: Bug, seeds: Iterable[int]) -> Iterator[int]:
    """The seeds that show the bug's symptom, and have no problem without the bug."""
    for seed in seeds_with_symptom(bug, seeds):
        if unplanted := _problems_of(seed):
            raise DirtySeed(f"seed {seed} fails with no planted bug: {unplanted[0]}")
        yield seed


def seeds_with_symptom(bug: Bug, seeds: Iterable[int]) -> Iterator[int]:
    """A seed that lacks what the bug needs is not run, which saves time and counts as a miss."""
    for seed in filter(bug.may_show_in, seeds):
        with bug.planted():
            problems = simulate(seed).problems
        if bug.is_among(problems):
            yield seed


@cache
def _problems_of(seed: int) -> list[str]:
    return simulate(seed).problems
