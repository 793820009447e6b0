"""Each checker of durable functions accepts a sound history, and refuses one that was spoiled."""

import pytest
from msgspec.structs import replace

from jepsen import history
from jepsen.checkers import OF_FUNCTIONS, check
from jepsen.history import (
    Answer,
    Decided,
    Journal,
    Launched,
    Place,
    Repeated,
    Restored,
    Setup,
    Signalled,
    Tried,
)
from raftsched.client.enums import EntryKind, EntryStatus
from tests.jepsen.histories import call, final, receipt, start, us

STEP = Place(0, EntryKind.STEP, "work", 0)
SLEEP = Place(0, EntryKind.SLEEP, "nap", 0)
FIRST, SECOND, THIRD = (Place(0, EntryKind.RECEIVE, "go", count) for count in range(3))
START = Place(0, EntryKind.CHILD, "child", 0)
CHILD = "f.00~~c"
JOIN = Place(0, EntryKind.JOIN, CHILD, 0)


def tried(place, token, at, value="", until=0):
    return Tried("f", token, place, us(at), value, us(until))


def told(place, at, value="", status="SUCCEEDED", token=3):
    return Decided("f", token, place, us(at), EntryStatus(status), value)


def signal(value, at, answer="ok"):
    return Signalled("f", "go", value, us(at), us(at + 0.1), Answer(answer))


# The first attempt freezes in a step, and the second records it. The third does the rest.
GOOD = {
    "launch": Launched("f", Answer.OK),
    "attempt 1": start("f", 1, at=1),
    "attempt 2": start("f", 2, at=2),
    "run": tried(STEP, 2, 2.1, "fresh"),
    "stale run": tried(STEP, 1, 2.5, "stale"),
    "step": told(STEP, 2.2, "fresh", token=2),
    "sleep": tried(SLEEP, 2, 2.3, until=4),
    "signal a": signal("a", 3),
    "signal b": signal("b", 3.5),
    "signal b again": signal("b", 3.7),
    "attempt 3": start("f", 3, at=4),
    "replay": told(STEP, 4, "fresh"),
    "wake": told(SLEEP, 4),
    "receive a": told(FIRST, 4.1, "a"),
    "receive b": told(SECOND, 4.2, "b"),
    "wait": tried(THIRD, 3, 4.3, until=4.3),
    "timeout": told(THIRD, 4.4, status="TIMED_OUT"),
    "signal c": signal("c", 4.35),
    "start": told(START, 5, CHILD, "STARTED"),
    "child's result": receipt(CHILD, 7),
    "child's end": final(CHILD, result="7"),
    "child's journal": Journal(CHILD, 0, origin="f/0/0"),
    "join": told(JOIN, 6, "7"),
    "end": final("f"),
}


def journal(events, waiting=("go",), before=100):
    """A read that agrees with what the last attempt was told."""
    entries = [
        replace(each, token=0, at_us=0)
        for each in events.values()
        if isinstance(each, Decided) and each.token == 3 and each.at_us < us(before)
    ]
    return Journal("f", 0, tuple(each for each in entries if each.place != JOIN), waiting)


def spoiled(changes):
    events = GOOD | changes
    return [each for each in ({"journal": journal(events)} | events).values() if each]


def verdicts(changes, checkers=OF_FUNCTIONS):
    findings = check([Setup(checkers=checkers), *spoiled(changes)])
    return {name: finding.verdict for name, finding in findings.items()}


BAD = {
    "steps_stand": {
        "a replay gets another result": {"replay": told(STEP, 4, "stale")},
        "a later attempt runs it again": {"again": tried(STEP, 3, 4, "again")},
        "the same attempt runs it again": {"again": tried(STEP, 2, 2.25, "again")},
        "no run gave the result": {"run": None},
        "the journal has lost it": {"journal": journal(GOOD | {"replay": None})},
        "a timeout becomes a signal": {"again": told(THIRD, 5, "c", token=4)},
        "it runs after it was cancelled": {
            "step": told(STEP, 2, status="CANCELLED", token=2),
            "replay": told(STEP, 4, status="CANCELLED"),
        },
    },
    "stale_records_nothing": {
        "its step is recorded": {"step": None, "replay": told(STEP, 4, "stale")},
        "its report is accepted": {"report": receipt("f", 1, at=2.6)},
    },
    "sleeps_last": {
        "a sleep": {"wake": told(SLEEP, 3.999)},
        "a timeout": {"wait": tried(THIRD, 3, 4.3, until=4.5)},
    },
    "signals_once": {
        "lost from the mailbox": {"journal": journal(GOOD, waiting=())},
        "received twice": {"timeout": told(THIRD, 4.4, "b")},
        "a repeat is kept": {"journal": journal(GOOD, waiting=("go", "go"))},
        "never sent": {"signal a": None},
        "refused, yet received": {"signal a": signal("a", 3, "refused")},
    },
    "signals_in_order": {
        "swapped": {"receive a": told(FIRST, 4.1, "b"), "receive b": told(SECOND, 4.2, "a")},
        "a timeout passes one by": {"signal c": signal("c", 4)},
    },
    "children_once": {
        "two children": {"twin": Journal("f.00~~d", 0, origin="f/0/0")},
        "one child, twice": {"again": receipt(CHILD, 8)},
        "no child": {"child's end": None, "join": None},
        "a wrong result": {"join": told(JOIN, 6, "8")},
        "a failure that was none": {"join": told(JOIN, 6, status="FAILED")},
    },
    "functions_finish": {
        "it waits": {"end": final("f", "WAITING")},
        "its child waits": {"child's end": final(CHILD, "WAITING")},
        "it is gone": {"end": None},
        "it is a dead letter": {"end": final("f", "FAILED")},
        "it ignores a cancel": {"cancel": call("cancel", 5, 5.1, task="f")},
        "it is cancelled unasked": {"end": final("f", "CANCELLED")},
    },
}
ALLOWED = {
    "a signal in doubt is lost": {
        "signal c": signal("c", 4, "unknown"),
        "journal": journal(GOOD, waiting=()),
    },
    "signals that overlap arrive in any order": {
        "signal a": signal("a", 3.45),
        "signal z": signal("z", 2),
        "receive a": told(FIRST, 4.1, "z"),
        "wait": None,
        "timeout": told(THIRD, 4.4, "a"),
    },
    "a cancel in doubt takes effect": {
        "cancel": call("cancel", 5, 5.1, "unknown", task="f"),
        "end": final("f", "CANCELLED"),
    },
    "a fresh start empties the journal": {"journal": Journal("f", 1, waiting=("go",))},
}


@pytest.mark.parametrize("changes", [{}, *ALLOWED.values()], ids=["as it is", *ALLOWED])
def test_a_sound_history_is_valid(changes):
    assert verdicts(changes) == dict.fromkeys(OF_FUNCTIONS, "valid")


@pytest.mark.parametrize(("checker", "case"), [(c, case) for c in OF_FUNCTIONS for case in BAD[c]])
def test_a_broken_promise_is_invalid(checker, case):
    assert verdicts(BAD[checker][case])[checker] == "invalid"


def test_a_history_is_read_as_it_was_written(tmp_path):
    history.write(tmp_path / "history", spoiled({}))
    assert history.read(tmp_path / "history") == spoiled({})


@pytest.mark.parametrize(
    ("journals", "expected"),
    [
        ((journal(GOOD, ("go", "go"), before=4.05),), "valid"),
        ((journal(GOOD),), "valid"),
        ((journal(GOOD, ("go",), before=4.05),), "invalid"),
        ((journal(GOOD, ("go", "go"), before=1),), "invalid"),
        ((), "invalid"),
    ],
)
def test_a_restore_keeps_entries_and_signals(journals, expected):
    restored = Restored(us(3.9), us(9), (), ("f",), 100, journals=journals)
    assert verdicts({"r": restored}, ("restores_complete",)) == {"restores_complete": expected}


def repeated(value, answer="ok", joined=False):
    return Repeated("a", str(value), us(value), Answer(answer), joined)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([repeated(2), final(result="2")], "valid"),
        ([repeated(2), final(result="1")], "invalid"),
        ([repeated(2, "unknown"), final(result="1")], "valid"),
        ([repeated(2, "unknown"), repeated(3), final(result="2")], "valid"),
        ([repeated(2, joined=True), final(result="1")], "valid"),
        ([repeated(2, joined=True), final(result="2")], "invalid"),
        ([repeated(2, joined=True), receipt(), receipt(token=2), final(result="1")], "invalid"),
        ([final(state="SCHEDULED")], "invalid"),
        ([], "unknown"),
    ],
)
def test_repeats_merge(events, expected):
    assert check([repeated(1), *events])["repeats_merge"].verdict == expected
