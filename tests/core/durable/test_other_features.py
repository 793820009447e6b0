"""Where a durable function meets replacements, deadlines, workflows and callers' scopes."""

import pytest
from msgspec import Raw, msgpack, structs

from raftsched.core.durable.commands import Begin, SendSignal
from raftsched.core.machine.segments import first_segments, read_heads
from raftsched.core.tasks.commands import NewLinks, Operation, Submission, Submit
from raftsched.core.tasks.records import Outcome, State
from raftsched.core.tasks.spec import Mode, ModeKind, Spec
from raftsched.core.workflows.commands import Abandon, Open
from raftsched.core.workflows.links import StepRule
from raftsched.core.workflows.records import Graph, Step, WorkflowVersion
from raftsched.limits import DAY_US, HOUR_US
from raftsched.storage import keys
from tests.core.durable.rig import Functions, child
from tests.core.rig import SESSION, START_US, TENANT


def run_of(*steps, **options):
    """A partition with the run `t` of these steps."""
    specs, encoded = [Spec(TENANT, "job", **options).encode()], [*map(msgpack.encode, steps)]
    graph = msgpack.encode(Graph(specs, [*map(Raw, encoded)], len(steps)))
    run = Submission("t", 0, b"", 0, linking=NewLinks((), WorkflowVersion(0, graph, 1), b"d"))
    f = Functions()
    f.apply(Submit(TENANT, "test", "run", [Spec(TENANT, "w").as_run().encode()], [run]))
    return f


def test_a_second_cancel_drops_a_replacement_that_came_after_the_first(f):
    f.suspend(f.sleep(DAY_US))
    f.change(Operation.CANCEL)
    f.submit(replace=True)
    f.change(Operation.CANCEL)
    f.lease_all()
    f.end(Outcome.CANCELLED)
    assert (f.state(), f.record().generation) == (State.CANCELLED, 1)


@pytest.mark.parametrize("hours_before_cancel", [0, 2])
def test_a_start_deadline_does_not_prevent_the_compensation_of_a_first_step(hours_before_cancel):
    f = Functions()
    f.begin(expires_us=START_US + HOUR_US)
    f.write("", Begin())
    f.advance(hours_before_cancel * HOUR_US)
    f.change(Operation.CANCEL)
    assert f.step("charge").status.name == "SUCCEEDED"
    f.lose_leases()
    f.advance(2 * HOUR_US)
    assert f.lease_all() == ["t"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_cleanup_step_that_waits_again_starts_from_the_top(is_cancelled):
    f = run_of(Step("work", 0), Step("tidy", 0, depends_on=("work",), rule=StepRule.ALL_DONE))
    f.lease_all()
    f.end(Outcome.FAILED_PERMANENTLY, "t~work")
    f.lease_all()
    f.step("unlock", id="t~tidy")
    f.end(Outcome.FAILED_PERMANENTLY, "t~tidy")
    f.change(Operation.RETRY)
    if is_cancelled:
        f.change(Operation.CANCEL, "t~tidy")
    assert (f.lease_all(), f.journal("t~tidy")) == (["t~work"], [])


def test_a_run_is_not_purged_while_the_shards_of_a_cancelled_step_compensate():
    f = run_of(Step("a", 0), mode=Mode(ModeKind.SHARDED, 1))
    [shard] = f.lease_all()
    f.suspend(f.sleep(DAY_US, id=shard), id=shard)
    f.change(Operation.CANCEL, "t~a")
    assert f.state() is State.FAILED
    assert "compensating" in f.change(Operation.PURGE).message
    assert f.lease_all() == [shard]
    f.end(Outcome.CANCELLED, shard)
    f.change(Operation.PURGE)
    assert f.state() is f.state(shard) is None


def test_the_end_of_a_child_does_not_wake_a_copy_whose_worker_has_left():
    f = Functions()
    f.submit(mode=Mode(ModeKind.BROADCAST))
    [(openings, _)] = read_heads(f.store, keys.OPENINGS)
    sessions = [keys.addressee(SESSION)]
    f.apply(Open(first_segments(f.store, openings, None, 1), sessions=sessions))
    [copy] = f.lease_all()
    entry = f.start(child("t~~near"), id=copy)
    f.lease_all()
    f.suspend(f.join([entry], id=copy), f.sleep(HOUR_US, id=copy), id=copy)
    f.advance(2 * HOUR_US)
    [(lane, _)] = read_heads(f.store, keys.READY)
    f.apply(Abandon(first_segments(f.store, lane, None, 1)))
    f.end(id="t~~near")
    assert f.state(copy) is State.SKIPPED


@pytest.mark.parametrize("id", ["t~~near", "far"])
def test_a_child_with_its_own_id_is_still_its_parents_after_a_retry_from_the_top(f, id):
    f.start(child(id))
    f.end()
    f.change(Operation.RETRY)
    f.lease_all()
    f.suspend(f.join([f.start(child(id))]))
    f.change(Operation.CANCEL)
    f.deliver()
    assert f.state(id) is State.CANCELLED


def test_a_repeated_start_does_not_follow_its_id_into_a_queue_outside_its_scope(f):
    reserved = f.write("child", start := child("far"))
    assert f.make(reserved, start, queues=("default",)) is None
    f.submit("far", replace=True, queue="private")
    assert f.make(reserved, start, queues=("default",)).reason == "ALREADY_EXISTS"


def test_a_cancel_spares_a_task_whose_request_only_has_the_digest_of_the_start(f):
    reserved = f.write("child", child("far"))
    f.submit("far", request_id=reserved.child.origin, queue="private")
    f.change(Operation.CANCEL, force=True)
    f.deliver()
    assert f.state("far") is State.QUEUED


def test_a_signals_id_tells_nothing_about_a_task_outside_the_senders_scope(f):
    sent = SendSignal(TENANT, "t", "approval", b"", "first", "event-1")
    repeat = structs.replace(sent, request_id="second", queues=("other",))
    accepted, refused = f.apply(sent, repeat)
    assert (accepted, refused.reason) == (None, "NOT_FOUND")
