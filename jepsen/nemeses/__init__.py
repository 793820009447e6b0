"""The faults that the harness injects into a real cluster. Each kind is called a nemesis.

`nemesis.py` defines one, `schedule.py` decides which strikes when, and each other module holds a
group of related faults.
"""

from collections.abc import Iterable

from jepsen.nemeses import clocks, crashes, disks, membership, network, processes, restores, splits
from jepsen.nemeses.nemesis import Nemesis

NEMESES = [
    *processes.NEMESES,
    *network.NEMESES,
    *clocks.NEMESES,
    *crashes.NEMESES,
    *disks.NEMESES,
    *membership.NEMESES,
    *restores.NEMESES,
    *splits.NEMESES,
]
FAMILIES = list(dict.fromkeys(nemesis.family for nemesis in NEMESES))


def choose(names: Iterable[str]) -> list[Nemesis]:
    """Each name is a kind, a family such as "kill", "all" or "none"."""
    chosen: dict[str, Nemesis] = {}
    for name in names:
        named = [n for n in NEMESES if name in ("all", n.kind, n.family)]
        if not named and name != "none":
            raise ValueError(
                f"there is no fault {name!r}; give all, none, a family ({', '.join(FAMILIES)})"
                f" or a kind ({', '.join(nemesis.kind for nemesis in NEMESES)})"
            )
        chosen |= {nemesis.kind: nemesis for nemesis in named}
    return list(chosen.values())
