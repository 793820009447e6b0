import pytest

from raftsched import limits
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import DAY_US, HOUR_US, SECOND_US
from raftsched.storage import keys
from tests.core.rig import START_US


@pytest.mark.parametrize(
    ("options", "waits_s"),
    [
        ({}, [1, 2, 4]),
        ({"max_attempts": 1}, []),
        ({"doubling_backoff": False}, [1, 1, 1]),
        ({"max_attempts": 5, "max_retry_delay_us": 3 * SECOND_US}, [1, 2, 3, 3]),
    ],
)
@pytest.mark.parametrize("failure", [Outcome.FAILED, Outcome.TIMED_OUT])
def test_failures_back_off_until_the_task_is_a_dead_letter(partition, options, waits_s, failure):
    partition.submit(retry_jitter=0, **options)
    for wait_s in waits_s:
        partition.run(failure, error="boom")
        partition.advance(wait_s * SECOND_US - 1000)
        assert (partition.state(), partition.lease()) == (State.RETRYING, [])
        partition.advance(1000)
    partition.run(failure, error="last")
    record = partition.record()
    assert (record.state, record.error) == (State.FAILED, "last")
    assert [attempt.number for attempt in record.attempts] == list(range(1, len(waits_s) + 2))


def test_a_permanent_error_skips_the_retries(partition):
    partition.submit()
    partition.run(Outcome.FAILED_PERMANENTLY)
    assert partition.state() is State.FAILED


def test_snoozing_and_releasing_spend_no_attempt_and_the_record_stays_bounded(partition):
    partition.submit(max_attempts=1)
    for _ in range(limits.MAX_RECORDED_ATTEMPTS):
        partition.run(Outcome.RELEASED)
        partition.run(Outcome.SNOOZED, snooze_us=HOUR_US)
        assert partition.state() is State.SCHEDULED
        partition.advance(HOUR_US)
    partition.run(Outcome.SUCCEEDED)
    numbers = [attempt.number for attempt in partition.record().attempts]
    assert numbers == [1] * limits.MAX_RECORDED_ATTEMPTS


def test_lost_leases_count_apart_from_failures(partition):
    partition.submit(max_attempts=1)
    for expected in State.QUEUED, State.QUEUED, State.FAILED:
        partition.lease()
        partition.lose_leases()
        assert partition.state() is expected
    assert partition.record().error.startswith("lost lease 3")


@pytest.mark.parametrize("setback", [Outcome.FAILED, Outcome.SNOOZED, Outcome.LEASE_LOST, None])
def test_an_at_most_once_task_never_starts_twice(partition, setback):
    partition.submit(at_most_once=True)
    partition.run(Outcome.RELEASED)
    [token] = partition.lease()
    partition.report(token, setback) if setback else partition.lose_leases()
    assert partition.state() is State.FAILED


def test_only_the_live_token_is_accepted(partition):
    partition.submit()
    [old] = partition.lease()
    partition.lose_leases()
    assert not partition.report(old, Outcome.SUCCEEDED)
    [new] = partition.lease()
    assert START_US < old < new < 2**53
    assert not partition.report(old, Outcome.SUCCEEDED, result=b"old")
    assert not partition.report(new, Outcome.SUCCEEDED, id="other")
    assert partition.report(new, Outcome.SUCCEEDED, result=b"new")
    assert not partition.report(new, Outcome.FAILED)
    assert partition.record().result == b"new"


def test_a_repeated_failure_counts_once(partition):
    partition.submit()
    [token] = partition.lease()
    assert partition.report(token, Outcome.FAILED) and partition.report(token, Outcome.FAILED)
    assert partition.record().failures == 1


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_task_that_has_not_started_by_its_deadline_expires(partition, is_paused):
    partition.submit(expires_us=START_US + SECOND_US)
    if is_paused:
        partition.change(Operation.PAUSE)
    partition.advance(SECOND_US)
    assert partition.state() is not State.EXPIRED
    partition.advance(1000)
    assert partition.state() is State.EXPIRED


def test_no_lease_is_granted_past_the_deadline_even_before_the_sweep(partition):
    partition.submit(expires_us=START_US + SECOND_US)
    partition.now_us += SECOND_US + 1
    assert (partition.lease(), partition.state()) == ([], State.EXPIRED)


@pytest.mark.parametrize(
    ("outcome", "state"), [(Outcome.SUCCEEDED, State.SUCCEEDED), (Outcome.FAILED, State.EXPIRED)]
)
def test_a_deadline_lets_a_running_attempt_finish_but_not_retry(partition, outcome, state):
    partition.submit(expires_us=START_US + SECOND_US)
    [token] = partition.lease()
    partition.advance(HOUR_US)
    assert partition.report(token, outcome)
    assert partition.state() is state


def test_a_sweep_leaves_nothing_but_the_counters_and_dead_letters(partition):
    partition.submit(labels=(("user", "7"),))
    partition.change(Operation.CANCEL)
    partition.advance(30 * DAY_US - 1000)
    assert partition.state() is State.CANCELLED
    partition.advance(1000)
    left = [key for key, _ in partition.store.freeze() if key != keys.INDEXING]
    assert [key[:1] for key in left] == [b"n", b"y"]  # and the usage
    partition.submit()
    partition.run(Outcome.FAILED_PERMANENTLY)
    partition.advance(1000 * DAY_US)
    assert partition.state() is State.FAILED


def test_a_task_that_is_run_again_is_not_swept_by_its_old_retention(partition):
    partition.submit(retention_us=HOUR_US)
    partition.run(Outcome.SUCCEEDED)
    partition.change(Operation.RETRY)
    partition.advance(2 * HOUR_US)
    assert partition.state() is State.QUEUED
