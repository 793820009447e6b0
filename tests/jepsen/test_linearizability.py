import pytest

from jepsen.checkers import linearizable
from tests.jepsen.histories import WON, call, final, seen, submit, verdict_of

FAR = 1000
MADE = submit(due=FAR)
PENDING, CANCELLED = seen("SCHEDULED", FAR, 1), seen("CANCELLED", FAR, 2)
MOVED = seen("SCHEDULED", 2 * FAR, 2)


def get(at, shows, until=None):
    return call("get", at, until or at + 0.1, shows=shows)


IMPOSSIBLE = {
    "a read misses a cancel": [MADE, call("cancel", 1, 2, shows=CANCELLED), get(3, PENDING)],
    "a read misses a reschedule": [
        MADE,
        call("reschedule", 1, 2, due=2 * FAR, shows=MOVED),
        get(3, PENDING),
    ],
    "reads go back during one write": [
        MADE,
        call("cancel", 1, 9, shows=CANCELLED),
        get(2, CANCELLED),
        get(3, PENDING),
    ],
    "a write in doubt is seen and then undone": [
        MADE,
        call("cancel", 1, 2, "unknown"),
        get(3, CANCELLED),
        get(4, PENDING),
    ],
    "a write that was not done is seen": [
        MADE,
        call("cancel", 1, 2, "not_done"),
        get(3, CANCELLED),
    ],
    "a write is seen before it began": [MADE, get(1, CANCELLED), call("cancel", 2, 3, "unknown")],
    "two submissions both made it": [MADE, submit(due=FAR)],
    "a cancelled task runs": [submit(), call("cancel", 0.2, 0.3), final()],
    "a cancelled task is leased": [
        submit(),
        call("cancel", 2, 3, shows=seen("CANCELLED", 1, 2)),
        final(state="CANCELLED", attempts=((1, WON),)),
    ],
    "a cancel of a waiting task is refused": [MADE, call("cancel", 1, 2, "refused")],
    "a reschedule is refused too early": [submit(), call("reschedule", 0.8, 0.94, "refused")],
    "it runs too early": [submit(), get(0.8, seen("RUNNING", 1, 2, 7), until=0.94)],
    "a finished task is rescheduled": [
        submit(),
        get(2, seen("SUCCEEDED", 1, 3, 7)),
        call("reschedule", 3, 4, due=FAR),
    ],
    "the version falls": [MADE, get(1, seen("SCHEDULED", FAR, 2)), get(2, PENDING)],
    "the token falls": [
        submit(),
        get(2, seen("RUNNING", 1, 2, 7)),
        get(3, seen("RUNNING", 1, 4, 6)),
    ],
}
POSSIBLE = {
    "a read overlaps a cancel": [MADE, call("cancel", 1, 3, shows=CANCELLED), get(2, PENDING)],
    "a write in doubt lands much later": [
        MADE,
        call("cancel", 1, 2, "unknown"),
        get(3, PENDING),
        get(50, CANCELLED),
    ],
    "a repeated write shows a later one": [
        MADE,
        call("reschedule", 1, 5, due=2 * FAR, shows=seen("CANCELLED", 2 * FAR, 3)),
        call("cancel", 2, 3, shows=seen("CANCELLED", 2 * FAR, 3)),
    ],
    "a repeated submission finds its own task cancelled": [
        call("submit", 0, 5, "refused", due=FAR),
        call("cancel", 1, 2, shows=CANCELLED),
    ],
    "the lease is committed just ahead": [
        submit(),
        call("reschedule", 0.9, 0.96, "refused", due=FAR),
        get(0.961, seen("RUNNING", 1, 2, 7), until=0.97),
    ],
    "a running task fails and is rescheduled": [
        submit(),
        get(2, seen("RUNNING", 1, 2, 7)),
        call("reschedule", 3, 4, due=FAR, shows=seen("RETRYING", FAR, 4, 7)),
    ],
}


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_calls_that_no_order_explains_are_invalid(case):
    assert verdict_of("linearizable", IMPOSSIBLE[case]) == "invalid"


@pytest.mark.parametrize("case", POSSIBLE)
def test_calls_that_some_order_explains_are_valid(case):
    assert verdict_of("linearizable", POSSIBLE[case]) == "valid"


def test_a_search_that_is_cut_short_is_unknown(monkeypatch):
    monkeypatch.setattr(linearizable, "MAX_SEARCHED", 100)
    doubts = [call("reschedule", 1, 2, "unknown", due=FAR + n) for n in range(12)]
    assert verdict_of("linearizable", [MADE, *doubts, get(3, MOVED)]) == "unknown"
