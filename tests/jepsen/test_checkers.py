import pytest

from jepsen.checkers import CHECKERS, OF_FUNCTIONS, OF_GRAPHS, OF_LIMITS, OF_ORDER, check, overall
from jepsen.history import Balance, Final, Incident, Owners, Posting, Setup
from tests.jepsen.histories import (
    FAILED,
    GOOD,
    LOST,
    WON,
    call,
    changed,
    fault,
    final,
    receipt,
    seen,
    spoiled,
    start,
    submit,
    us,
    verdict_of,
)

MOVED = call("reschedule", 0.3, 0.4, due=5, shows=seen("SCHEDULED", 5, 2))
BAD = {
    "nothing_lost": {
        "an acknowledged task is gone": {"c": submit("c"), "end": Final("c", us(100), None)},
        "a task succeeds without running": {"start a": None},
    },
    "nothing_invented": {
        "a stranger runs": {"c": start("c")},
        "a stranger is stored": {"c": final("c", "CANCELLED", ())},
        "a task runs that was said not to be stored": {"submit a": submit(answer="not_done")},
        "a task runs before its submission": {"submit a": submit(at=2)},
    },
    "never_early": {
        "by a microsecond": {"start a": start(at=0.999_999)},
        "the worker is told an earlier time": {"start a": start(at=0.5, due=0.5)},
        "at the time before a reschedule": {"move": MOVED},
        "at the time of a refused submission": {
            "rival": submit(due=0.2, answer="refused"),
            "start a": start(at=0.5, due=0.2),
        },
        "a retry before its backoff": changed("second start b", due_us=us(13.6)),
    },
    "on_time": {
        "late with no fault": {"start a": start(at=2.01)},
        "the worker is told a later time": {"start a": start(at=3, due=3)},
        "a later fault is no excuse": {"start a": start(at=12)},
        "long after the recovery": {"first start b": start("b", 2, at=20.1, due=11)},
    },
    "one_result": {
        "two are accepted": changed("stale receipt b", accepted=True),
        "two are recorded": {"final b": final("b", attempts=((2, WON), (3, WON)), due=11)},
        "the accepted one is forgotten": {"final a": final(state="FAILED", attempts=((1, LOST),))},
        "another is kept": changed("final b", result="2"),
        "it comes from no handler": {"second start b": None},
    },
    "tokens_grow": {
        "they fall": {"final b": final("b", attempts=((3, LOST), (2, WON)), due=11)},
        "one is used again": {"final b": final("b", attempts=((3, LOST), (3, WON)), due=11)},
        "a lease is forgotten": {"final b": final("b", attempts=((3, WON),), due=11)},
        "two tasks of a root share one": {"c": start("a~~c", token=1)},
        "they fall within a root": {"c": submit("b~~c", at=20), "d": start("b~~c", 1, at=21)},
    },
    "stale_refused": {
        "after the lease was lost": changed("stale receipt b", accepted=True),
        "after a later start": changed("stale receipt b", accepted=True) | {"final b": None},
        "after a cancel": {"cancel": call("cancel", 1.02, 1.05)},
        "a refused one counts": changed("receipt a", accepted=False),
    },
    "at_most_once": {"it starts twice": changed("submit b", at_most_once=True)},
    "repeats_have_cause": {
        "twice under one lease": {"again": start(at=1.5)},
        "after a success": {"final b": final("b", attempts=((2, WON), (3, WON)), due=11)},
        "while it runs": {"final b": final("b", attempts=((2, None), (3, WON)), due=11)},
        "a lease is lost with no fault": {"fault": fault(50, 51)},
    },
    "linearizable": {"a stale read": {"get": call("get", 0.5, 0.6, "not_found")}},
    "ledger_exact": {
        "a payment is missing": {"posting": None, "balance": Balance(0)},
        "the key changes": {"again": Posting("other key", "b", 2, 5), "balance": Balance(10)},
        "the amount is wrong": changed("posting", amount=6),
        "a stale attempt writes last": changed("posting", token=2),
        "the balance is off": {"balance": Balance(10)},
    },
    "one_per_tick": {"the ticks are lost": changed("runs", runs=())},
    "no_overlap": {"the first ends after the second starts": {"end": receipt("s~1", at=2.5)}},
    "all_finish": {
        "a task is stuck running": {"final a": final(state="RUNNING", attempts=((1, None),))},
        "a task is stuck queued": {"final a": final(state="QUEUED", attempts=())},
        "a retry is a month away": {
            "final a": final(state="RETRYING", attempts=((1, FAILED),), due=30 * 86_400)
        },
    },
    "replicas_agree": {
        "one differs": changed("digests", digests={"n1": "abc", "n2": "abd", "n3": "abc"}),
        "one is silent": changed("digests", digests={"n1": "abc", "n2": "", "n3": "abc"}),
    },
    "one_owner": {
        "a slot has two": changed("owners", slots=((1, 0, 2049), (2, 2048, 4096))),
        "a slot has none": changed("owners", slots=((1, 0, 2048), (2, 2048, 4095))),
        "a task is in both halves": changed("owners", tasks=("a", "b", "a")),
        "a node has missed a split": {"old map": Owners("n2", ((1, 0, 4096),))},
    },
    "no_incidents": {"a node dies": {"death": Incident(us(3), "node1 died unasked")}},
}
DOUBTFUL = {
    "nothing_lost": {"final a": None},
    "all_finish": {"final a": None},
    "ledger_exact": {"balance": None},
    "stale_refused": {"stale receipt b": None},
    "faults_took_effect": {"missed": fault(20, 21, "delay", evidence="")},
}
ALLOWED = {
    "late within a fault and its recovery": (
        "on_time",
        {"first start b": start("b", 2, at=19.5, due=11), "second start b": None},
    ),
    "late because it was submitted late": (
        "on_time",
        {"submit a": submit(at=5), "start a": start(at=5.2)},
    ),
    "at the old time, if the reschedule is in doubt": (
        "never_early",
        {"move": call("reschedule", 0.3, 0.4, "unknown", due=5)},
    ),
    "at the old time, under a lease from before the reschedule": (
        "never_early",
        {"move": call("reschedule", 0.3, 0.4, due=5, shows=seen("RETRYING", 5, 4, token=1))},
    ),
    "a task that was in doubt runs": ("nothing_invented", {"submit a": submit(answer="unknown")}),
    "a task that was in doubt is absent": (
        "nothing_lost",
        {"c": submit("c", answer="unknown"), "end": Final("c", us(100), None)},
    ),
    "a task is not due yet": (
        "all_finish",
        {"c": submit("c", due=500), "end": final("c", "SCHEDULED", (), due=500)},
    ),
    "an accepted report is repeated": ("one_result", {"again": receipt(at=2)}),
}


# The others have test files of their own.
GENERAL = CHECKERS.keys() - {
    *OF_GRAPHS,
    *OF_LIMITS,
    *OF_ORDER,
    *OF_FUNCTIONS,
    "repeats_merge",
    "restores_complete",
}


def test_a_good_history_is_valid_by_every_checker_in_any_order():
    for events in (list(GOOD.values()), list(GOOD.values())[::-1]):
        verdicts = {name: finding.verdict for name, finding in check(events).items()}
        assert verdicts == dict.fromkeys(GENERAL, "valid")


@pytest.mark.parametrize(("checker", "case"), [(name, case) for name in BAD for case in BAD[name]])
def test_a_broken_promise_is_invalid(checker, case):
    findings = check(spoiled(BAD[checker][case]))
    assert findings[checker].verdict == "invalid"
    assert overall(findings.values()) == "invalid"


def test_every_checker_is_shown_a_history_that_it_does_not_pass():
    assert set(BAD) | set(DOUBTFUL) == GENERAL


@pytest.mark.parametrize("checker", DOUBTFUL)
def test_what_the_history_does_not_settle_is_unknown(checker):
    findings = check(spoiled(DOUBTFUL[checker]))
    assert findings[checker].verdict == "unknown"
    assert overall(findings.values()) == "unknown"


@pytest.mark.parametrize("case", ALLOWED)
def test_what_the_promises_allow_is_valid(case):
    checker, changes = ALLOWED[case]
    assert verdict_of(checker, spoiled(changes)) == "valid"


def test_a_run_in_which_nothing_happened_is_unknown():
    assert {finding.verdict for finding in check([]).values()} == {"unknown"}
    assert overall(check([Setup(optional=tuple(CHECKERS))]).values()) == "unknown"


def test_a_fault_that_missed_is_named_even_if_others_of_its_kind_hit():
    finding = check(spoiled({"missed": fault(20, 21, evidence="")}))["faults_took_effect"]
    assert (finding.verdict, finding.notes) == ("valid", ["no effect: kill-workers (worker1)"])


def test_an_optional_checker_is_left_out_only_if_it_has_nothing_to_judge():
    setup = {"setup": Setup(optional=("stale_refused",))}
    assert "stale_refused" not in check(spoiled(setup | {"stale receipt b": None}))
    accepted = changed("stale receipt b", accepted=True)
    assert verdict_of("stale_refused", spoiled(setup | accepted)) == "invalid"
