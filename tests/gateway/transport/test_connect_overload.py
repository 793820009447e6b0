"""Calls over HTTP under overload, to an endpoint whose services are stand-ins."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from raftsched import limits
from raftsched.gateway.gateway import Method
from raftsched.gateway.overload.admission import Admission
from raftsched.gateway.transport.connect.endpoint import Endpoint
from raftsched.gateway.transport.open_calls import OpenCalls
from tests.gateway.descriptors import METHODS, path_of

SUBMIT = path_of(METHODS["TaskService/SubmitTask"])
JSON = {"Content-Type": "application/json"}


@asynccontextmanager
async def serving(submit):
    async def echo(request, call):
        return request

    admission, methods = Admission(None, probe=pytest.fail), {}
    for name, serve in {"AccessService/GetCaller": echo, "TaskService/SubmitTask": submit}.items():
        described = METHODS[name]
        methods[path_of(described)] = Method(
            described, *admission.bounded(described, serve or echo)
        )
    endpoint = Endpoint(SimpleNamespace(methods=methods), OpenCalls(), ())
    endpoint.add_to(app := web.Application())
    async with Client(Server(app)) as client:
        yield client, endpoint
    endpoint.close()


async def with_a_call_under_way(check):
    async def submit(request, call):
        begun.set()
        await may_end.wait()
        return request

    begun, may_end = asyncio.Event(), asyncio.Event()
    async with serving(submit) as (client, endpoint):
        first = asyncio.ensure_future(client.post(SUBMIT, json={}))
        await begun.wait()
        await check(client, endpoint)
        may_end.set()
        assert (await first).status == 200


def test_a_call_past_the_budget_is_told_when_to_return_and_is_not_parsed(monkeypatch):
    async def check(client, _):
        answer = await client.post(SUBMIT, data="not JSON", headers=JSON)
        assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
        assert (await answer.json())["details"][1]["type"] == "google.rpc.RetryInfo"

    monkeypatch.setattr(limits, "MAX_SUBMITTING_ITEMS", 1)
    asyncio.run(with_a_call_under_way(check))


def test_draining_refuses_new_calls_and_finishes_the_others():
    async def check(client, endpoint):
        endpoint.drain()
        answer = await client.post(SUBMIT, json={})
        assert (answer.status, answer.headers["Connection"]) == (503, "close")

    asyncio.run(with_a_call_under_way(check))


def test_a_stalled_upload_holds_up_only_large_requests_and_only_for_a_while(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPARSED_BYTES", 100_000)
    monkeypatch.setattr(limits, "MAX_UPLOAD_US", limits.SECOND_US)
    large = b"{}" + b" " * 60_000

    async def stall():
        yield large
        await asyncio.Event().wait()

    async def main():
        async with serving(None) as (client, _):

            async def status(body):
                async with client.post(SUBMIT, data=body, headers=JSON) as answer:
                    return answer.status

            # There is room for only one of the two.
            refused, stalled = asyncio.as_completed([status(stall()), status(stall())])
            assert await refused == 429
            assert await status(b"{}") == 200
            assert await stalled == 504
            assert await status(large) == 200

    asyncio.run(main())


def test_an_unexpected_error_is_not_shown():
    async def submit(request, call):
        raise TimeoutError("another's data")

    async def main():
        async with serving(submit) as (client, _):
            answer = await client.post(SUBMIT, json={})
            assert (answer.status, (await answer.json())["code"]) == (500, "internal")
            assert "another" not in await answer.text()

    asyncio.run(main())
