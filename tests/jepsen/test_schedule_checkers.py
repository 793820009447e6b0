import pytest
from msgspec.structs import replace

from jepsen.checkers import CHECKERS, Index, Verdict
from jepsen.history import Answer, Declared, Listed, Occurrence, Receipt, Requested, Skipped, Start
from raftsched.client.enums import Outcome, RunCause

S = 1_000_000
DECLARED = Declared("s", 0, Answer.OK, first_us=S, last_us=4 * S, every_us=S, may_overlap=False)
RUNS = Occurrence("s~1", S), Occurrence("s~4", 4 * S)
LISTED = Listed("s", RUNS, (Skipped(2 * S, 3 * S, 2),))
WORK = [
    Start("s~1", 1, S, S),
    Receipt("s~1", 1, Outcome.SUCCEEDED, True, 3 * S + 5),
    Start("s~4", 2, 4 * S, 4 * S),
]


def verdict(checker, *events):
    return CHECKERS[checker](Index(events)).verdict


@pytest.mark.parametrize("checker", ["one_per_tick", "no_overlap"])
def test_a_sound_history_is_valid(checker):
    assert verdict(checker, DECLARED, LISTED, *WORK) is Verdict.VALID


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([replace(LISTED, skips=())], id="lost"),
        pytest.param([replace(LISTED, runs=(*RUNS, Occurrence("s~again", S)))], id="doubled"),
        pytest.param([replace(LISTED, runs=(*RUNS, Occurrence("s~2", 2 * S)))], id="both"),
        pytest.param([replace(LISTED, runs=(*RUNS, Occurrence("s~x", S + 1)))], id="invented"),
        pytest.param([replace(LISTED, skips=(Skipped(2 * S, 3 * S, 5),))], id="miscounted"),
        pytest.param([Listed("s", exists=False)], id="gone"),
        pytest.param([LISTED, Start("s~9", 3, 9 * S, 9 * S)], id="unlisted"),
        pytest.param([LISTED, Start("s~4", 2, 4 * S - 1, 0)], id="early"),
    ],
)
def test_a_tick_that_is_not_accounted_for_once_is_caught(events):
    assert verdict("one_per_tick", DECLARED, *events) is Verdict.INVALID


@pytest.mark.parametrize(
    ("answer", "created_us", "expected"),
    [
        (Answer.UNKNOWN, 3 * S, Verdict.VALID),
        (Answer.UNKNOWN, 2 * S, Verdict.INVALID),
        (Answer.OK, 3 * S, Verdict.INVALID),
    ],
)
def test_only_a_call_that_was_not_answered_may_create_its_schedule_late(
    answer, created_us, expected
):
    listed = Listed("s", RUNS[1:], created_us=created_us)
    assert verdict("one_per_tick", replace(DECLARED, answer=answer), listed) is expected


@pytest.mark.parametrize(
    "asked",
    [
        Requested("s", Answer.OK, RunCause.TRIGGER),
        Requested("s", Answer.OK, RunCause.BACKFILL, 2 * S, 2 * S),
    ],
)
@pytest.mark.parametrize(
    ("answer", "allowed"), [(Answer.OK, {1}), (Answer.UNKNOWN, {0, 1}), (Answer.NOT_DONE, {0})]
)
def test_a_trigger_or_backfill_makes_its_runs_once(asked, answer, allowed):
    def is_valid(count):
        extra = (Occurrence(f"s~extra{n}", 2 * S, asked.cause) for n in range(count))
        events = DECLARED, replace(asked, answer=answer), replace(LISTED, runs=(*RUNS, *extra))
        return verdict("one_per_tick", *events) is Verdict.VALID

    assert {count for count in range(3) if is_valid(count)} == allowed


def test_a_backfilled_run_may_come_after_a_later_tick_but_not_beside_it():
    listed = replace(LISTED, runs=(*RUNS, Occurrence("s~old", 2 * S, RunCause.BACKFILL)))
    events = DECLARED, listed, *WORK, Start("s~old", 3, 5 * S, 2 * S)
    assert verdict("no_overlap", *events) is Verdict.VALID
    unfinished = Receipt("s~4", 2, Outcome.SUCCEEDED, True, 6 * S)
    assert verdict("no_overlap", *events, unfinished) is Verdict.INVALID


def test_a_schedule_that_was_not_read_is_in_doubt():
    assert verdict("one_per_tick", DECLARED) is Verdict.UNKNOWN


@pytest.mark.parametrize(
    "event", [Start("s~1", 3, 5 * S, S), Receipt("s~1", 1, Outcome.FAILED, True, 4 * S + 1)]
)
def test_an_overlap_is_caught_unless_it_is_allowed(event):
    assert verdict("no_overlap", DECLARED, LISTED, *WORK, event) is Verdict.INVALID
    allowed = replace(DECLARED, may_overlap=True)
    assert verdict("no_overlap", allowed, LISTED, *WORK, event) is Verdict.UNKNOWN


def test_a_handler_that_runs_on_without_its_lease_is_no_overlap():
    stale = Receipt("s~1", 1, Outcome.SUCCEEDED, False, 5 * S)
    assert verdict("no_overlap", DECLARED, LISTED, *WORK, stale) is Verdict.VALID
