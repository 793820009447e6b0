"""Recording steps: fencing, repeats, progress, limits and deletion."""

import random

import pytest

from raftsched import limits
from raftsched.core.durable.commands import StepTry
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.queries import ReadJournal
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import DAY_US, SECOND_US
from raftsched.storage import keys
from tests.core.durable.rig import Functions
from tests.core.rig import TENANT


def record_steps(f, count, result=b""):
    for start in range(0, count, 500):
        numbers = range(start, min(start + 500, count))
        f.write_all([("s", number, StepTry(0, result)) for number in numbers])


def test_the_first_write_of_a_step_stands(f):
    f.step("charge", b"1")
    assert f.step("charge", b"2").result == b"1"
    assert f.fail("charge").result == b"1"
    f.step("charge", b"3", count=1)
    assert [(each.count, each.result) for each in f.entries()] == [(0, b"1"), (1, b"3")]


def test_a_stale_attempt_records_and_reads_nothing(f):
    stale = f.tokens["t"]
    f.lose_leases()
    assert f.step("a", token=stale).reason == "STALE_TOKEN"
    f.lease_all()
    assert f.step("a", token=stale).reason == "STALE_TOKEN"
    assert ReadJournal(TENANT, "t", stale, 0, 10).answer(f.store, 0).reason == "STALE_TOKEN"
    assert f.record().durable is None


def test_a_steps_failed_tries_survive_its_worker(f):
    f.step("one")
    f.fail("two", retry_after_us=SECOND_US)
    second = f.fail("two", failed_tries=2, retry_after_us=60 * SECOND_US)
    assert f.fail("two", failed_tries=2, retry_after_us=1).wake_us == second.wake_us
    f.lose_leases()
    f.lease_all()
    f.suspend(f.entries()[1])
    f.advance(59 * SECOND_US)
    assert f.lease_all() == []
    f.advance(SECOND_US)
    assert f.lease_all() == ["t"]
    assert f.journal() == ["one SUCCEEDED", "two PENDING"]
    assert (f.entries()[1].failed_tries, f.entries()[1].wake_us) == (2, 0)


def test_progress_gives_the_attempts_back_and_a_repeat_or_a_failed_try_does_not(f):
    for number in range(10):
        f.step("s", count=number)
        f.end(Outcome.FAILED) if number % 2 else f.lose_leases()
        f.advance(DAY_US)
        assert f.lease_all() == ["t"]
    for tries in range(1, 4):
        f.step("s")
        f.fail("stuck", failed_tries=tries, retry_after_us=0)
        f.end(Outcome.FAILED)
        f.advance(DAY_US)
        f.lease_all()
    assert f.state() is State.FAILED


@pytest.mark.parametrize(
    ("limit", "value", "result"), [("ENTRIES", 5, b""), ("BYTES", 5500, b"x" * 1000)]
)
def test_a_full_journal_refuses_new_entries_and_answers_for_old_ones(
    f, monkeypatch, limit, value, result
):
    monkeypatch.setattr(limits, f"MAX_JOURNAL_{limit}", value)
    record_steps(f, 5, result)
    refusal = f.step("more", result)
    assert (refusal.reason, f"{value} {limit.lower()}" in refusal.message) == ("JOURNAL_FULL", True)
    assert f.step("s", b"other").result == result
    f.end(Outcome.RESTARTED)
    f.lease_all()
    assert f.step("more", result).status.name == "SUCCEEDED"


def test_a_journal_is_read_in_pages(f):
    record_steps(f, 25)
    counts, position = [], 0
    for _ in range(3):
        page = ReadJournal(TENANT, "t", 0, position, 10).answer(f.store, 0)
        counts, position = counts + [each.count for each in page.entries], page.next_position
    assert (counts, position) == (list(range(25)), 0)


@pytest.mark.parametrize(("steps", "least_entries"), [(10, 0), (2000, 7)])
@pytest.mark.parametrize("outcome", [Outcome.SUCCEEDED, Outcome.FAILED_PERMANENTLY])
def test_a_journal_is_deleted_with_its_task_in_bounded_steps(f, outcome, steps, least_entries):
    f.is_audited = False
    record_steps(f, steps)
    f.signal("unreceived", b"x")
    f.end(outcome)
    if outcome is Outcome.SUCCEEDED:
        f.advance(31 * DAY_US)
    else:
        f.change(Operation.PURGE)
    f.audit()
    assert least_entries <= f.run_jobs() <= 2 * least_entries
    assert (f.state(), f.rows_beside_tasks()) == (None, [])
    f.audit()


def test_starting_afresh_forgets_the_journal_and_keeps_the_unreceived_signals():
    f = Functions()
    f.begin(payload=b"0" * 5000)
    record_steps(f, 600)
    f.signal("news", b"a")
    first_key = f.seen().idempotency_key
    f.end(Outcome.RESTARTED, result=b"1")
    assert f.lease_all() == ["t"]
    record = f.record()
    assert (record.payload, record.generation, record.attempt, f.entries()) == (b"1", 2, 1, [])
    assert f.seen().idempotency_key != first_key
    f.step("s", b"new", count=599)  # The old entry of this name is still being deleted.
    assert f.run_jobs() > 0
    assert f.step("s", b"again", count=599).result == b"new"
    assert f.receive("news").result == b"a"
    assert f.submit(payload=b"0" * 5000).created is False
    assert f.submit(payload=b"other").reason == "ALREADY_EXISTS"


def test_a_function_may_start_afresh_with_a_large_payload(f):
    f.step("s")
    f.end(Outcome.RESTARTED, result=b"1" * 5000)
    assert f.record().payload == f.store.get(keys.payload(keys.task(TENANT, "t"), 2)) == b"1" * 5000


def test_a_task_that_makes_no_durable_call_stores_nothing_more(f):
    f.end()
    assert (f.record().durable, f.rows_beside_tasks()) == (None, [])


def test_a_replacement_waits_for_a_sleeping_function_and_gets_its_own_journal(f):
    f.suspend(f.sleep(DAY_US))
    f.submit(payload=b"new", replace=True)
    f.signal("news", b"a")
    assert (f.record().payload, f.journal()) == (b"", ["sleep PENDING"])
    f.advance(DAY_US)
    f.lease_all()
    f.end()
    f.lease_all()
    assert (f.record().payload, f.journal()) == (b"new", [])
    assert f.receive("news").result == b"a"


def test_the_replacement_of_a_finished_task_gets_none_of_its_signals(f):
    f.signal("approval")
    f.end()
    f.submit(replace=True)
    assert (f.record().durable.signals, f.rows_beside_tasks()) == (0, [])


def test_positions_behave_as_sets():
    rng = random.Random(1)
    for _ in range(500):
        base = rng.choice([1, 10**12])
        one = {base + rng.randrange(40) for _ in range(rng.randrange(8))}
        other = {base + rng.randrange(20, 90) for _ in range(rng.randrange(8))}
        for a, b in (one, other), (other, one):
            left, right, end = Positions.of(a), Positions.of(b), base + rng.randrange(-5, 99)
            assert (set(left), len(left)) == (a, len(a))
            assert left | right == Positions.of(a | b)
            assert left & right == Positions.of(a & b)
            assert left - right == Positions.of(a - b)
            assert left.below(end) == Positions.of({each for each in a if each < end})
    assert not Positions.of([1]) & Positions.of([10**15])
