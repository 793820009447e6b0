"""Each checker of order by key accepts a sound history, and refuses one that was spoiled."""

import pytest

from jepsen.checkers import Verdict
from jepsen.history import Ordered
from tests.jepsen.histories import LOST, WON, final, receipt, start, submit
from tests.jepsen.test_limit_checkers import verdict

VALID, INVALID, UNKNOWN = Verdict.VALID, Verdict.INVALID, Verdict.UNKNOWN
PLACES = [Ordered("b", "k", 1), Ordered("a", "k", 0)]
IN_TURN = [submit("a", at=0), submit("b", at=1)]
B_FIRST = [start("b", 1), start("a", 2)]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([*IN_TURN, start("a", 1), start("a", 2), start("b", 3)], VALID),
        ([*IN_TURN, *B_FIRST], INVALID),
        ([*IN_TURN, start("a", 1), start("b", 2), start("a", 3)], INVALID),
        # A frozen worker starts its handler late, with a lease that it has lost.
        ([*IN_TURN, start("a", 1, at=9), start("a", 2, at=2), start("b", 3, at=3)], VALID),
        # No handler ran for b's first lease.
        ([*IN_TURN, start("a", 2), final("b", attempts=((1, LOST), (3, WON)))], INVALID),
        ([submit("a", at=0), submit("b", at=0), *B_FIRST], INVALID),
        ([submit("a", at=0), submit("b", at=0.05), *B_FIRST], UNKNOWN),
        ([submit("a", at=0, answer="unknown"), submit("b", at=1), *B_FIRST], UNKNOWN),
    ],
)
def test_in_order(events, expected):
    assert verdict("in_order", *PLACES, *events) is expected


@pytest.mark.parametrize(
    ("reported_at", "accepted", "expected"),
    [(2, True, VALID), (3.5, True, INVALID), (3.5, False, UNKNOWN)],
)
def test_one_at_a_time(reported_at, accepted, expected):
    first = [start("a", 1, at=1), receipt("a", 1, at=reported_at, accepted=accepted)]
    second = [start("b", 2, at=3), receipt("b", 2, at=4)]
    assert verdict("one_at_a_time", *PLACES, *first, *second) is expected
