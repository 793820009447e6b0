"""What clients and workers do on a real cluster while the faults strike.

Start at `workload.py` for the interface, and at `builtin.py` for simple examples.
"""

from collections.abc import Callable, Iterable

from jepsen.workloads.builtin import Batches, Ledger, Register, Timers
from jepsen.workloads.functions import Functions
from jepsen.workloads.graphs import Graphs
from jepsen.workloads.limited import Limited
from jepsen.workloads.ordered import OrderedKeys
from jepsen.workloads.recurring import Schedules
from jepsen.workloads.repeats import Repeats
from jepsen.workloads.stragglers import Stragglers
from jepsen.workloads.workload import Tasks, Workload

__all__ = ["WORKLOADS", "Tasks", "Workload", "choose"]

WORKLOADS: dict[str, Callable[[], Workload]] = {
    kind.name: kind
    for kind in (
        *(Timers, Register, Ledger, Stragglers, Schedules, Limited, OrderedKeys, Graphs),
        *(Batches, Repeats, Functions),
    )
}


def choose(wanted: Iterable[str | Workload]) -> list[Workload]:
    """Resolve a list whose items are workloads, names of built-in ones, or "all"."""
    chosen: list[Workload] = []
    names: list[str] = []
    for each in wanted:
        if isinstance(each, Workload):
            chosen.append(each)
        elif each == "all" or each in WORKLOADS:
            names += WORKLOADS if each == "all" else [each]
        else:
            raise ValueError(f"there is no workload {each!r}; give all, {', '.join(WORKLOADS)}")
    return chosen + [WORKLOADS[name]() for name in dict.fromkeys(names)]
