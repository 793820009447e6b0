"""Reserved slots, in the worker."""

import pytest

import raftsched
from raftsched.v1 import task_pb2 as pb
from raftsched.worker.execution.reserving import ReservingExecutor
from tests.worker.execution.test_slots import Rig


@pytest.fixture
def rig():
    rig = Rig()
    rig.executor = ReservingExecutor(3, 1, rig.prefetch, lambda *_: None)
    return rig


def started(rig):
    return [rig.start() for _ in range(len(rig.inbox))]


def test_prefetched_tasks_stay_out_of_reserved_slots(rig):
    for name in "abcd":
        rig.deliver(name, priority=pb.PRIORITY_HIGH)
    a, _ = started(rig)
    rig.deliver("critical", priority=pb.PRIORITY_CRITICAL)
    [critical] = started(rig)
    rig.succeed(critical)
    assert started(rig) == []
    rig.succeed(a)
    assert [attempt.task_id for attempt in started(rig)] == ["c"]


def test_critical_tasks_may_take_every_slot(rig):
    for name in "abcd":
        rig.deliver(name, priority=pb.PRIORITY_CRITICAL)
    assert len(started(rig)) == 3


@pytest.mark.parametrize("reserved", [-1, 5, 0.5])
def test_no_more_slots_can_be_reserved_than_there_are(reserved):
    app = raftsched.App()
    app.task(name="job")(lambda: None)
    with pytest.raises(raftsched.InvalidArgument, match="reserved must be"):
        raftsched.Worker(app, concurrency=4, reserved=reserved)
