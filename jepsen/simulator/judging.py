"""Runs the checkers on a simulation's history, with the right ones for each kind of task."""

from collections import Counter
from collections.abc import Sequence

from jepsen.checkers import CHECKERS, OF_FUNCTIONS, OF_GRAPHS, OF_ORDER, OF_SCHEDULES, check
from jepsen.history import Event, Setup
from jepsen.simulator.clients import EDITED, GRAPH, PLAIN, RECURRING
from jepsen.simulator.function_attempts import FUNCTION
from raftsched.limits import SECOND_US

RECOVERY_US = 3 * SECOND_US

_CHECKERS_BY_KIND = {
    # One run may well have a fault that misses. The totals count only those that took effect.
    PLAIN: tuple(
        name
        for name in CHECKERS
        if name not in ("faults_took_effect", *OF_SCHEDULES, *OF_GRAPHS, *OF_FUNCTIONS)
    ),
    FUNCTION: (*OF_FUNCTIONS, "restores_complete"),
    GRAPH: OF_GRAPHS,
    RECURRING: OF_SCHEDULES,
    # The other checkers' model of a task has neither pauses nor generations.
    EDITED: (
        "nothing_lost",
        "nothing_invented",
        "never_early",
        "tokens_grow",
        "stale_refused",
        "all_finish",
        *OF_ORDER,
    ),
}


def judge(events: Sequence[Event], totals: Counter[str]) -> list[str]:
    """Return every problem and doubt, each prefixed with the name of its checker."""
    problems: list[str] = []
    for kind, checkers in _CHECKERS_BY_KIND.items():
        own = [event for event in events if getattr(event, "task", kind).startswith(kind)]
        for name, finding in check([Setup("", checkers, recovery_us=RECOVERY_US), *own]).items():
            totals[f"judged: {name}"] += finding.judged
            problems += [f"{name}: {each}" for each in (*finding.problems, *finding.doubts)]
    return problems
