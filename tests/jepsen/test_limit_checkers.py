"""Each limit checker accepts a sound history, and refuses one that was spoiled by hand."""

import pytest

from jepsen.checkers import Verdict, check
from jepsen.history import Answer, Leased, Limit, Probe, Setup, Under
from tests.jepsen.histories import fault, receipt, start, us

VALID, INVALID, UNKNOWN = Verdict.VALID, Verdict.INVALID, Verdict.UNKNOWN


def limit(at=0, answer=Answer.OK, **limits):
    return Limit("q", us(at), us(at + 0.1), answer, **limits)


def run(task, began, ended, accepted=True, scope="q"):
    return [
        Under(task, (scope,)),
        Leased(task, 1, us(began)),
        start(task, at=began),
        receipt(task, at=ended, accepted=accepted),
    ]


def verdict(checker, *events):
    return check([Setup(checkers=(checker,)), *events])[checker].verdict


TWO_AT_ONCE = [*run("a", 10, 12), *run("b", 11, 13)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([limit(max_running=2), *TWO_AT_ONCE], VALID),
        ([limit(max_running=1), *TWO_AT_ONCE], INVALID),
        ([limit(max_running=1), *run("a", 10, 11), *run("b", 11, 13)], VALID),
        ([limit(max_running=1), *run("a", 10, 12), *run("b", 11, 13, scope="other")], VALID),
        # The first had lost its lease, and limits count leases.
        ([limit(max_running=1), *run("a", 10, 12, accepted=False), *run("b", 11, 13)], VALID),
        ([limit(max_running=2), limit(5, max_running=1), *TWO_AT_ONCE], INVALID),
        ([limit(max_running=2), limit(11.5, max_running=1), *TWO_AT_ONCE], VALID),
        ([limit(max_running=1), limit(11.5, max_running=2), *TWO_AT_ONCE], INVALID),
        ([limit(max_running=2), limit(5, max_running=1), fault(4, 9), *TWO_AT_ONCE], VALID),
        ([limit(max_running=1), limit(5, Answer.UNKNOWN, max_running=2), *TWO_AT_ONCE], VALID),
        ([limit(max_running=1), limit(5, Answer.NOT_DONE, max_running=2), *TWO_AT_ONCE], INVALID),
        ([limit(max_running=1), fault(9, 14), *TWO_AT_ONCE], INVALID),
        ([limit(per_s=1, burst=1), *TWO_AT_ONCE], UNKNOWN),
    ],
)
def test_never_above_limit(events, expected):
    assert verdict("never_above_limit", *events) is expected


def leases(*times):
    return [event for n, at in enumerate(times) for event in run(f"t{n}", at, at)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (leases(10, 10, 10, 11, 12, 13), VALID),
        (leases(10, 10, 10, 10), INVALID),
        (leases(*(10 + n * 0.8 for n in range(20))), INVALID),
        ([*leases(10, 10, 10, 11, 11, 11), fault(10, 11, "kill-leader")], INVALID),
        ([*leases(1, 10, 10, 10, 10), fault(9, 11, "clock-step")], VALID),
    ],
)
def test_within_rate(events, expected):
    assert verdict("within_rate", limit(per_s=1, burst=3), *events) is expected


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (TWO_AT_ONCE, VALID),
        ([*run("a", 10, 12), *run("b", 12, 14)], INVALID),
        ([], INVALID),
    ],
)
def test_no_permit_leaked(events, expected):
    assert verdict("no_permit_leaked", Probe("q", ("a", "b")), *events) is expected
