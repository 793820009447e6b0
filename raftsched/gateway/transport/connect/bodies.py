"""Receives a request's message and encodes its answer, within bounds on memory and time.

JSON is converted by Python code, which for a large message would hold up the node's heartbeats. So
large messages are converted on one thread, in turn.
"""

import asyncio
import gzip
import io
import re
import reprlib
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web
from google.protobuf import json_format, message_factory
from google.protobuf.message import DecodeError, Message

from raftsched import limits
from raftsched.errors import InvalidArgument, ResourceExhausted
from raftsched.gateway.gateway import Method
from raftsched.gateway.transport.connect import json_requests
from raftsched.gateway.transport.connect.errors import DeadlineExceeded, Unimplemented

T = TypeVar("T")

JSON, PROTO = "application/json", "application/proto"
_ENCODINGS = "gzip", "identity"
_REFUSED_ENCODING = re.compile(r";\s*q=0(\.0*)?\s*$")
# A message of up to this size is converted on the event loop, and is never refused for memory.
SMALL_BYTES = 16 * limits.KIB
_LEAST_COMPRESSED_BYTES = limits.KIB


class Bodies:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "connect")
        self._unparsed_bytes = 0

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def read(self, request: web.Request, method: Method) -> Message:
        is_json, is_compressed = request.content_type == JSON, _encoding_of(request) == "gzip"
        most = limits.MAX_JSON_CALL_BYTES if is_json else limits.MAX_CALL_BYTES
        _require_size(request.content_length or 0, most)
        message = message_factory.GetMessageClass(method.descriptor.input_type)()
        with ExitStack() as held:
            body = await self._receive(request, most, held)
            method.require_room(len(body))  # Parsing a batch would cost more than refusing it.
            if is_compressed and len(body) <= SMALL_BYTES:
                start = _decompress(body, SMALL_BYTES)
                if len(start) <= SMALL_BYTES:
                    body, is_compressed = start, False

            def convert() -> None:
                plain = _decompress(body, most) if is_compressed else body
                _require_size(len(plain), most)
                _parse(plain, message, is_json)

            if is_compressed:
                self._hold(most - len(body), held)  # Its real size is not known yet.
            await self._run(convert, is_large=is_compressed or len(body) > SMALL_BYTES)
        return message

    async def answer(self, request: web.Request, message: Message) -> web.Response:
        is_json, may_compress = request.content_type == JSON, _accepts_gzip(request)
        is_large = (is_json or may_compress) and message.ByteSize() > SMALL_BYTES
        encode = partial(_encode, message, is_json, may_compress)
        body, headers = await self._run(encode, is_large=is_large)
        return web.Response(body=body, headers=headers, content_type=request.content_type)

    async def _receive(self, request: web.Request, most: int, held: ExitStack) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(limits.MAX_UPLOAD_US / limits.SECOND_US):
                async for chunk in request.content.iter_any():
                    body += chunk
                    _require_size(len(body), most)
                    if len(body) > SMALL_BYTES:
                        self._hold(len(chunk), held)
        except TimeoutError:
            raise DeadlineExceeded("the request's body took too long to arrive") from None
        except (web.RequestPayloadError, ConnectionError):
            raise InvalidArgument("the request's body is incomplete") from None
        return bytes(body)

    def _hold(self, size: int, held: ExitStack) -> None:
        if self._unparsed_bytes + size > limits.MAX_UNPARSED_BYTES:
            raise ResourceExhausted(
                "the node is receiving too many large requests",
                retry_after_us=limits.OVERLOAD_RETRY_US,
            )
        self._unparsed_bytes += size
        held.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._unparsed_bytes -= size

    async def _run(self, convert: Callable[[], T], *, is_large: bool) -> T:
        if is_large:
            return await asyncio.get_running_loop().run_in_executor(self._thread, convert)
        return convert()


def _require_size(size: int, most: int) -> None:
    if size > most:
        # This is gRPC's code for it. The lack of advice to wait tells it from overload.
        raise ResourceExhausted(f"the request is larger than {most} bytes", "REQUEST_TOO_LARGE")


def _encoding_of(request: web.Request) -> str:
    encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in _ENCODINGS:
        known = ", ".join(_ENCODINGS)
        raise Unimplemented(
            f"Content-Encoding must be one of {known}; got {reprlib.repr(encoding)}",
            headers={"Accept-Encoding": known},
        )
    return encoding


def _accepts_gzip(request: web.Request) -> bool:
    """Connect lists encodings by preference. A client that lists none accepts the one it used."""
    for item in request.headers.get("Accept-Encoding", _encoding_of(request)).lower().split(","):
        name = item.partition(";")[0].strip()
        if name in _ENCODINGS and not _REFUSED_ENCODING.search(item):
            return name == "gzip"
    return False


def _decompress(body: bytes, most: int) -> bytes:
    """Stops one byte past `most`, however much more there is."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidArgument(f"the body is not valid gzip: {error}") from None


def _parse(body: bytes, message: Message, is_json: bool) -> None:
    if is_json:
        json_requests.parse(body, message)
        _require_size(message.ByteSize(), limits.MAX_CALL_BYTES)
        return
    try:
        message.ParseFromString(body)
    except DecodeError:
        raise InvalidArgument(f"the request is not a {message.DESCRIPTOR.name}") from None


def _encode(message: Message, is_json: bool, may_compress: bool) -> tuple[bytes, dict[str, str]]:
    if is_json:
        # With zeros and empty lists written out, a script needs no case for a missing field.
        content = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
        body = msgspec.json.encode(content) + b"\n"
    else:
        body = message.SerializeToString()
    if may_compress and len(body) >= _LEAST_COMPRESSED_BYTES:
        return gzip.compress(body, compresslevel=1), {"Content-Encoding": "gzip"}
    return body, {}
