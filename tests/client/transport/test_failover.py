import subprocess
import sys
import textwrap

import pytest

import raftsched
from raftsched import NewTask
from raftsched.v1 import task_pb2, task_service_pb2
from tests.client.scripted import InstantTransport, ScriptedNode, accept, dead_endpoint, fail_with


def silence(request):
    return None


def in_turn(*answers):
    """Each answer once, and the last for good."""
    remaining = list(answers)
    return lambda request: (remaining.pop(0) if len(remaining) > 1 else remaining[0])(request)


def refuse(**errors):
    return lambda request: accept(request, errors)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_node_that_cannot_be_connected_to_is_passed_over(frozen):
    with (
        dead_endpoint(frozen=frozen) as dead,
        ScriptedNode() as node,
        raftsched.Client([dead, node.endpoint]) as client,
    ):
        assert client.submit("t").created


@pytest.mark.parametrize(
    "fault",
    [
        silence,
        fail_with(raftsched.Unavailable("no leader")),
        refuse(t=raftsched.Unavailable("no leader")),
    ],
)
def test_the_next_node_gets_the_same_request_and_the_later_calls(fault):
    with (
        ScriptedNode(fault) as bad,
        ScriptedNode() as good,
        raftsched.Client([bad.endpoint, good.endpoint]) as client,
    ):
        client.submit("t")
        client.submit("t")
    assert len(good.requests) == 2
    assert bad.requests == good.requests[:1]


def test_a_write_that_never_left_is_unavailable():
    with dead_endpoint() as dead, pytest.raises(raftsched.Unavailable, match=dead) as caught:
        raftsched.Client(dead, timeout=1).submit("t")
    assert type(caught.value) is raftsched.Unavailable


def test_an_unanswered_write_is_in_doubt_and_an_unanswered_read_is_not():
    with ScriptedNode(silence) as node, raftsched.Client(node.endpoint, timeout=0.5) as client:
        with pytest.raises(raftsched.OutcomeUnknown):
            client.cancel("a")
        with pytest.raises(raftsched.Unavailable) as caught:
            client.get("a")
    assert type(caught.value) is raftsched.Unavailable


@pytest.mark.parametrize("write", ["submit", "cancel"])
def test_one_send_in_doubt_leaves_the_call_in_doubt(write):
    faults = fail_with(raftsched.OutcomeUnknown("lost")), fail_with(raftsched.Unavailable("down"))
    transport = InstantTransport(in_turn(*faults))
    with pytest.raises(raftsched.OutcomeUnknown):
        getattr(raftsched.Client(transport=transport, timeout=0.5), write)("a")
    assert len({request.request_id for request in transport.requests}) == 1


def test_a_submission_in_doubt_tells_its_generated_id():
    transport = InstantTransport(fail_with(raftsched.OutcomeUnknown("lost")))
    with pytest.raises(raftsched.OutcomeUnknown) as caught:
        raftsched.Client(transport=transport, timeout=0.2).submit("t")
    assert transport.requests[0].tasks[0].id in caught.value.__notes__[0]


def test_a_refusal_keeps_its_class_and_reason_and_is_not_repeated():
    refusal = raftsched.FailedPrecondition("it runs", "TASK_RUNNING")
    with (
        ScriptedNode(fail_with(refusal)) as node,
        raftsched.Client(node.endpoint, token="s3cret") as client,
        pytest.raises(raftsched.FailedPrecondition, match="it runs") as caught,
    ):
        client.pause("a")
    assert caught.value.reason == "TASK_RUNNING"
    assert len(node.requests) == 1
    assert node.metadata["authorization"] == "Bearer s3cret"


def test_only_unlucky_items_are_sent_again_under_the_same_request_id():
    first = refuse(b=raftsched.ResourceExhausted("busy"), c=raftsched.AlreadyExists("taken"))
    transport = InstantTransport(in_turn(first, accept))
    tasks = [NewTask(name, id=name) for name in "abc"]
    with pytest.raises(raftsched.BatchError) as caught:
        raftsched.Client(transport=transport).submit_many(tasks)
    assert [task.id for task in transport.requests[1].tasks] == ["b"]
    assert transport.requests[1].request_id == transport.requests[0].request_id
    assert [(task.id, task.state) for task in caught.value.accepted] == [
        ("a", "QUEUED"),
        ("b", "QUEUED"),
    ]
    assert [(item.index, item.id) for item in caught.value.refused] == [(2, "c")]


def test_a_wait_sits_out_an_outage():
    def state(value):
        return lambda _: task_service_pb2.WaitTaskResponse(task=task_pb2.Task(id="a", state=value))

    outage = [fail_with(raftsched.Unavailable("down"))] * 3
    answers = in_turn(state(task_pb2.STATE_RUNNING), *outage, state(task_pb2.STATE_SUCCEEDED))
    client = raftsched.Client(transport=InstantTransport(answers), timeout=0.01)
    assert client.wait("a").state is raftsched.State.SUCCEEDED


def test_a_wait_on_virtual_time_asks_for_exactly_its_timeout():
    queued = task_service_pb2.WaitTaskResponse(task={"id": "a", "state": "STATE_QUEUED"})
    transport = InstantTransport(lambda _: queued)
    with pytest.raises(TimeoutError, match="a is still QUEUED"):
        raftsched.Client(transport=transport).wait("a", timeout=300)
    assert sum(request.wait.seconds for request in transport.requests) == 300


def test_a_full_bulk_call_waits_longer_than_a_small_one_before_it_is_sent_again():
    class Timing(InstantTransport):
        def send(self, method, request, timeout_s):
            waits_s.append(round(timeout_s, 1))
            return super().send(method, request, timeout_s)

    waits_s = []
    list(raftsched.Client(transport=Timing()).submit_each(NewTask("t") for _ in range(1001)))
    assert waits_s == [5, 2]


def test_a_closed_client_sends_nothing():
    transport = InstantTransport()
    with raftsched.Client(transport=transport) as client:
        pass
    with pytest.raises(raftsched.Unavailable, match="closed"):
        client.submit("t")
    assert not transport.requests


@pytest.mark.parametrize("used_before", [False, True])
def test_a_client_works_in_forked_children(used_before):
    program = """
        import os, signal, sys, raftsched
        client = raftsched.Client(sys.argv[1])
        if sys.argv[2] == "True":
            client.submit("before")
        for _ in range(3):
            if not (child := os.fork()):
                signal.alarm(30)
                client.submit("child")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        client.submit("after")
    """
    with ScriptedNode() as node:
        command = [sys.executable, "-c", textwrap.dedent(program), node.endpoint, str(used_before)]
        subprocess.run(command, check=True, timeout=120)
    types = [request.tasks[0].type for request in node.requests]
    assert types == ["before"] * used_before + ["child"] * 3 + ["after"]
