"""The `http` handler, which makes one request to a host that the worker allows.

It uses http.client, which neither follows redirects nor reads proxy settings by itself.
"""

import contextlib
import re
import reprlib
import socket
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from http.client import (
    HTTPConnection,
    HTTPException,
    HTTPMessage,
    HTTPResponse,
    HTTPSConnection,
)
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

import msgspec

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.worker.builtin import signing
from raftsched.worker.builtin.hosts import AllowedHosts, Origin
from raftsched.worker.builtin.payloads import read_payload, refusal
from raftsched.worker.handler import AttemptFailed
from raftsched.worker.task_context import Context, context

_CONNECT_TIMEOUT_S = 10
_REDIRECTS = {301, 302, 303, 307, 308}
# Client errors that are retried: Request Timeout, Conflict (a request with the same idempotency key
# is in progress), Too Early and Too Many Requests.
_TRY_AGAIN = {408, 409, 425, 429}
_SWITCHING_PROTOCOLS = 101
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_RESERVED = re.compile(
    "host|content-length|transfer-encoding|idempotency-key"
    "|raftsched-(fencing-token|task-id|attempt)",
    re.IGNORECASE,
)


class HttpCall(msgspec.Struct, forbid_unknown_fields=True):
    """The payload of an `http` task."""

    url: str
    method: str | None = None
    headers: dict[str, str | int] = {}
    body: str | None = None
    json: Any = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.body is not None and self.json is not msgspec.UNSET:
            raise ValueError("give `body` or `json`, not both")
        if self.method and (not _TOKEN.fullmatch(self.method) or self.method.upper() == "CONNECT"):
            raise ValueError("`method` must be one such as GET or POST")
        for name, value in self.headers.items():
            if _RESERVED.fullmatch(name):
                raise ValueError(f"the header {name} is set by the worker")
            if not _TOKEN.fullmatch(name) or _CONTROL.search(str(value)):
                raise ValueError(f"the header {reprlib.repr(name)} has a forbidden character")


class _Request(NamedTuple):
    method: str
    headers: dict[str, str]  # names in title case
    body: bytes | None
    is_for_first_origin: bool = True  # False once a redirect has led anywhere else.


class _Answer(NamedTuple):
    status: int
    headers: HTTPMessage
    body: str
    truncated: bool


class _FinalResponse(HTTPResponse):
    """Skips every interim answer, such as 103 Early Hints. Its base class skips only 100."""

    def begin(self) -> None:
        super().begin()
        while _SWITCHING_PROTOCOLS < self.status < 200:
            self.headers = None  # type: ignore[assignment]  # or `begin` would do nothing
            super().begin()


class HttpHandler:
    def __init__(self, hosts: Iterable[str], secret_file: Path | None = None) -> None:
        self._hosts = AllowedHosts(hosts)
        self._signer = signing.Signer(secret_file) if secret_file else None
        self._tls = ssl.create_default_context()

    def __call__(self, /, *raw: bytes, **fields: Any) -> dict[str, object]:
        call = read_payload(HttpCall, raw, fields)
        url, request = call.url.strip(), _request_of(call)
        if self._signer and (taken := request.headers.keys() & signing.HEADERS):
            raise refusal(f"the header {min(taken)} is set by this worker, which signs requests")
        origin, target = self._hosts.locate(url)
        for _ in range(1 + limits.MAX_REDIRECTS):
            answer = self._send_request(origin, target, request, context())
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                return _result_of(origin, answer)
            previous = origin
            try:
                url = urljoin(url, answer.headers["Location"])
                origin, target = self._hosts.locate(url)
            except (AttemptFailed, ValueError) as error:
                raise refusal(f"a redirect from {previous} was refused: {error}") from None
            if (previous.scheme, origin.scheme) == ("https", "http"):
                raise refusal(f"a redirect from {previous} was refused: it leaves https")
            request = _redirected(request, answer.status, same_origin=origin == previous)
        raise refusal(f"there were more than {limits.MAX_REDIRECTS} redirects")

    def _send_request(
        self, origin: Origin, target: str, request: _Request, attempt: Context
    ) -> _Answer:
        connection = (
            HTTPSConnection(origin.host, origin.port, timeout=_CONNECT_TIMEOUT_S, context=self._tls)
            if origin.scheme == "https"
            else HTTPConnection(origin.host, origin.port, timeout=_CONNECT_TIMEOUT_S)
        )
        connection.response_class = _FinalResponse
        headers = request.headers | _headers_of(attempt) | self._signature(request, attempt)
        encoded = {name: value.encode() for name, value in headers.items()}
        try:
            connection.connect()
            sock = connection.sock
            sock.settimeout(None)  # the task's timeout cancels the attempt
            with attempt.on_cancel(lambda: _hang_up(sock)):
                if attempt.cancelled:
                    raise AttemptFailed("the request was cancelled")
                connection.request(request.method, target, request.body, encoded)
                with connection.getresponse() as response:
                    body = _read_body(response)
        except (OSError, HTTPException) as error:
            raise AttemptFailed(f"{origin} failed: {type(error).__name__}: {error}") from None
        finally:
            connection.close()
        text = _decode(body[: limits.MAX_CAPTURED_BYTES], response.msg.get_content_charset())
        return _Answer(response.status, response.msg, text, len(body) > limits.MAX_CAPTURED_BYTES)

    def _signature(self, request: _Request, attempt: Context) -> dict[str, str]:
        # A signature does not cover the URL, so another origin could replay it to the first.
        if self._signer is None or not request.is_for_first_origin:
            return {}
        try:
            return self._signer.headers_for(attempt.idempotency_key, request.body or b"")
        except InvalidArgument as error:
            raise AttemptFailed(f"the request cannot be signed: {error.message}") from None


def _read_body(response: HTTPResponse) -> bytes:
    """Return the start of the body. The rest is read and dropped, to check that it is complete."""
    start = response.read(limits.MAX_CAPTURED_BYTES + 1)
    while (response.chunked or response.length) and response.read(limits.MIB):
        pass
    # http.client raises for a missing chunk, but not for a body that is merely too short.
    if response.length:
        raise HTTPException(f"the answer ended {response.length} bytes short of its Content-Length")
    return start


def _decode(body: bytes, charset: str | None) -> str:
    with contextlib.suppress(LookupError, ValueError):  # An unknown charset is read as UTF-8.
        # Some codecs yield lone surrogates, which JSON cannot hold.
        body = body.decode(charset or "utf-8", errors="replace").encode(errors="replace")
    return body.decode(errors="replace")


def _request_of(call: HttpCall) -> _Request:
    headers = {"User-Agent": "raftsched"}
    body = None if call.body is None else call.body.encode()
    if call.json is not msgspec.UNSET:
        body, headers["Content-Type"] = msgspec.json.encode(call.json), "application/json"
    headers |= {name.title(): str(value) for name, value in call.headers.items()}
    return _Request((call.method or ("GET" if body is None else "POST")).upper(), headers, body)


def _headers_of(attempt: Context) -> dict[str, str]:
    return {
        **{field.name: value for field, value in attempt.leased.trace.ListFields()},
        "Idempotency-Key": attempt.idempotency_key,
        "Raftsched-Fencing-Token": str(attempt.fencing_token),
        "Raftsched-Task-Id": quote(attempt.task_id, safe=":/"),
        "Raftsched-Attempt": str(attempt.attempt),
    }


def _redirected(request: _Request, status: int, *, same_origin: bool) -> _Request:
    method, headers, body, is_for_first_origin = request
    is_for_first_origin &= same_origin
    if not same_origin:  # any other header may be a credential
        headers = {name: headers[name] for name in headers.keys() & {"Content-Type", "User-Agent"}}
    # Only 303 says that the request was acted on. Browsers also turn a POST into a GET after 301
    # and 302, but then its body would never be delivered.
    if status == 303 and method != "HEAD":
        method, body = "GET", None
        headers = {name: value for name, value in headers.items() if name != "Content-Type"}
    return _Request(method, headers, body, is_for_first_origin)


def _result_of(origin: Origin, answer: _Answer) -> dict[str, object]:
    if 200 <= answer.status < 300:
        return {
            "status": answer.status,
            "content_type": answer.headers.get("Content-Type", "")[: limits.KIB],
            "body": answer.body,
            "truncated": answer.truncated,
        }
    message = f"{origin} answered {answer.status}\n\n{answer.body}".rstrip()
    if answer.status not in _TRY_AGAIN and answer.status < 500:
        raise refusal(message)
    raise AttemptFailed(message, retry_after=_retry_after(answer.headers.get("Retry-After", "")))


def _retry_after(header: str) -> timedelta | None:
    """Parse a Retry-After header, which holds seconds or a date."""
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", header):
        wait_s = float(header)
    else:
        try:
            time = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        wait_s = (time.replace(tzinfo=time.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return timedelta(seconds=min(max(wait_s, 0), limits.MAX_RETRY_AFTER_US / limits.SECOND_US))


def _hang_up(sock: socket.socket) -> None:
    """Wake the thread that waits on the socket, without touching its TLS state."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
