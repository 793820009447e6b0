"""The restore checker accepts a sound history, and refuses one that was spoiled by hand."""

import pytest
from msgspec import structs

from jepsen.checkers import Verdict, check
from jepsen.history import Answer, Call, Restored, Seen, Setup, Verb
from raftsched import State
from tests.jepsen.histories import start, us

SUBMITTED = Call(Verb.SUBMIT, "t", us(0), us(1), Answer.OK)
CANCELLED = Call(Verb.CANCEL, "t", us(2), us(3), Answer.OK, Seen(State.CANCELLED, 0, 2))


def restored(at=5, finished=(), unfinished=(), token=100):
    return Restored(us(at), us(20), finished, unfinished, token)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([restored(unfinished=("t",))], Verdict.VALID),
        ([restored()], Verdict.INVALID),
        ([restored(at=0.5)], Verdict.UNKNOWN),
        ([CANCELLED, restored(finished=("t",))], Verdict.VALID),
        ([CANCELLED, restored(unfinished=("t",))], Verdict.INVALID),
        ([start("t", at=10), restored(unfinished=("t",), token=1)], Verdict.INVALID),
    ],
)
def test_restores_complete(events, expected):
    history = [Setup(checkers=("restores_complete",)), SUBMITTED, *events]
    assert check(history)["restores_complete"].verdict is expected


@pytest.mark.parametrize(
    ("at_most_once", "started_at", "expected"),
    [(True, 10, Verdict.INVALID), (True, 30, Verdict.VALID), (False, 10, Verdict.VALID)],
)
def test_a_restore_starts_no_at_most_once_task_again(at_most_once, started_at, expected):
    history = [
        Setup(checkers=("restores_complete",)),
        structs.replace(SUBMITTED, at_most_once=at_most_once),
        start("t", at=started_at),
        structs.replace(restored(unfinished=("t",), token=10**9), leased=("t",)),
    ]
    assert check(history)["restores_complete"].verdict is expected
