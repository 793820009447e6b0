"""A node that does only what a test tells it to, for the faults that a real one will not stage."""

import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc

from raftsched.v1 import worker_service_pb2 as pb
from raftsched.v1 import worker_service_pb2_grpc
from raftsched.v1.task_pb2 import TaskOptions
from raftsched.worker.connection.pending_reports import PendingReports
from raftsched.worker.connection.updates import ResourceMeter


def until(condition, timeout_s=30):
    """Wait for the condition's first true value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.005)
    return value


def leased(task_type, task_id="t", token=1, payload=b"", **options):
    return pb.LeasedTask(
        id=task_id,
        fencing_token=token,
        type=task_type,
        payload=payload,
        attempt=1,
        options=TaskOptions(**options),
    )


class ScriptedStream:
    def __init__(self, hello):
        self.hello = hello
        self.requests = []
        self.outgoing = queue.SimpleQueue()

    @property
    def reports(self):
        return [report for request in self.requests for report in request.reports]

    @property
    def slots(self):
        return [r.capacity.slots for r in self.requests if r.HasField("capacity")]

    def send(self, **fields):
        self.outgoing.put(pb.WorkResponse(**fields))

    def end(self, code=grpc.StatusCode.UNAVAILABLE):
        self.outgoing.put(code)

    def outcomes(self, count):
        until(lambda: len(self.reports) >= count)
        return [(each.task_id, each.fencing_token, each.outcome) for each in self.reports]

    def round_trip(self):
        """Wait until the worker has had time to act on all that was sent: two more heartbeats."""

        def heartbeats():
            return sum(1 for request in self.requests if request.heartbeat)

        before = heartbeats()
        until(lambda: heartbeats() >= before + 2)


class ScriptedNode(worker_service_pb2_grpc.WorkerServiceServicer):
    """Answers heartbeats and reports, until told not to."""

    def __init__(self):
        self.streams = []
        self.unary_heartbeats = []
        self.gives_receipts = True
        self.answers_heartbeats = True
        self.exclusive = []
        self.refusal = None
        self._server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.so_reuseport", 0)])
        worker_service_pb2_grpc.add_WorkerServiceServicer_to_server(self, self._server)
        self.endpoint = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self._server.stop(None).wait()

    def stream(self, number=1):
        until(lambda: len(self.streams) >= number)
        return self.streams[number - 1]

    def Heartbeat(self, request, context):
        self.unary_heartbeats.append(request)
        return pb.HeartbeatResponse()

    def Work(self, requests, context):
        first = next(requests)
        if self.refusal:
            context.abort(*self.refusal)
        stream = ScriptedStream(first.hello)
        stream.send()
        self._answer(stream, first)
        threading.Thread(target=self._read, args=(stream, requests), daemon=True).start()
        self.streams.append(stream)
        while (response := stream.outgoing.get()) is not None:
            if isinstance(response, grpc.StatusCode):
                context.abort(response, "scripted")
            yield response

    def _read(self, stream, requests):
        try:
            for request in requests:
                self._answer(stream, request)
        except grpc.RpcError:
            pass
        stream.outgoing.put(None)

    def _answer(self, stream, request):
        if request.heartbeat and self.answers_heartbeats:
            renewal = pb.Renewal(heartbeat=request.heartbeat, exclusive=self.exclusive)
            stream.send(renewals=[renewal])
        if request.reports and self.gives_receipts:
            stream.send(
                receipts=[
                    pb.Receipt(task_id=report.task_id, fencing_token=report.fencing_token)
                    for report in request.reports
                ]
            )
        stream.requests.append(request)


def idle_session(answered):
    """What a link needs of a session with no tasks. Streams that answer join `answered`."""
    return SimpleNamespace(
        outbox=PendingReports(lambda _: None),
        resources=ResourceMeter(),
        reserved=0,
        heartbeat_interval_s=1,
        heartbeat_numbers=itertools.count(1),
        capacity=lambda: (1, 0),
        batch_capacity=lambda: None,
        under_way=set,
        held_items=dict,
        receive=lambda stream, _: answered.append(stream),
    )
