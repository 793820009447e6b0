"""A real gRPC server in this process, on loopback."""

import asyncio
import gc
import logging
import weakref
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import grpc
import pytest
import uvloop
from grpc._cython.cygrpc import ExecuteBatchError
from grpc.aio import InternalError

from raftsched.addresses import LOOPBACK, Address
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Bundle, Holder
from raftsched.errors import OutcomeUnknown, ResourceExhausted, Unavailable
from raftsched.gateway.overload.port_probe import PortProbe
from raftsched.gateway.overload.unread_answers import UnreadAnswers
from raftsched.gateway.transport import grpc_server
from raftsched.gateway.transport.open_calls import OpenCalls
from raftsched.local_cluster import free_port
from raftsched.v1 import task_service_pb2, worker_service_pb2

PATH = "/test.Service/Method"


@asynccontextmanager
async def serving(handler, certificate=None):
    address = Address(LOOPBACK, free_port())
    server = grpc.aio.server(options=grpc_server.OPTIONS)
    service = grpc.method_handlers_generic_handler("test.Service", {"Method": handler})
    server.add_generic_rpc_handlers([service])
    if certificate is None:
        server.add_insecure_port(str(address))
    else:
        server.add_secure_port(str(address), grpc_server.credentials_of(certificate))
    await server.start()
    try:
        yield address
    finally:
        await server.stop(0)


def bundle_of_a_new_authority():
    now, day = datetime.now(UTC), timedelta(days=1)
    authority = Authority.create(now, day)
    issued = authority.issue(Holder.NODE, "n1", ["n1.example"], now, day)
    return Bundle(issued.chain, issued.key, authority.trusted)


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_probe_reaches_the_port_before_and_after_its_certificate_is_replaced(has_tls):
    taken = []

    async def take(request, context):
        taken.append(request)
        context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
        return b""

    async def probe_twice():
        certificate = SimpleNamespace(bundle=bundle_of_a_new_authority()) if has_tls else None
        async with serving(grpc.unary_unary_rpc_method_handler(take), certificate) as address:
            port = PortProbe(address, certificate)
            await port.probe(PATH)
            if has_tls:
                certificate.bundle = bundle_of_a_new_authority()
            await port.probe(PATH)
            await port.close()

    uvloop.run(probe_twice())
    assert len(taken) == 2


def test_a_refused_call_frees_its_request_without_a_garbage_collection():
    class Request:
        """Stands for the message, which takes no weak reference."""

    alive = weakref.WeakSet()

    async def refuse(message, call):
        alive.add(request := Request())
        raise ResourceExhausted(f"no room for {request}")

    descriptor = task_service_pb2.DESCRIPTOR.services_by_name["TaskService"].methods[0]
    method = SimpleNamespace(descriptor=descriptor, serve=refuse, require_room=lambda size: None)

    async def count_kept_of(calls):
        handler = grpc_server._handler(method, OpenCalls(), UnreadAnswers())
        async with serving(handler) as address, grpc.aio.insecure_channel(str(address)) as channel:
            for _ in range(calls):
                with pytest.raises(grpc.RpcError, match="no room"):
                    await channel.unary_unary(PATH)(b"")
            return len(alive)

    gc.disable()
    try:
        assert uvloop.run(count_kept_of(20)) <= 1  # The last may still be on its way out.
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("error", "logged"),
    [(ExecuteBatchError, []), (KeyError, [KeyError]), (InternalError, [InternalError])],
)
def test_a_lost_answer_is_not_logged_but_a_bug_is(error, logged, caplog, monkeypatch):
    has_failed = asyncio.Event()

    async def fail(request, context):
        has_failed.set()
        raise error  # A real lost answer takes a race that a test cannot set up.

    async def call():
        handler = grpc.unary_unary_rpc_method_handler(fail)
        async with serving(handler) as address, grpc.aio.insecure_channel(str(address)) as channel:
            unanswered = channel.unary_unary(PATH)(b"")
            await has_failed.wait()
            unanswered.cancel()

    monkeypatch.setattr(logging.getLogger("grpc._cython.cygrpc"), "filters", [])
    grpc_server.ignore_lost_answers()
    uvloop.run(call())
    assert [record.exc_info[0] for record in caplog.records] == logged


def test_a_bug_in_a_stream_is_logged_even_if_its_caller_has_gone(caplog):
    has_begun = asyncio.Event()

    async def fail_while_ending(receive, send, call):
        has_begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise KeyError("a bug")

    descriptor = worker_service_pb2.DESCRIPTOR.services_by_name["WorkerService"].methods_by_name[
        "Work"
    ]
    method = SimpleNamespace(descriptor=descriptor, serve=fail_while_ending)
    handler = grpc_server._handler(method, OpenCalls(), UnreadAnswers())
    ended = SimpleNamespace(
        peer=lambda: "ipv4:127.0.0.1:1",
        invocation_metadata=tuple,
        time_remaining=lambda: None,
        write=None,
        done=lambda: True,
    )

    async def hang_up():
        serving = asyncio.create_task(handler.stream_stream(None, ended))
        await has_begun.wait()
        serving.cancel()
        await serving

    uvloop.run(hang_up())
    assert "KeyError: 'a bug'" in caplog.text


def test_a_call_is_refused_before_its_request_is_parsed():
    def refuse(size):
        raise ResourceExhausted(f"no room for {size} bytes")

    descriptor = task_service_pb2.DESCRIPTOR.services_by_name["TaskService"].methods[0]
    method = SimpleNamespace(descriptor=descriptor, serve=None, require_room=refuse)

    async def call():
        handler = grpc_server._handler(method, OpenCalls(), UnreadAnswers())
        async with serving(handler) as address, grpc.aio.insecure_channel(str(address)) as channel:
            with pytest.raises(grpc.RpcError, match="no room for 3 bytes"):
                await channel.unary_unary(PATH)(b"\xff" * 3)

    uvloop.run(call())


def test_a_stopping_node_ends_open_calls_in_doubt_and_refuses_later_ones():
    async def stop():
        calls = OpenCalls()
        waiting, abandoned = (
            asyncio.create_task(calls.run(asyncio.Event().wait())) for _ in range(2)
        )
        await asyncio.sleep(0)
        abandoned.cancel()
        calls.end_within(0)
        with pytest.raises(OutcomeUnknown, match="stopping"):
            await waiting
        assert abandoned.cancelled()
        with pytest.raises(Unavailable, match="stopping") as refused:
            await calls.run(asyncio.Event().wait())
        assert not isinstance(refused.value, OutcomeUnknown)

    uvloop.run(stop())
