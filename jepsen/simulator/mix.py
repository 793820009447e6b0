"""`Mix`: the features, faults and aims of one run, which differ from seed to seed.

A run with everything goes deep into nothing, and one kind of fault often hides what another would
show. So each seed leaves most of them out. This is known as swarm testing.
"""

from collections.abc import Collection
from dataclasses import dataclass
from random import Random

from jepsen.simulator.moments import Moment

# The share of the seeds that have each.
FEATURES = {
    "functions": 0.35,
    "limits": 0.2,
    "order": 0.2,
    "schedules": 0.25,
    "graphs": 0.2,
    "repeats": 0.3,  # Tasks that are replaced, debounced or singletons.
    "readers": 0.3,  # Clients that read from every node after each election.
    "splits": 0.18,
    "membership": 0.08,
    "restore": 0.12,
}
FAULTS = {
    "crashes": 0.6,
    "pauses": 0.4,
    "partitions": 0.6,
    "resets": 0.35,
    "transfers": 0.35,
    "clocks": 0.4,
    "damage": 0.4,
    "slowness": 0.15,
    "workers": 0.5,
}
# The moments that only a run with this feature can reach.
_NEEDS = {
    Moment.MEMBERSHIP_CHANGE: "membership",
    Moment.SEAL: "splits",
    Moment.DIVISION: "splits",
    Moment.TICK: "schedules",
    Moment.SUSPENSION: "functions",
    Moment.SIGNAL: "functions",
    Moment.CHILD: "functions",
}
_AIMED_SHARE = 0.35


@dataclass(frozen=True)
class Mix:
    parts: tuple[str, ...]  # Names from FEATURES and FAULTS.
    aims: tuple[Moment, ...]  # The moments at which faults are aimed.

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def __str__(self) -> str:
        return f"{', '.join(self.parts)}; aimed at {', '.join(self.aims) or 'nothing'}"

    @staticmethod
    def of(seed: int, always: Collection[str] = ()) -> "Mix":
        random, shares = Random(f"mix {seed}"), FEATURES | FAULTS
        if unknown := set(always) - shares.keys():
            raise ValueError(f"there is no feature or fault {min(unknown)!r}")
        parts = [
            name for name, share in shares.items() if random.random() < share or name in always
        ]
        if FAULTS.keys().isdisjoint(parts):
            parts.append(random.choice([*FAULTS]))
        aims = [each for each in Moment if random.random() < _AIMED_SHARE]
        reachable = (each for each in aims if each not in _NEEDS or _NEEDS[each] in parts)
        return Mix(tuple(parts), tuple(reachable))
