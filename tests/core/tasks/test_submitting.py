import pytest
from msgspec import msgpack

from raftsched.core.tasks import submit
from raftsched.core.tasks.commands import Operation, Submission, Submit, SubmitOutcome
from raftsched.core.tasks.records import Outcome, State
from raftsched.core.tasks.spec import Spec
from raftsched.errors import FailedPrecondition
from raftsched.limits import HOUR_US, SECOND_US
from raftsched.storage import keys
from raftsched.storage.interface import FORMAT_VERSION
from tests.core.rig import START_US, TENANT, Partition, apply_entry, plan_grant


def test_a_repeat_returns_the_stored_task_and_does_not_restart_its_delay(partition):
    stored = SubmitOutcome(True, State.SCHEDULED, START_US + HOUR_US)
    assert partition.submit(due_us=-HOUR_US, request_id="r") == stored
    partition.advance(SECOND_US)
    assert partition.submit(due_us=-HOUR_US, request_id="r") == stored
    assert partition.submit(due_us=-HOUR_US) == SubmitOutcome(False, stored.state, stored.due_us)


def test_a_repeat_after_the_task_has_run_does_not_run_it_again(partition):
    partition.submit()
    partition.run(Outcome.SUCCEEDED)
    assert partition.submit().state is State.SUCCEEDED
    assert partition.lease() == []


@pytest.mark.parametrize(
    "other", [{"payload": b"x"}, {"due_us": -1}, {"expires_us": 2 * START_US}, {"queue": "q"}]
)
def test_other_content_under_one_id_is_refused(partition, other):
    partition.submit()
    before = partition.record()
    assert partition.submit(**other).reason == "ALREADY_EXISTS"
    assert partition.record() == before


def test_a_cancelled_id_is_refused_until_it_is_replaced(partition):
    partition.submit()
    partition.change(Operation.CANCEL)
    assert "was cancelled" in partition.submit().message
    assert partition.submit(replace=True).state is State.QUEUED


def test_replacing_a_task_that_has_not_started_debounces_it(partition):
    partition.submit(due_us=-2 * SECOND_US, labels=(("v", "1"),))
    key = partition.record().idempotency_key(b"t")
    partition.advance(SECOND_US)
    partition.submit(due_us=-2 * SECOND_US, labels=(("v", "2"),), replace=True)
    partition.advance(SECOND_US)
    assert partition.lease() == []
    partition.advance(SECOND_US)
    assert len(partition.lease(2)) == 1
    assert partition.record().idempotency_key(b"t") != key


@pytest.mark.parametrize("ending", [Outcome.SUCCEEDED, Outcome.FAILED_PERMANENTLY])
def test_the_latest_replacement_of_a_started_task_runs_after_it(partition, ending):
    partition.submit(payload=b"1")
    [token] = partition.lease()
    partition.submit(payload=b"2", replace=True)
    partition.submit(payload=b"3", replace=True)
    assert (partition.lease(), partition.record().payload) == ([], b"1")
    assert partition.report(token, ending) and partition.report(token, ending)
    record = partition.record()
    assert (partition.state(), record.payload, record.generation) == (State.QUEUED, b"3", 2)


def test_cancel_drops_a_waiting_replacement(partition):
    partition.submit()
    partition.lease()
    partition.submit(replace=True)
    assert partition.change(Operation.CANCEL).state is State.CANCELLED
    assert partition.lease() == []


def test_a_replacement_keeps_a_pause(partition):
    partition.submit()
    partition.change(Operation.PAUSE)
    assert partition.submit(payload=b"new", replace=True).state is State.PAUSED


def test_a_delayed_copy_of_a_replacement_does_not_undo_a_later_one(partition):
    partition.submit(payload=b"1", replace=True, request_id="first")
    partition.submit(payload=b"2", replace=True, request_id="second")
    partition.submit(payload=b"1", replace=True, request_id="first")
    assert (partition.record().payload, partition.record().generation) == (b"2", 2)


@pytest.mark.parametrize(
    "dues_us", [[0] * 4, [-HOUR_US, 0, 5, -HOUR_US, -HOUR_US - 1, START_US + 60 * HOUR_US]]
)
def test_the_fast_path_gives_the_same_bytes_and_answers_as_the_loop(dues_us, monkeypatch):
    tasks = [Submission(f"t{n}", 0, b"%d" % n, due_us) for n, due_us in enumerate(dues_us)]
    command = Submit(
        TENANT, "test", "r", [Spec(TENANT, "job", labels=(("a", "b"),)).encode()], tasks
    )
    fast, slow = Partition(), Partition()
    with monkeypatch.context() as patch:
        patch.delattr(submit, "_create")
        answers = fast.apply(command)
    monkeypatch.setattr(submit, "_is_plain_batch", lambda *_: False)
    assert slow.apply(command) == answers
    assert list(slow.store.freeze()) == list(fast.store.freeze())


def test_tasks_that_are_due_together_share_a_few_keys(partition):
    tasks = [Submission(f"t{number}", 0, b"", -HOUR_US) for number in range(1000)]
    partition.apply(Submit(TENANT, "test", "r", [Spec(TENANT, "job").encode()], tasks))
    assert len(list(partition.store.scan(keys.TIMERS, keys.end_of(keys.TIMERS)))) <= 10
    partition.change(Operation.CANCEL, "t500")
    partition.advance(HOUR_US)
    partition.change(Operation.CANCEL, "t501")
    assert len(partition.lease(1000)) == 998


def test_the_idempotency_key_never_changes_between_releases(partition):
    partition.submit("remind-7", payload=b'{"user_id":7}')
    key = partition.record("remind-7").idempotency_key(keys.task(TENANT, "remind-7"))
    assert key == "7177c0e9d27e6df68d11ade27fbdcb40"


def test_an_entry_in_a_newer_format_is_refused_by_name(partition):
    with pytest.raises(FailedPrecondition, match=f"format {FORMAT_VERSION + 1}"):
        apply_entry(partition.store, msgpack.encode([FORMAT_VERSION + 1, START_US, []]))


def test_a_task_filed_behind_a_plan_that_is_under_way_is_still_found(partition):
    partition.submit("planned")
    stale_plan = plan_grant(partition.store, START_US // 1000, 1)
    partition.submit("later")
    partition.submit("earlier", due_us=START_US - HOUR_US)
    partition.apply(stale_plan)
    assert partition.state("planned") is State.RUNNING
    assert len(partition.lease(5)) == 2
