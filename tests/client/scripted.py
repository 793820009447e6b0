"""Nodes that misbehave on cue, for the faults that a real one cannot be made to show."""

import queue
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import any_pb2, descriptor_pool, message_factory
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from raftsched.errors import ERROR_DOMAIN, RaftschedError
from raftsched.v1 import task_pb2, task_service_pb2


def accept(request, errors=None):
    """The answer to SubmitTasks. `errors` has an error for each type of task to refuse."""
    response = task_service_pb2.SubmitTasksResponse()
    for task in request.tasks:
        if error := (errors or {}).get(task.type):
            wire = task_pb2.Error(code=error.code, reason=error.reason, message=error.message)
            response.results.add(id=task.id, error=wire)
        else:
            response.results.add(id=task.id, created=True, state=task_pb2.STATE_QUEUED)
    return response


def fail_with(error):
    def answer(request):
        raise error

    return answer


class ScriptedNode(grpc.GenericRpcHandler):
    """A gRPC server whose answer to every call is `answer(request)`. None is silence."""

    def __init__(self, answer=accept):
        self.answer = answer
        self.requests = []
        self.metadata = {}
        self._stopping = threading.Event()
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        self.endpoint = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._server.stop(None).wait()

    def service(self, details):
        method = descriptor_pool.Default().FindMethodByName(details.method[1:].replace("/", "."))
        return grpc.unary_unary_rpc_method_handler(
            self._serve,
            message_factory.GetMessageClass(method.input_type).FromString,
            lambda response: response.SerializeToString(),
        )

    def _serve(self, request, context):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())
        try:
            response = self.answer(request)
        except RaftschedError as error:
            detail = any_pb2.Any()
            detail.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
            status = status_pb2.Status(code=error.code, message=error.message, details=[detail])
            context.abort_with_status(rpc_status.to_status(status))
        if response is None:
            self._stopping.wait()
            context.abort(grpc.StatusCode.CANCELLED, "stopped")
        return response


@contextmanager
def dead_endpoint(*, frozen=False):
    """A port of our own that refuses connections or, like a stopped process, only takes them."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if frozen:
            held.listen()
        yield f"127.0.0.1:{held.getsockname()[1]}"


class HeldTransport:
    """Leaves each call open until the test answers it."""

    def __init__(self):
        self.calls = queue.Queue()

    def send(self, method, request, timeout_s):
        future = Future()
        self.calls.put((request, future))
        return future

    def next_call(self):
        return self.calls.get(timeout=30)

    def close(self):
        pass


class InstantTransport:
    """Answers each call before `send` returns, as a cluster on virtual time does."""

    def __init__(self, answer=accept):
        self.answer = answer
        self.requests = []

    def send(self, method, request, timeout_s):
        self.requests.append(type(request).FromString(request.SerializeToString()))
        future = Future()
        try:
            future.set_result(self.answer(request))
        except RaftschedError as error:
            future.set_exception(error)
        return future

    def close(self):
        pass
