"""Takes a Connect request through its checks to the gateway's table of methods.

That table is the one that gRPC uses, so access, auditing and admission are the same, and a new call
needs no code here.
"""

import asyncio
import difflib
import re
import reprlib
from collections.abc import Collection

from aiohttp import web

from raftsched.errors import InvalidArgument, Unauthenticated, Unavailable
from raftsched.gateway.call import Call, credential_in
from raftsched.gateway.gateway import Gateway, Method
from raftsched.gateway.transport.connect.bodies import JSON, PROTO, Bodies
from raftsched.gateway.transport.connect.errors import (
    DeadlineExceeded,
    Unimplemented,
    response_for,
)
from raftsched.gateway.transport.connect.origins import Origins
from raftsched.gateway.transport.failures import for_caller
from raftsched.gateway.transport.open_calls import OpenCalls
from raftsched.v1.access_service_pb2 import GetCallerRequest

_TIMEOUT_MS = re.compile(r"[0-9]{1,10}")
_GET_CALLER = "/raftsched.v1.AccessService/GetCaller"


class Endpoint:
    def __init__(self, gateway: Gateway, calls: OpenCalls, origins: Collection[str]) -> None:
        self._methods = gateway.methods
        self._calls = calls
        self._origins = Origins(origins)
        self._bodies = Bodies()
        self._is_draining = False

    def add_to(self, app: web.Application) -> None:
        app.router.add_route("*", "/raftsched.v1.{call:.*}", self._handle)

    def drain(self) -> None:
        """Refuses new calls, so that clients take them elsewhere. Those under way go on."""
        self._is_draining = True

    def close(self) -> None:
        self._bodies.close()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            self._origins.check(request)
            if request.method == "OPTIONS":
                response = web.Response(status=204, headers={"Allow": "POST"})
            else:
                response = await self._answer_in_time(request, self._method_for(request))
        except Exception as error:
            response = response_for(for_caller(error))
        response.headers.update(self._origins.headers_for(request))
        response.headers.update({"Cache-Control": "no-store", "Vary": "Origin, Accept-Encoding"})
        if self._is_draining:
            response.force_close()
        return response

    def _method_for(self, request: web.Request) -> Method:
        if (method := self._methods.get(request.path)) is None:
            near = difflib.get_close_matches(request.path[:100], self._methods, 1, cutoff=0.85)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise Unimplemented(f"this node has no such call{hint}", 404)
        if method.descriptor.client_streaming or method.descriptor.server_streaming:
            raise Unimplemented(f"{method.descriptor.name} is a stream, which only gRPC serves")
        if request.method != "POST":
            raise Unimplemented("a call must be a POST", 405, {"Allow": "POST"})
        # A form cannot have these types, and a script must first get this node's leave by CORS.
        if request.content_type not in (JSON, PROTO):
            accepted = {"Accept-Post": f"{JSON}, {PROTO}"}
            raise Unimplemented(f"Content-Type must be {JSON} or {PROTO}", 415, accepted)
        if (version := request.headers.get("Connect-Protocol-Version", "1")) != "1":
            raise InvalidArgument(
                f"Connect-Protocol-Version must be 1; got {reprlib.repr(version)}"
            )
        return method

    async def _answer_in_time(self, request: web.Request, method: Method) -> web.Response:
        if self._is_draining:
            raise Unavailable("the node is stopping")
        timeout_s = _timeout_s(request)
        call = Call.begin(request.remote or "", timeout_s, _credential(request))
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                return await self._calls.run(self._answer(request, method, call))
        except TimeoutError:
            if timeout.expired():
                raise DeadlineExceeded("the call took longer than its timeout") from None
            raise

    async def _answer(self, request: web.Request, method: Method, call: Call) -> web.Response:
        # A caller without a valid token is refused before its body costs any memory or time.
        await self._methods[_GET_CALLER].serve(GetCallerRequest(), call)
        answer = await method.serve(await self._bodies.read(request, method), call)
        return await self._bodies.answer(request, answer)


def _timeout_s(request: web.Request) -> float | None:
    if (given := request.headers.get("Connect-Timeout-Ms")) is None:
        return None
    if not _TIMEOUT_MS.fullmatch(given) or not int(given):
        raise InvalidArgument(
            "Connect-Timeout-Ms must be a positive whole number of at most 10 digits;"
            f" got {reprlib.repr(given)}"
        )
    return int(given) / 1000


def _credential(request: web.Request) -> str:
    """Only this header counts. A browser would send the dashboard's cookie without being asked."""
    if not (authorization := request.headers.get("Authorization", "")).isascii():
        raise Unauthenticated("the Authorization header has characters that no token has")
    return credential_in(authorization)
