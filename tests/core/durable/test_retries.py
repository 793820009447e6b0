"""What a retry or a replay keeps of a journal."""

import random

import pytest
from msgspec import structs

from raftsched.core.durable import journal
from raftsched.core.durable.commands import StepTry
from raftsched.core.durable.records import Entry, decode_entry
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import DAY_US, HOUR_US, SECOND_US
from tests.core.durable.rig import Functions, child


def test_a_replay_forgets_the_failure_that_ended_the_task_and_keeps_one_that_was_caught(f):
    f.step("charge")
    caught = f.fail("ship")
    f.fail("refund")
    f.write("beside it", StepTry(0), known=[caught.position])
    f.end(Outcome.FAILED_PERMANENTLY)
    f.change(Operation.REPLAY)
    assert f.journal() == ["charge SUCCEEDED", "ship FAILED", "beside it SUCCEEDED"]


def test_a_refund_keeps_its_failure_though_the_clocks_say_that_it_began_earlier(f):
    failed = f.fail("ship")
    refund = f.write("refund", StepTry(SECOND_US), known=[failed.position])
    assert refund.started_us < failed.ended_us
    f.end(Outcome.FAILED_PERMANENTLY)
    f.change(Operation.REPLAY)
    assert f.journal() == ["ship FAILED", "refund SUCCEEDED"]


def test_a_task_that_succeeded_runs_again_from_the_top_with_new_children(f):
    first = f.start()
    f.end()
    f.change(Operation.RETRY)
    f.lease_all()
    assert f.journal() == []
    assert f.start().child.id != first.child.id


@pytest.mark.parametrize(("label", "kept"), [("a", 0), ("b", 1), ("a#2", 2), ("c#1", 3)])
def test_a_retry_from_a_step_forgets_it_and_all_after_it(f, label, kept):
    for name, count in ("a", 0), ("b", 0), ("a", 1), ("c#1", 0):
        f.step(name, count=count)
    f.end(Outcome.FAILED_PERMANENTLY)
    before = f.entries()
    assert f.change(Operation.RETRY, from_step=label).record.durable.entries == kept
    assert f.entries() == before[:kept]


@pytest.mark.parametrize("label", ["b", "a#2", "a#0", "a#" + "9" * 30])
def test_a_retry_from_an_unknown_step_changes_nothing(f, label):
    f.step("a")
    assert f.change(Operation.RETRY, from_step="a").reason == "WRONG_STATE"
    f.end()
    assert f.change(Operation.RETRY, from_step=label).reason == "UNKNOWN_STEP"
    assert (f.state(), f.journal()) == (State.SUCCEEDED, ["a SUCCEEDED"])


def test_a_long_journal_is_cut_at_once(f):
    f.write_all([("s", count, StepTry(0, b"old")) for count in range(600)])
    f.end()
    f.change(Operation.RETRY, from_step="s#3")
    f.lease_all()
    f.step("s", b"new", count=599)
    for _ in range(2):
        assert [each.result for each in f.entries()] == [b"old", b"old", b"new"]
        f.run_jobs()


def cancel_asleep(f):
    f.step("charge")
    f.suspend(sleep := f.sleep(DAY_US))
    f.change(Operation.CANCEL)
    f.lease_all()
    assert f.sleep(DAY_US).status.name == "CANCELLED"
    return sleep


def test_a_retry_undoes_a_cancel_that_nothing_compensated(f):
    sleep = cancel_asleep(f)
    f.end(Outcome.CANCELLED)
    f.change(Operation.RETRY)
    assert (f.entries()[1], f.record().durable.is_cancelling) == (
        structs.replace(sleep, token=f.tokens["t"]),
        False,
    )


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_retry_of_a_cancelled_task_keeps_a_failure_that_it_had_caught(f, is_asleep):
    f.fail("charge")
    if is_asleep:
        f.suspend(f.sleep(DAY_US))
    f.change(Operation.CANCEL)
    f.lose_leases()
    f.lease_all()
    f.sleep(DAY_US, is_cancelled=True)
    f.end(Outcome.CANCELLED)
    f.change(Operation.RETRY)
    assert f.journal() == ["charge FAILED"] + ["sleep PENDING"] * is_asleep


def test_a_second_replay_keeps_a_failure_that_the_first_kept(f):
    f.fail("card")
    f.fail("invoice")
    for _ in range(2):
        f.end(Outcome.FAILED_PERMANENTLY)
        f.change(Operation.REPLAY)
        f.lease_all()
        assert f.journal() == ["card FAILED"]


def test_a_replay_reads_only_the_failure_however_many_steps_ran_beside_it(f, monkeypatch):
    f.fail("slow", retry_after_us=0)
    f.write_all([("s", count, StepTry(0)) for count in range(300)])
    f.fail("slow", failed_tries=2)
    f.end(Outcome.FAILED_PERMANENTLY)
    read = []
    monkeypatch.setattr(journal, "decode_entry", lambda row: read.append(row) or decode_entry(row))
    f.change(Operation.REPLAY)
    assert (f.journal(), len(set(read))) == (["s SUCCEEDED"] * 300, 1)


def test_a_retry_after_compensation_needs_a_step_or_force(f):
    cancel_asleep(f)
    f.step("refund")
    f.end(Outcome.CANCELLED)
    assert f.change(Operation.RETRY).reason == "COMPENSATED"
    f.change(Operation.RETRY, force=True)
    assert (f.journal(), f.record().durable.is_cancelling) == ([], False)


def test_a_replay_goes_on_with_a_compensation_that_failed(f):
    cancel_asleep(f)
    f.fail("refund")
    f.end(Outcome.FAILED_PERMANENTLY)
    f.change(Operation.REPLAY)
    f.lease_all()
    assert f.journal() == ["charge SUCCEEDED", "sleep CANCELLED"]
    f.end()
    assert f.state() is State.CANCELLED


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_operations_keeps_the_store_sound_and_leaves_nothing_behind(seed):
    rng, f = random.Random(seed), Functions()
    f.begin()

    def act_as_worker(id):
        count, entries = rng.randrange(3), f.entries(id)
        children = [each for each in entries if each.child and each.status.name != "REFUSED"]
        own_id = rng.choice(["t~~a", "t~~b", "far", "wide"])
        written = rng.choice(
            [
                lambda: f.step("s", b"1", count, id),
                lambda: f.fail("f", count=count, id=id, retry_after_us=rng.choice([None, HOUR_US])),
                lambda: f.sleep(HOUR_US, count, id=id),
                lambda: f.receive("a", rng.choice([None, HOUR_US]), count, id=id),
                lambda: own_id != id and f.start(child(own_id, rng.choice([b"", b"1"])), count, id),
                lambda: own_id != id and f.write("child", child(own_id), count, id=id),
                lambda: f.join(children, count, id=id),
                lambda: f.write("s", StepTry(0), count, id=id, is_cancelled=True),
            ]
        )()
        if isinstance(written, Entry) and written.status.name == "PENDING" and rng.random() < 0.7:
            f.report(f.tokens[id], Outcome.SUSPENDED, id, waits_for=(written.position,))
        elif rng.random() < 0.15:
            ends = Outcome.SUCCEEDED, Outcome.FAILED_PERMANENTLY, Outcome.RESTARTED
            f.report(f.tokens[id], rng.choice([*ends, Outcome.CANCELLED]), id)

    for _ in range(250):
        id = rng.choice(["t", "t", *f.tokens])
        if f.state(id) is State.RUNNING and rng.random() < 0.85:
            act_as_worker(id)
            continue
        rng.choice(
            [
                f.lease_all,
                f.lease_all,
                f.lose_leases,
                lambda: f.deliver(rng.choice([1, 2])),
                lambda: f.advance(HOUR_US),
                lambda id=id: f.signal(rng.choice("ab"), b"x", id),
                lambda id=id: f.submit(id, replace=rng.random() < 0.3),
                lambda id=id: f.change(rng.choice(list(Operation)), id, force=rng.random() < 0.3),
                lambda id=id: f.change(
                    Operation.RETRY, id, from_step=rng.choice(["", "s", "join"])
                ),
            ]
        )()
    for id in "t", "t~~a", "t~~b", "far", "wide":
        f.deliver()
        f.change(Operation.CANCEL, id, force=True)
        f.change(Operation.PURGE, id)
    f.lose_leases()
    f.deliver()
    f.advance(31 * DAY_US)
    f.run_jobs()
    assert f.rows_beside_tasks() == []
