"""Decides which faults strike when, and runs them in rounds until the run's deadline."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

from jepsen.history import Fault
from jepsen.nemeses.nemesis import Injection, Nemesis
from jepsen.recorder import now_us
from jepsen.rig.cluster import Cluster

logger = logging.getLogger(__name__)

OPENING_CALM_S = 3
# Pauses between rounds. Short ones give no time to recover; long ones let lateness be judged.
_GAPS_S = (0.5, 0.5, 2, 8)


def rounds(nemeses: Sequence[Nemesis], random: Random) -> Iterator[list[Nemesis]]:
    """Yield the faults of each round. Every kind leads one round before any leads a second."""
    while True:
        for first in random.sample(nemeses, len(nemeses)):
            together = [first]
            while random.random() < 1 / 3 and (
                others := [n for n in nemeses if not any(_clash(n, each) for each in together)]
            ):
                together.append(random.choice(others))
            yield together


def _clash(one: Nemesis, other: Nemesis) -> bool:
    # A second clock fault, or fewer replicas, could leave a majority of the clocks wrong.
    return one.target is other.target or {one.family, other.family} <= {"clock", "member"}


def strike_until(
    deadline: float,
    cluster: Cluster,
    nemeses: Sequence[Nemesis],
    random: Random,
    between_rounds: Callable[[], None],
) -> None:
    """The round that is under way at the deadline is finished, so all is healed on return."""
    upcoming = rounds(nemeses, random)
    gap_s = OPENING_CALM_S if nemeses else float("inf")
    while _rest(gap_s, deadline):
        between_rounds()
        together = next(upcoming)
        with ThreadPoolExecutor(len(together)) as threads:
            injections = [Injection(cluster, Random(random.getrandbits(64))) for _ in together]
            list(threads.map(_strike, together, injections))
        if not cluster.wait_until_whole([*cluster.nodes, *cluster.workers]):
            return
        gap_s = random.choice(_GAPS_S)


def _rest(gap_s: float, deadline: float) -> bool:
    time.sleep(max(0, min(gap_s, deadline - time.monotonic())))
    return time.monotonic() < deadline


def _strike(nemesis: Nemesis, injection: Injection) -> None:
    began_us = now_us()
    try:
        nemesis.strike(injection)
    finally:
        fault = Fault(nemesis.kind, began_us, now_us(), injection.detail, injection.evidence)
        injection.cluster.recorder.record(fault)
    logger.info("%s (%s): %s", fault.kind, fault.detail, fault.evidence or "no effect")
