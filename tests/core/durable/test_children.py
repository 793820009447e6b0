"""Starting and joining children, and the cancels and retries that reach them."""

import pytest

from raftsched import limits
from raftsched.core.durable.commands import Begin, ConfirmChild, StepTry
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import FINISHED, Outcome, State
from raftsched.core.workflows.links import Ending
from raftsched.limits import DAY_US
from raftsched.storage import keys
from tests.core.durable.rig import Functions, child
from tests.core.rig import plan_grant

anywhere = pytest.mark.parametrize("id", ["t~~near", "far"])


def tell_of_cancel(f, name="next"):
    assert f.record().durable.is_cancel_pending
    return f.write(name, StepTry(0), is_cancelled=True)


@anywhere
def test_a_child_is_made_once_and_its_result_outlives_it(f, id):
    start = child(id, retention_us=0)
    entry = f.start(start)
    f.suspend(f.join([entry]))
    assert (f.state(), f.lease_all()) == (State.WAITING, [id])
    f.end(id=id, result=b"7")
    f.deliver(times=2)
    f.advance(DAY_US)
    assert (f.state(id), f.lease_all()) == (None, ["t"])
    assert f.journal() == ["child SUCCEEDED", "join SUCCEEDED"]
    assert (f.start(start).result, f.state(id)) == (b"7", None)


def test_a_start_that_is_cut_short_is_completed_without_a_second_child(f):
    start = child("far", retention_us=0)
    reserved = f.write("child", start)
    f.make(reserved, start)
    f.lease_all()
    f.end(id="far", result=b"7")
    f.lose_leases()
    f.advance(DAY_US)
    f.lease_all()
    assert (f.start(start).status.name, f.state("far")) == ("STARTED", None)
    f.deliver()
    assert f.entries()[0].result == b"7"


@anywhere
def test_an_id_with_other_content_is_refused_and_one_with_the_same_is_shared(f, id):
    f.begin("t~~other")
    f.start(child(id, b"1"), id="t~~other")
    refused, shared = f.start(child(id, b"2")), f.start(child(id, b"1"), count=1)
    assert refused.error == f"task {id!r} already exists with other content"
    assert f.join([refused]).reason == "INVALID_ARGUMENT"
    f.suspend(f.join([shared]))
    f.change(Operation.CANCEL)
    f.deliver()
    assert f.state(id) is State.QUEUED  # It belongs to the parent that made it.


def test_a_join_wakes_its_task_once_all_have_ended_and_keeps_their_errors(f):
    entries = [f.start(count=count) for count in range(3)]
    f.suspend(f.join(entries[:2]))
    f.lease_all()
    f.end(Outcome.FAILED_PERMANENTLY, entries[0].child.id, error="out of stock")
    assert f.state() is State.WAITING
    f.end(id=entries[1].child.id)
    assert f.state() is State.QUEUED
    assert f.journal() == ["child FAILED", "child SUCCEEDED", "child STARTED", "join FAILED"]
    assert f.entries()[0].error == "out of stock"


def test_an_end_between_the_join_and_the_suspension_is_not_missed(f):
    join = f.join([entry := f.start()])
    f.lease_all()
    f.end(id=entry.child.id)
    f.suspend(join)
    assert (f.state(), f.journal()[1]) == (State.QUEUED, "join SUCCEEDED")


def test_a_failure_that_the_function_has_seen_stays_when_the_child_is_replayed(f):
    entry = f.start()
    f.lease_all()
    f.end(Outcome.FAILED_PERMANENTLY, entry.child.id)
    f.change(Operation.REPLAY, entry.child.id)
    f.lease_all()
    f.end(id=entry.child.id)
    assert f.journal() == ["child FAILED"]


def test_a_result_that_does_not_fit_in_the_journal_is_an_error(f, monkeypatch):
    monkeypatch.setattr(limits, "MAX_JOURNAL_BYTES", 1000)
    entry = f.start()
    f.lease_all()
    f.end(id=entry.child.id, result=b"x" * 1000)
    assert "does not fit" in f.entries()[0].error


@anywhere
def test_a_cancel_reaches_the_children_and_lets_the_function_compensate(f, id):
    f.step("charge")
    entry = f.start(child(id))
    f.suspend(f.join([entry]))
    assert f.change(Operation.CANCEL).state is State.QUEUED
    f.deliver(times=2)
    assert (f.state(id), f.lease_all()) == (State.CANCELLED, ["t"])
    assert f.join([entry]).status.name == "CANCELLED"
    refund = f.start(count=1)
    f.suspend(f.join([refund], count=1))
    f.change(Operation.CANCEL)  # A second cancel does not interrupt the compensation.
    assert f.lease_all() == [refund.child.id]
    f.end(id=refund.child.id)
    f.lease_all()
    f.end(result=b"ignored")
    assert (f.state(), f.record().result, f.record().error) == (State.CANCELLED, b"", "")


def test_a_cancelled_attempt_records_the_step_that_was_running_and_begins_nothing(f):
    f.step("reserve")
    f.change(Operation.CANCEL)
    assert f.lease_all() == []
    assert f.step("charge").status.name == "SUCCEEDED"
    assert f.start().reason == f.sleep(1).reason == "STALE_TOKEN"
    assert not f.report(f.tokens["t"], Outcome.CANCELLED)
    assert f.step("late").reason == "STALE_TOKEN"
    assert f.lease_all() == ["t"]
    tell_of_cancel(f, "ship")
    assert f.write("child", child(), is_cancelled=True).child is None
    f.end(Outcome.CANCELLED)
    assert f.journal()[1:] == ["charge SUCCEEDED", "ship CANCELLED", "child CANCELLED"]
    assert f.state() is State.CANCELLED


def test_only_a_task_that_is_being_cancelled_records_a_cancel(f):
    assert f.write("a", StepTry(0), is_cancelled=True).reason == "INVALID_ARGUMENT"


def test_a_task_that_has_begun_may_record_its_first_step_and_compensate(f):
    f.write("", Begin())
    assert f.entries() == []
    assert f.change(Operation.CANCEL).state is not State.CANCELLED
    assert f.write("", Begin()).reason == "STALE_TOKEN"
    f.step("first", b"done")
    assert [each.result for each in f.entries()] == [b"done"]


def test_a_task_that_has_started_afresh_has_not_begun(f):
    f.write("", Begin())
    f.end(Outcome.RESTARTED)
    assert f.change(Operation.CANCEL).state is State.CANCELLED


def test_a_task_without_entries_is_cancelled_at_once(f):
    f.signal("a")
    assert f.change(Operation.CANCEL).state is State.CANCELLED
    assert f.step("late").reason == "STALE_TOKEN"


@pytest.mark.parametrize(("force", "state"), [(False, State.QUEUED), (True, State.CANCELLED)])
def test_force_ends_a_function_and_its_children_without_compensation(f, force, state):
    entry = f.start(child("far"))
    f.suspend(f.receive("a"))
    f.lease_all()
    f.suspend(f.sleep(DAY_US, id=entry.child.id), id="far")
    f.change(Operation.CANCEL, force=force)
    f.deliver()
    assert f.state() is f.state("far") is state


def test_a_cancel_that_overtakes_a_start_leaves_a_cancelled_child_that_a_retry_runs(f):
    reserved = f.write("child", start := child("far"))
    f.change(Operation.CANCEL, force=True)
    f.deliver()
    f.make(reserved, start)
    assert f.write("child", ConfirmChild(None)).reason == "STALE_TOKEN"
    f.deliver()
    assert (f.state("far"), f.record("far").attempts) == (State.CANCELLED, ())
    assert f.entries()[0].child.ending is Ending.CANCELLED

    f.report(f.record().attempts[-1].token, Outcome.CANCELLED, "t")
    f.change(Operation.RETRY)
    f.run_jobs()
    f.deliver()
    f.make(reserved, start)  # A late repeat must not cancel it again.
    assert f.state("far") not in FINISHED and f.journal() == ["child STARTED"]


def test_the_end_of_one_of_10_000_children_writes_little():
    f = Functions()
    f.begin()
    f.is_audited = False
    starts = [("child", count, child()) for count in range(10_000)]
    entries = [each for at in range(0, 10_000, 200) for each in f.write_all(starts[at : at + 200])]
    f.suspend(f.join(entries))
    [[[(key, record)]]] = f.apply(plan_grant(f.store, f.now_us // 1000, 1))
    before = dict(f.store.freeze())
    assert f.report(record.attempts[-1].token, Outcome.SUCCEEDED, keys.id_of(key))
    written = [value for key, value in f.store.freeze() if before.get(key) != value]
    assert sum(map(len, written)) < 5000
    assert (f.state(), f.record().durable.unfinished_children) == (State.WAITING, 9999)


def test_many_children_are_cancelled_in_bounded_steps_even_if_the_task_is_swept():
    f = Functions()
    f.begin(retention_us=0)
    f.is_audited = False
    entries = f.write_all([("child", count, child()) for count in range(600)])
    f.suspend(f.join(entries))
    f.change(Operation.CANCEL, force=True)
    f.advance(1000)
    f.audit()
    assert f.run_jobs() > 5
    assert {f.state(each.child.id) for each in entries} == {State.CANCELLED}
    assert f.state() is None
    f.audit()


@anywhere
@pytest.mark.parametrize("is_replayed_first", [False, True])
def test_a_replay_goes_on_from_the_failed_child(f, id, is_replayed_first):
    caught, uncaught = f.start(), f.start(child(id), count=1)
    f.lease_all()
    for each in caught, uncaught:
        f.end(Outcome.FAILED_PERMANENTLY, each.child.id)
    f.deliver()
    f.join([caught])
    f.join([uncaught], count=1)
    f.end(Outcome.FAILED_PERMANENTLY)
    if is_replayed_first:
        f.change(Operation.REPLAY, id)
    f.change(Operation.REPLAY)
    f.deliver(times=2)
    assert sorted(f.lease_all()) == sorted(["t", id])
    f.suspend(f.join([uncaught], count=1))
    f.end(id=id)
    f.deliver()
    assert f.journal() == ["child FAILED", "child SUCCEEDED", "join FAILED", "join SUCCEEDED"]


@anywhere
def test_a_replay_does_not_hang_on_a_child_that_has_been_purged(f, id):
    entry = f.start(child(id))
    f.lease_all()
    f.end(Outcome.FAILED_PERMANENTLY, id)
    f.deliver()
    f.join([entry])
    f.end(Outcome.FAILED_PERMANENTLY)
    f.change(Operation.PURGE, id)
    f.change(Operation.REPLAY)
    f.deliver()
    assert f.entries()[0].error == "it no longer exists"
