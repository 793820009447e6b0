"""Sleeps, signals, and what the other operations do to a suspended task."""

import pytest

from raftsched import limits
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import DAY_US, HOUR_US, MAX_RECORDED_ATTEMPTS, SECOND_US
from raftsched.storage import keys
from tests.core.durable.rig import Functions
from tests.core.rig import START_US, plan_grant


def test_a_sleep_ends_at_the_time_of_its_first_write_and_spends_no_attempt(f):
    first = f.sleep(DAY_US)
    f.advance(HOUR_US)
    assert f.sleep(DAY_US).wake_us == first.wake_us
    f.suspend(first)
    assert (f.state(), f.record().due_us) == (State.SCHEDULED, first.wake_us)
    f.advance(23 * HOUR_US)
    assert f.lease_all() == ["t"]
    assert (f.journal(), f.record().attempt) == (["sleep SUCCEEDED"], 1)


@pytest.mark.parametrize("is_forced", [False, True], ids=["cancelled", "forced and retried"])
def test_a_sleep_that_an_early_lease_ended_lasts_though_that_lease_is_revoked(f, is_forced):
    f.suspend(sleep := f.sleep(SECOND_US))
    f.advance(SECOND_US)
    f.now_us = sleep.wake_us - 40_000  # A leader fires and leases this far ahead.
    f.apply(plan_grant(f.store, sleep.wake_us // 1000 + 1, 1))
    assert f.journal() == ["sleep SUCCEEDED"]
    f.change(Operation.CANCEL, force=is_forced)
    f.lose_leases()
    if is_forced:
        f.change(Operation.RETRY)
    assert f.lease_all() == ["t"]
    assert f.now_us < f.record().due_us == sleep.wake_us


def test_history_and_logs_stay_bounded_over_many_suspensions(f):
    for count in range(3 * MAX_RECORDED_ATTEMPTS):
        f.end(Outcome.SUSPENDED, waits_for=(f.sleep(SECOND_US, count).position,), log="line")
        f.advance(SECOND_US)
        f.lease_all()
    logs = [key for key, _ in f.store.freeze() if key.startswith(keys.LOGS)]
    assert len(logs) < len(f.record().attempts) == MAX_RECORDED_ATTEMPTS


def test_signals_are_received_in_order_by_name_each_once():
    f = Functions()
    f.submit()
    for name, payload in ("a", b"1"), ("b", b"2"), ("a", b"3"):
        f.signal(name, payload)
    f.lease_all()
    asked = ("a", 0), ("a", 0), ("a", 1), ("b", 0)
    assert [f.receive(name, count=count).result for name, count in asked] == [
        b"1",
        b"1",
        b"3",
        b"2",
    ]
    assert f.receive("a", 0, count=2).status.name == "TIMED_OUT"


def test_a_signal_wakes_only_the_task_that_waits_for_its_name(f):
    f.suspend(f.receive("approval"))
    f.signal("other")
    assert f.state() is State.WAITING
    f.signal("approval", b"true")
    assert f.lease_all() == ["t"]
    assert (f.entries()[0].result, f.record().durable.signals) == (b"true", 1)


def test_a_signal_between_the_write_and_the_suspension_is_not_missed(f):
    entry = f.receive("approval")
    f.signal("approval", b"true")
    f.suspend(entry)
    assert (f.lease_all(), f.entries()[0].result) == (["t"], b"true")


@pytest.mark.parametrize("is_suspended", [True, False])
@pytest.mark.parametrize(("late_us", "status", "left"), [(0, "SUCCEEDED", 0), (1, "TIMED_OUT", 1)])
def test_a_signal_that_races_a_timeout_is_received_or_still_there(
    f, is_suspended, late_us, status, left
):
    entry = f.receive("approval", HOUR_US)
    if is_suspended:
        f.suspend(entry)
    f.now_us = entry.wake_us + late_us - 1000
    f.signal("approval")
    f.advance(DAY_US)
    f.lease_all()
    assert (f.receive("approval").status.name, f.record().durable.signals) == (status, left)


def test_a_repeated_signal_is_stored_once_and_is_accepted_even_after_the_end(f):
    for _ in range(2):
        assert f.signal("a", request_id="r") == f.signal("a", signal_id="event") == ""
    f.end()
    assert f.signal("a", request_id="r") == ""
    f.advance(29 * DAY_US)
    assert (f.signal("a", signal_id="event"), f.record().durable.signals) == ("", 2)
    assert f.signal("b", signal_id="event") == f.signal("a") == "TASK_FINISHED"
    assert f.signal("a", id="nobody") == "NOT_FOUND"


@pytest.mark.parametrize(("limit", "value"), [("SIGNALS", 2), ("BYTES", 25)])
def test_a_full_mailbox_takes_only_a_signal_that_is_awaited(f, monkeypatch, limit, value):
    monkeypatch.setattr(limits, f"MAX_MAILBOX_{limit}", value)
    assert [f.signal("a", b"x" * 10) for _ in range(3)] == ["", "", "MAILBOX_FULL"]
    f.suspend(f.receive("b"))
    assert f.signal("b", b"x" * 10) == ""


def test_the_first_of_several_waits_wakes_the_task(f):
    f.suspend(f.sleep(DAY_US), f.receive("a"), f.receive("b", HOUR_US))
    f.advance(HOUR_US)
    f.lease_all()
    assert f.journal() == ["sleep PENDING", "a PENDING", "b TIMED_OUT"]


def test_a_paused_task_keeps_its_wait_and_stays_paused_when_that_ends(f):
    f.suspend(f.receive("a"))
    assert f.change(Operation.PAUSE).state is State.PAUSED
    assert f.change(Operation.RESUME).state is State.WAITING
    f.change(Operation.PAUSE)
    f.signal("a")
    assert (f.state(), f.journal()) == (State.PAUSED, ["a SUCCEEDED"])
    assert f.change(Operation.RESUME).state is State.QUEUED


@pytest.mark.parametrize("delay_us", [SECOND_US, 5 * DAY_US])
def test_a_reschedule_moves_the_end_of_the_wait(f, delay_us):
    f.suspend(f.sleep(DAY_US), f.receive("a", 2 * DAY_US))
    f.change(Operation.RESCHEDULE, due_us=-delay_us)
    f.advance(delay_us - SECOND_US)
    assert f.lease_all() == []
    f.advance(SECOND_US)
    assert (f.lease_all(), f.journal()[0]) == (["t"], "sleep SUCCEEDED")


def test_a_signal_that_was_too_late_is_first_once_the_timeout_is_moved(f):
    f.suspend(f.receive("a", HOUR_US))
    f.change(Operation.PAUSE)
    f.advance(DAY_US)
    f.signal("a", b"1")
    f.change(Operation.RESCHEDULE, due_us=-HOUR_US)
    f.signal("a", b"2")
    assert (f.entries()[0].result, f.record().durable.signals) == (b"1", 1)


def test_a_sleeping_task_is_indexed_exactly_like_a_pending_one(f):
    """A leader holds only indexes in memory, so a sleeper then costs it no more."""

    def indexes(partition):
        rows = partition.store.freeze()
        kinds = keys.TIMERS, keys.READY, keys.SESSIONS, keys.DEADLINES, keys.PENDING_WORK, keys.ASKS
        return [(key[:1], len(value)) for key, value in rows if key.startswith(kinds)]

    f.step("a", b"x" * 1000)
    f.suspend(f.sleep(DAY_US))
    plain = Functions()
    plain.submit(due_us=-DAY_US)
    assert indexes(f) == indexes(plain) != []


def test_a_wait_without_a_limit_cannot_be_rescheduled(f):
    f.suspend(f.receive("a"))
    assert f.change(Operation.RESCHEDULE).reason == "WRONG_STATE"


def test_the_start_deadline_no_longer_applies_once_there_is_an_entry():
    f = Functions()
    f.begin(expires_us=START_US + HOUR_US)
    scheduled_us = f.record().scheduled_us
    f.suspend(f.sleep(DAY_US))
    f.advance(DAY_US)
    assert (f.lease_all(), f.record().scheduled_us) == (["t"], scheduled_us)


def test_an_at_most_once_task_is_not_started_again_by_a_suspension():
    f = Functions()
    f.begin(at_most_once=True)
    f.suspend(f.sleep(SECOND_US))
    assert (f.state(), "at-most-once" in f.record().error) == (State.FAILED, True)


@pytest.mark.parametrize("positions", [(), (7,), (-1,)])
def test_a_suspension_on_no_entry_is_a_dead_letter_and_not_a_hang(f, positions):
    f.end(Outcome.SUSPENDED, waits_for=positions)
    assert f.state() is State.FAILED
