"""Checkers: pure functions from a history to a verdict, one for each promise.

`CHECKERS` lists them. Each reads an `Index` of the history and returns a `Finding`. The first line
of a checker's docstring is shown in the report as its promise.
"""

from collections.abc import Callable, Iterable

from jepsen.checkers import (
    convergence,
    durability,
    faults,
    fencing,
    functions,
    graphs,
    ledger,
    limits,
    linearizable,
    ordering,
    ownership,
    repeats,
    restores,
    schedules,
    timing,
)
from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding, Verdict, overall
from jepsen.history import Event

__all__ = ["CHECKERS", "Finding", "Index", "Verdict", "check", "overall"]

CHECKERS: dict[str, Callable[[Index], Finding]] = {
    "nothing_lost": durability.nothing_lost,
    "nothing_invented": durability.nothing_invented,
    "never_early": timing.never_early,
    "on_time": timing.on_time,
    "one_result": fencing.one_result,
    "tokens_grow": fencing.tokens_grow,
    "stale_refused": fencing.stale_refused,
    "at_most_once": fencing.at_most_once,
    "repeats_have_cause": fencing.repeats_have_cause,
    "linearizable": linearizable.linearizable,
    "ledger_exact": ledger.ledger_exact,
    "one_per_tick": schedules.one_per_tick,
    "no_overlap": schedules.no_overlap,
    "parents_first": graphs.parents_first,
    "none_stranded": graphs.none_stranded,
    "released_once": graphs.released_once,
    "never_above_limit": limits.never_above_limit,
    "within_rate": limits.within_rate,
    "no_permit_leaked": limits.no_permit_leaked,
    "in_order": ordering.in_order,
    "one_at_a_time": ordering.one_at_a_time,
    "repeats_merge": repeats.repeats_merge,
    "steps_stand": functions.steps_stand,
    "stale_records_nothing": functions.stale_records_nothing,
    "sleeps_last": functions.sleeps_last,
    "signals_once": functions.signals_once,
    "signals_in_order": functions.signals_in_order,
    "children_once": functions.children_once,
    "functions_finish": functions.functions_finish,
    "restores_complete": restores.restores_complete,
    "all_finish": convergence.all_finish,
    "replicas_agree": convergence.replicas_agree,
    "one_owner": ownership.one_owner,
    "faults_took_effect": faults.faults_took_effect,
    "no_incidents": faults.no_incidents,
}
OF_SCHEDULES = "one_per_tick", "no_overlap"
OF_GRAPHS = "parents_first", "none_stranded", "released_once"
OF_ORDER = "in_order", "one_at_a_time"
OF_FUNCTIONS = (
    *("steps_stand", "stale_records_nothing", "sleeps_last", "signals_once", "signals_in_order"),
    *("children_once", "functions_finish"),
)
OF_LIMITS = "never_above_limit", "within_rate", "no_permit_leaked"


def check(events: Iterable[Event]) -> dict[str, Finding]:
    """Run the checkers that the history's Setup names, or else all that apply to it."""
    index = Index(events)
    if unknown := set(index.setup.checkers) - set(CHECKERS):
        raise ValueError(f"the history asks for unknown checkers: {', '.join(sorted(unknown))}")
    subjects = {
        OF_SCHEDULES: index.declared,
        OF_GRAPHS: index.planned,
        OF_ORDER: index.ordered,
        OF_FUNCTIONS: index.launched,
        ("repeats_merge",): index.repeated,
        OF_LIMITS: index.limits,
        ("restores_complete",): index.restores,
        ("one_owner",): index.owners,
    }
    inapplicable = [name for names, subject in subjects.items() if not subject for name in names]
    names = index.setup.checkers or [name for name in CHECKERS if name not in inapplicable]
    findings = {name: CHECKERS[name](index) for name in names}
    return {
        name: finding
        for name, finding in findings.items()
        if finding.judged or finding.problems or name not in index.setup.optional
    }
