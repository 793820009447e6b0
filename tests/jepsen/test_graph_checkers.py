import pytest

from jepsen.checkers import OF_GRAPHS, check
from jepsen.history import Answer, Attempt, Final, Planned, Seen, Setup, Start
from raftsched import Outcome, State, StepFailure


def ran(task, token, at_us, *outcomes, state=State.SUCCEEDED):
    attempts = tuple(
        Attempt(token + n, each) for n, each in enumerate(outcomes or [Outcome.SUCCEEDED])
    )
    starts = [Start(task, attempt.token, at_us, 0) for attempt in attempts]
    return [*starts, Final(task, 100, Seen(state, 0, 1), attempts)]


def never_ran(task, state):
    return [Final(task, 100, Seen(state, 0, 1))]


@pytest.mark.parametrize(
    ("second", "broken"),
    [
        (ran("b", 5, 20), []),
        (ran("b", 5, 5), ["parents_first"]),
        (never_ran("b", State.WAITING), ["none_stranded"]),
        (never_ran("b", State.SKIPPED), ["none_stranded"]),
        ([], ["none_stranded"]),
        (ran("b", 5, 20, Outcome.SUCCEEDED, Outcome.SUCCEEDED), ["released_once"]),
    ],
)
def test_each_broken_promise_is_found_by_its_checker(second, broken):
    plan = [Planned("a", Answer.OK), Planned("b", Answer.OK, ("a",))]
    findings = check([Setup("", OF_GRAPHS), *plan, *ran("a", 1, 10), *second])
    assert [name for name, finding in findings.items() if finding.problems] == broken


@pytest.mark.parametrize(
    ("state", "second", "is_sound"),
    [
        (State.SKIPPED, ran("b", 5, 20), True),
        (State.SKIPPED, never_ran("b", State.SKIPPED), False),
        (State.FAILED, never_ran("b", State.SKIPPED), False),
    ],
)
def test_an_allowed_failure_must_be_no_dead_letter_and_hold_nothing_back(state, second, is_sound):
    plan = [Planned("a", Answer.OK, failure=StepFailure.ALLOWED), Planned("b", Answer.OK, ("a",))]
    attempts = (Attempt(1, Outcome.FAILED),)
    first = Final("a", 100, Seen(state, 0, 1), attempts, failure_tolerated=state is State.SKIPPED)
    findings = check([Setup("", OF_GRAPHS), *plan, Start("a", 1, 10, 0), first, *second])
    assert (not any(finding.problems for finding in findings.values())) == is_sound
