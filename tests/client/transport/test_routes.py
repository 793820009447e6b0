import signal
import threading
from collections import Counter

import pytest

import raftsched
from raftsched import ids, limits
from raftsched.client.tasks.operations import TaskOperations
from raftsched.client.transport import routes, steps
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.v1 import task_service_pb2 as pb
from tests.client.scripted import InstantTransport, ScriptedNode, accept, dead_endpoint

LEARNING = 4 * routes.FIRST_PATIENCE


class Cluster:
    """Three nodes that share the slots in equal ranges. `leaders` has the node of each range."""

    def __init__(self, reachable=(0, 1, 2)):
        self.leaders = [0, 1, 2]
        self.down = set()
        self.asked = 0
        self.sends = []  # the node of each, and whether it was the leader
        self.knows_the_question = True
        transports = [InstantTransport(self.answers_of(node)) for node in reachable]
        self.operations = TaskOperations(DecodingNodes(transports, 5), "default")

    def answers_of(self, node):
        def answer(request):
            if isinstance(request, pb.GetLedSlotsRequest):
                return self.led_slots(node)
            is_submit = isinstance(request, pb.SubmitTasksRequest)
            slot = ids.slot_of("default", request.tasks[0].id if is_submit else request.id)
            leads = self.leaders[slot * len(self.leaders) // limits.SLOTS] == node
            self.sends.append((node, leads))
            if node in self.down:
                raise raftsched.Unavailable("down")
            if not is_submit:
                return pb.GetTaskResponse(task={"id": request.id, "state": "STATE_SUCCEEDED"})
            response = accept(request)
            response.forwarded = not leads
            return response

        return answer

    def led_slots(self, node):
        self.asked += 1
        if node in self.down or not self.knows_the_question:
            raise raftsched.RaftschedError("no such method", "UNIMPLEMENTED")
        count = len(self.leaders)
        edges = [-(-limits.SLOTS * place // count) for place in range(count + 1)]
        led = [place for place, leader in enumerate(self.leaders) if leader == node]
        return pb.GetLedSlotsResponse(
            ranges=[{"first": edges[i], "end": edges[i + 1]} for i in led]
        )

    def submit(self, count, own_ids=True):
        self.sends.clear()
        for number in range(count):
            steps.run(self.operations.submit("t", id=f"task-{number}" if own_ids else None))
        return self.sends


def hops(sends):
    return sum(not leads for _, leads in sends)


@pytest.mark.parametrize("own_ids", [True, False])
def test_submissions_go_to_their_leaders_and_spread_over_the_nodes(own_ids):
    cluster = Cluster()
    cluster.submit(LEARNING)
    sends = cluster.submit(300, own_ids)
    assert hops(sends) == 0
    counts = Counter(node for node, _ in sends)
    assert min(counts[node] for node in range(3)) > 40
    assert cluster.asked == 3


@pytest.mark.parametrize("call", ["get", "wait", "cancel"])
def test_other_calls_for_one_task_go_to_its_leader(call):
    cluster = Cluster()
    cluster.submit(LEARNING)
    cluster.sends.clear()
    for number in range(20):
        steps.run(getattr(cluster.operations, call)(f"task-{number}"))
    assert [leads for _, leads in cluster.sends] == [True] * 20


@pytest.mark.parametrize("leaders", [[1, 2, 0], [0, 1, 1, 2, 2, 0]])
def test_new_leaders_and_new_partitions_cost_a_few_hops(leaders):
    cluster = Cluster()
    cluster.submit(100)
    cluster.leaders = leaders
    sends = cluster.submit(200)
    assert len(sends) == 200
    assert hops(sends) == routes.FIRST_PATIENCE


def test_a_leader_that_fails_is_tried_once():
    cluster = Cluster()
    cluster.submit(100)
    cluster.down, cluster.leaders = {2}, [0, 1, 1]
    sends = cluster.submit(200)
    assert [node for node, _ in sends].count(2) == 1
    assert hops(sends[100:]) == 0


def test_a_short_program_and_a_client_of_one_address_never_ask():
    short, single = Cluster(), Cluster(reachable=[0])
    short.submit(routes.FIRST_PATIENCE - 1)
    single.submit(100)
    assert short.asked == single.asked == 0


def test_asking_that_does_not_help_becomes_rare():
    cluster = Cluster()
    cluster.knows_the_question = False
    assert {node for node, _ in cluster.submit(1000)} == {0}
    assert 0 < cluster.asked <= 3 * 6


def test_a_batch_for_many_partitions_stays_at_the_usual_node():
    cluster = Cluster()
    cluster.submit(LEARNING)
    cluster.sends.clear()
    for start in range(20):
        tasks = [raftsched.NewTask("t", id=f"task-{start + each}") for each in range(5)]
        steps.run(cluster.operations.submit_many(tasks))
    assert {node for node, _ in cluster.sends} == {0}


def test_no_call_waits_for_an_endpoint_that_does_not_answer(monkeypatch):
    def forward(request):
        if isinstance(request, pb.GetLedSlotsRequest):
            return pb.GetLedSlotsResponse()
        return pb.SubmitTasksResponse(results=accept(request).results, forwarded=True)

    monkeypatch.setattr(routes, "ASK_TIMEOUT_S", 3600)
    with (
        ScriptedNode(forward) as node,
        ScriptedNode(lambda _: None) as silent,
        dead_endpoint() as dead,
        raftsched.Client([node.endpoint, silent.endpoint, dead]) as client,
    ):
        assert all(client.submit("t").created for _ in range(LEARNING))
    assert not any(isinstance(each, pb.SubmitTasksRequest) for each in silent.requests)


@pytest.fixture
def interrupt():
    """Give it a signal handler, and get a node that signals instead of answering its first call."""
    previous = signal.getsignal(signal.SIGUSR1)

    def answer(request):
        if request.tasks[0].type != "interrupted":
            return accept(request)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return None

    def install(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        return ScriptedNode(answer)

    yield install
    signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_submit_and_raise_during_a_submission(interrupt):
    def handler():
        assert client.submit("from-handler").created
        raise TimeoutError("the program's own")

    with interrupt(handler) as node, raftsched.Client(node.endpoint) as client:
        with pytest.raises(TimeoutError, match="the program's own"):
            client.submit("interrupted")
        assert client.submit("later").created


def test_a_signal_handler_may_close_the_client_during_a_submission(interrupt):
    with interrupt(lambda: client.close()) as node:
        client = raftsched.Client(node.endpoint)
        with pytest.raises(raftsched.OutcomeUnknown):
            client.submit("interrupted")
