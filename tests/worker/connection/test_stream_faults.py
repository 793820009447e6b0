import asyncio
import threading
import time

import grpc
import pytest

import raftsched
from raftsched import limits
from raftsched.v1.task_pb2 import (
    OUTCOME_CANCELLED,
    OUTCOME_LEASE_LOST,
    OUTCOME_RELEASED,
    OUTCOME_SUCCEEDED,
)
from raftsched.v1.worker_service_pb2 import Lease, Revocation
from raftsched.worker import Worker, session
from raftsched.worker.connection.pending_reports import MAX_REQUEST_BYTES
from tests.worker.scripted import leased, until

LONG_GRACE = {"seconds": 100}


class Probe:
    """An app whose handlers record their contexts."""

    def __init__(self):
        self.app = raftsched.App(tenant="probe")
        self.started = []
        self.ended_s = []
        self.gate = threading.Event()

        @self.app.task
        def quick(size=0):
            self.started.append(raftsched.context())
            return "x" * size

        @self.app.task
        def gated():
            self.started.append(raftsched.context())
            self.gate.wait(60)

        @self.app.task
        async def endless():
            self.started.append(raftsched.context())
            try:
                await asyncio.Event().wait()
            finally:
                self.ended_s.append(time.monotonic())

    def worker(self, *nodes, lease=1):
        return Worker(self.app, endpoints=[node.endpoint for node in nodes], lease=lease)


@pytest.fixture
def probe():
    return Probe()


def held(stream):
    return {(lease.task_id, lease.fencing_token) for lease in stream.hello.held}


def first_chosen(nodes):
    until(lambda: any(node.streams for node in nodes))
    return sorted(nodes, key=lambda node: not node.streams)


def test_a_new_stream_lists_what_is_held_and_resends_reports_without_a_receipt(probe, node):
    with probe.worker(node):
        first = node.stream(1)
        first.send(tasks=[leased("quick", "acknowledged")])
        first.outcomes(1)
        node.gives_receipts = False
        first.send(tasks=[leased("quick", "reported"), leased("gated", "running")])
        first.outcomes(2)
        node.gives_receipts = True
        first.end()

        second = node.stream(2)
        assert second.hello.worker.session_id == first.hello.worker.session_id
        assert (first.hello.stream_number, second.hello.stream_number) == (1, 2)
        assert held(second) == {("reported", 1), ("running", 1)}
        second.outcomes(1)
        probe.gate.set()
    assert second.outcomes(2) == [
        ("reported", 1, OUTCOME_SUCCEEDED),
        ("running", 1, OUTCOME_SUCCEEDED),
    ]
    assert len(probe.started) == 3


def test_no_report_is_lost_or_doubled_when_streams_keep_breaking(probe, node):
    with probe.worker(node):
        for number in range(1, 6):
            stream = node.stream(number)
            stream.send(tasks=[leased("quick", f"{number}-{i}") for i in range(300)])
            until(lambda number=number: len(probe.started) > (number - 1) * 300)
            stream.end()
        node.stream(6)
    reported = [[report.task_id for report in stream.reports] for stream in node.streams]
    assert all(len(task_ids) == len(set(task_ids)) for task_ids in reported)
    assert len(set().union(*reported)) == 1500
    assert len({ctx.task_id for ctx in probe.started}) == len(probe.started)


def test_a_repeat_of_a_held_task_is_dropped(probe, node):
    with probe.worker(node):
        stream = node.stream()
        stream.send(tasks=[leased("gated")])
        stream.send(tasks=[leased("gated"), leased("quick", "after")])
        stream.outcomes(1)
        probe.gate.set()
    assert [task_id for task_id, _, _ in stream.outcomes(2)] == ["after", "t"]
    assert len(probe.started) == 2


def test_a_task_runs_under_a_new_token_beside_its_revoked_attempt(probe, node):
    with probe.worker(node):
        stream = node.stream()
        stream.send(tasks=[leased("gated", token=1, cancel_grace=LONG_GRACE)])
        until(lambda: probe.started)
        stream.send(
            tasks=[leased("gated", token=2)], revocations=[Revocation(task_id="t", fencing_token=1)]
        )
        until(lambda: len(probe.started) == 2)
        assert [ctx.cancelled for ctx in probe.started] == [True, False]
        probe.gate.set()
    assert sorted(stream.outcomes(2)) == [("t", 1, OUTCOME_CANCELLED), ("t", 2, OUTCOME_SUCCEEDED)]


@pytest.mark.parametrize("fault", ["killed", "silent"])
def test_the_worker_leaves_a_bad_node_and_its_handlers_run_on(probe, make_node, fault):
    nodes = [make_node(), make_node()]
    with probe.worker(*nodes):
        bad, good = first_chosen(nodes)
        bad.stream().send(tasks=[leased("gated")])
        until(lambda: probe.started)
        if fault == "killed":
            bad.kill()
        else:
            bad.answers_heartbeats = False
        assert held(good.stream()) == {("t", 1)}
        probe.gate.set()
    assert good.stream().outcomes(1) == [("t", 1, OUTCOME_SUCCEEDED)]


def test_a_refusal_ends_the_run_with_the_nodes_words(probe, node):
    node.refusal = grpc.StatusCode.INVALID_ARGUMENT, "the name is too long"
    with pytest.raises(raftsched.InvalidArgument, match="refused the worker: the name is too"):
        probe.worker(node).run()


def test_large_results_are_spread_over_requests(probe, node):
    payload = b'{"size": %d}' % (limits.MAX_RESULT_BYTES - 2)
    node.gives_receipts = False
    with probe.worker(node):
        node.stream(1).send(tasks=[leased("quick", str(i), payload=payload) for i in range(20)])
        node.stream(1).outcomes(20)
        node.gives_receipts = True
        node.stream(1).end()
        node.stream(2).outcomes(20)
    sizes = [request.ByteSize() for request in node.stream(2).requests]
    assert limits.MIB < max(sizes) < MAX_REQUEST_BYTES


def test_a_task_that_crosses_the_drain_is_handed_back(probe, node):
    with probe.worker(node) as worker:
        stream = node.stream()
        stream.send(tasks=[leased("gated", "running")])
        until(lambda: probe.started)
        worker.stop()
        until(lambda: stream.slots[-1] == 0)
        stream.send(tasks=[leased("quick", "late")])
        assert stream.outcomes(1) == [("late", 1, OUTCOME_RELEASED)]
        probe.gate.set()
    assert len(probe.started) == 1


def test_a_drain_that_gets_no_receipts_ends_in_an_error(probe, node, monkeypatch):
    monkeypatch.setattr(session, "MIN_RECEIPT_WAIT_S", 0)
    node.gives_receipts = False
    with pytest.raises(raftsched.OutcomeUnknown, match="acknowledge 1 of"), probe.worker(node):
        node.stream().send(tasks=[leased("quick")])
        node.stream().outcomes(1)


def test_an_idle_worker_stops_though_no_node_is_there(probe, node):
    with probe.worker(node):
        node.stream()
        node.kill()
    assert not any(thread.name == "raftsched-link" for thread in threading.enumerate())


def test_an_exclusive_task_starts_only_when_a_renewal_names_it(probe, node):
    with probe.worker(node, lease=60):
        stream = node.stream()
        stream.send(tasks=[leased("quick", exclusive=True)])
        stream.round_trip()
        assert probe.started == []
        node.exclusive = [Lease(task_id="t", fencing_token=1)]
        assert stream.outcomes(1) == [("t", 1, OUTCOME_SUCCEEDED)]


def test_only_an_exclusive_task_is_stopped_when_renewals_cease(probe, node):
    node.exclusive = [Lease(task_id="t", fencing_token=1)]
    with probe.worker(node, lease=3):
        stream = node.stream()
        stream.send(
            tasks=[
                leased("endless", exclusive=True, cancel_grace=LONG_GRACE),
                leased("gated", "plain"),
            ]
        )
        until(lambda: len(probe.started) == 2)
        node.exclusive = []
        latest_renewal_s = time.monotonic()
        assert stream.outcomes(1) == [("t", 1, OUTCOME_LEASE_LOST)]
        assert probe.ended_s[0] < latest_renewal_s + 3
        assert {ctx.task_id: ctx.cancelled for ctx in probe.started} == {"t": True, "plain": False}
        probe.gate.set()


def test_an_exclusive_task_waits_for_its_revoked_attempt_to_end(probe, node):
    node.exclusive = [Lease(task_id="t", fencing_token=token) for token in (1, 2)]
    with probe.worker(node, lease=60):
        stream = node.stream()
        stream.send(tasks=[leased("gated", token=1, exclusive=True)])
        until(lambda: probe.started)
        stream.send(
            tasks=[leased("quick", token=2, exclusive=True)],
            revocations=[Revocation(task_id="t", fencing_token=1)],
        )
        stream.round_trip()
        assert len(probe.started) == 1
        probe.gate.set()
        assert stream.outcomes(2) == [("t", 1, OUTCOME_CANCELLED), ("t", 2, OUTCOME_SUCCEEDED)]
